"""Images inside Parquet files, in Hugging Face's layout."""

import functools
import json
import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from advattack.data.image_collection import convert_image, to_array
from advattack.data.image_files import Size, allocate_pixels, open_image
from advattack.data.user_images import ImageSource, merge_class_names
from advattack.errors import AdvattackError, wrap_errors
from advattack.files import decode_file_name


def open_parquet_source(files: list[Path]) -> ImageSource:
    """Return the images of `files` as one split, with the labels mapped to one merged class list."""
    images, labels = ParquetImages(files), read_parquet_labels(files)
    name_lists = [_read_class_names(file) for file in files]
    class_names = merge_class_names(name_lists)
    if labels.dtype.kind == "i":  # each file numbers the classes by its own ClassLabel list
        class_indices = {name: index for index, name in enumerate(class_names)}
        ends = np.cumsum([pq.read_metadata(file).num_rows for file in files])
        for names, file_labels in zip(name_lists, np.split(labels, ends[:-1]), strict=True):
            if names != class_names:
                is_named = (file_labels >= 0) & (file_labels < len(names))
                new_indices = np.array([class_indices[name] for name in names], np.int64)
                named_labels = file_labels[is_named]
                file_labels[is_named] = new_indices[named_labels]
    return ImageSource(len(images), labels, images.open, images.get_name, class_names)


def _read_class_names(file: Path) -> tuple[str, ...]:
    metadata = json.loads((pq.read_schema(file).metadata or {}).get(b"huggingface", "{}"))
    return tuple(
        metadata.get("info", {}).get("features", {}).get(_find_label_column(file), {}).get("names", ())
    )


def _find_label_column(file: Path) -> str:
    names = pq.read_schema(file).names
    return "labels" if "labels" in names and "label" not in names else "label"


def read_parquet_labels(files: Sequence[Path]) -> np.ndarray:
    """Return the (N,) label column of `files`, as int64 indices or as names."""
    with wrap_errors(f"Cannot read the column `label` of {', '.join(map(str, files)) or 'any Parquet file'}"):
        column = _find_label_column(files[0])
        labels = pa.concat_tables([pq.read_table(file, columns=[column]) for file in files])[column]
        if labels.null_count or not len(labels):
            raise ValueError("some rows have no label" if labels.null_count else "there are no rows")
        if pa.types.is_floating(labels.type):
            labels = labels.cast(pa.int64())
        values = labels.to_numpy()
        return values.astype(np.int64 if values.dtype.kind in "iub" else str)


class ParquetImages:
    """Thread-safe access by row index to a struct{bytes, path} image column, as Hugging Face stores it.

    At most two row groups are cached, so sequential reads are fastest.
    """

    def __init__(self, files: Sequence[Path]) -> None:
        self.groups: list[tuple[Path, int, int]] = []  # file, row group, and its first row within the file
        sizes: list[int] = []
        for path in files:
            with wrap_errors(f"Cannot read {path}"):
                metadata, first = pq.read_metadata(path), 0
            for group in range(metadata.num_row_groups):
                self.groups.append((path, group, first))
                sizes.append(metadata.row_group(group).num_rows)
                first += sizes[-1]
        self.starts = np.cumsum([0, *sizes])
        self.read_group, self.lock = functools.lru_cache(2)(_read_encoded_images), threading.Lock()

    def __len__(self) -> int:
        return int(self.starts[-1])

    def get_name(self, row: int) -> str:
        """Return the file name and the row within that file, for results and errors."""
        path, _, first, offset = self._locate_row(row)
        return f"row {first + offset} of {decode_file_name(path.name)}"

    def open(self, row: int) -> Image.Image:
        """Decode the image at the index `row`, counted over all files."""
        path, group, _, offset = self._locate_row(row)
        with self.lock:
            encoded = self.read_group(path, group)[offset].as_py()
        if encoded is None:
            raise AdvattackError(
                f"There is no image in {self.get_name(row)}. Store its bytes, not only its path."
            )
        return open_image(encoded, f"in {self.get_name(row)}")

    def _locate_row(self, row: int) -> tuple[Path, int, int, int]:
        """Return the file, the row group, the group's first row in the file, and the offset in the group."""
        index = int(np.searchsorted(self.starts, row, "right")) - 1
        return *self.groups[index], int(row - self.starts[index])


def _read_encoded_images(path: Path, group: int) -> pa.ChunkedArray:
    with wrap_errors(f"Cannot read {path}"), pq.ParquetFile(path) as file:
        structs = [field for field in file.schema_arrow if pa.types.is_struct(field.type)]
        columns = [field.name for field in structs if field.type.get_field_index("bytes") >= 0]
        if len(columns) != 1:
            raise AdvattackError(f"{path} needs exactly one image column, a struct with the field `bytes`.")
        return file.read_row_group(group, columns).flatten()[f"{columns[0]}.bytes"]


def read_parquet_images(files: Sequence[Path], channels: int, size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Return all uint8 (N, channels, height, width) pixels of `files`, and their (N,) labels."""
    labels, images = read_parquet_labels(files), ParquetImages(files)
    pixels = allocate_pixels(len(labels), channels, size)
    for row in range(len(labels)):
        pixels[row] = convert_image(to_array(images.open(row)), channels, size)
    return pixels, labels
