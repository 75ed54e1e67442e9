"""A directory of segmentation masks: which file belongs to which image, and how its pixels encode classes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from advattack.data.annotated_images import fold_file_name
from advattack.data.file_scanning import format_names, get_source_name, scan_files
from advattack.errors import AdvattackError, wrap_errors

type Color = tuple[int, int, int]
type LabelMap = np.ndarray  # int16 (height, width) class indices, or IGNORED

IGNORED = -1
VOID_COLOR = (224, 224, 192)  # Pascal VOC's, for pixels that are not scored
MAX_ASPECT_ERROR = 0.02
_ROLE_SUFFIX = re.compile(
    r"[_.-](masks?|labels?|seg|segmentation|gt|l|leftimg8bit|gt(fine|coarse)_labeltrainids)$", re.IGNORECASE
)


@dataclass(frozen=True)
class MaskEncoding:
    """Converts between mask files and label maps.

    Attributes:
        class_count: The number of the model's classes.
        ignore_values: The pixel values that are not scored.
        first_value: The pixel value of class 0. Lower values are not scored.
        colors: Each class index's color, for RGB masks.
        is_binary: Whether the masks are black and white, where white is class 1.
        palette: The palette of indexed files, which `encode` keeps.
    """

    class_count: int
    ignore_values: tuple[int, ...] = (255,)
    first_value: int = 0
    colors: Mapping[int, Color] | None = None
    is_binary: bool = False
    palette: tuple[int, ...] | None = None

    def decode(self, image: Image.Image, path: object) -> LabelMap:
        """Return the label map of a mask, at its own size. `path` names it in errors.

        Raises:
            AdvattackError: The file is unreadable or lossy, or has a value or a color that is no class.
        """
        if self.is_binary:
            return (_read_values(image, path) > 127).astype(np.int16)
        if image.format == "JPEG":
            raise AdvattackError(
                f"The mask {path} is a JPEG, whose compression alters classes. Use PNG masks."
            )
        if self.colors:
            return self._decode_colors(np.array(image.convert("RGB")), self.colors, path)
        values = _read_values(image, path)
        labels = values - self.first_value
        is_ignored = np.isin(values, self.ignore_values) | (labels < 0)
        if (is_unknown := ~is_ignored & (labels >= self.class_count)).any():
            value = values[is_unknown].max()
            raise AdvattackError(
                f"The mask {path} has the value {value}, and the model has {self.class_count} classes. Masks hold "
                f"class indices from 0. Set task.ignore=[{value}] to leave that value unscored, or "
                "task.reduce_labels=true if the classes start at 1."
            )
        labels[is_ignored] = IGNORED
        return labels.astype(np.int16)

    def encode(self, labels: LabelMap) -> Image.Image:
        """Return the image that `decode` turns into `labels`. A binary mask has ignored pixels as background."""
        if self.is_binary:
            return Image.fromarray(255 * (labels == 1).astype(np.uint8))
        if self.colors:
            colors = [self.colors.get(label, VOID_COLOR) for label in range(self.class_count)]
            return Image.fromarray(np.array([*colors, VOID_COLOR], np.uint8)[labels])
        ignore_value = 0 if self.first_value or not self.ignore_values else self.ignore_values[0]
        values = np.array([*range(self.first_value, self.first_value + self.class_count), ignore_value])
        image = Image.fromarray(values.astype(np.uint8 if values.max() < 256 else np.uint16)[labels])
        if self.palette and image.mode == "L":
            image.putpalette(self.palette)
        return image

    @staticmethod
    def _decode_colors(pixels: np.ndarray, colors: Mapping[int, Color], path: object) -> LabelMap:
        labels_by_color = {VOID_COLOR: IGNORED} | {color: label for label, color in colors.items()}
        codes, inverse = np.unique(pixels @ np.array([65536, 256, 1]), return_inverse=True)
        present = [(code >> 16, code >> 8 & 255, code & 255) for code in codes.tolist()]
        if unknown := [color for color in present if color not in labels_by_color]:
            raise AdvattackError(f"The mask {path} has the color {list(unknown[0])}. Add it to task.colors.")
        return np.array([labels_by_color[color] for color in present], np.int16)[inverse]


def infer_mask_encoding(
    sample: Mapping[str, Image.Image],
    class_count: int | None,
    ignore_values: tuple[int, ...] | None,
    first_value: int,
    colors: Mapping[int, Color] | None,
) -> MaskEncoding:
    """Return the encoding of a `sample` of masks, by name. The other arguments are as in `MaskEncoding`.

    Without `class_count`, the sample's highest value is the last class. Without `ignore_values`, 255 is ignored
    unless it is a class. Masks for two classes are binary if they have white pixels, and not just 0, 1 and 255.
    """
    values: set[int] = set()
    if class_count in (None, 2) and not colors:
        for name, image in sample.items():
            values.update(np.unique(_read_values(image, name)).tolist())
    if class_count is None:
        class_count = max(2, max(values - {*(ignore_values or (255,))}, default=0) + 1 - first_value)
    is_binary = class_count == 2 and max(values, default=0) > 127 and values - {0} != {1, 255}
    is_binary &= not (first_value or ignore_values)
    if ignore_values is None:
        ignore_values = (255,) if class_count + first_value <= 255 else (65535,)
    first = next(iter(sample.values()))
    palette = tuple(first.getpalette() or ()) if first.mode == "P" else None
    return MaskEncoding(class_count, ignore_values, first_value, colors, is_binary, palette)


def match_masks(sources: Sequence[str], image_root: Path, directory: Path) -> dict[int, Path]:
    """Return the mask file of each image that has one.

    A mask has its image's relative path or unique base name, with any extension, and optionally a suffix such
    as `_mask`. Entries of `sources` that are themselves masks get none.

    Args:
        sources: The images' paths relative to `image_root`.
        image_root: The value of `dataset.path`.
        directory: The value of `dataset.annotations`.
    """
    paths = scan_files([directory])[0]
    if image_root.is_relative_to(directory):  # the images lie among the masks
        paths = [
            path for path in paths if not path.is_relative_to(image_root) or _ROLE_SUFFIX.search(path.stem)
        ]
    masks_by_key = defaultdict(list)
    for path in paths:
        name = PurePosixPath(get_source_name(path, directory))
        for key in {*_get_keys(name, strip_suffix=False), *_get_keys(name, strip_suffix=True)}:
            masks_by_key[key].append(path)
    mask_names = {get_source_name(path, image_root) for path in paths}
    matches = {}
    for index, source in enumerate(sources):
        name = PurePosixPath(source)
        keys = [
            *_get_keys(name, strip_suffix=False),
            *_get_keys(name, strip_suffix=True),
            fold_file_name(name.name),
        ]
        candidates = next((masks_by_key[key] for key in keys if key in masks_by_key), [])
        if not candidates or source in mask_names:
            continue
        if len(candidates) > 1:
            names = format_names([get_source_name(path, directory) for path in candidates])
            raise AdvattackError(f"The mask of {source} could be {names}. Keep one in {directory}.")
        matches[index] = candidates[0]
    if not matches:
        raise AdvattackError(
            f"{directory} has no mask for any image. Name each as its image, like "
            f"{PurePosixPath(sources[0]).with_suffix('.png')}, or check dataset.annotations."
        )
    if len(set(matches.values())) < len(matches):
        owners: dict[Path, int] = {}
        for index, path in matches.items():
            if (owner := owners.setdefault(path, index)) != index:
                raise AdvattackError(
                    f"The mask {path} matches both {sources[owner]} and {sources[index]}. Give the masks the "
                    "images' subdirectories, or set dataset.path to one of them."
                )
    return matches


def resize_label_map(labels: LabelMap, shape: tuple[int, ...]) -> LabelMap:
    """Return `labels` at another (height, width), by nearest neighbor with aligned pixel centers."""
    if labels.shape == shape:
        return labels
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(labels.shape, shape, strict=True)
    )
    return labels.take(rows, 0).take(columns, 1)


def check_mask_shape(labels: LabelMap, image_shape: tuple[int, ...], path: object) -> None:
    """Raise AdvattackError unless the mask has the aspect ratio of its (height, width) image."""
    (mask_height, mask_width), (height, width) = labels.shape, image_shape
    if abs(mask_height * width / (mask_width * height) - 1) > MAX_ASPECT_ERROR:
        raise AdvattackError(
            f"The mask {path} is {mask_width}x{mask_height}, and its upright image {width}x{height}. Save the "
            "mask at the image's size and orientation."
        )


def _get_keys(name: PurePosixPath, *, strip_suffix: bool) -> list[str]:
    """Return the lookup keys of a file, the most specific first. Only a relative path's key starts with /."""
    stem = _ROLE_SUFFIX.sub("", name.stem) if strip_suffix else name.stem
    return [fold_file_name(f"/{name.parent / stem}"), fold_file_name(stem)]


def open_mask(path: Path) -> Image.Image:
    """Decode a mask file, in its own mode."""
    with wrap_errors(f"Cannot read the mask {path}", "Save it as PNG again."), Image.open(path) as image:
        image.load()
        return image


def _read_values(image: Image.Image, path: object) -> np.ndarray:
    """Return int32 (height, width): palette indices, or the gray values of a GIF or a file in any other mode."""
    image = image.convert("RGB") if image.format == "GIF" else image  # encoders renumber its palette
    values = np.atleast_3d(np.array(image)).astype(np.int32)
    if values.shape[2] >= 3 and np.ptp(values[..., :3], axis=2).any():
        raise AdvattackError(
            f"The mask {path} has colors instead of class indices. Name each class's color, as in "
            "task.colors={background:[0,0,0],road:[128,64,128]}."
        )
    return values[..., 0]
