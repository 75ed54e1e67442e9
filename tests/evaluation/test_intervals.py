import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

from advattack.evaluation.intervals import compute_mean_intervals

REPETITION_COUNT = 2000
# Samplers of values in 0..4, with their means.
DISTRIBUTIONS = {
    "rare failure": (lambda rng, shape: 4.0 * (rng.random(shape) > 0.02), 3.92),
    "coin": (lambda rng, shape: 4.0 * (rng.random(shape) > 0.5), 2),
    "skewed": (lambda rng, shape: 4 * rng.beta(0.5, 6, shape), 4 / 13),
    "zero or narrow": (lambda rng, shape: rng.uniform(1, 1.2, shape) * (rng.random(shape) > 0.1), 0.99),
    "uniform": (lambda rng, shape: rng.uniform(0, 4, shape), 2),
}


@pytest.mark.parametrize("image_count", [3, 20, 200])
@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_intervals_cover_the_true_mean(name, image_count):
    sample, true_mean = DISTRIBUTIONS[name]
    values = pd.DataFrame(sample(np.random.default_rng(0), REPETITION_COUNT * image_count))
    _, low, high = compute_mean_intervals(values, pd.Series(values.index // image_count), 4)
    assert ((low <= true_mean) & (true_mean <= high))[0].mean() >= 0.93
    if image_count == 200:  # and it is not much wider than the normal interval
        assert (high - low)[0].median() < 1.35 * 2 * 1.96 * values[0].std() / np.sqrt(image_count)


@pytest.mark.parametrize("success_count", [0, 1, 7, 20])
def test_binary_values_get_the_clopper_pearson_interval(success_count):
    values = pd.DataFrame(np.arange(20) < success_count)
    _, low, high = compute_mean_intervals(values, pd.Series(0, values.index))
    assert (low.iat[0, 0], high.iat[0, 0]) == pytest.approx(
        tuple(binomtest(success_count, 20).proportion_ci())
    )
