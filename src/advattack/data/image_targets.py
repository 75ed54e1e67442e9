"""Ground truth other than one class for each image: sets of tags, or values of any type."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from advattack.data.csv_annotations import TRUE_FLAGS, LabelRow
from advattack.data.image_collection import ImageCollection
from advattack.data.image_directory import ImageDirectory, open_image_files
from advattack.data.images import ImageDataset, get_default_class_names
from advattack.data.in_memory_images import InMemoryImages
from advattack.errors import AdvattackError


@dataclass(frozen=True)
class TaggedImages:
    """Images, each with any number of tags.

    Attributes:
        images: The images. Their `labels` are not the tags.
        tags: Each image's tag names or decimal class indices, or None for unlabelled images.
        flag_columns: The tags' columns in order, if a table has one for each tag.
    """

    images: ImageCollection
    tags: Sequence[Sequence[str]] | None
    flag_columns: tuple[str, ...] = ()


def get_declared_names(dataset: ImageDataset) -> tuple[str, ...]:
    """Return the names in `dataset.classes`, or an empty tuple."""
    return get_default_class_names(getattr(dataset, "classes", None) or ())


def open_tagged_images(dataset: ImageDataset) -> TaggedImages:
    """Read the tags from a label table, from labels in memory or from the dataset's classes."""
    if isinstance(dataset, InMemoryImages):
        images, read_target = dataset.open_with_targets()
        targets = None if read_target is None else [*map(read_target, range(len(images)))]
        return TaggedImages(images, None if targets is None else _convert_tags(targets))
    if isinstance(dataset, ImageDirectory) and dataset.annotations is not None:
        table = dataset.read_label_table()
        names = {index: table.header[index] for index in ([] if dataset.label else table.find_flag_columns())}

        def parse_flags(cells: Sequence[str]) -> tuple[str, ...]:
            flags = {name: cells[index].casefold().removesuffix(".0") for index, name in names.items()}
            return tuple(name for name, flag in flags.items() if flag in TRUE_FLAGS)

        if names:
            rows = table.map_rows(parse_flags)
        else:
            rows = table.parse_rows(dataset.label, get_declared_names(dataset), infer_label_column=True)
        return TaggedImages(*_join_rows(dataset, rows, keep_empty=True), tuple(names.values()))
    images = dataset.open_images("test", hold_out=False)
    if images.labels is None:
        return TaggedImages(images, None)
    labels = np.column_stack([array for array in (images.labels, images.alternatives) if array is not None])
    tags = [[images.class_names[label] for label in row if label >= 0] for row in labels.tolist()]
    return TaggedImages(images, tags)


def open_image_targets(dataset: ImageDataset) -> tuple[ImageCollection, Callable[[int], object] | None]:
    """Return the images, and a function from an index to its target if there are any.

    A target is a label as it was passed from Python, or a class directory's index. A table's cell is a number if
    the whole column is numeric, its index if `dataset.classes` is set, and otherwise its text.
    """
    if isinstance(dataset, InMemoryImages):
        return dataset.open_with_targets()
    if isinstance(dataset, ImageDirectory) and dataset.annotations is not None and not dataset.classes:
        import pandas as pd

        table = dataset.read_label_table()
        column = table.find_label_column(dataset.label, infer=True)
        rows = table.map_rows(lambda cells: (cells[column],) if cells[column] else ())
        images, cell_lists = _join_rows(dataset, rows, keep_empty=False)
        for index, cells in enumerate(cell_lists):
            if len(cells) > 1:
                raise AdvattackError(
                    f"{table.title} has several targets for {images.get_source(index)}. Keep one."
                )
        texts = pd.Series([cells[0] for cells in cell_lists])
        numbers = pd.to_numeric(texts, errors="coerce")
        return images, (numbers if numbers.notna().all() else texts).tolist().__getitem__
    images = dataset.open_images("test", hold_out=False)
    return images, None if images.labels is None else images.labels.__getitem__


def _join_rows(
    dataset: ImageDirectory, rows: Sequence[LabelRow], keep_empty: bool
) -> tuple[ImageCollection, list[list[str]]]:
    splits, root = dataset.join_label_rows(rows, keep_empty)
    labels_by_path = splits.get("test", splits["train"])
    return open_image_files(dataset, list(labels_by_path), root), list(labels_by_path.values())


def _convert_tags(targets: Sequence[object]) -> list[list[str]]:
    """Each target is a vector of flags, as long as every other, or else a tag or a collection of tags."""
    arrays = [np.ravel(sorted(target) if isinstance(target, set) else np.array(target)) for target in targets]
    has_equal_lengths = len({len(array) for array in arrays}) == 1 and len(arrays[0]) > 1
    if has_equal_lengths and np.isin(np.stack(arrays), (0, 1)).all():
        arrays = [np.flatnonzero(array) for array in arrays]
    return [[str(tag).removesuffix(".0") for tag in array.tolist()] for array in arrays]
