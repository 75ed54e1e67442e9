"""The guided search's acquisition function, and the surrogate's predictions that it is based on."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from advattack.latent.searches.base import SearchProblem, SearchState
from advattack.latent.searches.novelty import MARGINS, compute_relative_distances
from advattack.latent.searches.surrogate import Surrogate

COMPONENTS = 32  # principal components; they explain most of the distance between two images of a class
HISTORY_SIZE = 3000  # candidates that the surrogate trains on; older ones have a stale novelty
EARLY_UPDATES, LATER_UPDATES = 18, 6  # per round, before and after the history is full
# The typical value and range of each scalar measure, which normalize the surrogate's targets.
CENTERS, RANGES = (0, 0, 1, 1), (5, 5, 0.3, 0.3)
# Each constraint is a logistic curve, steeper for a more certain measure.
VICTIM_MARGIN = -0.5  # slightly past the decision boundary, because the margin is a prediction
OUTLIER_STEEPNESS = 20
MEASURED_NOVELTY_STEEPNESS = 30
PREDICTED_NOVELTY_STEEPNESS = 8
MIN_PREDICTED_NOVELTY, MIN_PREDICTED_GAP = 1.2, 1.1  # in radii: over 1, to allow for the network's error


class Measures(NamedTuple):
    """Properties of N latents, as (N,) arrays or tensors; `projection` is (N, components)."""

    victim: Any  # the classifier's margin, negative where the criterion is met
    guide: Any  # the guide's log odds for the class
    outlier_score: Any
    novelty: Any  # the distance to the nearest attack so far
    projection: Any  # the image's leading principal components

    @classmethod
    def from_columns(cls, columns: Tensor) -> "Measures":
        return cls._make([*columns[:, : len(RANGES)].unbind(1), columns[:, len(RANGES) :]])


class AcquisitionModel:
    """Scores latents with a surrogate network that is trained during the run.

    Args:
        baseline: (N, D) points of unsearched images, whose principal components define `Measures.projection`.
        guide_margin: The minimum log odds that the guide should give the class.
        max_outlier_score: The maximum outlier score of a realistic image.
    """

    def __init__(
        self, task: SearchProblem, baseline: np.ndarray, guide_margin: float, max_outlier_score: float
    ) -> None:
        self.guide_margin, self.max_outlier_score = guide_margin, max_outlier_score
        self.center = torch.from_numpy(baseline).mean(0)
        axes = torch.linalg.svd(torch.from_numpy(baseline) - self.center, full_matrices=False).Vh
        self.components = axes[:COMPONENTS].T
        component_count = self.components.shape[1]
        self.centers, self.ranges = torch.tensor(
            [[*CENTERS, *[0] * component_count], [*RANGES, *[1] * component_count]]
        )
        self.network = Surrogate(task.latent_dim, len(self.ranges), task.rng, None)
        self.set_labels_only(task.labels_only)
        self.latents = np.zeros((0, task.latent_dim), np.float32)
        self.measured = np.zeros((0, len(self.ranges)), np.float32)

    def set_labels_only(self, labels_only: bool) -> None:
        """Choose whether only the sign of the `victim` measure is informative, or its value too."""
        self.labels_only = labels_only
        self.network.binary_scale = RANGES[0] if labels_only else None

    def improve_children(
        self, children: np.ndarray, parents: np.ndarray, offspring_count: int, ascent_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Select the best of each `offspring_count` consecutive children, and improve it by gradient ascent.

        Returns:
            The (N,) indices of the selected children, and their (N, D) latents after `ascent_steps` steps.
            The objective rewards distance from `parents`, if there are any.
        """
        parent_projections = self._predict_measures(parents).projection if len(parents) else None

        def compute_log_probability(outputs: Tensor) -> Tensor:
            expected = Measures.from_columns(outputs * self.ranges + self.centers)
            return self._score_validity(expected) + (
                0 if parent_projections is None else self._score_novelty(expected, parent_projections)
            )

        with torch.no_grad():
            log_probabilities = compute_log_probability(self.network(torch.from_numpy(children))).view(
                -1, offspring_count
            )
        best = np.arange(0, len(children), offspring_count) + log_probabilities.argmax(1).numpy()
        return best, self.network.ascend_gradient(children[best], compute_log_probability, ascent_steps)

    def build_measures(
        self,
        latents: np.ndarray,
        points: np.ndarray,
        guide: np.ndarray,
        outlier_score: np.ndarray,
        novelty: np.ndarray,
    ) -> Measures:
        """Combine the measurements of the latents' images with the predicted classifier margin."""
        projection = (torch.from_numpy(points) - self.center) @ self.components
        return Measures(
            self._predict_measures(latents).victim.numpy(), guide, outlier_score, novelty, projection.numpy()
        )

    def score_candidates(self, measures: Measures) -> np.ndarray:
        """Return (N,) scores; the highest are queried."""
        tensors = Measures._make(map(torch.from_numpy, measures))
        return (
            self._score_validity(tensors) + logsigmoid(MEASURED_NOVELTY_STEEPNESS * (tensors.novelty - 1))
        ).numpy()

    def select_near_misses(self, count: int) -> np.ndarray:
        """Return the `count` highest-scoring latents in the history."""
        measured = Measures.from_columns(torch.from_numpy(self.measured))
        scores = self._score_validity(measured).nan_to_num(-torch.inf)
        if self.labels_only:  # a label carries no margin, so use the predicted one
            scores = self._score_validity(
                measured._replace(victim=self._predict_measures(self.latents).victim)
            )
        return np.asarray(self.latents[scores.topk(count).indices.numpy()])

    def update_surrogate(self, latents: np.ndarray, measures: Measures) -> None:
        """Extend the history and train on it. `measures.victim` is NaN for latents that were not queried."""
        rows = np.column_stack(measures._replace(victim=measures.victim.clip(*MARGINS)))
        self.latents = np.concatenate([self.latents, latents])[-HISTORY_SIZE:]
        self.measured = np.concatenate([self.measured, rows], dtype=np.float32)[-HISTORY_SIZE:]
        targets = ((torch.from_numpy(self.measured) - self.centers) / self.ranges).numpy()
        updates = EARLY_UPDATES if len(self.latents) < HISTORY_SIZE else LATER_UPDATES
        self.network.fit(self.latents, targets, updates)

    def get_state(self) -> SearchState:
        return {"latents": self.latents, "measured": self.measured, "network": self.network.get_state()}

    def set_state(self, state: SearchState) -> None:
        self.latents, self.measured = state["latents"], state["measured"]
        self.network.set_state(state["network"])

    @torch.no_grad()
    def _predict_measures(self, latents: np.ndarray) -> Measures:
        return Measures.from_columns(self.network(torch.from_numpy(latents)) * self.ranges + self.centers)

    def _score_validity(self, measures: Measures) -> Tensor:
        """Approximate the log probability that an image meets the criterion, keeps its class and is realistic."""
        return (
            logsigmoid(VICTIM_MARGIN - measures.victim)
            + logsigmoid(measures.guide - self.guide_margin)
            + logsigmoid(OUTLIER_STEEPNESS * (self.max_outlier_score - measures.outlier_score))
        )

    @staticmethod
    def _score_novelty(expected: Measures, parent_projections: Tensor) -> Tensor:
        """Approximate the log probability that an image is distinct from earlier attacks.

        The gap between projections reflects the latest attacks at once, whereas predicted novelty lags.
        """
        gap = (
            expected.projection
            - parent_projections[
                compute_relative_distances(expected.projection.detach(), parent_projections).argmin(1)
            ]
        ).norm(dim=1)
        return logsigmoid(PREDICTED_NOVELTY_STEEPNESS * (gap - MIN_PREDICTED_GAP)) + logsigmoid(
            PREDICTED_NOVELTY_STEEPNESS * (expected.novelty - MIN_PREDICTED_NOVELTY)
        )
