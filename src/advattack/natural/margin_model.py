"""Predicts how far perturbations lower each image's margin, from the queries of one work unit.

N is the number of images, Q of their observations, D of perturbations and F of features. A *drop* is the clean
margin minus the perturbed one.
"""

from dataclasses import dataclass

import numpy as np

from advattack.perturbations.ranges import PerturbationRanges

# How much a perturbation's whole range tends to move a classifier, where that is far from the default of 1.
PRIOR_SCALES = {"blur": 2.5, "noise": 2.0} | dict.fromkeys(
    ("gamma", "shade_x", "shade_y", "vignette", "warmth", "tint"), 0.4
)
# Standard deviations, as fractions of an image's typical drop at a corner of the ranges.
SHARED_STD = 0.08  # of a perturbation's effect on every image
IMAGE_STD = 0.07  # of its further effect on one image
INTERACTION_STD = 0.17  # of what perturbations do together, beyond the sum of their effects
NOISE_STD = 0.04  # of what no smooth function explains
SQUARED_LENGTH_SCALE = 12  # of the interaction kernel, in scaled normalized magnitudes
MAX_OBSERVATIONS = 64  # for each image, which bounds the cost of a query


class MarginModel:
    """A Gaussian process for each image, around a linear model that the images share.

    A perturbation has one feature for its size and, unless it is one-sided, another for its direction.

    Args:
        clean_margins: (N,), of every image of the work unit.
        ranges: The perturbations.
    """

    def __init__(self, clean_margins: np.ndarray, ranges: PerturbationRanges) -> None:
        self.clean_margins, self.ranges = clean_margins.astype(np.float32), ranges
        self.prior_scale = np.array([PRIOR_SCALES.get(name, 1) for name in ranges.names], np.float32)
        positive_margins = self.clean_margins.clip(0)
        # A larger margin drops further.
        self.drop_scale = (positive_margins + positive_margins.mean() + 1e-6) / (
            2 * positive_margins.mean() + 1e-6
        )
        image_count, feature_count = len(clean_margins), len(ranges.names) + int((~ranges.one_sided).sum())
        # An empty slot holds the clean image, which adds no information.
        self.points = np.zeros((image_count, MAX_OBSERVATIONS, len(ranges.names)), np.float32)
        self.drops = np.zeros((image_count, MAX_OBSERVATIONS), np.float32)
        self.observation_counts = np.zeros(image_count, int)
        self.precision = np.tile(
            np.eye(MAX_OBSERVATIONS, dtype=np.float32) / NOISE_STD**2, (image_count, 1, 1)
        )
        self.gram = np.zeros((image_count, feature_count, feature_count), np.float32)
        self.moments = np.zeros((image_count, feature_count), np.float32)

    def compute_features(self, points: np.ndarray) -> np.ndarray:
        """Map (..., D) normalized magnitudes to (..., F) features."""
        scaled = points * self.prior_scale
        return np.concatenate([np.abs(scaled), scaled[..., ~self.ranges.one_sided]], -1)

    def compute_interaction_kernel(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the (N, A, B) covariance of (N, A, D) and (N, B, D) points, given that a clean image has no drop."""
        second_similarity = self.compute_clean_similarity(second)[..., None, :]
        similarity = self.compute_clean_similarity(first)[..., None] * second_similarity
        inner_products = (first * (2 / SQUARED_LENGTH_SCALE * self.prior_scale**2)) @ second.mT
        return INTERACTION_STD**2 * similarity * np.expm1(inner_products)

    def compute_clean_similarity(self, points: np.ndarray) -> np.ndarray:
        """Return the RBF kernel between (..., D) points and the origin."""
        return np.exp(np.square(points) @ (-(self.prior_scale**2) / SQUARED_LENGTH_SCALE))

    def get_min_margins(self, indices: np.ndarray) -> np.ndarray:
        """Return the lowest margin so far of each image in `indices`."""
        max_drops = self.drop_scale * self.drops.max(1)
        return (self.clean_margins - max_drops).take(indices)

    def tell(self, indices: np.ndarray, points: np.ndarray, margins: np.ndarray) -> None:
        """Add one observation for each of the distinct `indices`. A full image loses its smallest drop."""
        counts = self.observation_counts[indices]
        slots = np.where(counts < MAX_OBSERVATIONS, counts, self.drops[indices].argmin(1))
        self.points[indices, slots] = points
        self.drops[indices, slots] = (self.clean_margins[indices] - margins) / self.drop_scale[indices]
        self.observation_counts[indices] += 1
        self._fit_images(indices)

    def tell_shared(self, indices: np.ndarray, points: np.ndarray, margins: np.ndarray) -> None:
        """As `tell`, for queries that were chosen for other samples. They fill at most half of the slots."""
        if (has_room := self.observation_counts[indices] < MAX_OBSERVATIONS // 2).any():
            self.tell(indices[has_room], points[has_room], margins[has_room])

    def replace_observations(self, indices: np.ndarray, points: np.ndarray, drops: np.ndarray) -> None:
        """Fit the images in `indices` to (N, Q, D) `points` and (N, Q) `drops` alone. Q must never decrease."""
        count = min(points.shape[1], MAX_OBSERVATIONS)
        self.points[indices, :count] = points[:, -count:]
        drop_scale = self.drop_scale[indices, None]
        self.drops[indices, :count] = drops[:, -count:] / drop_scale
        self.observation_counts[indices] = count
        self._fit_images(indices)

    def get_posterior(self, indices: np.ndarray) -> "Posterior":
        """Return the posterior of the images in `indices`, given the observations of all images."""
        squared_scale = self.prior_scale**2
        # A priori every perturbation lowers the margin, in either direction.
        prior_mean = np.pad(self.prior_scale / squared_scale.sum(), (0, int((~self.ranges.one_sided).sum())))
        extent = np.square(np.abs(self.points) @ (squared_scale / squared_scale.sum())).sum()
        typical_drop = (
            float(np.sqrt(np.square(self.drops).sum() / extent)) if extent and self.drops.any() else 1.0
        )
        shared_precision = self.gram.sum(0) + np.eye(len(prior_mean)) / SHARED_STD**2
        shared_moments = self.moments.sum(0) / typical_drop + prior_mean / SHARED_STD**2
        shared_weights = np.linalg.solve(shared_precision, shared_moments).astype(np.float32)

        slots = self._get_used_slots(indices)
        points, precision = self.points[indices, slots], self.precision[indices, slots, slots]
        features = self.compute_features(points)
        dual_weights = (
            precision @ (self.drops[indices, slots] / typical_drop - features @ shared_weights)[..., None]
        )
        weights = shared_weights + IMAGE_STD**2 * (features.mT @ dual_weights)[..., 0]
        typical_drops = typical_drop * self.drop_scale[indices]
        return Posterior(
            self,
            self.clean_margins[indices],
            typical_drops,
            points,
            features,
            precision,
            dual_weights,
            weights,
        )

    def _fit_images(self, indices: np.ndarray) -> None:
        slots = self._get_used_slots(indices)
        points = self.points[indices, slots]
        features = self.compute_features(points)
        covariance = self.compute_interaction_kernel(points, points) + IMAGE_STD**2 * features @ features.mT
        precision = np.linalg.inv(covariance + NOISE_STD**2 * np.eye(slots.stop, dtype=np.float32))
        self.precision[indices, slots, slots] = precision
        weighted_features = features.mT @ precision
        self.gram[indices] = weighted_features @ features
        self.moments[indices] = (weighted_features @ self.drops[indices, slots, None])[..., 0]

    def _get_used_slots(self, indices: np.ndarray) -> slice:
        return slice(0, int(self.observation_counts[indices].max().clip(1, MAX_OBSERVATIONS)))


@dataclass(frozen=True)
class Posterior:
    """The model's belief about N images."""

    model: MarginModel
    clean_margins: np.ndarray  # (N,)
    typical_drops: np.ndarray  # (N,), at a corner of the ranges
    points: np.ndarray  # (N, Q, D)
    features: np.ndarray  # (N, Q, F)
    precision: np.ndarray  # (N, Q, Q)
    dual_weights: np.ndarray  # (N, Q, 1): the shared model's residuals, times the precision
    weights: np.ndarray  # (N, F)

    def compute_z_scores(self, candidates: np.ndarray, margins: np.ndarray | float) -> np.ndarray:
        """Return (N, C): by how many standard deviations (N, C, D) `candidates` should go below `margins`."""
        features = self.model.compute_features(candidates)
        interaction = self.model.compute_interaction_kernel(candidates, self.points)
        weights = self.weights[..., None]
        expected_drops = (features @ weights + interaction @ self.dual_weights)[..., 0]
        covariance = interaction + IMAGE_STD**2 * features @ self.features.mT
        prior_variance = IMAGE_STD**2 * np.square(features).sum(2)
        prior_variance += INTERACTION_STD**2 * (1 - self.model.compute_clean_similarity(candidates) ** 2)
        variance = (prior_variance - ((covariance @ self.precision) * covariance).sum(2)).clip(
            0
        ) + NOISE_STD**2
        required_drops = (self.clean_margins - margins) / self.typical_drops
        return (expected_drops - required_drops.reshape(-1, 1)) / np.sqrt(variance)

    def is_observed(self, candidates: np.ndarray) -> np.ndarray:
        """Return a boolean (N, C) mask of the (N, C, D) `candidates` that were queried before."""
        squared_norms = np.square(candidates).sum(2)[..., None] + np.square(self.points).sum(2)[:, None]
        return (squared_norms - 2 * candidates @ self.points.mT < 1e-4).any(2)

    def compute_attributions(self, points: np.ndarray) -> np.ndarray:
        """Return (N, D): the expected contribution of each perturbation of (N, D) `points` to the drop."""
        contributions, dimension_count = self.model.compute_features(points) * self.weights, points.shape[1]
        contributions[:, np.flatnonzero(~self.model.ranges.one_sided)] += contributions[:, dimension_count:]
        return contributions[:, :dimension_count]

    def sample_attributions(self, rng: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Draw each perturbation's contribution at the worse end of its range. The first draw is the mean.

        Returns:
            The contributions and those ends, -1 or 1, each (N, count, D).
        """
        prior_scale, one_sided = self.model.prior_scale, self.model.ranges.one_sided
        variance = IMAGE_STD**2 - IMAGE_STD**4 * ((self.precision @ self.features) * self.features).sum(1)
        temperatures = np.linspace(0, 1, count, dtype=np.float32)[:, None]
        noise = temperatures * rng.standard_normal((len(variance), count, variance.shape[1]), np.float32)
        weights = self.weights[:, None] + np.sqrt(variance.clip(0))[:, None] * noise
        size_weights = weights[..., : len(prior_scale)]
        slopes = np.zeros_like(size_weights)
        slopes[..., ~one_sided] = weights[..., len(prior_scale) :]
        return prior_scale * (size_weights + np.abs(slopes)), np.where(
            slopes < 0, np.float32(-1), np.float32(1)
        )
