"""Results that could mislead give a correct table or a clear message."""

import numpy as np
import pytest
from latent.result_builder import build_report_elements, create_random_runs, create_result, get_cells

from advattack.errors import AdvattackError
from advattack.reporting.render.html import render_report

RUNS, VERDICTS = create_random_runs(np.random.default_rng(1), seeds=3)


def select_seeds(*seeds):
    return [{key: value for key, value in table.items() if key[0] in seeds} for table in (RUNS, VERDICTS)]


def count_attacks(*seeds, letters="xcwdr"):
    return sum(letter in letters for letter in "".join(select_seeds(*seeds)[1].values()))


def test_unfinished_run_takes_its_whole_seed_out(tmp_path):
    report, elements = build_report_elements(create_result(tmp_path, RUNS | {(2, 1): RUNS[2, 1][:8]}))
    assert elements["table-01"].frame.loc[0, ["Total", "Queries"]].tolist() == [
        count_attacks(0, 1),
        2 * 3 * 12,
    ]
    assert "finished 8 of its 9 runs" in report.warnings[0]
    assert "the same 6 runs" in report.warnings[1]
    assert "Seconds" not in elements["searches"].header  # the time covers the unfinished run too


def test_missing_shard_makes_a_run_unfinished(tmp_path):
    store = create_result(tmp_path, RUNS)
    store.list_shards("evaluations")[0].unlink()
    assert build_report_elements(store)[1]["table-01"].frame["Total"][0] == count_attacks(1, 2)


def test_result_without_a_finished_run(tmp_path):
    empty = create_result(tmp_path / "empty", RUNS, search="mils")
    for shard in empty.list_shards("evaluations")[1::2]:
        shard.unlink()
    with pytest.raises(AdvattackError, match="no finished run"):
        build_report_elements(empty)
    report, elements = build_report_elements(empty, create_result(tmp_path / "ea", RUNS))
    assert elements["table-01"].frame["Search"].tolist() == ["ea f2"]
    assert "empty has finished 0 of its 9 runs" in report.warnings[0]


def test_unequal_seeds_are_cut_to_those_in_common(tmp_path):
    more, fewer = (
        create_result(tmp_path / "a", RUNS, VERDICTS),
        create_result(tmp_path / "b", *select_seeds(0, 1), search="mils"),
    )
    report, elements = build_report_elements(more, fewer)
    assert elements["searches"].frame["Misclassified"].tolist() == [count_attacks(0, 1)] * 2
    assert elements["searches"].frame["Distinct"].tolist() == [count_attacks(0, 1, letters="dr")] * 2
    assert elements["searches"].frame["Seconds"].tolist() == pytest.approx([8 * 2 / 3, 8])
    assert "ea f2 has 9" in report.warnings[0]


def test_distinct_is_withheld_when_earlier_seeds_are_left_out(tmp_path):
    more, later = (
        create_result(tmp_path / "a", RUNS, VERDICTS),
        create_result(tmp_path / "b", *select_seeds(1, 2), search="mils"),
    )
    report, elements = build_report_elements(more, later)
    assert [row[5] for row in get_cells(elements["searches"])] == [None, count_attacks(1, 2, letters="dr")]
    assert any("No distinct count over all seeds for ea f2" in warning for warning in report.warnings)
    assert elements["pairs-distinct"].frame["Tied"][0] == 6


@pytest.mark.parametrize(
    ("seeds", "overrides", "message"),
    [
        ((2,), {}, r"no finished \(seed, class\) run in common"),
        ((0, 1), {"victim": "other"}, "the classifier's weights differ"),
        ((0, 1), {"names": "xyz"}, "a class name differs"),
        ((0, 1), {"key": "other"}, "different validators"),
    ],
)
def test_results_that_are_not_comparable(tmp_path, seeds, overrides, message):
    first = create_result(tmp_path / "a", *select_seeds(0, 1))
    with pytest.raises(AdvattackError, match=message):
        build_report_elements(
            first, create_result(tmp_path / "b", *select_seeds(*seeds), search="mils", **overrides)
        )


