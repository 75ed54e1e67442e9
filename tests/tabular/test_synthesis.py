import importlib.util
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from advattack import AdvattackError
from advattack.tabular import synthesis
from advattack.tabular.synthesis import EncodedRows

needs_ctgan = pytest.mark.skipif(not importlib.util.find_spec("ctgan"), reason="needs the ctgan extra")
SMALL = ("search=ctgan_smote", "search.epochs=2", "search.batch_size=20")


class MisclassifyingModel:
    """Predicts each row's label, except on the first `count` rows."""

    def __init__(self, frame, count):
        self.probabilities = pd.Series(frame.fraud.to_numpy() ^ (np.arange(len(frame)) < count), frame.amount)

    def predict_proba(self, rows):
        return rows.amount.map(self.probabilities).fillna(0.3).to_numpy()


@given(st.integers(2, 9), st.integers(2, 9), st.sampled_from([[], [0], [0, 1]]), st.integers(2, 41))
def test_smote_preserves_class_ranges_and_categories(negatives, positives, discrete, count):
    positive = np.arange(negatives + positives) >= negatives
    matrix = np.random.default_rng(count).integers(4, size=(len(positive), 2)) * 3.0 + 100 * positive[:, None]
    source = EncodedRows(matrix, positive)
    synthetic = synthesis.sample_smote(source, discrete, count, 5, seed=0)
    assert len(synthetic.matrix) == count and abs(2 * synthetic.labels.sum() - count) <= 1
    for label, rows in synthetic.group_by_class().items():
        known = source.group_by_class()[label]
        assert (rows >= known.min(axis=0)).all() and (rows <= known.max(axis=0)).all()
        assert all(np.isin(rows[:, column], known[:, column]).all() for column in discrete)
    balanced = synthesis.balance_classes(source, discrete, 5, seed=0)
    assert len(balanced.matrix) == len(matrix) and abs(2 * balanced.labels.sum() - len(matrix)) <= 1


def test_categorical_smote_mixes_nearest_neighbors():
    rng = np.random.default_rng(0)
    cluster = np.arange(200) % 4
    matrix = 10.0 * cluster[:, None] + rng.integers(3, size=(200, 10))  # clusters share no category
    synthetic = synthesis.sample_smote(
        EncodedRows(matrix, np.ones(200, int)), list(range(10)), 2000, 5, seed=0
    ).matrix
    assert (np.ptp(synthetic // 10, axis=1) == 0).all() and np.bincount(
        synthetic[:, 0].astype(int) // 10
    ).min() > 400
    assert len(np.unique(synthetic, axis=0)) > 1000


@needs_ctgan
def test_ctgan_is_reproducible_and_summary_matches_rows(run, make_frame):
    first, second = (run(make_frame(), *SMALL, seeds=seeds, output=f"{seeds}") for seeds in ([1], [0, 1]))
    for table, seed in (("rows", "_seed"), ("evaluations", "seed")):
        both = second.read(table)
        pd.testing.assert_frame_equal(first.read(table), both[both[seed] == 1].reset_index(drop=True))
    rows, summary = first.evaluations(), first.summary
    is_correct = (rows.p_xgboost > 0.5) == rows.label
    assert set(rows.groupby("set").size()) == {80}
    assert (
        summary["attacked_accuracy"]["xgboost"] == is_correct[rows.set.isin(["test", "ctgan_smote"])].mean()
    )
    assert set(summary["sets"]["resampled"]["alone"].values()) == {0}
    assert summary["sets"]["shuffled"]["invalid"] == 0 < summary["sets"]["ctgan"]["invalid"]
    assert rows.label[rows.set == "ctgan_smote"].mean() == 0.5


@needs_ctgan
@pytest.mark.parametrize("count", [0, 1, 5])
def test_few_boundary_rows(run, make_frame, count):
    frame = make_frame(60)
    summary = run(frame, *SMALL, classifier=MisclassifyingModel(frame, count)).summary
    assert summary["boundary_rows"] == count
    assert summary["attacked_seeds"] == (count == 5)
    expected = "fewer than 30 boundary rows" if count == 5 else f"it has {count} boundary rows"
    assert any(expected in note for note in summary["notes"])


def test_only_quick_preset_runs_without_ctgan(run, make_frame, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ctgan", None)
    with pytest.raises(AdvattackError, match=r"pip install '.\[ctgan\]'"):
        run(make_frame(), "search=ctgan_smote")
    assert not (tmp_path / "out").exists()
    summary = run(make_frame(), "search=ctgan_smote", "experiment=quick").summary
    assert summary["attacked_accuracy"] == summary["sets"]["smote"]["appended"]
    assert "CTGAN did not run" in summary["notes"][-1]
