"""Tests, effect sizes and intervals. `scores` has a row per block and a column per method; higher is better.

scipy.stats and scikit-posthocs take a second each to import, so only the functions that need them do.
"""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

ALPHA = 0.05
_MAX_EXACT_PAIRS = 13  # up to here, scipy tries every pattern of signs when differences tie


@dataclass(frozen=True)
class Interval:
    """A mean and its 95% interval. With one value there is no interval, and the ends are NaN."""

    mean: float
    low: float
    high: float

    def format(self, spec: str = ".4g") -> str:
        """For example "12.0% (10.5% to 13.5%)", or the mean alone."""
        ends = "" if np.isnan(self.low) else f" ({self.low:{spec}} to {self.high:{spec}})"
        return f"{self.mean:{spec}}{ends}"


@dataclass(frozen=True)
class Wilcoxon:
    statistic: float  # the smaller rank sum
    p: float  # two-sided; tied blocks are dropped
    rank_biserial: float  # the effect size: 1 if the first method wins every untied block, -1 if the second
    wins: int
    ties: int
    losses: int


@dataclass(frozen=True)
class Friedman:
    statistic: float  # chi-squared, corrected for ties
    p: float
    kendall_w: float  # the effect size: 1 if every block ranks the methods alike
    mean_ranks: pd.Series  # by method, best first; 1 is the best rank
    critical_difference: float  # Nemenyi's, at ALPHA


def compute_half_width(values: ArrayLike) -> np.ndarray:
    """Return half the 95% interval of the mean along the first axis, whose entries must be independent (seeds)."""
    values = np.asarray(values, dtype=float)
    if (count := len(values)) < 2:
        return np.full(values.shape[1:], np.nan)
    return np.asarray(stdtrit(count - 1, 1 - ALPHA / 2) * values.std(axis=0, ddof=1) / np.sqrt(count))


def compute_mean_interval(values: ArrayLike) -> Interval:
    """Return the mean of independent `values`, with its 95% Student's t interval."""
    mean, half = float(np.asarray(values, dtype=float).mean()), float(compute_half_width(values))
    return Interval(mean, mean - half, mean + half)


def compute_wilson_interval(count: float, total: int) -> Interval:
    """Return Wilson's 95% interval of `count / total`, which holds near 0 and 1 too."""
    fraction, correction = count / total, ndtri(1 - ALPHA / 2) ** 2 / total
    center, half = (
        fraction + correction / 2,
        np.sqrt(correction * fraction * (1 - fraction) + correction**2 / 4),
    )
    return Interval(
        float(fraction), *(float(np.clip((center + end) / (1 + correction), 0, 1)) for end in (-half, half))
    )


def compute_paired_interval(first: ArrayLike, second: ArrayLike) -> Interval:
    """Return the 95% interval of the mean of `first - second`, paired by position."""
    return compute_mean_interval(_compute_differences(first, second))


def run_wilcoxon(first: ArrayLike, second: ArrayLike) -> Wilcoxon:
    """Run the two-sided signed-rank test, paired by position."""
    from scipy import stats

    differences = _compute_differences(first, second)
    untied = differences[differences != 0]
    ties, wins = len(differences) - len(untied), int((untied > 0).sum())
    if not len(untied):
        return Wilcoxon(0, 1, 0, 0, ties, 0)
    ranks = stats.rankdata(np.abs(untied))
    signed = ranks * np.sign(untied)
    if 1 < len(untied) <= _MAX_EXACT_PAIRS and len(np.unique(ranks)) < len(ranks):
        # What stats.wilcoxon does here, but ranking once and not again for each of the sign patterns.
        p = stats.permutation_test((signed,), np.sum, permutation_type="samples", vectorized=True).pvalue
    else:
        p = stats.wilcoxon(untied).pvalue
    smaller_sum, effect = (ranks.sum() - abs(signed.sum())) / 2, signed.sum() / ranks.sum()
    return Wilcoxon(float(smaller_sum), float(p), float(effect), wins, ties, len(untied) - wins)


def run_friedman(scores: pd.DataFrame) -> Friedman:
    """Run Friedman's test. It needs three or more methods and two or more blocks, with no score missing."""
    from scipy import stats

    block_count, method_count = scores.shape
    ranks = scores.rank(axis=1, ascending=False).mean().sort_values(kind="stable")
    all_tied = (scores.max(axis=1) == scores.min(axis=1)).all()
    statistic, p = (0, 1) if all_tied else stats.friedmanchisquare(*scores.to_numpy(dtype=float).T)
    q = stats.studentized_range.ppf(1 - ALPHA, method_count, np.inf) / np.sqrt(2)
    critical = q * np.sqrt(method_count * (method_count + 1) / (6 * block_count))
    return Friedman(
        float(statistic),
        float(p),
        float(statistic / (block_count * (method_count - 1))),
        ranks,
        float(critical),
    )


def run_nemenyi(scores: pd.DataFrame) -> pd.DataFrame:
    """Return the post-hoc p-value of every pair of methods. The test itself corrects for their number."""
    import scikit_posthocs

    p = scikit_posthocs.posthoc_nemenyi_friedman(scores.to_numpy(dtype=float))
    return pd.DataFrame(p.to_numpy(), index=scores.columns, columns=scores.columns)


def adjust_holm(p_values: ArrayLike) -> np.ndarray:
    """Return `p_values` after Holm's step-down correction."""
    p = np.asarray(p_values, dtype=float)
    order = np.argsort(p)
    corrected = np.empty_like(p)
    scaled = p[order] * np.arange(len(p), 0, -1)
    corrected[order] = np.maximum.accumulate(scaled).clip(max=1)
    return corrected


def run_pairwise_wilcoxon(scores: pd.DataFrame, against: str | None = None) -> pd.DataFrame:
    """Return first, second, Wilcoxon's fields and p_holm for each pair of methods, or each with `against`."""
    pairs = [pair for pair in combinations(scores.columns, 2) if against is None or against in pair]
    rows = pd.DataFrame(
        {"first": a, "second": b, **vars(run_wilcoxon(scores[a], scores[b]))} for a, b in pairs
    )
    return rows.assign(p_holm=adjust_holm(rows["p"]))


def _compute_differences(first: ArrayLike, second: ArrayLike) -> np.ndarray:
    first_values, second_values = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    differences: np.ndarray = first_values - second_values
    return differences.round(12)  # 0.3 - 0.2 and 0.2 - 0.1 must tie
