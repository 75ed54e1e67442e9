"""`dataset=images`: a user's images, as class directories, a flat directory, a label table or Parquet files."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
from pydantic import PlainValidator

from advattack.data.annotated_images import AnnotatedImages, LabelsByImage, convert_labels
from advattack.data.csv_annotations import (
    LabelRow,
    LabelTable,
    MissingColumnError,
    convert_frame,
    read_label_file,
)
from advattack.data.file_scanning import (
    TEST,
    VALIDATION,
    find_splits,
    format_names,
    get_source_name,
    has_images,
    list_visible,
    matches_split,
    scan_files,
    warn_skipped,
    warn_unused_splits,
)
from advattack.data.image_collection import ImageCollection
from advattack.data.image_files import open_image
from advattack.data.images import get_default_class_names
from advattack.data.in_memory_images import Data
from advattack.data.user_images import ImageSource, UserImages, match_class_names
from advattack.errors import AdvattackError
from advattack.files import decode_file_name
from advattack.settings import UserPath, is_in_memory, settings

MAX_SPLIT_COUNT = 6
METADATA_FILES = ("metadata.csv", "metadata.jsonl")  # as Hugging Face's imagefolder names them
OTHER_TASK_SUFFIXES = (".json", ".yaml", ".yml")  # of `annotations`
_CLASS_INDEX = re.compile(r"-?\d{1,18}")


def _validate_annotations(value: object) -> Path | Data | None:
    if value is None or isinstance(value, Data):
        return value
    if hasattr(value, "columns") or (isinstance(value, str) and is_in_memory(value)):
        return Data(value)
    if isinstance(value, str | os.PathLike):
        return Path(value).expanduser().absolute()
    raise ValueError("give a path or a DataFrame")


@settings
class ImageDirectory(UserImages):
    """Images on disk. Without `path` and `annotations`, the dataset is unavailable.

    Attributes:
        path: A directory of class directories, of unlabelled images or of Parquet files. It may be split into
            train and test.
        annotations: A label table, which takes precedence over the directory names.
        label: The label column of `annotations` or of a metadata.csv.
    """

    kind = "images"
    added: ClassVar[tuple[str, ...]] = ("annotations", "label")
    path: UserPath | None = None
    annotations: Annotated[Path | Data | None, PlainValidator(_validate_annotations)] = None
    label: str | None = None

    def is_available(self) -> bool:
        if isinstance(self.annotations, Data):
            return not isinstance(self.annotations.value, str)  # config.yaml stores a placeholder string
        return self.path is not None or self.annotations is not None

    def get_title(self) -> str:
        if isinstance(self.annotations, Data):
            return "dataset.annotations"
        return str(self.annotations or self.path)

    def open_sources(self) -> dict[str, ImageSource]:
        if self.path is not None and not self.path.exists():
            raise AdvattackError(f"There is no {self.path}. Check dataset.path.")
        if self.annotations is not None:
            return self._read_annotations()
        if (root := self.path) is None:
            raise AdvattackError(
                "dataset=images needs dataset.path: a directory of images, or Parquet files."
            )
        if sources := self._read_metadata(root):
            return sources
        if self.label is not None:
            raise AdvattackError(
                f"dataset.label={self.label} names a column, but dataset.annotations is not set."
            )
        return self._read_layout(root)

    def _get_declared_names(self) -> tuple[str, ...]:
        return () if self.classes is None else get_default_class_names(self.classes)

    def read_label_table(self) -> LabelTable:
        """Return the table in `annotations`, which must be set."""
        if isinstance(self.annotations, Path):
            path = self.annotations
            if path.is_dir() or path.suffix.lower() in OTHER_TASK_SUFFIXES:
                raise AdvattackError(
                    f"{path} is not a table of labels, which this task needs: give a CSV file. For boxes add "
                    "task=detection, and for masks task=segmentation."
                )
            return read_label_file(path)
        if self.annotations is None or not self.is_available():
            raise AdvattackError(
                "dataset.annotations was a DataFrame. Pass it again from Python, in dataset=."
            )
        return convert_frame(self.annotations.value, self.get_title())

    def join_label_rows(
        self, rows: Sequence[LabelRow], keep_empty: bool = False
    ) -> tuple[dict[str, LabelsByImage], Path]:
        """Return `AnnotatedImages.group_by_split` for the rows of `annotations`, and the images' root."""
        table_paths = [self.annotations] if isinstance(self.annotations, Path) else []
        directory = table_paths[0].parent if table_paths else self.path or Path.cwd()
        images = AnnotatedImages(self.path or directory, is_confined=self.path is not None)
        images.add_rows(rows, directory, self.get_title())
        return images.group_by_split(table_paths, keep_empty), images.root

    def _read_annotations(self) -> dict[str, ImageSource]:
        rows = self.read_label_table().parse_rows(
            self.label, self._get_declared_names(), infer_label_column=True
        )
        return self._make_annotated_sources(*self.join_label_rows(rows))

    def _read_metadata(self, root: Path) -> dict[str, ImageSource] | None:
        """Return None unless `top` or its subdirectories have Hugging Face metadata files with labels."""
        if not root.is_dir():
            return None
        directories = [root, *filter(Path.is_dir, list_visible(root))]
        table_paths = [
            path for parent in directories for name in METADATA_FILES if (path := parent / name).is_file()
        ]
        if not table_paths:
            return None
        images = AnnotatedImages(root, is_confined=True)
        for path in table_paths:
            table = None
            try:
                table = read_label_file(path)
                rows = table.parse_rows(self.label, self._get_declared_names(), infer_label_column=False)
            except MissingColumnError:
                if (table and table.has_only_captions()) or self._has_class_directories(root):
                    return None
                raise
            images.add_rows(rows, path.parent, table.title)
        return self._make_annotated_sources(images.group_by_split(table_paths), images.root)

    def _has_class_directories(self, root: Path) -> bool:
        classes = self._read_layout(root)["train"].classes
        return classes is not None and len(np.unique(classes)) > 1

    def _make_annotated_sources(self, splits: dict[str, LabelsByImage], root: Path) -> dict[str, ImageSource]:
        all_labels = {label for split in splits.values() for labels in split.values() for label in labels}
        are_names = isinstance(self.classes, tuple) and all_labels <= set(self.classes)
        are_indices = not are_names and all(map(_CLASS_INDEX.fullmatch, all_labels))
        sources = {}
        for name, labels_by_image in splits.items():
            labels = [convert_labels(labels, are_indices) for labels in labels_by_image.values()]
            first_labels = [row[0] for row in labels]
            source = _make_file_source(list(labels_by_image), np.array(first_labels), root)
            alternatives = {index: row[1:] for index, row in enumerate(labels) if len(row) > 1}
            sources[name] = dataclasses.replace(source, alternatives=alternatives)
        return sources

    def _read_layout(self, root: Path) -> dict[str, ImageSource]:
        entries = [root] if root.is_file() else list_visible(root)
        parquet = [entry for entry in entries if entry.suffix.lower() == ".parquet" and entry.is_file()]
        directories = [entry for entry in entries if entry.is_dir()]
        if parquet and not any(map(has_images, directories)):
            from advattack.data.parquet_images import open_parquet_source

            _, test = find_splits(parquet)
            train = [file for file in parquet if not matches_split(file, TEST, VALIDATION)]
            return _read_splits(open_parquet_source, train, test, parquet)
        # A split holds class directories. Without any, "train" is a class, as in a set of vehicles.
        # Among many directories, so is "bullet_train".
        split_candidates = [
            path for path in directories if len(directories) <= MAX_SPLIT_COUNT or path.name.isalpha()
        ]
        train, test = find_splits(
            [path for path in split_candidates if any(map(Path.is_dir, list_visible(path)))]
        )
        if not train and not test and all(flat_splits := find_splits(directories)) and len(directories) <= 3:
            train, test = flat_splits
        if not train and not test:
            return {"train": self._read_directories([root], root)}
        warn_skipped([entry for entry in entries if not entry.is_dir()], root, "outside the splits")
        return _read_splits(
            lambda roots: self._read_directories(roots, root), train, test, filter(has_images, directories)
        )

    def _read_directories(self, roots: list[Path], root: Path) -> ImageSource:
        """Return the images in class directories under `roots` or, if there are none, the unlabelled ones."""
        base = root.parent if root.is_file() else root
        paths, skipped = scan_files(roots)
        depth = len(roots[0].parts)
        nested = [path for path in paths if len(path.parts) > depth + 1]
        has_table = not nested and any(path.suffix.lower() in (".csv", ".tsv") for path in skipped)
        advice = "To read labels from a table, name it in dataset.annotations." if has_table else ""
        if not paths:
            fix = advice or "Arrange them as CLASS/IMAGE.png in it."
            raise AdvattackError(f"{roots[0]} has no images and no Parquet files. {fix}")
        warn_skipped(skipped, base, "hidden, or not an image", advice)
        if not nested:
            return _make_file_source(paths, None, base)
        warn_skipped([path for path in paths if len(path.parts) <= depth + 1], base, "in no class directory")
        classes, label_hint = self._choose_class_level([path.parts[depth:-1] for path in nested])
        return dataclasses.replace(_make_file_source(nested, np.array(classes), base), label_hint=label_hint)

    def _choose_class_level(self, parents: Sequence[tuple[str, ...]]) -> tuple[list[str], str]:
        """Return each image's class name, and a hint for errors if the other directory level is plausible.

        torchvision takes the outermost directory for the class, and timm the innermost.
        """
        outer, inner = ([decode_file_name(names[level]) for names in parents] for level in (0, -1))
        outer_names, inner_names = sorted(set(outer)), sorted(set(inner))
        if declared_names := self._get_declared_names():
            outer_matches, inner_matches = (
                None not in match_class_names(names, declared_names) for names in (outer_names, inner_names)
            )
            return (inner if inner_matches and not outer_matches else outer), ""
        is_shared = len(set(zip(outer, inner, strict=True))) > len(inner_names) or len(outer_names) == 1
        if len(inner_names) < 2 or not is_shared or any(len(names) < 2 for names in parents):
            return outer, ""
        return outer, (
            f"The directories {format_names(outer_names)} were read as the classes. If their subdirectories are "
            f"the classes ({format_names(inner_names)}), list those in the model's order in dataset.classes."
        )


def _read_splits(
    read: Callable[[list[Path]], ImageSource], train: list[Path], test: list[Path], all_paths: Iterable[Path]
) -> dict[str, ImageSource]:
    used = train + test
    warn_unused_splits([path for path in all_paths if path not in used], used, used[0].parent)
    return {"train": read(train), "test": read(test)} if train and test else {"train": read(train or test)}


def open_image_files(dataset: UserImages, paths: Sequence[Path], root: Path) -> ImageCollection:
    """Return the files at `paths` as unlabelled images, converted as `dataset` says and named relative to `root`."""
    return dataset.open_source(_make_file_source(paths, None, root))


def _make_file_source(paths: Sequence[Path], classes: np.ndarray | None, root: Path) -> ImageSource:
    return ImageSource(
        len(paths),
        classes,
        lambda index: open_image(paths[index], paths[index]),
        lambda index: get_source_name(paths[index], root),
    )
