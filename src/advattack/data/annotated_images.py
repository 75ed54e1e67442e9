"""Joins the rows of label tables to image files."""

import functools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from advattack.data.csv_annotations import MAX_LABELS_PER_IMAGE, LabelRow
from advattack.data.file_scanning import (
    find_splits,
    format_names,
    get_source_name,
    scan_files,
    warn_skipped,
    warn_unused_splits,
)
from advattack.errors import AdvattackError

LabelsByImage = dict[Path, list[str]]


class AnnotatedImages:
    """The labelled images under `root`. Rows that name the same image add to its acceptable labels.

    Args:
        root: The directory that file names are relative to.
        is_confined: Whether `root` is the user's `dataset.path`, which then must contain every image.
    """

    def __init__(self, root: Path, is_confined: bool) -> None:
        self.root, self.is_confined = Path(os.path.normpath(root)), is_confined
        self._labels: LabelsByImage = defaultdict(list)
        self._split_names: dict[Path, str] = {}

    def add_rows(self, rows: Sequence[LabelRow], table_directory: Path, title: str) -> None:
        """Add the rows of the table `title`, whose file names may also be relative to `table_directory`."""
        paths = self.resolve_files([row.file for row in rows], table_directory, title, "rows")
        for row, path in zip(rows, paths, strict=True):
            labels = self._labels[path]
            labels += [label for label in dict.fromkeys(row.labels) if label not in labels]
            if len(labels) > MAX_LABELS_PER_IMAGE:
                raise AdvattackError(
                    f"{title} gives {row.file} over {MAX_LABELS_PER_IMAGE} labels, the limit."
                )
            self._split_names[path] = row.split or get_source_name(path, self.root).rpartition("/")[0]

    def resolve_files(
        self, files: Sequence[str], table_directory: Path, title: str, entries: str
    ) -> list[Path]:
        """Return the image that each of `files` names. `entries` is what the table `title` lists them in."""
        paths = [self._resolve_file(file, table_directory, title) for file in files]
        if missing_files := [file for file, path in zip(files, paths, strict=True) if path is None]:
            raise AdvattackError(
                f"{len(missing_files):,} of the {len(files):,} files in {title} are not in {self.root}: "
                f"{format_names(missing_files)}. Set dataset.path to their directory, or remove their {entries}."
            )
        return [*filter(None, paths)]

    def warn_unlisted(self, paths: Collection[Path]) -> None:
        """Log the images under `dataset.path` that are not among `paths`."""
        if self.is_confined:
            warn_skipped(
                [path for path in self._scan[0] if path not in paths], self.root, "not in the annotations"
            )

    def group_by_split(
        self, table_paths: Sequence[Path], keep_empty: bool = False
    ) -> dict[str, LabelsByImage]:
        """Return the labels under "train" and "test", or all under "train", and log what is skipped.

        An image with no label is skipped, unless `keep_empty`.
        """
        labelled = {path: labels for path, labels in sorted(self._labels.items()) if labels or keep_empty}
        if not labelled:
            raise AdvattackError(f"The annotations label no image in {self.root}. Check dataset.label.")
        warn_skipped(sorted(self._labels.keys() - labelled.keys()), self.root, "empty label")
        self.warn_unlisted(self._labels.keys())
        if self.is_confined:
            skipped = [path for path in self._scan[1] if path not in self._labels and path not in table_paths]
            warn_skipped(skipped, self.root, "hidden, or not an image")
        split_by_image = {path: Path(self._split_names[path].partition("/")[0]) for path in labelled}
        all_splits = sorted(set(split_by_image.values()))
        train, test = find_splits(all_splits)
        if not train or not test:
            return {"train": labelled}
        warn_unused_splits(
            [split for split in all_splits if split not in train + test], train + test, self.root
        )
        return {
            name: {path: labels for path, labels in labelled.items() if split_by_image[path] in splits}
            for name, splits in (("train", train), ("test", test))
        }

    def _resolve_file(self, file: str, table_directory: Path, title: str) -> Path | None:
        name = file.replace("\\", "/")
        # A table inside the root describes its own directory, as in train/metadata.csv.
        is_inside = table_directory.is_relative_to(self.root)
        for directory in (table_directory, self.root) if is_inside else (self.root, table_directory):
            path = Path(os.path.normpath(directory / name))
            if path.is_file() and (path.is_relative_to(self.root) or not self.is_confined):
                return path
        matches = self._images_by_name.get(fold_file_name(str(PurePosixPath(name))), [])
        if len(matches) > 1:
            names = format_names([get_source_name(path, self.root) for path in matches])
            raise AdvattackError(f"{file} in {title} could be {names}. Give its path under {self.root}.")
        return matches[0] if matches else None

    @functools.cached_property
    def _scan(self) -> tuple[list[Path], list[Path]]:
        return scan_files([self.root])

    @functools.cached_property
    def _images_by_name(self) -> dict[str, list[Path]]:
        """Each image under its relative path and its base name, with and without the extension, in any case."""
        images_by_name = defaultdict(list)
        for path in self._scan[0] if self.is_confined else []:
            relative = path.relative_to(self.root)
            names = {relative.as_posix(), relative.with_suffix("").as_posix(), path.name, path.stem}
            for name in names:
                images_by_name[fold_file_name(name)].append(path)
        return images_by_name


def fold_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def convert_labels(labels: Sequence[str], are_indices: bool) -> np.ndarray:
    """Return `labels` as an int64 array if `are_indices`, else as a string array."""
    return np.array([int(label) for label in labels], np.int64) if are_indices else np.array(labels, str)
