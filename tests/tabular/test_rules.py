import numpy as np
import pandas as pd
import pytest

import advattack
from advattack import AdvattackError
from advattack.data.table import load_table
from advattack.data.tables import CustomTable
from advattack.tabular.row_schema import infer_schema
from advattack.tabular.threat_model import ThreatModel

GRADES = ["low", "mid", "high", "top"]


def make_loans(rows=150, seed=0, decimals=None):
    rng = np.random.default_rng(seed)
    limit = rng.integers(100, 5000, rows)
    owed = (limit * rng.random(rows)).round(2)
    grade = rng.integers(4, size=rows)
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 60, rows),
            "limit": limit,
            "owed": owed,
            "ratio": owed / limit if decimals is None else (owed / limit).round(decimals),
            "score": rng.normal(size=rows),
            "grade": np.take(GRADES, grade),
            "years": 3 * grade + 6,
            "town": rng.choice(["north", "south", "east"], rows),
            "fraud": np.arange(rows) % 4 > 0,
        }
    )
    return pd.get_dummies(frame, columns=["town"], dtype=int)


def build_schema(frame, **settings):
    return infer_schema(load_table(CustomTable(frame=frame, label="fraud", **settings)))


def find_dependent_names(frame, **settings):
    return [dependency.names for dependency in build_schema(frame.assign(fraud=1), **settings).dependencies]


class DebtRatioModel:
    def predict_proba(self, rows):
        return rows.ratio.clip(0, 1)


def test_search_handles_derived_column_and_max_change(run):
    frame = make_loans(decimals=3)
    dataset = {
        "mutable": ["owed"],
        "rules": "ratio == owed / limit",
        "columns": {"owed": {"max_change": "20%"}},
    }
    result = run(frame, classifier=DebtRatioModel(), dataset=dataset)
    attacked_ratios = frame.ratio[frame.fraud & (frame.ratio > 0.5)]
    assert result.summary["evade"]["evaded_by_changes"]["1"] == np.mean(attacked_ratios * 0.8 < 0.4995) > 0.1
    assert set(result.read("changes").column) == {"owed", "ratio"}
    assert "ratio is recomputed to 3 decimals" in result.manifest["rules"][-1]


def test_validator_rejects_each_violation():
    frame = make_loans()
    frame.loc[0, ["age", "limit", "owed", "ratio", "grade", "years"]] = [30, 1000, 500, 0.5, "mid", 9]
    frame.loc[0, ["town_east", "town_north", "town_south"]] = [1, 0, 0]
    columns = {"age": {"direction": "up", "max_change": 5}, "grade": {"values": GRADES, "direction": "up"}}
    schema = build_schema(frame, columns=columns, rules=["ratio == owed / limit", "limit >= 20 * age"])
    threat_model, before = (
        ThreatModel(schema, ("age", "limit", "years", "town_east")),
        frame[:1].drop(columns="fraud"),
    )
    move = {"town_east": 0, "town_south": 1}
    valid = [{"age": 35}, {"limit": 2000, "ratio": 0.25}, {"grade": "top", "years": 15} | move]
    invalid = [{"age": 29}, {"age": 36}, {"age": 31.5}, {"age": np.nan}, {"score": 0.0}, {"ratio": 0.4}]
    invalid += [
        {"limit": 2000},
        {"limit": 550, "ratio": 500 / 550},
        {"years": 15},
        {"grade": "low", "years": 6},
    ]
    invalid += [{"town_east": 0}, {"town_south": 1}, valid[2] | {"age": 31}]
    validity = [
        threat_model.validate_rows(before, before.assign(**modification), 2).valid[0]
        for modification in valid + invalid
    ]
    assert validity == [True] * len(valid) + [False] * len(invalid)


