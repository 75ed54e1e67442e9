import numpy as np
import pytest
from latent.result_builder import build_report_elements, create_random_runs, create_result

from advattack.errors import AdvattackError


def create_results(root, leads):
    return [
        create_result(
            root / name, *create_random_runs(np.random.default_rng(0), seeds=4, lead=lead), victim=name
        )
        for name, lead in leads.items()
    ]


def test_classifiers_under_one_search_are_ranked_from_the_fewest_failures(tmp_path):
    report, elements = build_report_elements(
        *create_results(tmp_path, {"weak": 0, "strong": 0.9, "middling": 0.3})
    )
    order = ["classifier (strong)", "classifier (middling)", "classifier (weak)"]
    assert list(elements["ranking"].frame["Classifier"]) == order
    assert list(elements["friedman-attack-rate"].frame["Classifier"]) == order
    assert elements["friedman-attack-rate"].frame["Mean"].is_monotonic_increasing
    best_and_worst = elements["pairs-attack-rate"].frame.iloc[1]
    assert (best_and_worst["Won"], best_and_worst["Difference"] < 0) == (12, True)
    assert "classifier (strong) fails least" in report.headline


def test_classifiers_that_fail_alike_are_not_told_apart(tmp_path):
    assert (
        "not significant"
        in build_report_elements(*create_results(tmp_path, {"a": 0.3, "b": 0.3}))[0].headline
    )


def test_runs_with_other_targets_are_not_compared(tmp_path):
    first, second = create_results(tmp_path, {"a": 0.3, "b": 0.3})
    second.manifest["target"] = 1
    with pytest.raises(AdvattackError, match="the target differs"):
        build_report_elements(first, second)
