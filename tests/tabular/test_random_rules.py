"""Random tables, limits and rules. What is exported is checked here in pandas, with none of advattack's checks."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

import advattack

ROWS = 80
GRADES = ["low", "mid", "high", "top"]
NUMBER_TYPES = ["int64", "uint8", "Int16", "float64", "float32", "Float64"]
FORMULAS = ["{} + {}", "{} - 2 * {}", "{} * {}", "{} / ({} + 1)", "abs({} - {}) ** 0.5"]
LIMITS = st.fixed_dictionaries(
    {
        "direction": st.sampled_from([None, "up", "down"]),
        "max_change": st.sampled_from([None, None, 0.05, 2.5, 40, "25%"]),
    }
)


@dataclass
class Case:
    frame: pd.DataFrame
    feature_groups: list[list[str]] = field(default_factory=list)  # the columns that one change moves
    derived: dict[str, tuple[str, float]] = field(default_factory=dict)  # the formula and its rounding error
    conditions: list[str] = field(default_factory=list)
    limits: dict[str, dict] = field(default_factory=dict)


@st.composite
def generate_cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**16)))
    case = Case(frame := pd.DataFrame(index=range(ROWS)))
    numbers = [f"n{i}" for i in range(draw(st.integers(2, 4)))]
    for name in numbers:
        dtype = draw(st.sampled_from(NUMBER_TYPES))
        cells = rng.uniform(0, 250, ROWS).round(draw(st.sampled_from([2, 12])) if "loat" in dtype else 0)
        frame[name] = pd.Series(cells).astype(dtype)
        if dtype not in ("int64", "uint8") and draw(st.booleans()):
            frame.loc[rng.random(ROWS) < 0.1, name] = np.nan
        case.feature_groups.append([name])
        case.limits[name] = draw(LIMITS)

    column_types = st.lists(st.sampled_from(["text", "twin", "dummies", "derived", "condition"]), max_size=5)
    for position, column_type in enumerate(draw(column_types)):
        name, codes = f"c{position}", rng.integers(len(GRADES), size=ROWS)
        one, other = draw(st.permutations([*numbers, *case.derived]))[:2]
        if column_type in ("text", "twin"):
            frame[name] = pd.Series(np.take(GRADES, codes), dtype=draw(st.sampled_from([str, "category"])))
            case.feature_groups.append([name])
            case.limits[name] = {"values": GRADES, **draw(LIMITS), "max_change": draw(st.integers(1, 3))}
            case.conditions.append(f"{name} not in ['top', 'high'] or {numbers[0]} > 40")
            if column_type == "twin":
                frame[f"{name}_years"] = rng.permutation([6, 9, 12, 16])[codes]
                case.feature_groups[-1].append(f"{name}_years")
        elif column_type == "dummies":
            dummies = pd.get_dummies(codes, name, drop_first=draw(st.booleans()))
            frame[list(dummies)] = dummies.astype(draw(st.sampled_from([bool, int, float])))
            case.feature_groups.append(list(dummies))
        elif column_type == "derived":
            formula, decimals = draw(st.sampled_from(FORMULAS)), draw(st.sampled_from([1, 3, 12]))
            formula = formula.format(one, draw(st.sampled_from(numbers)))
            frame[name] = to_floats(frame).eval(formula, engine="python").round(decimals)
            case.derived[name] = formula, 0.51 * 10.0**-decimals
            case.limits[name] = {"direction": draw(LIMITS)["direction"]}
        else:
            gap = to_floats(frame).eval(f"{one} - {other}", engine="python").quantile(0.85)
            case.conditions.append(f"{one} <= {other} + {gap + 0.005:.3f}")
    return case


def to_floats(rows):
    numbers = rows.select_dtypes(["number", bool])
    return rows.assign(**{name: cells.to_numpy(float, na_value=np.nan) for name, cells in numbers.items()})


class ErraticModel:
    """Almost any change may flip its prediction, so a search is drawn to no valid row more than to an invalid one."""

    def __init__(self):
        self.queries = []

    def predict_proba(self, rows):
        self.queries.append(rows)
        return 0.45 + pd.util.hash_pandas_object(to_floats(rows), index=False) % 1000 / 2000


def check_row_by_row(case, rows):
    rows = to_floats(rows)
    for condition in case.conditions:
        known = rows[[name for name in rows if name in condition.split()]].notna().all(axis=1)
        assert rows[known].eval(condition, engine="python").all()
    for name, (formula, error) in case.derived.items():
        exact = rows.eval(formula, engine="python")
        assert not ((rows[name] - exact).abs() > error + 2e-6 * exact.abs()).any()
    for names in case.feature_groups:
        if len(names) > 1:
            assert set(rows[names].itertuples(False)) <= set(to_floats(case.frame)[names].itertuples(False))


@settings(max_examples=8)
@given(generate_cases(), st.data(), st.integers(1, 3))
def test_no_exported_row_or_query_breaks_a_rule(tmp_path_factory, case, data, max_changes):
    feature_groups = data.draw(st.lists(st.sampled_from(case.feature_groups), min_size=1, unique_by=tuple))
    dataset = {
        "frame": case.frame.assign(fraud=1),
        "label": "fraud",
        "rules": [*case.conditions, *(f"{name} == {formula}" for name, (formula, _) in case.derived.items())],
        "columns": case.limits,
        "mutable": [names[-1] for names in feature_groups],
    }
    search = {"kind": "evade", "budget": 20, "max_changes": max_changes, "retrain": False}
    model, path = ErraticModel(), tmp_path_factory.mktemp("rules")
    result = advattack.run(dataset=dataset, search=search, classifier=model, output=path / "run", workers=1)
    assert result.evaluations().valid.all() and result.summary["random"]["rows"] > 10
    advattack.export(result.path, to=path / "rows", everything=True)
    before, after = (
        to_floats(pd.read_parquet(path / "rows" / f"{name}.parquet")) for name in ("originals", "attacks")
    )

    check_row_by_row(case, after)
    if result.summary["random"]["queries_per_row"]:
        check_row_by_row(case, model.queries[-2])  # a round of the control's
    changed = (before != after) & ~(before.isna() & after.isna())
    assert sum(changed[names].any(axis=1) for names in feature_groups).max() <= max_changes
    assert set(changed.columns[changed.any()]) <= {
        *case.derived,
        *(n for names in feature_groups for n in names),
    }
    for name, limit in case.limits.items():
        old, new, real = before[name][changed[name]], after[name][changed[name]], to_floats(case.frame)[name]
        if "values" in limit:
            old, new, real = (
                pd.Series([*map(GRADES.index, cells)], dtype=float) for cells in (old, new, real)
            )
        step = limit.get("max_change")
        step = old.abs() * float(step[:-1]) / 100 if isinstance(step, str) else step
        assert step is None or ((new - old).abs() <= step + 1e-6).all()
        assert limit["direction"] is None or ((new > old) == (limit["direction"] == "up")).all()
        assert new.between(real.min(), real.max()).all()
