import itertools
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import advattack
from advattack import AdvattackError
from advattack.data.table import load_table
from advattack.data.tables import CustomTable
from advattack.tabular import evasion
from advattack.tabular.criterion import TabularCriterion
from advattack.tabular.moves import Moves, RowEditor
from advattack.tabular.oracle import Oracle
from advattack.tabular.row_schema import infer_schema
from advattack.tabular.seed_context import ScoredRows
from advattack.tabular.threat_model import ThreatModel
from advattack.tabular.victims import PaperVictims


def fit_pipeline(frame, model=None):
    columns = make_column_transformer((OneHotEncoder(), ["device"]), remainder=StandardScaler())
    model = LogisticRegression() if model is None else model
    return make_pipeline(columns, model).fit(frame.drop(columns="fraud"), frame.fraud)


class FunctionModel:
    """A model that is only a function of the rows."""

    def __init__(self, function):
        self.function = function

    def predict_proba(self, rows):
        probability = np.asarray(self.function(rows), float)
        return np.column_stack([1 - probability, probability])


def export_rows(result, path):
    advattack.export(result.path, to=path)
    return [pd.read_parquet(path / f"{name}.parquet") for name in ("originals", "attacks")]


def test_exported_rows_are_valid_and_evade_custom_pipeline(run, make_frame, tmp_path):
    frame = make_frame().assign(fraud=lambda f: f.fraud.map({0: "legit", 1: "fraud"}))
    model, untouched = fit_pipeline(frame), frame.copy()
    weights = model[-1].coef_.copy()
    dataset = {"mutable": ["age", "device", "tier"], "columns": {"age": {"min": 30, "max": 70}}}
    result = run(frame, "search.max_changes=2", classifier=model, dataset=dataset)
    before, after = export_rows(result, tmp_path / "rows")
    changed = before != after
    assert len(after) == round(result.summary["evade"]["evaded"] * result.summary["caught"]) > 20
    assert set(model.predict(before)) == {"fraud"} and set(model.predict(after)) == {"legit"}
    assert changed.sum(axis=1).between(1, 2).all()
    assert not changed.drop(columns=["age", "device", "tier"]).any(axis=None)
    assert after.age[changed.age].isin(range(30, 71)).all() and after.tier.isin([0.1, 0.5, 0.9]).all()
    index = pd.read_csv(tmp_path / "rows" / "index.csv")
    assert before.amount.tolist() == frame.amount[index.row].tolist()
    clean = model.score(frame, frame.fraud)
    assert result.summary["clean_accuracy"] == {"classifier": pytest.approx(clean)}
    assert result.summary["attacked_accuracy"]["classifier"] == pytest.approx(clean - len(after) / len(frame))
    assert result.summary["transfer"]["every_model"] > 0.5
    assert frame.equals(untouched) and (model[-1].coef_ == weights).all()


@given(
    st.integers(1, 150), st.integers(1, 4), st.integers(0, 99), st.sampled_from(["evade", "search_randomly"])
)
def test_no_query_is_repeated_invalid_or_over_budget(make_frame, budget, width, seed, method):
    table = load_table(CustomTable(frame=make_frame(100, seed), label="fraud"))
    schema, queries = infer_schema(table), []
    rows = table.features[:4].assign(who=range(4))

    class Victims:
        def predict_probabilities(self, candidates):
            queries.append(candidates)
            risk = (0.4 + candidates.amount / 10_000 + candidates.share / 10).to_numpy()
            return np.column_stack([1 - risk, risk])[:, None]

    editor = RowEditor(rows, Moves(ThreatModel(schema, None), table.features))
    before = ScoredRows(rows, np.ones(4, int), np.tile([0.1, 0.9], (4, 1, 1)))
    oracle = Oracle(Victims(), TabularCriterion(), editor, before, budget, width)
    getattr(evasion, method)(oracle, np.random.default_rng(seed))
    candidates = pd.concat([rows[:0], *queries])
    counts = Counter(candidates.who)
    assert [counts[who] for who in range(4)] == oracle.queries.tolist()
    assert oracle.queries.max() <= budget
    assert not candidates.duplicated().any() and schema.allows(candidates).all()
    assert ((candidates.to_numpy() != rows.to_numpy()[candidates.who]).sum(axis=1) <= width).all()


def test_search_matches_exhaustive_search_and_beats_control(run):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(6, size=(150, 12))).add_prefix("c")
    weights = 0.7 ** np.arange(12)
    risk = frame.to_numpy() * weights
    model = FunctionModel(lambda rows: 1 / (1 + np.exp(3.01 - rows.to_numpy() @ weights)))
    result = run(frame.assign(fraud=1), "search.budget=200", classifier=model)
    best = np.max([risk[:, list(c)].sum(axis=1) for c in itertools.combinations(range(12), 3)], axis=0)
    possible = np.mean((risk.sum(axis=1) - best < 3.01)[risk.sum(axis=1) > 3.01])
    assert 0.95 * possible <= result.summary["evade"]["evaded"] <= possible < 1
    assert result.summary["random"]["evaded"] < 0.6 * possible
    assert "too few rows of one class" in result.summary["notes"][-1]


