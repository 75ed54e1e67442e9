"""A repair's training images, as batches of one size on the device."""

import hashlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from advattack.data.image_collection import ImageCollection, convert_image
from advattack.errors import AdvattackError
from advattack.models.classifier import Classifier
from advattack.perturbations.render_parameters import Box

CACHE_BYTES = 2**30  # images beyond this are decoded again in every epoch
READ_BATCH_SIZE = 256
HELD_OUT_FRACTION, MAX_HELD_OUT_COUNT = 0.15, 1000
PATH_HINT = "Set repair.path to a directory of other images, with a subdirectory for each class."


class TrainingImages:
    """Serves windows: crops that hold the model's `view`, and the margin around it that every image has.

    `images` are already resized for the model. Any with the same pixels as one of `test_images` is left out.
    """

    def __init__(
        self,
        images: ImageCollection,
        test_images: ImageCollection,
        classifier: Classifier,
        device: torch.device,
        workers: int,
    ) -> None:
        self.device, self.workers, self.shape = device, workers, test_images.read(0).shape
        if (resize_crop := classifier.resize_crop) and isinstance(resize_crop.resize, int):
            self.shape = (self.shape[0], resize_crop.resize, resize_crop.resize)
        self.view = Box(*classifier.get_crop_box(*self.shape[1:]))
        size = None if resize_crop else self.shape[1:]
        images = images.replace(
            read=lambda index, read=images.read: convert_image(read(index), self.shape[0], size)
        )

        test_digests = set(map(_hash_image, self._read_images(test_images, np.arange(len(test_images)))))
        training_indices, free_bytes = [], CACHE_BYTES
        self._cached: list[np.ndarray] = []
        decoded = self._read_images(images, np.arange(len(images)))
        for index, image in enumerate(tqdm(decoded, "reading", len(images), unit=" images", delay=2)):
            if _hash_image(image) not in test_digests:
                training_indices.append(index)
                if (free_bytes := free_bytes - image.nbytes) >= 0:
                    self._cached.append(image)
        self.collection = images.select(training_indices)
        labels = np.zeros(len(self)) if images.labels is None else self.collection.labels
        self.labels = torch.tensor(labels, dtype=torch.int64, device=device)
        if images.labels is not None and len(self.labels.unique()) < 2:
            raise AdvattackError(
                f"Of {len(images):,} training images, {len(training_indices):,} are not also test images, "
                f"and they have fewer than two classes. {PATH_HINT}"
            )
        self.training_indices, self.held_out_indices = torch.arange(len(self)), torch.arange(0)
        self._stacked: Tensor | None = None
        if self._cached and free_bytes >= 0 and all(image.shape == self.shape for image in self._cached):
            self._stacked, self._cached = torch.from_numpy(np.stack(self._cached)).to(device), []

    def hold_out(self, seed: int) -> None:
        """Move random images from `training_indices` to `held_out_indices`, in proportion from each class."""
        shuffled = np.random.default_rng(seed).permutation(len(self))
        labels = self.labels.cpu().numpy()[shuffled]
        ranks = self.collection.select(shuffled).get_ranks_in_class()
        class_sizes = np.bincount(labels)[labels]
        spare_count = int(np.count_nonzero(class_sizes - ranks > 1))  # each class keeps its last image
        if not spare_count:
            raise AdvattackError(
                f"A repair holds out training images, but each class has only one. Raise repair.images. {PATH_HINT}"
            )
        count = min(MAX_HELD_OUT_COUNT, spare_count, math.ceil(HELD_OUT_FRACTION * len(self)))
        order = np.argsort((ranks + 1) / class_sizes, kind="stable")
        self.held_out_indices, self.training_indices = torch.from_numpy(shuffled[order]).tensor_split([count])

    def __len__(self) -> int:
        return len(self.collection)

    def read_batch(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return (N, C, H, W) windows in 0..1 and their labels. Offsets are in the middle half of their range."""
        device_indices = indices.to(self.device)
        if self._stacked is not None:
            return self._stacked[device_indices] / 255, self.labels[device_indices]
        decoded = self._read_images(self.collection, indices[indices >= len(self._cached)].numpy())
        images = [
            self._cached[index] if index < len(self._cached) else next(decoded) for index in indices.tolist()
        ]
        offsets = (0.25 + torch.rand(len(indices), 2) / 2).tolist()
        windows = np.stack(
            [self._crop_window(image, offset) for image, offset in zip(images, offsets, strict=True)]
        )
        return torch.from_numpy(windows).to(self.device) / 255, self.labels[device_indices]

    def crop_views(self, windows: Tensor) -> Tensor:
        """Return the part of each window that the model sees."""
        return windows[..., *self.view.slices]

    def _crop_window(self, image: np.ndarray, offset: list[float]) -> np.ndarray:
        top = round(offset[0] * (image.shape[1] - self.shape[1]))
        left = round(offset[1] * (image.shape[2] - self.shape[2]))
        return image[:, top : top + self.shape[1], left : left + self.shape[2]]

    def _read_images(self, images: ImageCollection, indices: np.ndarray) -> Iterator[np.ndarray]:
        with ThreadPoolExecutor(self.workers) as pool:
            for start in range(0, len(indices), READ_BATCH_SIZE):
                groups = np.array_split(indices[start : start + READ_BATCH_SIZE], self.workers)
                for decoded in pool.map(lambda group: [*map(images.read, group.tolist())], groups):
                    yield from decoded


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator for the duration of the context."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        yield


def _hash_image(image: np.ndarray) -> bytes:
    return hashlib.sha256(image.tobytes()).digest()
