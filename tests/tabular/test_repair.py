import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression

import advattack
from advattack import AdvattackError

FAST_OVERRIDES = ("search.budget=30", "search.retrain=false", "search.control_rows=0")
CLAIMED = {"mutable": ["claimed"]}


@pytest.fixture(autouse=True)
def skip_run_reports(monkeypatch):
    monkeypatch.setattr("advattack.evaluation.comparison.runner.write_report", lambda directory: None)


def generate_applications(row_count, seed):
    """A claim shows fraud better than a record does, but it can be changed."""
    rng = np.random.default_rng(seed)
    fraud = np.arange(row_count) % 2
    claimed, record = np.outer([4, 2.5], fraud) + rng.normal(size=(2, row_count))
    return pd.DataFrame({"claimed": claimed, "record": record, "fraud": fraud})


def fit_model(model, frame, columns=("claimed", "record")):
    return model.fit(frame[list(columns)], frame.fraud)


def test_compare_distinguishes_weak_and_robust_models(run, tmp_path):
    train, test = generate_applications(400, 0), generate_applications(200, 1)
    robust, weak = (fit_model(LogisticRegression(), train, [name]) for name in ("record", "claimed"))
    first = run(test, *FAST_OVERRIDES, classifier=robust, dataset=CLAIMED)
    assert advattack.compare(first, classifier=weak, to=tmp_path / "a").exit_status == 3
    constant = fit_model(DummyClassifier(strategy="constant", constant=0), train)
    assert advattack.compare(first, classifier=constant, to=tmp_path / "b").search.new.mean == 1

    second = run(test, *FAST_OVERRIDES, classifier=weak, dataset=CLAIMED, output="weak")
    better = advattack.compare(second, classifier=robust, to=tmp_path / "c")
    missed = robust.predict(test[["record"]])[test.fraud == 1] == 0
    assert (better.search.verdict, better.search.old.mean, better.search.new.mean) == (
        "better",
        1,
        missed.mean(),
    )
    evaded = second.evaluations().query("set == 'evade'").row
    assert (
        better.models[-1].still_failing.tolist()
        == (robust.predict(test.loc[evaded, ["record"]]) == 0).tolist()
    )


class HardVoter:
    """Predicts as `model` does, with probabilities of 0 or 1."""

    def __init__(self, model):
        self.model, self.classes_, self.feature_names_in_ = model, model.classes_, model.feature_names_in_

    def predict_proba(self, rows):
        return self.model.predict_proba(rows).round()


def test_verdict_is_invariant_to_hidden_probabilities(run, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(200, 12)), columns=[*"abcdefghijkl"])
    frame["fraud"] = (frame.sum(axis=1) > -3).astype(int)
    columns = [*frame.columns[:-1]]
    model = fit_model(LogisticRegression(), frame, columns)
    result = run(frame, *FAST_OVERRIDES, "search.budget=6", classifier=model, dataset={"mutable": columns})
    comparison = advattack.compare(result, classifier=HardVoter(model), to=tmp_path / "to")
    assert comparison.models[1].run.store.summary["evade"]["evaded"] < result.summary["evade"]["evaded"]
    assert comparison.search.old == comparison.search.new


def test_repair_beats_control_without_test_rows(run, tmp_path):
    train, test = generate_applications(600, 0), generate_applications(200, 1)
    model = fit_model(HistGradientBoostingClassifier(max_iter=15), train)
    probabilities = model.predict_proba(test[["claimed", "record"]])
    result = run(test, *FAST_OVERRIDES, classifier=model, dataset=CLAIMED)
    pd.concat([train, test[:20]]).to_csv(path := tmp_path / "train.csv", index=False)
    for to, options, cause in (("m.joblib", {}, "repair.path"), ("m.pt", {"path": path}, "a .parquet file")):
        with pytest.raises(AdvattackError, match=cause):
            advattack.repair(result, to=tmp_path / to, repair=options)

    comparison = advattack.repair(result, to=tmp_path / "m.joblib", repair={"path": path})
    control, repaired = (each.run.store.summary for each in comparison.models[1:])
    assert repaired["evade"]["evaded"] < control["evade"]["evaded"] - 0.2
    saved = joblib.load(tmp_path / "m.joblib")
    assert (
        saved.score(test[["claimed", "record"]], test.fraud) == repaired["clean_accuracy"]["classifier"] > 0.9
    )
    rows = pd.read_parquet(tmp_path / "m.joblib.repair" / "rows.parquet")
    assert set(rows.record) == set(train.record) and set(rows.fraud[600:]) == {1}
    assert (model.predict_proba(test[["claimed", "record"]]) == probabilities).all()


def test_the_default_models_are_repaired_from_the_command_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = generate_applications(300, 0).assign(town=["a", "b", "c"] * 100)
    frame.to_csv("t.csv", index=False)
    overrides = (
        "dataset=table",
        "dataset.path=t.csv",
        "dataset.label=fraud",
        "dataset.mutable=[claimed,town]",
        *FAST_OVERRIDES,
    )
    assert cli("run", *overrides, "output=run", "workers=1")[0] == 0
    status, output, error = cli("repair", "run", "--to", "rows.parquet", "repair.rounds=2", "workers=1")
    assert status == 0 and "Rows evaded or missed" in output, error
    tested = advattack.load("run").evaluations().query("set == 'test'").row
    rows = pd.read_parquet("rows.parquet")
    assert len(rows) > 240 and not rows.record.isin(frame.record[tested]).any()
    status, _, error = cli("run", *overrides, "refit.path=rows.parquet", "seeds=[1]")
    assert status == 1 and "no rows for seed 1" in error
