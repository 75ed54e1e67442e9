"""`search=adaptive`: learns which perturbations hurt a model, from the queries of a whole work unit."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from pydantic import model_validator

from advattack.latent.searches.base import SearchOptions
from advattack.natural.margin_model import MarginModel
from advattack.settings import settings

SAMPLE_COUNT = 24  # draws from the posterior, each of which proposes its worst corner
CLIMB_COUNT = 2  # steps from the best of those to a neighbouring corner
# A query aims this fraction of the typical drop below the best margin so far. Aiming at a distant failure would
# reward only uncertainty, and so search at random.
TARGET_IMPROVEMENT = 0.2


@settings
class Adaptive(SearchOptions):
    kind = "adaptive"
    family: ClassVar[str] = "natural"
    uses_fitness = reads_probabilities = False

    @model_validator(mode="after")
    def _reject_population(self) -> Self:
        default = SearchOptions()
        if (self.population, self.generations) != (default.population, default.generations):
            raise ValueError(f"{self.kind} has no population or generations. Set search.budget")
        return self


@dataclass(frozen=True)
class AdaptiveSearch:
    """A `BatchSearch` that queries the corners that `model` rates best."""

    model: MarginModel
    rng: np.random.Generator

    def ask(self, sample_indices: np.ndarray) -> np.ndarray:
        return propose_corners(self.model, sample_indices, self.rng)

    def tell(
        self,
        sample_indices: np.ndarray,
        candidates: np.ndarray,
        margins: np.ndarray,
        probabilities: np.ndarray,
    ) -> None:
        self.model.tell(sample_indices, candidates, margins)


def propose_corners(model: MarginModel, indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return (N, D): for each image in `indices`, the unqueried corner that is likeliest to lower its margin."""
    posterior, one_sided = model.get_posterior(indices), model.ranges.one_sided
    target_margins = (model.get_min_margins(indices) - TARGET_IMPROVEMENT * posterior.typical_drops).clip(0)

    def select_best(corners: np.ndarray) -> np.ndarray:
        scores = np.where(
            posterior.is_observed(corners), -np.inf, posterior.compute_z_scores(corners, target_margins)
        )
        return corners[np.arange(len(indices)), scores.argmax(1)]

    attributions, ends = posterior.sample_attributions(rng, SAMPLE_COUNT)
    # The worst position is as often inside its range as at an end.
    ends[..., model.ranges.is_position] = rng.uniform(-1, 1, ends[..., model.ranges.is_position].shape)
    is_harmless = one_sided & (attributions < 0)
    best = select_best(np.where(is_harmless, 0, ends))
    flips_one_or_none = np.eye(best.shape[1] + 1, best.shape[1], dtype=bool)
    for _ in range(CLIMB_COUNT):
        opposite = np.where(one_sided, 1 - best, -best)
        neighbors = np.where(flips_one_or_none, np.expand_dims(opposite, 1), np.expand_dims(best, 1))
        best = select_best(neighbors)
    # With few perturbations the corners run out, and a failure may still lie between them.
    interior = rng.uniform(np.where(one_sided, 0, -1), 1, best.shape).astype(np.float32)
    return np.where(posterior.is_observed(best[:, None]), interior, best)