def test_unequal_budgets_compare_rates_and_equal_prefixes(tmp_path):
    wrong = [0.1, 0.8, 0.1]
    short = create_result(
        tmp_path / "a", {(s, 0): [wrong] * 6 for s in (0, 1)}, {(s, 0): "r" * 6 for s in (0, 1)}
    )
    long = create_result(
        tmp_path / "b",
        {(s, 0): [wrong] * 12 for s in (0, 1)},
        {(s, 0): "r" * 12 for s in (0, 1)},
        search="mils",
    )
    report, elements = build_report_elements(short, long)
    assert "table-11" not in elements
    assert any("Compare rates, not counts" in warning for warning in report.warnings)
    assert [elements[f"pairs-{name}"].frame["Difference"][0] for name in ("attack-rate", "distinct")] == [
        0,
        0,
    ]
    assert "first 6 queries" in elements["pairs-distinct"].title


@pytest.mark.parametrize(
    "verdicts",
    [None, {key: "?" * len(letters) for key, letters in VERDICTS.items()}, select_seeds(0)[1]],
    ids=["no audit", "no validator", "partial audit"],
)
def test_without_a_whole_audit_no_count_is_confirmed(tmp_path, verdicts):
    report, elements = build_report_elements(create_result(tmp_path, RUNS, verdicts))
    assert "not audited" in report.headline
    assert "not audited" in report.warnings[0].lower()
    assert elements["funnel"].frame["Stage"].tolist() == ["Queries", "Misclassified"]
    assert report.data["runs"]["confirmed"].isna().all()
    assert "distinct-attacks" not in elements


def test_single_seed_has_no_intervals(tmp_path):
    stores = [create_result(tmp_path / kind, *select_seeds(0), search=kind) for kind in ("ea", "mils")]
    report, elements = build_report_elements(*stores)
    assert "single seed" in report.warnings[0]
    assert "±" not in str(elements["means"].rows)
    assert "Low" not in elements["pairs-attack-rate"].header
    assert "p" not in elements["table-11"].header


def test_one_run_without_attacks_and_without_a_summary(tmp_path):
    runs = {(0, 0): [[1, 0, 0]] * 4}
    stores = [
        create_result(tmp_path / kind, runs, {(0, 0): ""}, search=kind) for kind in ("ea", "mils", "random")
    ]
    (stores[1].path / "summary.json").unlink()
    report, elements = build_report_elements(*stores)
    assert report.headline.startswith("The classifier got 0 of the 4 images")
    assert not [name for name in elements if name.startswith(("pairs", "friedman"))]
    assert ">nan" not in render_report(report).lower()


def test_many_classes_are_cut_with_a_statement(tmp_path):
    runs, verdicts = create_random_runs(np.random.default_rng(0), seeds=1, classes=30, lead=0.8)
    report, elements = build_report_elements(
        create_result(tmp_path, runs, verdicts, names=["Total", "x", "x", *map(str, range(27))])
    )
    table = elements["table-01"]
    assert len(table.header) == 12 + 4
    assert "Of 30 classes, the 12" in table.note
    assert (
        table.frame["Total"][0]
        == len("".join(verdicts.values()))
        == report.data["confusion"]["above_0"].sum()
    )
    assert {"Total (0)", "x (1)", "x (2)"} <= set(report.data["confusion"]["predicted_class"])


def test_searches_are_named_by_what_differs(tmp_path):
    usual = {"search": "guided", "novelty": 1, "noise": 0.2}
    settings = [
        usual | {"noise": 0},
        usual,
        usual | {"novelty": 0},
        {"fitness": "f1"},
        {"search": "own"},
        {"search": "own"},
    ]
    stores = [
        create_result(tmp_path / f"n{n}", select_seeds(0)[0], **values) for n, values in enumerate(settings)
    ]
    assert build_report_elements(*stores)[1]["searches"].frame["Search"].tolist() == [
        "ea f1",
        "guided f2, noise=0",
        "guided f2",
        "guided f2, novelty=0",
        "own f2 (n4)",
        "own f2 (n5)",
    ]


def test_damaged_shard_is_named(tmp_path):
    store = create_result(tmp_path, RUNS)
    store.list_shards("evaluations")[3].write_bytes(b"PAR1")
    with pytest.raises(AdvattackError, match=r"label00001-step00000005\.parquet is damaged"):
        build_report_elements(store)
