import pandas as pd
import pytest

import advattack
from advattack import AdvattackError
from advattack.tabular import runner
from advattack.tabular.layout import get_finished_seeds

FAST = ("search.budget=40", "search.retrain=false")


def test_run_resumes_extends_and_restores_shards(run, make_frame):
    frame = make_frame(150)
    result = run(frame, *FAST, seeds=[1], shared=True)
    assert get_finished_seeds(result) == {1} and not result.summary
    expected_mtime = result.list_shards("evaluations")[0].stat().st_mtime_ns
    rows = run(frame, *FAST, seeds=2).read("rows")
    assert (
        result.list_shards("evaluations")[1].stat().st_mtime_ns == expected_mtime
        and result.summary["seeds"] == 2
    )
    result.list_shards("rows")[1].unlink()
    assert get_finished_seeds(result) == {0}
    pd.testing.assert_frame_equal(run(frame, *FAST, seeds=2).read("rows"), rows)
    with pytest.raises(AdvattackError, match="table_sha256"):
        run(make_frame(150, seed=1), *FAST)


def test_rows_depend_on_neither_workers_nor_the_file_format(make_frame, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_MIN_PARALLEL_ROWS", 0)
    make_frame(150).to_csv(tmp_path / "t.csv", index=False)
    make_frame(150).to_parquet(tmp_path / "t.parquet")
    one, two = (
        advattack.run(
            *FAST,
            dataset={"kind": "table", "path": tmp_path / name, "label": "fraud"},
            seeds=2,
            workers=workers,
            output=tmp_path / str(workers),
        )
        for name, workers in (("t.csv", 1), ("t.parquet", 2))
    )
    for table in ("evaluations", "rows"):
        pd.testing.assert_frame_equal(one.read(table), two.read(table))


@pytest.mark.parametrize(
    ("columns", "dataset", "cause"),
    [
        ({"fraud": 0}, {}, "one class only, 0"),
        ({"fraud": [1] * 3 + [0] * 57}, {}, "Only 3 rows have fraud = 1"),
        ({}, {"label": "fruad"}, "Did you mean fraud"),
        ({}, {"mutable": ["amont"]}, "Did you mean amount"),
        ({"id": range(60)}, {"mutable": ["id"]}, "left out as an identifier"),
        ({}, {"negatives_where": {"age": 3}}, "No negative row has age = 3"),
    ],
)
def test_invalid_table_creates_no_output_directory(run, make_frame, tmp_path, columns, dataset, cause):
    with pytest.raises(AdvattackError, match=cause):
        run(make_frame(60).assign(**columns), dataset=dataset)
    assert not (tmp_path / "out").exists()


def test_similar_categories_are_reported(run, make_frame):
    frame = make_frame(60)
    frame.loc[3, "device"] = "Mac."
    assert "count as different: 'Mac.', 'mac' in device" in run(frame, *FAST).summary["notes"][0]


def test_month0_preset_leaks_and_raises_accuracy(data_directory, tmp_path):
    overrides = ("dataset=baf", "search.ctgan=false", "dataset.per_class=1000", "workers=1")
    plain = advattack.run(*overrides, output=tmp_path / "plain").summary
    biased = advattack.run(*overrides, "experiment=month0", output=tmp_path / "month0").summary
    assert (list(plain["leaks"]), list(biased["leaks"])) == ([], ["month"])
    assert 0.74 < plain["clean_accuracy"]["random_forest"] < 0.84
    assert biased["clean_accuracy"]["random_forest"] > 0.89


@pytest.mark.parametrize("dataset", ["baf", "adult"])
def test_evade_on_real_tables(data_directory, tmp_path, dataset):
    overrides = (
        f"dataset={dataset}",
        "search=evade",
        "experiment=quick",
        "search.retrain=false",
        "workers=1",
    )
    summary = advattack.run(*overrides, "search.budget=100", output=tmp_path / "out").summary
    attack, control = summary["evade"], summary["random"]
    assert (
        attack["evaded"] > max(0.4, 1.2 * control["evaded"]) and attack["invalid"] == control["invalid"] == 0
    )
