"""MNIST and CIFAR-10: from ADVATTACK_DATA, else downloaded by torchvision to the cache."""

import gzip
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

import numpy as np

from advattack.data.images import ImageDataset, ImageSet, Split
from advattack.errors import wrap_errors
from advattack.files import find_local_path, get_cache_directory
from advattack.settings import settings


@settings
class BuiltinDataset(ImageDataset, ABC):
    """A benchmark dataset that torchvision can download.

    Attributes:
        class_names: The names in label order.
        torchvision_name: The class in `torchvision.datasets`.
        downloaded_file: A path under the data cache that exists after a complete download.
    """

    class_names: ClassVar[tuple[str, ...]]
    torchvision_name: ClassVar[str]
    downloaded_file: ClassVar[str]

    def load(self, split: Split) -> ImageSet:
        if directory := find_local_path("ADVATTACK_DATA", self.kind):
            with wrap_errors(
                f"Cannot read {directory}", "docs/configuration.md lists the files it should hold."
            ):
                return ImageSet(*self._read_directory(directory, split), self.class_names)
        import torchvision

        with wrap_errors(
            f"Cannot download {self.kind}", "Without a network, point ADVATTACK_DATA at a copy."
        ):
            source = getattr(torchvision.datasets, self.torchvision_name)
            dataset = source(get_cache_directory("data"), train=split == "train", download=True)
        pixels = np.asarray(dataset.data)
        pixels = pixels[:, None] if pixels.ndim == 3 else pixels.transpose(0, 3, 1, 2)
        return ImageSet(np.ascontiguousarray(pixels), np.asarray(dataset.targets), self.class_names)

    def is_available(self) -> bool:
        return bool(find_local_path("ADVATTACK_DATA", self.kind)) or (
            get_cache_directory("data").joinpath(self.downloaded_file).exists()
        )

    def get_class_names(self) -> tuple[str, ...]:
        return self.class_names

    @abstractmethod
    def _read_directory(self, directory: Path, split: Split) -> tuple[np.ndarray, np.ndarray]:
        """Return the uint8 (N, channels, height, width) pixels and int64 (N,) labels of a local copy."""


@settings
class Mnist(BuiltinDataset):
    kind = "mnist"
    class_names = tuple("0123456789")
    torchvision_name = "MNIST"
    downloaded_file = "MNIST/raw/t10k-labels-idx1-ubyte"

    def _read_directory(self, directory: Path, split: Split) -> tuple[np.ndarray, np.ndarray]:
        def read_idx_file(name: str, header_size: int) -> np.ndarray:
            path = directory / f"{'train' if split == 'train' else 't10k'}-{name}-ubyte.gz"
            return np.frombuffer(bytearray(gzip.decompress(path.read_bytes())), np.uint8, offset=header_size)

        pixels = read_idx_file("images-idx3", header_size=16).reshape(-1, 1, 28, 28)
        return pixels, read_idx_file("labels-idx1", header_size=8).astype(np.int64)


@settings
class Cifar10(BuiltinDataset):
    kind = "cifar10"
    class_names = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
    torchvision_name = "CIFAR10"
    downloaded_file = "cifar-10-batches-py/test_batch"

    def _read_directory(self, directory: Path, split: Split) -> tuple[np.ndarray, np.ndarray]:
        from advattack.data.parquet_images import read_parquet_images

        return read_parquet_images(sorted(directory.glob(f"{split}*.parquet")), 3, (32, 32))
