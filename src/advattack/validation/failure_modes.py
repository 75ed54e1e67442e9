"""Failure modes: clusters of similar attacks that have the same true and predicted class."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from advattack.validation.distances import (
    BATCH_ROWS,
    compute_squared_distances,
    select_distinct,
    to_pixel_units,
)

MAX_PAIRED_IMAGES = 1000  # images whose pairs set the radius


def compute_mode_radius(points: Tensor, percentile: float = 50) -> float:
    """Return a percentile of the pairwise distances within a class. Closer attacks count as similar."""
    points = points[:MAX_PAIRED_IMAGES]
    first, second = torch.triu_indices(len(points), len(points), 1)
    return float(
        np.percentile(to_pixel_units(compute_squared_distances(points, points)[first, second]), percentile)
    )


def format_mode_name(class_names: Sequence[str], label: int, predicted: int, mode_index: int) -> str:
    return f"{class_names[label]} as {class_names[predicted]} #{mode_index + 1}"


def _split_indices(mask: np.ndarray) -> list[np.ndarray]:
    """Return the indices where `mask` is true, in batches of at most BATCH_ROWS."""
    indices = np.flatnonzero(mask)
    return [indices[start : start + BATCH_ROWS] for start in range(0, len(indices), BATCH_ROWS)]


class FailureModes:
    """One class's failure modes. An attack joins the nearest prototype within `radius`, or becomes one.

    Assignment never depends on later attacks, so a mode keeps its index and members when a run is extended.
    """

    def __init__(self, radius: float) -> None:
        self.radius = radius
        self.prototypes: dict[int, Tensor] = {}  # points, by predicted class

    def assign_modes(self, points: Tensor, predicted: np.ndarray) -> np.ndarray:
        """Return (N,) mode indices, counted from 0 within each predicted class. Adds new prototypes."""
        mode_indices = np.zeros(len(points), np.int32)
        for predicted_class in np.unique(predicted):
            for batch in _split_indices(predicted == predicted_class):
                mode_indices[batch] = self._assign_batch(
                    points[torch.from_numpy(batch)], int(predicted_class)
                )
        return mode_indices

    def find_modes(self, points: Tensor, predicted: np.ndarray) -> np.ndarray:
        """Like `assign_modes`, but return -1 where no prototype is within the radius, and add none."""
        mode_indices = np.full(len(points), -1, np.int32)
        for predicted_class, prototypes in self.prototypes.items():
            for batch in _split_indices(predicted == predicted_class):
                minimum, mode_index = compute_squared_distances(
                    points[torch.from_numpy(batch)], prototypes
                ).min(1)
                is_near = to_pixel_units(minimum) <= self.radius
                mode_indices[batch] = np.where(is_near, mode_index.cpu().numpy(), -1)
        return mode_indices

    def _assign_batch(self, points: Tensor, predicted_class: int) -> np.ndarray:
        earlier = self.prototypes.get(predicted_class, points[:0])
        is_prototype = torch.from_numpy(select_distinct(points, earlier, self.radius)).to(points.device)
        self.prototypes[predicted_class] = prototypes = torch.cat([earlier, points[is_prototype]])
        known = len(earlier) + is_prototype.cumsum(0)
        later = torch.arange(len(prototypes), device=points.device) >= known[:, None]
        return (
            compute_squared_distances(points, prototypes)
            .masked_fill_(later, torch.inf)
            .argmin(1)
            .cpu()
            .numpy()
        )
