"""What one class's attacks are compared with: pixels for digits, and DINOv2 features for other images."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from advattack.validation.distances import UNIT, compute_nearest_distances, to_pixel_units, to_points
from advattack.validation.embeddings import Embedder, quantize_features
from advattack.validation.probe import Probe


@dataclass(frozen=True)
class ClassReference:
    """Distances in pixel space, with no realism test."""

    radius: float  # attacks further apart than this are distinct
    mode_radius: float

    def compute_points(self, pixels: np.ndarray | Tensor) -> Tensor:
        """Map uint8 (N, C, H, W) `pixels` to int16 (N, D) points, as `validation.distances` takes them."""
        return to_points(pixels)

    def is_confirmed(self, points: Tensor) -> np.ndarray:
        """Return a boolean (N,) mask: the final verdict on images that passed the other validators."""
        return np.ones(len(points), bool)

    def is_realistic(self, points: Tensor) -> np.ndarray | None:
        """Return a boolean (N,) mask, or None if there are no real images to compare with."""
        return None


@dataclass(frozen=True)
class PixelClassReference(ClassReference):
    """An image is realistic if it lies within `max_distance` of a training image."""

    training_points: Tensor
    max_distance: float

    def is_realistic(self, points: Tensor) -> np.ndarray:
        distances = to_pixel_units(
            compute_nearest_distances(points.to(self.training_points.device), self.training_points)
        )
        return np.asarray(distances <= self.max_distance)


@dataclass(frozen=True)
class FeatureClassReference(ClassReference):
    """Distances in DINOv2 feature space. The probe tests the class and the realism."""

    probe: Probe
    embedder: Embedder
    label: int

    def compute_points(self, pixels: np.ndarray | Tensor) -> Tensor:
        return quantize_features(self.embedder(pixels))

    def is_confirmed(self, points: Tensor) -> np.ndarray:
        return self.probe.is_confirmed(points.cpu() / UNIT, self.label)

    def is_realistic(self, points: Tensor) -> np.ndarray:
        return self.probe.is_realistic(points.cpu() / UNIT)
