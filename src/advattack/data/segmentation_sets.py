"""Images with a class for each pixel, from masks or from COCO's polygons, and their export in the same format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from advattack.data.categories import match_categories
from advattack.data.coco_files import CocoFile, read_coco, write_coco_file
from advattack.data.file_scanning import (
    find_splits,
    format_names,
    list_visible,
    scan_files,
    warn_once,
    warn_skipped,
)
from advattack.data.image_collection import ImageCollection
from advattack.data.image_directory import ImageDirectory, open_image_files
from advattack.data.images import ImageDataset, fold_class_name, get_default_class_names
from advattack.data.in_memory_images import InMemoryImages
from advattack.data.mask_annotations import (
    IGNORED,
    Color,
    LabelMap,
    MaskEncoding,
    infer_mask_encoding,
    match_masks,
    open_mask,
)
from advattack.data.user_images import match_class_names
from advattack.errors import AdvattackError, suggest_name, wrap_errors
from advattack.settings import JsonObject

type ExportedLabels = Iterable[tuple[str, LabelMap]]  # each image's path in an export, and its label map

BACKGROUND_NAMES = ("background", "bg", "unlabeled", "unlabelled")
ENCODING_SAMPLE_COUNT = 32


def find_background(class_names: Sequence[str]) -> int | None:
    """Return the index of the class that stands for everything else, if one is named so."""
    return next(
        (index for index, name in enumerate(class_names) if fold_class_name(name) in BACKGROUND_NAMES), None
    )


class SegmentationSet(ABC):
    """Images and their label maps. `bind_classes` precedes `read_labels` and `write_labels`."""

    images: ImageCollection
    is_labeled = True

    @abstractmethod
    def bind_classes(self, names: tuple[str, ...], class_count: int | None) -> tuple[str, ...]:
        """Adopt the model's classes, and return their names. The model may give no `names`, and even no count."""

    @abstractmethod
    def read_labels(self, index: int) -> LabelMap:
        """Return the label map of an image, at the annotation's size."""

    @abstractmethod
    def write_labels(self, directory: Path, labels: ExportedLabels) -> None:
        """Add the label maps to the export in `directory`."""


