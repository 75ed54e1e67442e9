"""Estimates without a query whether an image keeps its class, is realistic and is novel."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advattack.latent.searches.base import SearchProblem, draw_latents
from advattack.validation.distances import concatenate_batches

MARGINS = (-8.0, 15.0)  # log odds are clipped to this range
MAX_NOVELTY = 2.0  # in radii; novelty is clipped to this
MAX_COORDINATES = 1024  # of a point, which bounds the time and memory of distances
INITIAL_BATCH_SIZE = 8  # images previewed at once, until their size is known
MAX_VALUES_IN_MEMORY = 2**22
SPACING_SAMPLES = 1000  # as many as a class of a usual test set, which sets the audit's radius
NEIGHBOR_COUNT = 12  # with one neighbor, a search would cluster around the generator's outliers
# A larger latent std gives rarer styles from a robust generator, and high-contrast artifacts from a fragile one.
# Artifacts show as an increase in the images' distance from their mean.
MAX_LATENT_STD = 2.5
ADDED_CONTRAST = (0.3, 0.5)  # relative increases at which the std is MAX_LATENT_STD, and 1
CONTRAST_SAMPLES = 128


def compute_label_margins(probabilities: np.ndarray, label: int) -> np.ndarray:
    """Return the (N,) log odds of `label`, clipped to MARGINS."""
    others = np.delete(probabilities, label, 1).sum(1)
    return np.asarray(np.log((probabilities[:, label] + 1e-12) / (others + 1e-12)).clip(*MARGINS))


def compute_relative_distances(points: Tensor, others: Tensor) -> Tensor:
    """Return (N, M) squared distances from `points` to `others`, up to a constant per row."""
    return torch.addmm(others.square().sum(1), points, others.T, alpha=-2)


def compute_knn_distances(points: np.ndarray, others: np.ndarray, count: int = 1) -> np.ndarray:
    """Return (N, count) distances from each point to its nearest `others`, in ascending order."""
    relative = compute_relative_distances(torch.from_numpy(points), torch.from_numpy(others))
    smallest = (
        relative.amin(1, keepdim=True)
        if count == 1
        else relative.topk(min(count, len(others)), largest=False).values
    )
    return np.asarray(np.sqrt((smallest.numpy() + np.square(points).sum(1, keepdims=True)).clip(0)))


class NoveltyEstimator:
    """Maps images to points, in units of the radius at which two attacks are distinct.

    The generator's unsearched samples replace real images as the baseline, so no dataset is needed.
    """

    def __init__(self, task: SearchProblem, samples: int) -> None:
        self.task, self.radius, self.batch_size = task, 1.0, INITIAL_BATCH_SIZE
        points, margins, _ = self.measure_images(draw_latents(task.rng, samples, task.latent_dim))
        subset = points[:SPACING_SAMPLES]
        self.radius = task.radius or max(
            float(np.median(compute_knn_distances(subset, subset, 2)[:, 1])), 1e-3
        )
        # The samples that the guide classifies correctly, or the better half if those are fewer.
        is_baseline = margins >= min(0, np.median(margins))
        self.baseline = points[is_baseline] / self.radius
        to_others = compute_knn_distances(self.baseline, self.baseline, 1 + NEIGHBOR_COUNT)[:, 1:].mean(1)
        self.outlier_scale = max(float(np.percentile(to_others, 99)), 1.0)

    def measure_images(self, latents: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Render (N, latent_dim) `latents` and measure their images.

        Returns:
            The (N, D) points; the guide's (N,) log odds for the label, or the maximum without a guide; and its (N,)
            log odds against the target, which are NaN unless `task.guide_leads`.
        """
        rows = concatenate_batches(self._measure_batches(latents), len(latents)).numpy()
        return rows[:, 2:].copy(), rows[:, 0].copy(), rows[:, 1].copy()

    def _measure_batches(self, latents: np.ndarray) -> Iterator[Tensor]:
        while len(latents):
            images, guide_probabilities = self.task.preview(latents[: self.batch_size])
            latents, self.batch_size = latents[len(images) :], max(1, MAX_VALUES_IN_MEMORY // images[0].size)
            pooled = F.avg_pool2d(torch.from_numpy(images), 2).flatten(1)
            unguided = np.full(len(images), MARGINS[1], np.float32)
            margins = (
                unguided
                if guide_probabilities is None
                else compute_label_margins(guide_probabilities, self.task.label)
            )
            target_margins = np.full(len(images), np.nan, np.float32)
            if self.task.guide_leads and guide_probabilities is not None:
                target_margins = self.task.criterion.compute_margins(
                    guide_probabilities, self.task.label
                ).astype(np.float32)
            points = _reduce_dimensions(pooled).numpy() / self.radius
            yield torch.from_numpy(np.column_stack([margins, target_margins, points]))

    def estimate_latent_std(self) -> float:
        """Return the largest latent standard deviation at which the generator produces no artifacts."""
        latents = draw_latents(self.task.rng, CONTRAST_SAMPLES, self.task.latent_dim)
        center, wide = self.baseline.mean(0), self.measure_images(MAX_LATENT_STD * latents)[0]
        baseline_distance, wide_distance = (
            np.median(np.linalg.norm(p - center, axis=1)) for p in (self.baseline, wide)
        )
        return float(
            np.interp(wide_distance / (baseline_distance + 1e-9) - 1, ADDED_CONTRAST, (MAX_LATENT_STD, 1))
        )

    def compute_outlier_scores(self, points: np.ndarray) -> np.ndarray:
        """Return the (N,) mean distance to the nearest baseline images, scaled so that 1% of those exceed 1."""
        return np.asarray(
            compute_knn_distances(points, self.baseline, NEIGHBOR_COUNT).mean(1) / self.outlier_scale
        )

    @staticmethod
    def compute_novelty(points: np.ndarray, attacks: np.ndarray) -> np.ndarray:
        """Return the (N,) distance to the nearest attack. Above 1, an image is distinct from all `attacks`."""
        if not len(attacks):
            return np.full(len(points), MAX_NOVELTY, np.float32)
        return compute_knn_distances(points, attacks)[:, 0].clip(max=MAX_NOVELTY)


def _reduce_dimensions(points: Tensor) -> Tensor:
    """Sum coordinates with fixed random signs down to MAX_COORDINATES, roughly preserving distances."""
    length = points.shape[1]
    if length <= MAX_COORDINATES:
        return points
    signs = torch.randn(length, generator=torch.Generator().manual_seed(0)).sign()
    return F.pad(points * signs, (0, -length % MAX_COORDINATES)).unflatten(1, (-1, MAX_COORDINATES)).sum(1)
