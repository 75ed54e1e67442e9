"""The classes, splits and size of a user's images, on disk or in memory."""

import unicodedata
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

import numpy as np
from PIL import Image
from pydantic import BeforeValidator, Field

from advattack.data.image_collection import ImageCollection, convert_image
from advattack.data.image_files import Background, Uint8Converter, allocate_pixels
from advattack.data.images import (
    MAX_CLASSES,
    Classes,
    ImageDataset,
    ImageSet,
    Split,
    fold_class_name,
    get_default_class_names,
)
from advattack.errors import AdvattackError
from advattack.settings import settings

_Side = Annotated[int, Field(ge=8, le=1024)]
_Size = Annotated[
    tuple[_Side, _Side], BeforeValidator(lambda size: (size, size) if type(size) is int else size)
]


@dataclass(frozen=True)
class ImageSource:
    """The undecoded images of one split, by index."""

    count: int
    classes: np.ndarray | None  # (count,) class indices or names
    open: Callable[[int], Image.Image]
    get_name: Callable[[int], str]
    declared_names: tuple[str, ...] = ()  # the names of the class indices
    has_uniform_size: bool = False
    alternatives: Mapping[int, np.ndarray] = field(default_factory=dict)  # further classes, by image index
    label_hint: str = ""  # see `ImageCollection.label_hint`

    def get_all_classes(self) -> np.ndarray:
        """Return `classes` followed by all `alternatives`. The images must be labelled."""
        assert self.classes is not None
        return np.concatenate([self.classes, *self.alternatives.values()])


