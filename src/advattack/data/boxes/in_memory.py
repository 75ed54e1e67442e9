"""Boxes passed from Python, as torchvision's detection datasets have them."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

import numpy as np

from advattack.data.boxes.base import AnnotatedFile, BoxDataset, Objects
from advattack.data.boxes.coco import write_coco
from advattack.data.image_collection import ImageCollection
from advattack.data.images import Classes, get_default_class_names
from advattack.errors import wrap_errors


class InMemoryBoxes(BoxDataset):
    """An export is in COCO's format.

    Args:
        read_target: Maps an index to a dict of `boxes`, `labels` and optionally `iscrowd`.
        classes: Names the labels, if they are numbers. Without it, they are the model's: see `set_class_names`.
    """

    coordinate_hint = (
        "An image's target is a dict of `boxes` (K, 4) as x0, y0, x1, y1 in pixels, and `labels` (K,)."
    )

    def __init__(
        self, images: ImageCollection, read_target: Callable[[int], object], classes: Classes | None
    ) -> None:
        self.images, self._targets = images, []
        for index in range(len(images)):
            with wrap_errors(f"Cannot read the target of image {index}", self.coordinate_hint):
                self._targets.append(_convert_target(read_target(index)))
        names = {label for _, labels, _ in self._targets for label in labels if isinstance(label, str)}
        self.set_class_names(get_default_class_names(classes) if classes else tuple(sorted(names)))

    def set_class_names(self, names: tuple[str, ...]) -> None:
        self.images = self.images.replace(class_names=names)
        self.labels_by_id = {label: label for label in range(len(names))}

    def parse_objects(self, index: int, size: tuple[int, int]) -> Objects:
        boxes, keys, is_crowd = self._targets[index]
        with wrap_errors(f"Image {index} has an unknown class", "List the classes in dataset.classes."):
            names = self.images.class_names
            labels = [names.index(key) if isinstance(key, str) else self.labels_by_id[key] for key in keys]
        return Objects.from_boxes(boxes, labels, is_crowd)

    def locate_object(self, index: int, object_index: int) -> str:
        return f"Box {object_index}"

    def write_annotations(self, directory: Path, files: Iterable[AnnotatedFile]) -> None:
        write_coco(directory, files, self.images.class_names, [*self.labels_by_id])


def _convert_target(target: object) -> tuple[np.ndarray, list[int | str], np.ndarray]:
    if not isinstance(target, Mapping):
        raise TypeError(f"expected a dict, got {type(target).__name__}")
    labels = np.asarray(target["labels"]).tolist()
    is_crowd = np.broadcast_to(np.asarray(target.get("iscrowd", False)), len(labels))
    return np.asarray(target["boxes"]).reshape(len(labels), 4), labels, is_crowd
