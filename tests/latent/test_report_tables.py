"""The tables against counts worked out on paper, and against plain Python on random results."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from latent.result_builder import build_report_elements, create_random_runs, create_result, get_cells

from advattack.latent.report.figures import compute_growth
from advattack.latent.report.run_comparison import load_comparison

A, B = [0.98, 0.01, 0.01], [0.01, 0.98, 0.01]
EA = {
    # Correct with gaps 0.05 and 0.35; mistaken for b at 0.95 and 0.55, and for c at 0.4.
    (0, 0): [A, [0.5, 0.45, 0.05], [0.03, 0.95, 0.02], [0.6, 0.25, 0.15], [0.4, 0.55, 0.05], [0.3, 0.3, 0.4]],
    # Correct with a gap of exactly 0.5; mistaken for b at 0.95 again and at exactly 0.5, and for c at 0.75.
    (1, 0): [A, [0.75, 0.25, 0], [0.03, 0.95, 0.02], [0.25, 0.5, 0.25], [0.2, 0.05, 0.75], A],
    # Class b is never mistaken; one gap of 0.15.
    (0, 1): [B, B, B, B, B, [0.4, 0.55, 0.05]],
    (1, 1): [B] * 6,
}
VERDICTS = {(0, 0): "rdx", (1, 0): "wcr", (0, 1): "", (1, 1): ""}
MILS = {key: [[A, B][key[1]]] * 6 for key in EA} | {(1, 0): [A] * 4 + [B, B], (0, 1): [B] * 5 + [A]}


@pytest.fixture(scope="module")
def ea(tmp_path_factory):
    control = {"queries": 10, "misclassified": 1, "confirmed": 1, "distinct": 1, "realistic": 0}
    return create_result(tmp_path_factory.mktemp("ea"), EA, VERDICTS, control=control)


@pytest.fixture(scope="module")
def elements(ea):
    return build_report_elements(ea)[1]


def test_attacks_by_class(elements):
    assert elements["table-01"].header == ["Search", "a", "b", "Total", "Queries", "Rate"]
    assert get_cells(elements["table-01"]) == [["ea f2", 6, 0, 6, 24, 0.25]]


def test_low_margin_table_counts_correct_queries_strictly_below_delta(elements):
    assert [row[1:] for row in get_cells(elements["table-02"])] == [
        ["< 0.5", 2, 1, 3],
        ["< 0.4", 2, 1, 3],
        ["< 0.3", 1, 1, 2],
        ["< 0.2", 1, 1, 2],
        ["< 0.1", 1, 0, 1],
    ]


def test_confusion_counts_attacks_strictly_above_each_threshold(elements):
    assert elements["table-03"].header == ["Search", "Probability", "b", "c", "Total"]
    expected = [[4, 2, 6], [3, 1, 4], [2, 1, 3], [2, 1, 3], [2, 0, 2], [2, 0, 2]]
    assert [row[2:] for row in get_cells(elements["table-03"])] == expected
    assert get_cells(elements["confusion-0"]) == get_cells(elements["table-03"])


def test_class_without_attacks_says_so(elements):
    assert elements["confusion-1"].frame["Total"].tolist() == [0] * 6
    assert not elements["table-05"].images
    assert "No query of this class" in elements["table-05"].note


def test_strip_shows_the_most_confident_images_once_each(elements):
    images = elements["table-04"].images
    assert [image.pixels[0, 0, 0] for image in images] == [95, 75, 55, 50, 40]
    assert images[1].metadata == {"true": "a", "predicted": "c", "p": "0.75", "audit": "realistic"}
    assert images[-1].metadata["audit"] == "rejected"


def test_cifar10_table_numbers_and_strips_follow_the_paper(tmp_path):
    elements = build_report_elements(create_result(tmp_path, EA, VERDICTS, dataset="cifar10"))[1]
    assert {name for name in elements if name.startswith("table-")} == {
        f"table-{n:02d}" for n in range(6, 11)
    }
    assert [image.metadata["predicted"] for image in elements["table-09"].images[:2]] == ["b", "c"]


def test_gallery_holds_only_distinct_attacks(elements):
    assert [image.pixels[0, 0, 0] for image in elements["gallery"].images] == [95, 55, 75]


def test_stage_table_stands_beside_the_control(ea):
    report, elements = build_report_elements(ea)
    assert elements["funnel"].frame["ea f2"].tolist() == [24, 6, 5, 3, 2]
    assert elements["funnel"].frame["Control fraction"].tolist() == [1, 0.1, 0.1, 0.1, 0]
    assert "compare fractions" in elements["funnel"].note
    assert report.headline == (
        "The classifier got 6 of the 24 images from ea f2 wrong (25.0%, against 10.0% with random sampling); "
        "independent validators confirm 5 of those (83.3%), which come to 3 distinct attacks, 2 of them realistic."
    )
    assert get_cells(elements["searches"]) == [["ea f2", 24, 6, 0.25, 5, 3, 2, 8, 0.25, "cpu"]]
    assert get_cells(elements["classes"]) == [["a", "ea f2", 12, 6, 5, 3, 2], ["b", "ea f2", 12, 0, 0, 0, 0]]
    assert report.data["runs"]["distinct_in_run"].tolist() == [2, 0, 2, 0]
    assert get_cells(elements["mistakes"]) == [["a", "b", 4, 4 / 12, 2], ["a", "c", 2, 2 / 12, 1]]


def test_random_result_replaces_the_small_control(ea, tmp_path):
    verdicts = {(0, 0): "", (1, 0): "rx", (0, 1): "d", (1, 1): ""}
    report, elements = build_report_elements(create_result(tmp_path, MILS, verdicts, search="random"), ea)
    assert elements["funnel"].frame["random"].tolist() == [24, 3, 2, 2, 1]
    assert report.headline.endswith("2 of them realistic (random sampling found 1).")


def test_ea_over_mils_divides_by_the_ea_and_not_by_zero(ea, tmp_path):
    table = build_report_elements(ea, create_result(tmp_path, MILS, search="mils"))[1]["table-11"]
    assert [row[:4] for row in get_cells(table)] == [
        ["a", 6, 2, 4 / 6],
        ["b", 0, 1, None],
        ["Total", 6, 3, 0.5],
    ]


def test_fitness_and_growth_curves(ea):
    (search,) = load_comparison([ea]).searches
    run = search.runs[0, 0]
    assert run.mean_fitness == pytest.approx([(0.02 + 0.5 + 0.05 + 0.4) / 4, (0.45 + 0.6) / 2])
    assert run.best_fitness == pytest.approx([0.5, 0.6])
    queries, (counts,) = compute_growth(search, "distinct", in_run=False)
    # Two classes in step: seed 0 finds attacks with its 3rd and 5th queries, and seed 1 with its 5th.
    assert [queries[counts >= count][0] for count in (1, 2, 3)] == [6, 10, 22]
    assert (queries[-1], counts[-1]) == (24, 3)


def test_papers_rates_stand_beside_a_run_of_all_its_classes(tmp_path):
    runs, _ = create_random_runs(np.random.default_rng(0), classes=10)
    rate = np.mean([rows.argmax(axis=1) != label for (_, label), rows in runs.items()])
    settings = {"dataset": "mnist", "names": list("0123456789")}
    elements = build_report_elements(create_result(tmp_path / "all", runs, **settings))[1]
    assert get_cells(elements["published"])[0][1:3] == [0.35, pytest.approx(rate)]
    assert "400 generations, unlike those here" in elements["published"].note
    assert "class 3" in elements["table-03"].title
    assert (
        "published"
        not in build_report_elements(create_result(tmp_path / "one", {(0, 3): runs[0, 3]}, **settings))[1]
    )


@settings(max_examples=8)
@given(st.integers(0, 999), st.integers(1, 3), st.integers(2, 5), st.sampled_from([0, 0.3, 2]))
def test_counts_match_a_plain_loop(tmp_path_factory, seed, seeds, classes, lead):
    runs, verdicts = create_random_runs(np.random.default_rng(seed), seeds, classes, lead=lead)
    store = create_result(tmp_path_factory.mktemp("random"), runs, verdicts, names=list("abcde")[:classes])
    report, elements = build_report_elements(store)
    confident, close = Counter(), Counter()
    for (_, label), rows in runs.items():
        for row in map(list, rows):
            predicted, (second, first) = row.index(max(row)), sorted(row)[-2:]
            confident[label, predicted] += predicted != label and first > 0.7
            close[label] += predicted == label and first - second < 0.3
    pairs = report.data["confusion"]
    assert +Counter(pairs.set_index(["label", "predicted"])["above_0.7"].to_dict()) == +confident
    assert get_cells(elements["table-02"])[2][2:-1] == [close[label] for label in range(classes)]
    letters = "".join(verdicts.values())
    expected = [sum(letter in stage for letter in letters) for stage in ("xcwdr", "cwdr", "dr", "r")]
    assert elements["funnel"].frame["ea f2"].tolist()[1:] == expected
