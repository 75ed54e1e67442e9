"""The boxes of one image, and the interface of an annotation format."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

import numpy as np

from advattack.data.file_scanning import warn_once
from advattack.data.image_collection import ImageCollection
from advattack.errors import AdvattackError

MIN_INSIDE_FRACTION = 0.5  # of a box's area. Annotation tools overshoot an image's edge by a few pixels
DECIMALS = 2  # of a coordinate, so that every format gives the same boxes


@dataclass(frozen=True)
class Objects:
    """The K annotated objects of one image.

    Attributes:
        boxes: (K, 4) corners x0, y0, x1, y1, in pixels from the image's top left corner.
        labels: (K,) class indices.
        is_ignored: A boolean (K,) mask of the crowds and other regions in which a detector is never wrong.
        polygons: For each object, the (P, 2) outlines of its parts, if they are annotated.
    """

    boxes: np.ndarray
    labels: np.ndarray
    is_ignored: np.ndarray
    polygons: Sequence[Sequence[np.ndarray]]

    @classmethod
    def from_boxes(cls, boxes: object, labels: object, is_ignored: object = False) -> Self:
        """Return objects without polygons, from arrays or lists."""
        label_array = np.array(labels, np.int64)
        flags = np.broadcast_to(np.array(is_ignored, bool), label_array.shape)
        return cls(np.array(boxes, float).reshape(-1, 4), label_array, flags, [()] * len(label_array))

    def __len__(self) -> int:
        return len(self.labels)

    def select(self, mask: np.ndarray) -> Self:
        polygons = [self.polygons[index] for index in np.flatnonzero(mask).tolist()]
        return type(self)(self.boxes[mask], self.labels[mask], self.is_ignored[mask], polygons)


@dataclass(frozen=True)
class AnnotatedFile:
    """An image of an export: its POSIX path within the export, its (channels, height, width), and its objects."""

    file: str
    shape: tuple[int, int, int]
    objects: Objects


class BoxDataset(ABC):
    """Images and their annotation files.

    Attributes:
        images: Its `class_names` are the categories.
        labels_by_id: The class index of each number that the files use for a category. Empty if they use names.
    """

    images: ImageCollection
    labels_by_id: Mapping[int, int]
    coordinate_hint: ClassVar[str]

    @abstractmethod
    def parse_objects(self, index: int, size: tuple[int, int]) -> Objects:
        """Return the unchecked objects of the image at `index`, whose upright (height, width) is `size`."""

    @abstractmethod
    def locate_object(self, index: int, object_index: int) -> str:
        """Return where a user finds one annotation, such as "Object 2 in labels/a.txt"."""

    @abstractmethod
    def write_annotations(self, directory: Path, files: Iterable[AnnotatedFile]) -> None:
        """Write the annotations of an export in this dataset's format, and with its categories."""

    def read_objects(self, index: int) -> Objects:
        """Return the objects of the image at `index`, clipped to it. A box without an area is dropped.

        Raises:
            AdvattackError: An annotation is malformed, or does not fit the image.
        """
        _, height, width = self.images.read(index).shape
        objects = self.parse_objects(index, (height, width))
        boxes = objects.boxes.round(DECIMALS)
        clipped = clip_boxes(boxes, (height, width))
        is_ordered = (boxes[:, :2] <= boxes[:, 2:]).all(1)
        is_inside = compute_areas(clipped) >= MIN_INSIDE_FRACTION * compute_areas(boxes)
        for object_index in np.flatnonzero(~(is_ordered & is_inside)).tolist():
            problem = "lies outside it" if is_ordered[object_index] else "has a negative or undefined size"
            raise AdvattackError(
                f"{self.locate_object(index, object_index)} has the corners {boxes[object_index].tolist()} in the "
                f"{width}x{height} image {self.images.get_source(index)}, so it {problem}. {self.coordinate_hint}"
            )
        has_area = compute_areas(clipped) > 0
        for object_index in np.flatnonzero(~has_area).tolist():
            warn_once(f"{self.locate_object(index, object_index)} has a box without an area, and is skipped.")
        return dataclasses.replace(objects, boxes=clipped).select(has_area)

    def check_size(self, index: int, size: tuple[int, int], declared: Sequence[object], path: Path) -> None:
        """Raise unless the (height, width) that the file at `path` declares is `size`, or is absent or zero."""
        height, width = (round(float(str(side or 0))) for side in declared)
        if height and width and (height, width) != size:
            fix = "Annotate the image at the size that it has, or restore the annotated file."
            if (width, height) == size:
                fix = "Images are turned upright by their EXIF tag. If the boxes ignore that tag, remove it."
            raise AdvattackError(
                f"{path} gives {self.images.get_source(index)} the size {width}x{height}, but it is "
                f"{size[1]}x{size[0]}. {fix}"
            )


def compute_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) corners. It is 0 for a box whose corners are out of order."""
    starts, ends = boxes[..., :2], boxes[..., 2:]
    sides = ends - starts
    return sides.clip(0).prod(-1)


def clip_boxes(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return (..., 4) corners within an image of (height, width) `size`."""
    return boxes.clip(0, [*size[::-1], *size[::-1]])


def to_xywh(boxes: np.ndarray) -> np.ndarray:
    """Convert (K, 4) corners to COCO's x, y, width and height."""
    starts, ends = np.split(boxes, 2, -1)
    sides = ends - starts
    return np.hstack([starts, sides]).round(DECIMALS)