def test_dummy_groups_are_detected_in_any_encoding():
    rng = np.random.default_rng(0)
    town, job = (pd.Series(rng.choice(list(names), 300)) for names in ("abcd", "xyz"))
    flags = pd.DataFrame(rng.random((300, 3)) < 0.3, columns=["has_car", "has_dog", "has_cat"])
    named = pd.get_dummies(pd.DataFrame({"home_town": town, "home_job": job}), drop_first=True)
    assert find_dependent_names(named.join(flags)) == [list(named)[:3], list(named)[3:]]
    bare = pd.get_dummies(town, dtype=float).join(pd.get_dummies(job, dtype=float))
    assert find_dependent_names((bare - bare.mean()) / bare.std()) == [list("abcd"), list("xyz")]
    assert sorted(find_dependent_names(bare[list("axbycz")].join(flags))) == [list("abc"), list("xyz")]
    dirty = pd.get_dummies(town, prefix="town")
    dirty.iloc[0], dirty.iloc[1] = True, False
    (dependency,) = build_schema(dirty.assign(fraud=1)).dependencies
    assert dependency.allows(dirty).tolist() == [False, False] + [True] * 298


def test_only_one_to_one_columns_are_dependent(make_frame):
    frame = make_frame()
    assert find_dependent_names(frame) == []
    frame = frame.assign(debt=-np.log1p(frame.amount), code=frame.device.map({"linux": 7, "mac": 2, "NA": 5}))
    frame = frame.join(pd.get_dummies(frame.tier, prefix="t")).assign(band=frame.age // 10)
    assert sorted(find_dependent_names(frame)) == [
        ["amount", "debt"],
        ["device", "code"],
        ["tier", "t_0.1", "t_0.5", "t_0.9"],
    ]
    assert ["amount", "debt"] not in find_dependent_names(frame, columns={"debt": {"tied": False}})


def test_rule_violations_are_reported_before_search(run, tmp_path, caplog):
    frame = make_loans()
    frame.loc[[5, 6], ["owed", "ratio"]] = 9000, 0.9
    with pytest.raises(AdvattackError, match=r"148 of the table's 150 rows break the rule owed > limit"):
        run(frame, dataset={"rules": ["owed > limit"]})
    assert not (tmp_path / "out").exists()
    result = run(frame, "search.budget=10", classifier=DebtRatioModel(), dataset={"rules": ["owed <= limit"]})
    assert (
        "2 of the table's 150 rows break the rule owed <= limit, first data row 6 (owed = 9000" in caplog.text
    )
    assert not result.evaluations().query("set == 'evade'").row.isin([5, 6]).any()
    assert any("town_east, town_north, town_south (dummies" in note for note in result.summary["notes"])


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        ("open('made', 'w') == 1", "Cannot use"),
        ("age.real > 0", "Cannot use"),
        ("[x for x in age] == 1", "Cannot use"),
        ("age + 1", "Cannot use"),
        ("age in []", "Cannot use"),
        ("age = 3", "Cannot read"),
        ("-" * 900 + "age > 1", "300 terms"),
        ("agee > 1", "Did you mean age"),
        ("'age' > 'limit'", "names no column"),
        ("grade * 9 ** 9 == 'a'", "Cannot apply"),
        ("grade != 3", "text with a number"),
        ("age > 9 ** 9 ** 9 ** 9", "150 of the table's 150 rows"),
        (["owed == ratio * limit", "ratio == owed / limit"], "Remove one"),
    ],
)
def test_invalid_rule_is_rejected_without_execution(run, tmp_path, monkeypatch, rules, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AdvattackError, match=cause):
        run(make_loans(), dataset={"rules": rules})
    assert not list(tmp_path.iterdir())


def test_adult_preset_enforces_constraints(data_directory, tmp_path):
    overrides = (
        "dataset=adult",
        "experiment=quick",
        "search.retrain=false",
        "search.budget=100",
        "workers=1",
    )
    result = advattack.run(*overrides, "dataset.positive=<=50K", output=tmp_path / "run")
    advattack.export(result.path, to=tmp_path / "rows")
    before, after = (
        pd.read_parquet(tmp_path / "rows" / f"{name}.parquet") for name in ("originals", "attacks")
    )
    older, schooled = (after[name] - before[name] for name in ("age", "education_num"))
    assert older.between(0, 5).all() and older.any() and schooled.min() == 0 < schooled.max()
    pairs = pd.concat([before, after])[["education", "education_num"]].drop_duplicates()
    assert pairs.education.is_unique and pairs.education_num.is_unique
    assert after.race.equals(before.race)
