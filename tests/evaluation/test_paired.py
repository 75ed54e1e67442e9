import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit

from advattack.evaluation.comparison.adapter import Adapter
from advattack.evaluation.comparison.config import CompareOptions
from advattack.evaluation.paired import compare_counts, compare_proportions

SIMULATION_COUNT = 400


def simulate_equivalent_models(rng, cases, rate, seed_std):
    """Two models that find the same cases hard. Their log odds of failing vary by `seed_std` between seeds."""
    hardness = rng.normal(rate, 2, cases)
    return [rng.random(cases) < expit(hardness + rng.normal(0, seed_std)) for _ in range(2)]


@pytest.mark.parametrize("cases", [5, 30, 500, 20_000])
def test_false_alarm_rate_is_within_alpha(cases):
    rng, alarms = np.random.default_rng(cases), 0
    for _ in range(SIMULATION_COUNT):
        clean = compare_proportions(
            *simulate_equivalent_models(rng, cases, -3, 0.03), CompareOptions().clean_tolerance
        )
        search = compare_proportions(
            *simulate_equivalent_models(rng, cases, 0, 0.1), Adapter.default_tolerance
        )
        alarms += "worse" in (clean.verdict, search.verdict)
    assert alarms / SIMULATION_COUNT <= 0.05


def test_zero_tolerance_distinguishes_equivalent_models():
    rng = np.random.default_rng(0)
    verdicts = [
        compare_proportions(*simulate_equivalent_models(rng, 20_000, 0, 0.1), 0).verdict for _ in range(100)
    ]
    assert verdicts.count("worse") > 20


@pytest.mark.parametrize(("seeds", "classes"), [(1, 2), (1, 10), (2, 2), (5, 10)])
def test_false_alarm_rate_of_counts_with_zero_tolerance(seeds, classes):
    rng, labels, alarms = np.random.default_rng(seeds), np.tile(np.arange(classes), seeds), 0
    for _ in range(SIMULATION_COUNT):
        class_means = rng.lognormal(3, 1, classes)[labels]
        old, new = rng.poisson(class_means * rng.gamma(4, 1 / 4, (2, len(labels))))
        alarms += compare_counts(old, new, labels, 0).verdict == "worse"
    assert alarms / SIMULATION_COUNT <= 0.04


def test_single_class_regression_is_detected():
    rng, labels = np.random.default_rng(0), np.tile(np.arange(10), 2)
    old, new = rng.poisson(20, 20), rng.poisson(np.where(labels == 3, 200, 20))
    assert compare_counts(old, new, labels, 0.5).verdict == "worse"
    assert compare_counts(new, old, labels, 0.5).verdict == "better"


def test_intervals_agree_with_scipy():
    rng = np.random.default_rng(0)
    old, new = rng.random((2, 200)) < [[0.3], [0.5]]
    wilson = stats.binomtest(int(old.sum()), 200).proportion_ci(method="wilson")
    actual = compare_proportions(old, new, 0).old
    assert (actual.low, actual.high) == pytest.approx(wilson)
    old, new = rng.integers(0, 100, (2, 12))
    test, actual = stats.ttest_rel(new, old), compare_counts(old, new, np.arange(12), 0)
    assert (actual.change.low, actual.change.high, actual.p) == pytest.approx(
        (*test.confidence_interval(), test.pvalue)
    )


def test_single_run_gives_no_verdict():
    assert compare_counts([0], [500], [3], 0).verdict == "no clear change"


@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=60))
def test_swapping_the_models_mirrors_the_interval(pairs):
    old, new = np.array(pairs).T
    forward, reverse = compare_proportions(old, new, 0.1), compare_proportions(new, old, 0.1)
    assert forward.change.low == pytest.approx(-reverse.change.high)
    assert (forward.p < 0.05) == (forward.verdict != "no clear change")
    assert compare_proportions(old, old, 0).verdict == "no clear change"
