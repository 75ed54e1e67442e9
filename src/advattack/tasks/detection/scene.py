"""An image's objects, and where a perturbation moves them.

A box does not say where the object is within it, so after a rotation its exact box is unknown. Each side then
lies in an interval, and a prediction is compared with the nearest box that the intervals admit.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from advattack.data.boxes.base import Objects, clip_boxes, compute_areas
from advattack.models.detectors.base import Detections
from advattack.tasks.geometry import Geometry

# An object this close to the image's edge, as a fraction of its size, may merge with its mirrored copy.
MERGING_GAP = 0.25
ROUNDING_TOLERANCE = 1.0  # pixels. A miss must remain one in a pipeline that rounds its boxes
# An octagon in the unit square, which stands in for an unknown outline. It is between a rectangle and an ellipse.
_CUT = 0.15
_OCTAGON = np.array(
    [(_CUT, 0), (1 - _CUT, 0), (1, _CUT), (1, 1 - _CUT), (1 - _CUT, 1), (_CUT, 1), (0, 1 - _CUT), (0, _CUT)]
)


@dataclass(frozen=True)
class Scene:
    """The K objects of a clean image or, with a `geometry`, of a perturbed one. Its values are computed on demand.

    Attributes:
        clean_objects: Those of the clean image.
        size: The image's (height, width).
        tested: The indices of the objects that are instances.
    """

    clean_objects: Objects
    size: tuple[int, int]
    tested: np.ndarray
    geometry: Geometry | None = None

    @cached_property
    def boxes(self) -> np.ndarray:
        """The (K, 4) best estimates of the objects' corners, clipped to the image."""
        if self.geometry is None:
            return self.clean_objects.boxes
        boxes = [_enclose_points(self.geometry.transform_points(outline)) for outline in self._outlines]
        return clip_boxes(np.reshape(boxes, (-1, 4)), self.size)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The (K, 4) lowest and highest values that each coordinate of a correct box may have."""
        if self.geometry is None:
            return self.boxes, self.boxes
        clean_boxes = self.clean_objects.boxes
        corners = self.geometry.transform_points(_list_corners(clean_boxes))
        # The object touches each side of its box, at worst at the end that moves least far outwards.
        ends = np.stack([corners, np.roll(corners, 1, 1)])
        inner = np.hstack([ends.max(0).min(1), ends.min(0).max(1)])
        is_outlined = np.array([*map(len, self.clean_objects.polygons)], bool)
        inner[is_outlined] = self.boxes[is_outlined]

        extended = _include_mirrored_copies(clean_boxes, self.size)
        outer = _enclose_points(self.geometry.transform_points(_list_corners(extended)))
        is_exact = is_outlined & (extended == clean_boxes).all(1)
        outer[is_exact] = self.boxes[is_exact]
        limits = clip_boxes(np.stack([inner, outer, self.boxes]), self.size)
        return limits.min(0), limits.max(0)

    def compute_ious(self, boxes: np.ndarray) -> np.ndarray:
        """Return the (K, M) IoU of each of the (M, 4) predicted `boxes` with each object's nearest admissible box."""
        predicted, (lowest, highest) = clip_boxes(boxes, self.size), self.bounds
        nearest = predicted.clip(lowest[:, None], highest[:, None])
        if self.geometry is not None:
            predicted = nearest.clip(predicted - ROUNDING_TOLERANCE, predicted + ROUNDING_TOLERANCE)
        intersections = compute_intersections(nearest, predicted)
        unions = compute_areas(nearest) + compute_areas(predicted) - intersections
        return intersections / unions.clip(1e-9)

    def compute_visibility(self, index: int) -> float:
        """Return the fraction of an object that is in the frame and unoccluded: the lower of its box's and its own."""
        if self.geometry is None:
            return 1.0
        shapes = [[_list_corners(self.clean_objects.boxes[index])], self.clean_objects.polygons[index]]
        return min(_measure_visibility(parts, self.geometry) for parts in shapes if len(parts))

    def compute_synthetic_fractions(self, boxes: np.ndarray) -> np.ndarray:
        """Return the (M,) fraction of each of the (M, 4) `boxes` that is occluded, or mirrored at the border."""
        if self.geometry is None or not len(boxes):
            return np.zeros(len(boxes))
        sums = cv2.integral(self.geometry.is_synthetic.view(np.uint8))
        starts, ends = np.split(boxes, 2, -1)
        starts, ends = np.floor(starts), np.ceil(ends)
        corners = clip_boxes(np.hstack([starts, ends]), self.size).astype(int)
        x0, y0, x1, y1 = corners.T
        counts = sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]
        return counts / compute_areas(corners).clip(1)

    def fit_boxes(self, detections: Detections, min_iou: float) -> np.ndarray:
        """Return (K, 4) `boxes`, each moved within its bounds towards the best-scored detection that finds it."""
        is_found = (self.compute_ious(detections.boxes) >= min_iou) & (
            self.clean_objects.labels[:, None] == detections.labels
        )
        boxes = self.boxes.copy()
        for index in np.flatnonzero(is_found.any(1)):
            candidates = detections.select(is_found[index])
            boxes[index] = candidates.boxes[candidates.scores.argmax()]
        return boxes.clip(*self.bounds)

    def get_objects(self, min_visibility: float, boxes: np.ndarray | None = None) -> Objects:
        """Return the objects in the frame. Those below `min_visibility` become ignored regions.

        `boxes`, as from `fit_boxes`, replace the best estimates.
        """
        objects = self.clean_objects
        if self.geometry is None:
            return objects
        boxes = self.boxes if boxes is None else boxes
        is_hidden = np.array(
            [self.compute_visibility(index) < min_visibility for index in range(len(objects))], bool
        )
        polygons = [[*map(self.geometry.transform_points, parts)] for parts in objects.polygons]
        moved = dataclasses.replace(
            objects, boxes=boxes, is_ignored=objects.is_ignored | is_hidden, polygons=polygons
        )
        return moved.select(compute_areas(boxes) > 0)

    @property
    def _outlines(self) -> list[np.ndarray]:
        """For each object, (P, 2) points whose extent is its clean box: its polygons', or else an octagon's."""
        outlines = []
        for box, parts in zip(self.clean_objects.boxes, self.clean_objects.polygons, strict=True):
            points = np.concatenate(parts) if len(parts) else _OCTAGON
            unit_points = (points - points.min(0)) / np.ptp(points, 0)
            outlines.append(box[:2] + unit_points * (box[2:] - box[:2]))
        return outlines


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the areas of the intersections of two broadcastable (..., 4) arrays of corners."""
    first_starts, first_ends = first[..., :2], first[..., 2:]
    second_starts, second_ends = second[..., :2], second[..., 2:]
    starts, ends = np.maximum(first_starts, second_starts), np.minimum(first_ends, second_ends)
    return compute_areas(np.concatenate([starts, ends], -1))


def _list_corners(boxes: np.ndarray) -> np.ndarray:
    """Convert (..., 4) boxes to (..., 4, 2) points, clockwise."""
    return boxes[..., [[0, 1], [2, 1], [2, 3], [0, 3]]]


def _enclose_points(points: np.ndarray) -> np.ndarray:
    """Convert (..., P, 2) points to the (..., 4) boxes around them."""
    return np.concatenate([points.min(-2), points.max(-2)], -1)


def _include_mirrored_copies(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Extend the (K, 4) `boxes` that are near an edge of the image over their reflections in it."""
    edges = np.array([0, 0, size[1], size[0]])
    opposite_sides = np.roll(boxes, 2, 1)
    is_near = abs(boxes - edges) <= MERGING_GAP * abs(boxes - opposite_sides)
    reflected = 2 * edges - opposite_sides
    return np.where(is_near, reflected, boxes)


