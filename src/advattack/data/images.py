"""Labelled images in memory, and the base class of every image dataset."""

import hashlib
import re
import unicodedata
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import AfterValidator, Field

from advattack.data.image_collection import ImageCollection
from advattack.settings import settings

Split = Literal["train", "test"]
MAX_CLASSES = 25_000


def _validate_unique_names(classes: int | tuple[str, ...]) -> int | tuple[str, ...]:
    if isinstance(classes, tuple) and len(set(classes)) < max(1, len(classes)):
        raise ValueError("give one or more names, each once")
    return classes


# A model's classes in the order of its outputs, or how many it has.
Classes = Annotated[
    Annotated[int, Field(ge=2, le=MAX_CLASSES)] | tuple[str, ...], AfterValidator(_validate_unique_names)
]


def get_default_class_names(classes: int | tuple[str, ...]) -> tuple[str, ...]:
    """Return `classes` if it is a tuple of names, else the names "0", "1"... for that many classes."""
    return classes if isinstance(classes, tuple) else tuple(map(str, range(classes)))


def fold_class_name(name: str) -> str:
    """Return `name` without differences of case, separator or Unicode form (macOS decomposes accents)."""
    return " ".join(re.sub(r"[_-]", " ", unicodedata.normalize("NFC", name)).casefold().split())


@dataclass(frozen=True)
class ImageSet:
    """Labelled images of one shape, in memory."""

    pixels: np.ndarray  # uint8 (images, channels, height, width)
    labels: np.ndarray  # int64 (images,)
    class_names: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.labels)

    def select_class(self, label: int) -> np.ndarray:
        """Return the pixels of the images with this `label`."""
        return self.pixels[self.labels == label]

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 of the class names, labels and pixels."""
        digest = hashlib.sha256(f"{self.class_names} {self.pixels.shape}".encode() + self.labels.tobytes())
        digest.update(np.ascontiguousarray(self.pixels).data)
        return digest.hexdigest()


@settings
class ImageDataset:
    """An option of `dataset=` that provides images. `kind` is its name in the config group."""

    kind: ClassVar[str]

    def load(self, split: Split) -> ImageSet:
        """Read a whole split into memory, downloading it if necessary."""
        raise NotImplementedError

    def open_images(self, split: Split, hold_out: bool = True) -> ImageCollection:
        """Return a split whose images are read on demand.

        Args:
            split: "train" or "test".
            hold_out: Whether to divide an unsplit dataset. If false, either `split` returns all of it.
        """
        images = self.load(split)
        return ImageCollection(
            len(images), images.pixels.__getitem__, images.labels, images.class_names, has_uniform_size=True
        )

    def is_split(self) -> bool:
        """Return whether the dataset has separate training and test images."""
        return True

    def is_available(self) -> bool:
        """Return whether `load` works without a download."""
        raise NotImplementedError

    def get_class_names(self) -> tuple[str, ...] | None:
        """Return the class names, or None if they are unknown without a download."""
        raise NotImplementedError
