"""The paired tests behind `compare`'s verdicts."""

import dataclasses
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from advattack.reporting.statistics import ALPHA, Interval, compute_wilson_interval

Verdict = Literal["worse", "slightly worse", "no clear change", "slightly better", "better"]
# Only one end of an interval can say "worse", so the search's and the clean test's together err at ALPHA.
_UPPER_QUANTILE = 1 - ALPHA / 2


@dataclass(frozen=True)
class Difference:
    """The mean failures per case of two models on the same cases, with 95% intervals."""

    cases: int
    old: Interval
    new: Interval
    change: Interval  # new minus old
    p: float  # two-sided, against no change at all
    tolerated: tuple[float, float]  # the changes that retraining with another seed might bring
    detects_improvement: bool = True  # False where the measurement favors the new model

    @property
    def verdict(self) -> Verdict:
        if self.change.low > 0:
            return "worse" if self.change.low > self.tolerated[1] else "slightly worse"
        if self.change.high < 0 and self.detects_improvement:
            return "better" if self.change.high < self.tolerated[0] else "slightly better"
        return "no clear change"


def compare_proportions(old: np.ndarray, new: np.ndarray, tolerance: float) -> Difference:
    """Test a difference in failure rates.

    Args:
        old: (N,) whether the old model fails each case, or the fraction of its attempts that fail.
        new: (N,) the same for the new model.
        tolerance: The tolerated relative increase in the odds of a failure.
    """
    old, new = np.asarray(old, float), np.asarray(new, float)
    # Bonett and Price's interval: one pseudo-observation in each direction preserves coverage when few cases differ.
    changes = np.append(new - old, [1, -1])
    center, error = changes.mean(), changes.std() / np.sqrt(len(changes))
    half_width, rate = ndtri(_UPPER_QUANTILE) * error, old.mean()
    low, high = (
        rate * odds / (1 - rate + rate * odds) - rate for odds in (1 / (1 + tolerance), 1 + tolerance)
    )
    change = Interval(
        float(new.mean() - rate), float(max(-1, center - half_width)), float(min(1, center + half_width))
    )
    p = float(2 * stdtr(np.inf, -abs(center) / error))
    return Difference(
        len(old),
        compute_wilson_interval(old.sum(), len(old)),
        compute_wilson_interval(new.sum(), len(new)),
        change,
        p,
        (float(low), float(high)),
    )


def compare_agreement(disagrees: np.ndarray, tolerance: float) -> Difference:
    """Test predictions against those of the old model, which stand in for labels.

    Args:
        disagrees: (N,) whether the new model predicts another class than the old.
        tolerance: The tolerated odds of a disagreement. The old model's odds are 0, so no ratio applies.
    """
    difference = compare_proportions(np.zeros(len(disagrees)), disagrees, tolerance)
    return dataclasses.replace(difference, tolerated=(0.0, tolerance / (1 + tolerance)))


def compare_counts(old: np.ndarray, new: np.ndarray, classes: np.ndarray, tolerance: float) -> Difference:
    """Test a difference in the mean number of failures that a search finds.

    Args:
        old: (N,) the old model's count in each search.
        new: (N,) the same for the new model.
        classes: (N,) the class of each search.
        tolerance: The tolerated relative increase in the mean count.
    """
    old, new = np.asarray(old, float), np.asarray(new, float)
    # The Poisson variance is a lower bound, because the counts of a few runs may agree by chance.
    change, p = _compute_stratified_mean(new - old, classes, (old + new).mean())
    before, after = (_compute_stratified_mean(counts, classes, counts.mean())[0] for counts in (old, new))
    before, after = (
        Interval(each.mean, float(np.maximum(each.low, 0)), each.high) for each in (before, after)
    )
    tolerated = (-before.mean * tolerance / (1 + tolerance), before.mean * tolerance)
    return Difference(len(old), before, after, change, p, tolerated)


def _compute_stratified_mean(
    values: np.ndarray, classes: np.ndarray, min_variance: float
) -> tuple[Interval, float]:
    """Return Student's interval and p-value, from the variance within classes if each has several seeds.

    Otherwise a weakness in one class would widen the interval as fast as it moved the mean.
    """
    _, group, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    if sizes.min() < 2:
        group, sizes = np.zeros_like(group), np.array([len(values)])
    mean, degrees_of_freedom = float(values.mean()), len(values) - len(sizes)
    if not degrees_of_freedom:
        return Interval(mean, np.nan, np.nan), np.nan
    residuals = values - (np.bincount(group, values) / sizes)[group]
    error = np.sqrt(max((residuals**2).sum() / degrees_of_freedom, min_variance) / len(values))
    half_width = float(stdtrit(degrees_of_freedom, _UPPER_QUANTILE) * error)
    p = float(2 * stdtr(degrees_of_freedom, -abs(mean) / error)) if error else 1
    return Interval(mean, mean - half_width, mean + half_width), p
