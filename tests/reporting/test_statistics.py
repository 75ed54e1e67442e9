"""The statistics against published worked examples."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from advattack.reporting import statistics

# Hollander and Wolfe, "Nonparametric Statistical Methods" (1973), p. 140: times to round first base.
ROUNDING_TIMES = pd.DataFrame(
    np.reshape(
        [
            *(5.40, 5.50, 5.55, 5.85, 5.70, 5.75, 5.20, 5.60, 5.50, 5.55, 5.50, 5.40, 5.90, 5.85, 5.70),
            *(5.45, 5.55, 5.60, 5.40, 5.40, 5.35, 5.45, 5.50, 5.35, 5.25, 5.15, 5.00, 5.85, 5.80, 5.70),
            *(5.25, 5.20, 5.10, 5.65, 5.55, 5.45, 5.60, 5.35, 5.45, 5.05, 5.00, 4.95, 5.50, 5.50, 5.40),
            *(5.45, 5.55, 5.50, 5.55, 5.55, 5.35, 5.45, 5.50, 5.55, 5.50, 5.45, 5.25, 5.65, 5.60, 5.40),
            *(5.70, 5.65, 5.55, 6.30, 6.30, 6.25),
        ],
        (22, 3),
    ),
    columns=["round out", "narrow angle", "wide angle"],
)
# The same book, p. 29: a depression scale at the first and second visit.
FIRST_VISIT = [1.83, 0.50, 1.62, 2.48, 1.68, 1.88, 1.55, 3.06, 1.30]
SECOND_VISIT = [0.878, 0.647, 0.598, 2.05, 1.06, 1.29, 1.06, 3.14, 1.29]
# Student, "The Probable Error of a Mean" (1908): extra hours of sleep under two drugs.
DRUG_1 = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
DRUG_2 = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]


def test_friedman_with_ties():
    result = statistics.run_friedman(-ROUNDING_TIMES)
    assert (round(result.statistic, 3), round(result.p, 6)) == (11.143, 0.003805)
    assert (22 * result.mean_ranks).round(6).to_dict() == {
        "wide angle": 32,
        "narrow angle": 47,
        "round out": 53,
    }
    assert result.mean_ranks.index[0] == "wide angle"
    assert result.kendall_w == pytest.approx(11.143 / 44, abs=1e-4)


def test_nemenyi_separates_the_pairs_beyond_the_critical_difference():
    result, p = statistics.run_friedman(-ROUNDING_TIMES), statistics.run_nemenyi(-ROUNDING_TIMES)
    for first, second in [(a, b) for a in p for b in p]:
        beyond = abs(result.mean_ranks[first] - result.mean_ranks[second]) > result.critical_difference
        assert (p.loc[first, second] < 0.05) == beyond == ({first, second} == {"round out", "wide angle"})


def test_critical_difference():
    # Demsar, "Statistical Comparisons of Classifiers over Multiple Data Sets" (2006): 4 classifiers, 14 sets.
    scores = pd.DataFrame(np.random.default_rng(0).random((14, 4)))
    assert round(statistics.run_friedman(scores).critical_difference, 2) == 1.25


def test_wilcoxon():
    result = statistics.run_wilcoxon(FIRST_VISIT, SECOND_VISIT)
    assert (result.statistic, round(result.p / 2, 5)) == (5, 0.01953)  # rank sums 40 and 5
    assert (result.wins, result.ties, result.losses, result.rank_biserial) == (7, 0, 2, 35 / 45)


def test_paired_interval():
    interval = statistics.compute_paired_interval(DRUG_2, DRUG_1)
    assert (interval.mean, interval.low, interval.high) == pytest.approx((1.58, 0.7001142, 2.4598858))
    assert interval.format(".2f") == "1.58 (0.70 to 2.46)"


def test_one_value_has_no_interval():
    assert statistics.compute_mean_interval([0.5]).format(".0%") == "50%"


def test_holm():
    assert statistics.adjust_holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])


def test_identical_methods_do_not_differ():
    scores = pd.DataFrame(np.ones((5, 3)), columns=list("abc"))
    assert statistics.run_friedman(scores).p == 1
    assert statistics.run_pairwise_wilcoxon(scores)["p_holm"].tolist() == [1, 1, 1]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=1, max_size=6))
def test_wilcoxon_is_symmetric(pairs):
    first, second = zip(*pairs, strict=True)
    forward, backward = statistics.run_wilcoxon(first, second), statistics.run_wilcoxon(second, first)
    assert 0 < forward.p == pytest.approx(backward.p)
    assert (forward.rank_biserial, forward.wins) == (-backward.rank_biserial, backward.losses)


@given(st.lists(st.sampled_from([-3, -2, -1, 1, 2, 3]), min_size=2, max_size=6))
def test_wilcoxon_with_ties_matches_scipy(differences):
    ours, theirs = statistics.run_wilcoxon(differences, 0), stats.wilcoxon(differences)
    assert (ours.statistic, ours.p) == pytest.approx((theirs.statistic, theirs.pvalue))