class MaskSet(SegmentationSet):
    """Masks in files or in memory. Without `open_mask` the images are unlabelled, and an export has indexed masks.

    Args:
        images: The images.
        open_mask: Maps an index to the mask and its name.
    """

    def __init__(
        self, images: ImageCollection, open_mask: Callable[[int], tuple[Image.Image, str]] | None
    ) -> None:
        self.images, self.open_mask, self.is_labeled = images, open_mask, open_mask is not None
        self.ignore_values: tuple[int, ...] | None = None
        self.first_value = 0
        self.colors: Mapping[str, Color] = {}

    def bind_classes(self, names: tuple[str, ...], class_count: int | None) -> tuple[str, ...]:
        names = names or (tuple(self.colors) if len(self.colors) == (class_count or len(self.colors)) else ())
        class_count = len(names) or class_count
        if self.open_mask is None:
            self.encoding = MaskEncoding(class_count or 255)
        else:
            indices = range(0, len(self.images), max(1, len(self.images) // ENCODING_SAMPLE_COUNT))
            sample = {name: mask for mask, name in map(self.open_mask, indices)}
            colors = self._index_colors(names or get_default_class_names(class_count or 0))
            self.encoding = infer_mask_encoding(
                sample, class_count, self.ignore_values, self.first_value, colors
            )
        return names or get_default_class_names(self.encoding.class_count)

    def read_labels(self, index: int) -> LabelMap:
        assert self.open_mask is not None
        return self.encoding.decode(*self.open_mask(index))

    def write_labels(self, directory: Path, labels: ExportedLabels) -> None:
        (directory / "masks").mkdir(exist_ok=True)
        for file, label_map in labels:
            self.encoding.encode(label_map).save(directory / "masks" / PurePosixPath(file).name)

    def _index_colors(self, names: tuple[str, ...]) -> dict[int, Color]:
        colors = {}
        for (name, color), label in zip(
            self.colors.items(), match_class_names(self.colors, names), strict=True
        ):
            if label is None:
                raise AdvattackError(
                    f"task.colors names {name!r}, which is no class. {suggest_name(name, names)}"
                )
            colors[label] = color
        return colors


class CocoSet(SegmentationSet):
    """The union of each category's polygons or run-length masks. Crowds are not scored."""

    def __init__(self, file: CocoFile) -> None:
        self.file, self.images = file, file.images

    def bind_classes(self, names: tuple[str, ...], class_count: int | None) -> tuple[str, ...]:
        categories = tuple(self.file.category_names)
        if not names and class_count not in (len(categories), len(categories) + 1):
            raise AdvattackError(
                "COCO's categories are matched by name, and the model has no names. List its classes in order, as "
                "in classifier.classes=[background,person,car]."
            )
        names = names or (
            categories if class_count == len(categories) else (BACKGROUND_NAMES[0], *categories)
        )
        matches, background = match_categories(categories, names), find_background(names)
        if not (matched := {label for label in matches if label is not None}):
            raise AdvattackError(
                f"The model has none of the annotations' categories, such as {categories[0]!r}. List its classes "
                "under the annotations' names in classifier.classes."
            )
        self.background = IGNORED if background is None else background
        # A category that matches no class may still be one of the model's, under another name.
        unmatched = [name for label, name in enumerate(names) if label not in {*matched, background}]
        other_label = IGNORED if unmatched else self.background
        if unmatched:
            warn_once(f"The annotations have no category for the model's classes {format_names(unmatched)}.")
        self.labels = [other_label if label is None else label for label in matches]
        self.matched = {category: label for category, label in enumerate(matches) if label is not None}
        return names

    def read_labels(self, index: int) -> LabelMap:
        record, layers = self.file.records[index], []
        for annotation in self.file.annotations[index]:
            with wrap_errors(
                f"Cannot read the segmentation of annotation {annotation.get('id')} in {record['file_name']}",
                "task=segmentation needs polygons or RLE.",
            ):
                mask = _decode_segmentation(annotation["segmentation"], record["height"], record["width"])
            label = self.labels[self.file.category_indices[annotation["category_id"]]]
            layers.append((mask, IGNORED if annotation.get("iscrowd") else label))
        labels = np.full((record["height"], record["width"]), self.background, np.int16)
        # An object lies on top of any that is larger or is not one of the model's.
        for mask, label in sorted(layers, key=lambda layer: (layer[1] != self.background, -layer[0].sum())):
            labels[mask] = label
        return labels

    def write_labels(self, directory: Path, labels: ExportedLabels) -> None:
        """Write a run-length mask for each class of each image, and the unscored pixels as a crowd."""
        from pycocotools import mask as coco_mask

        ids = {category: category_id for category_id, category in self.file.category_indices.items()}
        ids_by_label = {label: ids[category] for category, label in reversed(self.matched.items())}
        crowd = {IGNORED: next(iter(ids_by_label.values()))} if self.background != IGNORED else {}

        def encode_segments(label_map: LabelMap) -> Iterator[JsonObject]:
            for label in np.unique(label_map).tolist():
                if (category_id := (ids_by_label | crowd).get(label)) is not None:
                    encoded = coco_mask.encode(np.asfortranarray(label_map == label, np.uint8))
                    yield {
                        "category_id": category_id,
                        "segmentation": {"size": encoded["size"], "counts": encoded["counts"].decode()},
                        "area": int(coco_mask.area(encoded)),
                        "bbox": coco_mask.toBbox(encoded).tolist(),
                        "iscrowd": int(label == IGNORED),
                    }

        images = ((file, label_map.shape, encode_segments(label_map)) for file, label_map in labels)
        write_coco_file(
            directory, images, {ids[index]: name for index, name in enumerate(self.file.category_names)}
        )


def open_segmentation_set(dataset: ImageDataset) -> SegmentationSet:
    """Open the images, with the masks in `dataset.annotations` or in memory. Other labels are not used."""
    if isinstance(dataset, InMemoryImages):
        images, read_target = dataset.open_with_targets()
        if read_target is None:
            return MaskSet(images, None)
        return MaskSet(images, lambda index: (_convert_mask(read_target(index), index), f"of image {index}"))
    if not isinstance(dataset, ImageDirectory) or dataset.annotations is None:
        return MaskSet(dataset.open_images("test", hold_out=False), None)
    if isinstance(path := dataset.annotations, Path) and not path.exists():
        raise AdvattackError(f"There is no {path}. Check dataset.annotations.")
    if not isinstance(path, Path) or not (path.is_dir() or path.suffix.lower() == ".json"):
        raise AdvattackError(
            f"task=segmentation needs a directory of masks or a COCO JSON file in dataset.annotations, got "
            f"{dataset.get_title()}."
        )
    return _open_mask_directory(dataset, path) if path.is_dir() else CocoSet(read_coco(dataset))


def _open_mask_directory(dataset: ImageDirectory, directory: Path) -> MaskSet:
    if (root := dataset.path) is None or not root.is_dir():
        raise AdvattackError(
            f"Set dataset.path to the directory of the images whose masks are in {directory}."
        )
    train, test = find_splits([*filter(Path.is_dir, list_visible(root))])
    paths = scan_files(test if train and test else [root])[0]
    paths = [path for path in paths if root.is_relative_to(directory) or not path.is_relative_to(directory)]
    if not paths:
        raise AdvattackError(f"{root} has no images. Check dataset.path.")
    images = open_image_files(dataset, paths, root)
    masks = match_masks(images.sources or (), root, directory)
    used = {*masks.values(), *(paths[index] for index in masks)}
    warn_skipped([path for path in paths if path not in used], root, "no mask")
    mask_paths = list(masks.values())
    return MaskSet(
        images.select(list(masks)), lambda index: (open_mask(mask_paths[index]), str(mask_paths[index]))
    )


def _convert_mask(mask: object, index: int) -> Image.Image:
    if isinstance(mask, Image.Image):
        return mask
    values = np.squeeze(np.array(mask))
    if values.ndim != 2 or values.dtype.kind not in "biuf" or (values % 1).any():
        raise AdvattackError(
            f"The label of image {index} has shape {values.shape} and type {values.dtype}. task=segmentation needs "
            "a (height, width) mask of class indices."
        )
    return Image.fromarray(values.astype(np.int32))


def _decode_segmentation(segmentation: JsonObject | list[list[float]], height: int, width: int) -> np.ndarray:
    """Return the boolean (height, width) mask of COCO's polygons, or of either form of its run-length encoding."""
    from pycocotools import mask as coco_mask

    if not segmentation:
        raise ValueError("it is empty")
    if isinstance(segmentation, list):
        # pycocotools would read a first polygon of two points as a box.
        if not (polygons := [polygon for polygon in segmentation if len(polygon) >= 6]):
            return np.zeros((height, width), bool)
        encoded = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    elif list(segmentation["size"]) != [height, width]:
        raise ValueError(f"its size is {segmentation['size']}, and the image's is {[height, width]}")
    else:
        is_compressed = isinstance(segmentation["counts"], str)
        encoded = segmentation if is_compressed else coco_mask.frPyObjects(segmentation, height, width)
    return np.array(coco_mask.decode(encoded), bool)
