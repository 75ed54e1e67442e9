"""Confidence intervals for the mean of a bounded quantity, such as an image's accuracy or minimum strength."""

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from advattack.reporting.statistics import ALPHA


def compute_mean_intervals(
    values: pd.DataFrame, keys: pd.Series, max_value: float = 1
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """Return the mean and its 95% interval, for each column and each subset of the rows.

    This is Gaffke's bound: a quantile of the Bayesian bootstrap, after one extreme observation is added. A beta
    distribution with the same moments stands in for the bootstrap. For values of 0 and 1 it equals the
    Clopper-Pearson interval, and it stays valid for few, skewed or constant values.

    Args:
        values: A row for each independent image, within 0..`max_value`.
        keys: The subset of each row, such as its class.
        max_value: The end of the values' range.

    Returns:
        The means, the lower ends and the upper ends, each with a row for each key.
    """
    fractions = values.astype(float) / max_value
    sums, square_sums = fractions.groupby(keys).sum(), np.square(fractions).groupby(keys).sum()
    counts = fractions.groupby(keys).count()

    def compute_quantiles(extreme: int, level: float) -> pd.DataFrame:
        mean = (sums + extreme) / (counts + 1)
        variance = ((square_sums + extreme) / (counts + 1) - mean**2) / (counts + 2)
        concentration = mean * (1 - mean) / variance.clip(lower=1e-15) - 1
        quantiles = betaincinv(mean * concentration, (1 - mean) * concentration, level)
        return quantiles.where(variance > 1e-15, mean)  # every value is at that extreme

    return (
        max_value * sums / counts,
        max_value * compute_quantiles(0, ALPHA / 2),
        max_value * compute_quantiles(1, 1 - ALPHA / 2),
    )
