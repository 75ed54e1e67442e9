from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from xgboost import XGBClassifier

import advattack
from advattack import AdvattackError

FAST = ("search.budget=20", "search.control_rows=0")
NUMBERS = ["amount", "age"]


def fit_linear_model(rows, labels):
    return make_pipeline(StandardScaler(), LogisticRegression()).fit(rows[NUMBERS], labels)


def export_attacks(result, path):
    advattack.export(result.path, to=path)
    return pd.read_parquet(path / "attacks.parquet")


@pytest.mark.parametrize("names", [("good", "bad"), (2, 1), (-1, 1)])
@pytest.mark.parametrize("positive_code", [0, 1])
def test_encoded_labels_are_matched_to_classes(run, make_frame, tmp_path, names, positive_code):
    frame = make_frame(200)
    codes = (frame.fraud == positive_code).astype(int)
    model, frame = fit_linear_model(frame, codes), frame.assign(fraud=np.take(names, frame.fraud))
    result = run(frame, *FAST, classifier=model, dataset={"positive": names[1]})
    assert result.summary["clean_accuracy"]["classifier"] == model.score(frame[NUMBERS], codes) > 0.7
    rows = export_attacks(result, tmp_path / "rows")
    assert set(rows.fraud) == {names[1]} and set(model.predict(rows[NUMBERS])) == {1 - positive_code}
    assert result.summary["transfer"]["every_model"] > 0.5
    assert f"{positive_code} is {names[1]!r}" in result.summary["notes"][0]


def test_ambiguous_classes_require_model_classes(run, make_frame):
    frame = make_frame(100)
    model, constant_model = (
        fit_linear_model(frame, 1 - frame.fraud),
        DummyClassifier().fit(frame[NUMBERS], frame.fraud),
    )
    with pytest.raises(AdvattackError, match="clearly fit another order"):
        run(frame, classifier=model)
    frame = frame.assign(fraud=np.take(["good", "fraud"], frame.fraud))
    frauds = frame[frame.fraud == "fraud"]
    for rows, classifier in ((frame, constant_model), (frauds, model)):
        with pytest.raises(AdvattackError, match=r"dataset\.model_classes"):
            run(rows, classifier=classifier)
    summary = run(frauds, *FAST, classifier=model, dataset={"model_classes": ["fraud", "good"]}).summary
    assert summary["clean_accuracy"]["classifier"] == np.mean(model.predict(frauds[NUMBERS]) == 0) > 0.6


@pytest.mark.parametrize("scored", [0, 1])
def test_single_output_is_never_inverted(run, make_frame, scored):
    frame = make_frame(150)
    model = fit_linear_model(frame, frame.fraud)
    scorer = SimpleNamespace(predict_proba=lambda rows: model.predict_proba(rows[NUMBERS])[:, scored])
    summary = run(frame, *FAST, "search.retrain=false", classifier=scorer, dataset={"positive": 0}).summary
    assert summary["clean_accuracy"]["classifier"] == model.score(frame[NUMBERS], frame.fraud)
    if scored == 0:
        with pytest.raises(AdvattackError, match="clearly fit another order"):
            run(frame, classifier=scorer, output="other")


@pytest.mark.parametrize("model_type", ["one-hot", "xgboost"])
def test_declared_values_filter_unknown_categories(run, make_frame, model_type):
    frame = make_frame(150).astype({"device": "category"})
    seen = frame[frame.device != "mac"].assign(device=lambda f: f.device.cat.remove_unused_categories())
    model = XGBClassifier(n_estimators=5, enable_categorical=True, n_jobs=1)
    if model_type == "one-hot":
        encoder = make_column_transformer((OneHotEncoder(), ["device"]), remainder=StandardScaler())
        model = make_pipeline(encoder, LogisticRegression())
    model.fit(seen.drop(columns="fraud"), seen.fraud)
    with pytest.raises(AdvattackError, match=r"dataset.columns.NAME.values"):
        run(frame, classifier=model)
    columns = {"device": {"values": ["linux", "NA"]}, "tier": {"values": [0.1]}}
    result = run(frame, *FAST, classifier=model, dataset={"columns": columns})
    assert sorted(result.evaluations().query("set == 'test'").row) == seen.index.tolist()
    assert result.summary["evade"]["evaded"] > 0.9
    assert f"{len(frame) - len(seen)} rows are left out" in result.summary["notes"][0]


@pytest.fixture
def graded(make_frame):
    frame = make_frame(240)
    return frame.assign(fraud=pd.qcut(frame.amount - 40 * frame.age, 3, ["low", "mid", "high"]).astype(str))


@pytest.mark.parametrize("encoded", [False, True])
def test_only_the_target_counts_among_three_classes(run, graded, tmp_path, encoded):
    codes = {"low": 1, "mid": 2, "high": 0} if encoded else {name: name for name in set(graded.fraud)}
    model = fit_linear_model(graded, graded.fraud.map(codes))
    result = run(graded, *FAST, "target=low", classifier=model)
    rows = export_attacks(result, tmp_path / "rows")
    assert set(rows.fraud) == {"mid", "high"} and set(model.predict(rows[NUMBERS])) == {codes["low"]}
    assert len(rows) > 0.9 * result.summary["caught"] > 100
    assert result.summary["clean_accuracy"]["classifier"] == model.score(
        graded[NUMBERS], graded.fraud.map(codes)
    )

    result = run(graded, *FAST, classifier=model, dataset={"positive": "mid"}, output="any")
    rows = export_attacks(result, tmp_path / "any rows")
    assert set(rows.fraud) == {"mid"} and set(model.predict(rows[NUMBERS])) == {codes["low"], codes["high"]}


def test_rows_may_show_only_some_of_a_models_classes(run, graded):
    model, rows = fit_linear_model(graded, graded.fraud), graded[graded.fraud != "mid"]
    result = run(rows, *FAST, "target=mid", classifier=model)
    assert result.manifest["table"]["classes"] == ["high", "low", "mid"]
    assert result.summary["evade"]["evaded"] > 0.9


@pytest.mark.parametrize("search", ["search=evade search.budget=30", "search=ctgan_smote search.ctgan=false"])
def test_default_models_learn_three_classes(run, graded, search):
    noisy = graded.assign(fraud=graded.fraud.where(graded.index % 5 > 0, graded.fraud[::-1].to_numpy()))
    result = run(noisy, *search.split())
    test = result.evaluations().query("set == 'test'")
    assert result.summary["clean_accuracy"]["xgboost"] == np.mean(test.predicted_xgboost == test.label) > 0.6
    assert result.summary["attacked_accuracy"]["xgboost"] < 0.6
    assert (
        "3 classes of fraud, attacked from every class to any other"
        in advattack.analyze(result.path).read_text()
    )


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ("target=top", "has only 'high', 'low', 'mid'"),
        ("target=low dataset.positive=low", "are both 'low'"),
        ("search.threshold=0.3", "for two classes"),
    ],
)
def test_invalid_criterion_is_rejected(run, graded, overrides, cause):
    with pytest.raises(AdvattackError, match=cause):
        run(graded, *overrides.split())