@settings
class UserImages(ImageDataset, ABC):
    """The settings that all user-supplied images share.

    Attributes:
        size: The height and width to resize every image to.
        channels: The channel count to convert every image to.
        classes: The model's class names in output order, or their count.
    """

    covered_by_digest: ClassVar[tuple[str, ...]] = ("background",)

    size: _Size | None = None
    channels: Literal[1, 3] | None = None
    classes: Classes | None = None
    background: Background = "stored"  # of transparent pixels

    @abstractmethod
    def open_sources(self) -> dict[str, ImageSource]:
        """Return the images under the keys "train" and "test", or all under "train"."""

    @abstractmethod
    def get_title(self) -> str:
        """Return the dataset's name in error messages."""

    def is_split(self) -> bool:
        return "test" in self.open_sources()

    def get_class_names(self) -> tuple[str, ...] | None:
        return (self._infer_class_names(self.open_sources()) or None) if self.is_available() else None

    def load(self, split: Split) -> ImageSet:
        """Read a split in the inferred shape of the training images, unless `size` and `channels` are set."""
        images = self.open_images(split)
        names, labels = images.class_names, images.labels
        if labels is None:
            raise AdvattackError(f"{self.get_title()} has no labels. Arrange the images as CLASS/IMAGE.png.")
        if len(names) < 2:
            raise AdvattackError(
                f"{self.get_title()} has only the class {names[0]}. Add another, or list them all in dataset.classes."
            )
        if split == "train" and (empty := sorted(set(range(len(names))) - set(labels))):
            raise AdvattackError(
                f"Class {names[empty[0]]!r} in {self.get_title()} has no training image. Add some, or remove it."
            )
        channels, height, width = self.open_images("train", hold_out=False).infer_shape()
        pixels = allocate_pixels(len(images), channels, self.size or (height, width))
        for index in range(len(images)):
            pixels[index] = convert_image(images.read(index), channels, pixels.shape[2:])
        return ImageSet(pixels, labels, names)

    def open_images(self, split: Split, hold_out: bool = True) -> ImageCollection:
        sources = self.open_sources()
        names, source = self._infer_class_names(sources), sources.get(split, sources["train"])
        labels, alternatives = self._encode_labels(source, names)
        has_named_classes = source.classes is not None and source.classes.dtype.kind != "i"
        images = self.open_source(source, [*sources.values()]).replace(
            labels=labels,
            class_names=names,
            has_model_labels=self.classes is not None,
            alternatives=alternatives,
            is_order_assumed=has_named_classes and self.classes is None,
            label_hint=source.label_hint,
        )
        return images.select_split(split) if hold_out and "test" not in sources else images

    def open_source(self, source: ImageSource, all_sources: Sequence[ImageSource] = ()) -> ImageCollection:
        """Return the images of `source` without labels. `all_sources` decide the depth of 16-bit files."""
        convert_to_uint8 = Uint8Converter(
            lambda: (each.open(index) for each in all_sources or [source] for index in range(each.count)),
            self.background,
        )
        return ImageCollection(
            source.count,
            lambda index: convert_image(convert_to_uint8(source.open(index)), self.channels, self.size),
            None,
            (),
            [source.get_name(index) for index in range(source.count)],
            has_uniform_size=source.has_uniform_size or self.size is not None,
        )

    def _infer_class_names(self, sources: dict[str, ImageSource]) -> tuple[str, ...]:
        """Return the names in label order. Directory names are sorted, as torchvision sorts them."""
        if self.classes is not None:
            return get_default_class_names(self.classes)
        class_arrays = [source.get_all_classes() for source in sources.values() if source.classes is not None]
        if not class_arrays:
            return ()
        classes = np.unique(np.concatenate(class_arrays))
        if classes.dtype.kind == "i":
            if classes[0] < 0 or classes[-1] >= MAX_CLASSES:
                label = classes[0] if classes[0] < 0 else classes[-1]
                raise AdvattackError(
                    f"{self.get_title()} has the label {label}. Number the classes from 0, and remove unlabelled rows."
                )
            declared_names = merge_class_names(source.declared_names for source in sources.values())
            if len(declared_names) > max(1, classes[-1]):
                return declared_names
            classes = np.arange(classes[-1] + 1)
        return tuple(map(str, classes))

    def _encode_labels(
        self, source: ImageSource, names: tuple[str, ...]
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """Return `ImageCollection.labels` and `ImageCollection.alternatives`, as indices into `names`."""
        if source.classes is None:
            return None, None
        all_classes = source.get_all_classes()
        classes = np.unique(all_classes)
        indices = self._find_class_indices(classes, source.declared_names, names)
        class_positions = np.searchsorted(classes, all_classes[: source.count])
        labels = indices[class_positions]
        if not source.alternatives:
            return labels, None
        alternatives = np.full((source.count, max(map(len, source.alternatives.values()))), -1)
        for image_index, others in source.alternatives.items():
            class_positions = np.searchsorted(classes, others)
            alternatives[image_index, : len(others)] = indices[class_positions]
        return labels, alternatives

    def _find_class_indices(
        self, classes: np.ndarray, declared_names: tuple[str, ...], names: tuple[str, ...]
    ) -> np.ndarray:
        """Return each class's index in `names`. An integer class is matched by its declared name, if all match."""
        indices: Sequence[int | None]
        if classes.dtype.kind != "i":
            indices = match_class_names(classes.tolist(), names)
        else:
            by_name = match_class_names(declared_names, names)
            uses_names = declared_names != names and len(by_name) > classes[-1] and None not in by_name
            table = by_name if uses_names else range(len(names))
            indices = [table[label] if 0 <= label < len(table) else None for label in classes]
        if None in indices:
            raise AdvattackError(
                f"{self.get_title()} has the class {classes[indices.index(None)]}, which is not in "
                "dataset.classes. Add it."
            )
        return np.array(indices, np.int64)


def merge_class_names(name_lists: Iterable[tuple[str, ...]]) -> tuple[str, ...]:
    """Return the first list, extended by the names that only later lists have."""
    merged: tuple[str, ...] = ()
    for names in name_lists:
        seen = set(merged)
        merged += tuple(name for name in names if name not in seen)
    return merged


def match_class_names(names: Iterable[str], class_names: Sequence[str]) -> list[int | None]:
    """Return each name's index in `class_names`, or None. Case and separators count only to break a tie."""
    exact = {unicodedata.normalize("NFC", name): index for index, name in enumerate(class_names)}
    candidates = defaultdict(list)
    for index, name in enumerate(class_names):
        candidates[fold_class_name(name)].append(index)
    folded = {name: indices[0] for name, indices in candidates.items() if len(indices) == 1}
    return [
        exact.get(unicodedata.normalize("NFC", name), folded.get(fold_class_name(name))) for name in names
    ]
