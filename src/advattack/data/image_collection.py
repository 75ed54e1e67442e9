"""Images of any size, read on demand so that memory use does not depend on their count."""

import dataclasses
import hashlib
import itertools
import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
from PIL import Image
from tqdm import tqdm

from advattack.imaging import to_image

HOLD_OUT_INTERVAL = 5
SHAPE_SAMPLE_COUNT = 128
MAX_DEFAULT_SIDE = 224
READ_BATCH_SIZE = 16


@dataclasses.dataclass(frozen=True)
class ImageCollection:
    """An indexed sequence of images with optional labels.

    Attributes:
        count: The number of images.
        read: Maps an index to uint8 (1 or 3 channels, height, width) pixels. It is thread-safe.
        labels: int64 (count,) class indices, or None for unlabelled images.
        class_names: The names in label order.
        sources: Each file's path relative to `dataset.path`.
        has_uniform_size: Whether all images have one size, natively or through `dataset.size`.
        has_model_labels: Whether the user declared that the labels are the model's class indices.
        dataset_class_count: How many of `class_names` come from the dataset, if the model's extend them.
        alternatives: (count, K) further acceptable labels, padded with -1.
        is_order_assumed: Whether `class_names` are merely sorted, with no evidence that the model uses that order.
        label_hint: Another plausible reading of the labels, for the error if a model disagrees with them.
    """

    count: int
    read: Callable[[int], np.ndarray]
    labels: np.ndarray | None
    class_names: tuple[str, ...]
    sources: Sequence[str] | None = None
    has_uniform_size: bool = False
    has_model_labels: bool = False
    dataset_class_count: int | None = None
    alternatives: np.ndarray | None = None
    is_order_assumed: bool = False
    label_hint: str = ""

    def __len__(self) -> int:
        return self.count

    def get_source(self, index: int) -> str:
        """Return the name under which results record the image at `index`."""
        return self.sources[index] if self.sources else f"image {index}"

    def replace(self, **fields: Any) -> Self:
        """Return a copy with `fields` replaced."""
        return dataclasses.replace(self, **fields)

    def select(self, indices: Sequence[int] | np.ndarray) -> Self:
        """Return the images at `indices`, in that order, with their original source names."""
        selected = np.asarray(indices, np.int64)
        return self.replace(
            count=len(selected),
            read=lambda index: self.read(int(selected[index])),
            labels=None if self.labels is None else self.labels[selected],
            sources=[self.get_source(index) for index in selected],
            alternatives=self.get_alternatives(selected),
        )

    def get_alternatives(self, indices: Sequence[int] | np.ndarray) -> np.ndarray | None:
        """Return `alternatives` at `indices`, or None if every image has a single acceptable label."""
        selected = np.asarray(indices, np.int64)
        return None if self.alternatives is None else self.alternatives[selected]

    def get_present_classes(self) -> list[int]:
        """Return the sorted class indices that are acceptable for at least one image."""
        arrays = [array.ravel() for array in (self.labels, self.alternatives) if array is not None]
        return [index for index in np.unique(np.concatenate(arrays)).tolist() if index >= 0] if arrays else []

    def remap_labels(self, new_indices: np.ndarray, class_names: tuple[str, ...]) -> Self:
        """Return these labelled images with each class index `i` replaced by `new_indices[i]`."""
        alternatives = self.alternatives
        if alternatives is not None:
            is_padding, remapped = alternatives < 0, new_indices[alternatives]
            alternatives = np.where(is_padding, -1, remapped)
        return self.replace(
            labels=new_indices[self.labels],
            alternatives=alternatives,
            class_names=class_names,
            is_order_assumed=False,
        )

    def select_split(self, split: str) -> Self:
        """Return one split of an unsplit set: every fifth image of a class, counted from its last, is "test"."""
        reversed_ranks = _compute_ranks(self._get_labels_or_zeros()[::-1])[::-1]
        return self.select(np.flatnonzero((reversed_ranks % HOLD_OUT_INTERVAL == 0) == (split == "test")))

    def get_balanced_indices(self, count: int | None) -> np.ndarray:
        """Return `count` sorted indices (all for None), taken round-robin from the start of each class."""
        ranks = self.get_ranks_in_class()
        order = np.lexsort((self._get_labels_or_zeros(), ranks))
        class_count = int((ranks == 0).sum())
        if count is not None and count < class_count:  # neighbouring classes are often alike, as in ImageNet
            order = order[np.arange(count) * class_count // count]
        return np.sort(order[:count])

    def get_sample_indices(self) -> np.ndarray:
        """Return up to `SHAPE_SAMPLE_COUNT` evenly spaced indices."""
        return np.unique(np.linspace(0, len(self) - 1, SHAPE_SAMPLE_COUNT).round().astype(int))

    def get_ranks_in_class(self) -> np.ndarray:
        """Return, for each image, how many images of its class precede it."""
        return _compute_ranks(self._get_labels_or_zeros())

    def compute_fingerprint(self, indices: Sequence[int] | np.ndarray, workers: int) -> str:
        """Return a SHA-256 of the images at `indices`. Reading them also detects a corrupt file before any work."""
        with ThreadPoolExecutor(workers) as pool:
            return self.compute_digest(indices, self.read, pool, READ_BATCH_SIZE)

    def compute_digest(
        self,
        indices: Sequence[int] | np.ndarray,
        read: Callable[[int], np.ndarray | np.generic],
        pool: Executor,
        batch_size: int,
    ) -> str:
        """Return a SHA-256 of the labels at `indices` and of the value that `read` returns for each index.

        Args:
            indices: The images to hash.
            read: Maps an index to a NumPy array or scalar.
            pool: Runs `read`.
            batch_size: The maximum number of values in memory.
        """
        digest = hashlib.sha256(b"" if self.labels is None else self.labels[indices].tobytes())
        if (alternatives := self.get_alternatives(indices)) is not None:
            digest.update(alternatives.tobytes())
        with tqdm(desc="read", total=len(indices), unit=" images", delay=2) as bar:
            for batch in itertools.batched(indices, batch_size):
                for value in pool.map(read, batch):
                    digest.update(value.tobytes())
                bar.update(len(batch))
        return digest.hexdigest()

    def infer_shape(self) -> tuple[int, int, int]:
        """Return the most common (channels, height, width) in a sample, scaled to `MAX_DEFAULT_SIDE` at most.

        The channel count is the maximum. If at least half of the images have another aspect ratio, the shape is
        a square, which suits portrait and landscape images alike.
        """
        shapes = [self.read(index).shape for index in self.get_sample_indices()]
        height, width = statistics.mode(shape[1:] for shape in shapes)
        same_ratio_count = sum(abs(h * width / (w * height) - 1) < 0.05 for _, h, w in shapes)
        if 2 * same_ratio_count <= len(shapes):
            height = width = statistics.median_low(min(shape[1:]) for shape in shapes)
        scale = min(1, MAX_DEFAULT_SIDE / max(height, width))
        return max(shape[0] for shape in shapes), max(8, round(height * scale)), max(8, round(width * scale))

    def _get_labels_or_zeros(self) -> np.ndarray:
        return np.zeros(len(self), np.int64) if self.labels is None else self.labels


def _compute_ranks(labels: np.ndarray) -> np.ndarray:
    """Return, for each label, the number of equal labels that precede it."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty_like(order)
    sorted_labels = labels[order]
    class_starts = np.searchsorted(sorted_labels, sorted_labels)
    ranks[order] = np.arange(len(labels)) - class_starts
    return ranks


def to_array(image: Image.Image) -> np.ndarray:
    """Return the (channels, height, width) pixels of `image`."""
    return np.atleast_3d(np.array(image)).transpose(2, 0, 1)


def convert_image(
    image: np.ndarray,
    channels: int | None = None,
    size: tuple[int, ...] | None = None,
    resample: Image.Resampling = Image.Resampling.BICUBIC,
) -> np.ndarray:
    """Return a uint8 (channels, height, width) `image` with another channel count and size. None keeps either."""
    height, width = size or image.shape[1:]
    if (channels or len(image), height, width) == image.shape:
        return image
    mode = "L" if (channels or len(image)) == 1 else "RGB"
    return to_array(to_image(image).convert(mode).resize((width, height), resample))