def _measure_visibility(parts: Sequence[np.ndarray], geometry: Geometry) -> float:
    """Return the visible fraction of the shape whose clean outlines are `parts`, each (P, 2)."""
    moved = [geometry.transform_points(part) for part in parts]
    hull = cv2.convexHull(np.concatenate(moved).astype(np.float32))
    height, width = geometry.size
    frame = _list_corners(np.array([0, 0, width, height], np.float32))
    is_inside = (hull >= -1e-3).all() and (hull <= (width + 1e-3, height + 1e-3)).all()
    in_frame = (
        1.0 if is_inside else cv2.intersectConvexConvex(hull, frame)[0] / max(cv2.contourArea(hull), 1e-9)
    )
    if geometry.occlusion is None or in_frame <= 0:
        return in_frame
    left, top = hull.min((0, 1)).clip(0).astype(int)
    right, bottom = hull.max((0, 1)).astype(int) + 1
    is_occluded = geometry.is_occluded[top:bottom, left:right]
    if not is_occluded.any():
        return in_frame
    mask = np.zeros(is_occluded.shape, np.uint8)
    cv2.fillPoly(mask, [np.floor(part).astype(np.int32) for part in moved], (1,), offset=(-left, -top))
    occluded_count = np.count_nonzero(mask & is_occluded)
    return in_frame * (1 - occluded_count / max(1, int(np.count_nonzero(mask))))
