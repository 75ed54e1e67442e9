"""Boxes in a COCO instances file."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from advattack.data.boxes.base import DECIMALS, AnnotatedFile, BoxDataset, Objects, to_xywh
from advattack.data.coco_files import read_coco, write_coco_file
from advattack.data.image_directory import ImageDirectory
from advattack.errors import wrap_errors
from advattack.settings import JsonObject


class CocoBoxes(BoxDataset):
    """An annotation with `iscrowd` or `ignore` is an ignored region."""

    coordinate_hint = "A COCO bbox is [x, y, width, height], in pixels."

    def __init__(self, dataset: ImageDirectory) -> None:
        self.file = read_coco(dataset)
        self.images = self.file.images.replace(class_names=self.file.category_names)
        self.labels_by_id = self.file.category_indices

    def parse_objects(self, index: int, size: tuple[int, int]) -> Objects:
        record, annotations = self.file.records[index], self.file.annotations[index]
        self.check_size(index, size, (record.get("height"), record.get("width")), self.file.path)
        boxes, polygons = [], []
        for object_index, annotation in enumerate(annotations):
            with wrap_errors(f"{self.locate_object(index, object_index)} is malformed", self.coordinate_hint):
                x, y, width, height = map(float, annotation["bbox"])
                boxes.append((x, y, x + width, y + height))
                polygons.append(_read_polygons(annotation.get("segmentation")))
        labels = [self.labels_by_id[annotation["category_id"]] for annotation in annotations]
        is_ignored = [bool(int(entry.get("iscrowd") or 0) or entry.get("ignore")) for entry in annotations]
        return dataclasses.replace(Objects.from_boxes(boxes, labels, is_ignored), polygons=polygons)

    def locate_object(self, index: int, object_index: int) -> str:
        return f"Annotation {self.file.annotations[index][object_index]['id']} in {self.file.path}"

    def write_annotations(self, directory: Path, files: Iterable[AnnotatedFile]) -> None:
        write_coco(directory, files, self.images.class_names, [*self.labels_by_id])


def _read_polygons(segmentation: object) -> list[np.ndarray]:
    """Return the outlines that have an area. A run-length mask has none."""
    parts = segmentation if isinstance(segmentation, list) else []
    outlines = [np.array(part, float).reshape(-1, 2) for part in parts]
    return [outline for outline in outlines if len(outline) > 2 and np.ptp(outline, 0).min() > 0]


def write_coco(
    directory: Path, files: Iterable[AnnotatedFile], class_names: Sequence[str], category_ids: Sequence[int]
) -> None:
    """Write an export's COCO file. Class index i is the category with the ID `category_ids[i]`."""

    def encode_objects(objects: Objects) -> Iterator[JsonObject]:
        for index, box in enumerate(to_xywh(objects.boxes).tolist()):
            yield {
                "category_id": category_ids[objects.labels[index]],
                "bbox": box,
                "area": round(box[2] * box[3], DECIMALS),
                "iscrowd": int(objects.is_ignored[index]),
                "segmentation": [part.round(DECIMALS).ravel().tolist() for part in objects.polygons[index]],
            }

    images = ((file.file, file.shape[1:], encode_objects(file.objects)) for file in files)
    write_coco_file(directory, images, dict(zip(category_ids, class_names, strict=True)))
