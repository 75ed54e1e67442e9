"""L2 distances between images on 2x2 average-pooled pixels.

A point is the sum of each 2x2 block of 8-bit pixels. Squared distances between such points are whole numbers
that float64 holds exactly, so no verdict depends on the device or on how the work was divided.
"""

import json
import math
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

RADII = Path(__file__).with_name("radii.json")
UNIT = 4 * 255  # a point's coordinate for a white block
MAX_SIDE = 64  # larger images are downscaled first, so that a point takes at most 6 KB
BATCH_ROWS = 512  # rows of a distance matrix
MAX_BATCH_VALUES = 2**22  # limits the values of the points along its columns


def get_bundled_radii(dataset: str, shape: tuple[int, ...]) -> list[float] | None:
    """Return each class's distinctness radius, or None unless `shape` is that of a built-in dataset."""
    bundled = json.loads(RADII.read_bytes()).get(dataset)
    return bundled["radii"] if bundled and tuple(bundled["shape"]) == shape else None


def to_points(pixels: np.ndarray | Tensor) -> Tensor:
    """uint8 (images, channels, height, width) to int16 (images, coordinates)."""
    size = tuple(min(side, MAX_SIDE) for side in pixels.shape[2:])
    points = []
    for batch in torch.as_tensor(pixels).split(max(1, MAX_BATCH_VALUES // math.prod(pixels.shape[1:]))):
        values = batch.float()
        if size != values.shape[2:]:
            values = F.interpolate(values, size, mode="area").round()
        points.append(F.avg_pool2d(values, 2, divisor_override=1).flatten(1).short())
    return torch.cat(points)


def concatenate_batches(batches: Iterable[Tensor], max_rows: int) -> Tensor:
    """Like `torch.cat`, into one preallocated tensor, for one or more batches of at most `max_rows` in all.

    Small tensors retained between large images would stop the allocator from reusing those images' memory.
    """
    output, filled = None, 0
    for batch in batches:
        output = batch.new_empty((max_rows, *batch.shape[1:])) if output is None else output
        output[filled : filled + len(batch)] = batch
        filled += len(batch)
    assert output is not None
    return output[:filled]


def compute_squared_distances(first: Tensor, second: Tensor) -> Tensor:
    """Return float64 (N, M) squared distances between (N, D) and (M, D) points."""
    first, second = first.double(), second.double()
    return torch.addmm(second.square().sum(1), first, second.T, alpha=-2).add_(first.square().sum(1)[:, None])


def compute_nearest_distances(points: Tensor, others: Tensor) -> Tensor:
    """Return the (N,) squared distance from each point to the nearest of `others`; infinite if empty."""
    minimum = torch.full((len(points),), torch.inf, dtype=torch.float64, device=points.device)
    for batch in others.split(_count_batch_columns(others)) if len(others) and len(points) else ():
        batch = batch.double()
        torch.minimum(
            minimum,
            torch.cat([compute_squared_distances(rows, batch).amin(1) for rows in points.split(BATCH_ROWS)]),
            out=minimum,
        )
    return minimum


def compute_neighbor_distances(points: Tensor) -> Tensor:
    """Return the (N,) squared distance from each point to its nearest other point."""
    minima = []
    for start in range(0, len(points), BATCH_ROWS):
        batch, rest = (
            points[start : start + BATCH_ROWS],
            torch.cat([points[:start], points[start + BATCH_ROWS :]]),
        )
        minima.append(
            torch.minimum(
                compute_squared_distances(batch, batch).fill_diagonal_(torch.inf).amin(1),
                compute_nearest_distances(batch, rest),
            )
        )
    return torch.cat(minima)


def compute_median_spacing(points: Tensor) -> float:
    """Return the median nearest-neighbor distance: the distinctness radius, for real images of a class."""
    return float(np.median(to_pixel_units(compute_neighbor_distances(points))))


def to_pixel_units(squared: Tensor) -> np.ndarray:
    """Convert squared distances between points to distances between images in [0, 1]."""
    return np.asarray(np.sqrt(squared.cpu().numpy()) / UNIT)


def select_distinct(points: Tensor, earlier: Tensor, radius: float) -> np.ndarray:
    """Return a boolean (N,) mask that greedily selects points in order.

    A point is selected if it is further than `radius` from all of `earlier` and from every point selected before it.
    """
    limit, is_distinct = (radius * UNIT) ** 2, np.zeros(len(points), bool)
    far = torch.arange(len(points), device=points.device)
    for batch in earlier.split(
        _count_batch_columns(earlier)
    ):  # a point is dropped at the first batch with a close point
        far = far[compute_nearest_distances(points[far], batch) > limit]
    while len(far):
        head, far = far[:BATCH_ROWS], far[BATCH_ROWS:]
        close = (compute_squared_distances(points[head], points[head]) <= limit).cpu().numpy()
        covered, chosen = np.zeros(len(head), bool), []
        for row in range(len(head)):
            if not covered[row]:
                chosen.append(row)
                covered |= close[row]
        is_distinct[head[chosen].cpu().numpy()] = True
        far = far[compute_nearest_distances(points[far], points[head[chosen]]) > limit]
    return is_distinct


def _count_batch_columns(points: Tensor) -> int:
    return max(64, min(4096, MAX_BATCH_VALUES // points.shape[1])) * (8 if points.is_cuda else 1)
