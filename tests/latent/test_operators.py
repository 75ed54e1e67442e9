import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from advattack.latent.fitness import F1, F2
from advattack.latent.searches.operators import (
    apply_two_point_crossover,
    sample_gaussian_mutation,
    select_by_tournament,
)


@pytest.mark.parametrize(
    ("probabilities", "label", "f1", "f2"),
    [
        ([1.0, 0.0, 0.0], 0, 0.0, 0.0),
        ([0.0, 1.0, 0.0], 0, 0.0, 1.0),
        ([0.0, 0.5, 0.5], 0, 0.5, 2.0),
        ([0.7, 0.2, 0.1], 0, 0.3, 0.8),
        ([0.7, 0.2, 0.1], 2, 0.3, 1.4),
        ([0.4, 0.6], 0, 0.4, 1.4),
    ],
)
def test_fitness_on_worked_examples(probabilities, label, f1, f2):
    arguments = np.array([probabilities]), np.array([label])
    assert F1()(*arguments) == pytest.approx([f1])
    assert F2()(*arguments) == pytest.approx([f2])


def test_tournament_picks_each_rank_as_often_as_theory_says():
    fitness = np.array([3.0, 0.0, 4.0, 1.0, 2.0])
    counts = np.bincount(select_by_tournament(fitness, 50_000, 3, np.random.default_rng(0)))
    expected = ((fitness + 1) ** 3 - fitness**3) / 5**3 * 50_000
    assert stats.chisquare(counts, expected).pvalue > 0.001


@given(st.integers(2, 9), st.integers(1, 12), st.integers(0, 1000))
def test_crossover_swaps_one_stretch_between_mates(count, genes, seed):
    parents = np.repeat(np.arange(count)[:, None], genes, 1)
    children = apply_two_point_crossover(parents, 1.0, np.random.default_rng(seed))
    for first in range(0, count - 1, 2):
        swapped = np.flatnonzero(children[first] != first)
        assert len(swapped) == swapped[-1] - swapped[0] + 1
        assert (children[first] + children[first + 1] == 2 * first + 1).all()


def test_crossover_probability_is_for_each_mating_and_cuts_are_uniform():
    parents = np.tile([[0], [1]], (20_000, 4))
    children = apply_two_point_crossover(parents, 0.75, np.random.default_rng(0))[::2]
    crossed = children.any(1)
    assert crossed.mean() == pytest.approx(0.75, abs=0.01)
    stretches = np.unique(children[crossed], axis=0, return_counts=True)[1]
    assert len(stretches) == 10
    assert stats.chisquare(stretches).pvalue > 0.001


@pytest.mark.parametrize(("mode", "centre"), [("replace", 0), ("add", 5)])
def test_mutation_draws_a_standard_normal_for_a_fraction_of_genes(mode, centre):
    keep_mask, noise = sample_gaussian_mutation((1000, 100), 0.1, mode, np.random.default_rng(0))
    genes = 5 * keep_mask + noise
    assert (genes != 5).mean() == pytest.approx(0.1, abs=0.004)
    assert stats.kstest(genes[genes != 5] - centre, "norm").pvalue > 0.001