def test_success_requires_strict_misclassification_by_all_models(run, make_frame):
    frame, easy = make_frame(60), FunctionModel(lambda rows: rows.amount > 2000)
    assert run(frame, models={"easy": easy}).summary["evade"]["evaded"] == 1
    undecided = FunctionModel(lambda rows: np.where(rows.amount > 2000, 0.9, 0.5))
    summary = run(frame, "search.budget=50", models={"easy": easy, "tie": undecided}, output="tie").summary
    assert summary["evade"]["evaded"] == 0
    assert summary["attacked_accuracy"] == summary["clean_accuracy"]


def test_pandas_types_reach_the_model_unchanged(run, make_frame):
    types = {"amount": "float32", "age": "Int16", "device": "category", "tier": "float32"}
    frame = make_frame(100).astype(types).assign(id=[f"u{i}" for i in range(100)]).set_axis([7] * 100)
    frame.iloc[:9, :2] = np.nan

    def risk(rows):
        assert rows.dtypes.astype(str).to_dict() == frame.drop(columns="fraud").dtypes.astype(str).to_dict()
        return np.where(rows.device == "new", 0.1, 0.9)

    result = run(
        frame, classifier=FunctionModel(risk), dataset={"columns": {"device": {"values": ["new", "mac"]}}}
    )
    assert result.summary["evade"]["evaded_by_changes"]["1"] == 1
    assert set(result.read("changes").after) == {"new"}
    assert any("no row has" in note and "'new' in device" in note for note in result.summary["notes"])


@pytest.mark.parametrize("search", ["search=evade", "search=ctgan_smote search.ctgan=false"])
def test_missing_values_identifiers_and_rare_categories(run, make_frame, search):
    frame = make_frame().assign(id=np.arange(400)).astype({"device": object})
    frame.loc[::3, ["amount", "device"]] = np.nan
    frame.loc[1::20, "device"] = [f"rare{i}" for i in range(20)]
    result = run(frame, *search.split())
    assert result.evaluations().valid.all()
    assert result.summary["attacked_accuracy"]["xgboost"] < result.summary["clean_accuracy"]["xgboost"]
    assert "id (an identifier)" in result.summary["notes"][0]


def test_array_fitted_model_receives_array(run, make_frame, recwarn):
    frame = make_frame(100)[["amount", "age", "fraud"]]
    model = LogisticRegression().fit(frame.to_numpy()[:, :2], frame.fraud)
    assert run(frame, classifier=model).summary["evade"]["evaded"] == 1
    assert not [warning for warning in recwarn if "feature names" in str(warning.message)]


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (StandardScaler(), "has no predict_proba"),
        (LogisticRegression(), "must be fitted"),
        (FunctionModel(lambda rows: rows.amount), "not probabilities"),
        (FunctionModel(lambda rows: [0.5]), "gave shape"),
    ],
)
def test_invalid_model_creates_no_output_directory(run, make_frame, tmp_path, model, cause):
    with pytest.raises(AdvattackError, match=cause):
        run(make_frame(60), classifier=model)
    assert not (tmp_path / "out").exists()


def test_in_memory_inputs_get_distinct_directories(run, make_frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame, overrides = make_frame(80), ("search.budget=20", "search.retrain=false")
    first, second = (
        fit_pipeline(frame, DecisionTreeClassifier(random_state=s, max_features=1)) for s in (0, 1)
    )
    assert (first.predict(frame) == second.predict(frame)).all()
    cases = [(frame, first), (frame.copy(), first), (frame, second), (frame[1:], first)]
    paths = [run(rows, *overrides, classifier=model, output=None).path for rows, model in cases]
    assert paths[0] == paths[1] and len(set(paths)) == 3
    with pytest.raises(AdvattackError, match="model_sha256"):
        run(frame, *overrides, classifier=second, output=paths[0])


def test_forest_fast_path_matches_sklearn(make_frame):
    table = load_table(CustomTable(frame=make_frame(4100), label="fraud"))
    schema = infer_schema(table)
    victims = PaperVictims(schema, table.features[:200], table.labels.codes[:200], seed=0, threads=2)
    expected = [model.predict_proba(schema.encode(table.features)) for model in victims.models]
    np.testing.assert_array_equal(victims.predict_probabilities(table.features), np.stack(expected, axis=1))
