"""The paper's operators, each applied to a whole population at once."""

from typing import Literal

import numpy as np

MutationMode = Literal["replace", "add"]


def select_by_tournament(
    fitness: np.ndarray, winners: int, size: int, rng: np.random.Generator
) -> np.ndarray:
    """Return (winners,) indices, each of the fittest of `size` individuals drawn with replacement."""
    entrants = rng.integers(len(fitness), size=(winners, size))
    return np.asarray(entrants[np.arange(winners), fitness[entrants].argmax(1)])


def apply_two_point_crossover(
    parents: np.ndarray, probability: float, rng: np.random.Generator
) -> np.ndarray:
    """Parents 0 and 1, 2 and 3, and so on mate. With `probability`, they swap the genes between two cuts."""
    count, genes = parents.shape
    cuts = (rng.random((2, (count + 1) // 2)) * [[genes + 1], [genes]]).astype(int)
    cuts[1] += cuts[1] >= cuts[0]  # two different cut points
    crossed = rng.random(cuts.shape[1]) < probability
    positions = np.arange(genes)
    swapped = ((positions < cuts[0, :, None]) != (positions < cuts[1, :, None])) & crossed[:, None]
    child = np.arange(count)
    mates, takes_mate_gene = parents[(child ^ 1) % count], swapped[child // 2]
    return np.where(takes_mate_gene, mates, parents)


def sample_gaussian_mutation(
    shape: tuple[int, ...], probability: float, mode: MutationMode, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `(keep_mask, noise)` of `shape`, to be applied as `latents * keep_mask + noise`.

    With `probability`, a gene is replaced by a sample of N(0,1), or has it added, depending on `mode`.
    """
    mutated = rng.random(shape, np.float32) < probability
    noise = np.zeros(shape, np.float32)
    noise[mutated] = rng.standard_normal(np.count_nonzero(mutated), np.float32)
    return (~mutated | (mode == "add")).astype(np.float32), noise
