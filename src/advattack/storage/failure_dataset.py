"""`Failures` as a torch Dataset. It is a separate module because exports must not import torch."""

import functools
import math
import tempfile
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import torch

from advattack.storage.failures import Failures, ImageReader


class FailureDataset(Failures, torch.utils.data.Dataset[tuple[torch.Tensor, int]]):
    """Each item is (float32 (C, H, W) image in [0, 1], true label)."""

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        row = range(len(self))[row]
        return torch.tensor(self.read(row)) / 255, int(self.index["label"].iat[row])

    @functools.cached_property
    def _read_from_copy(self) -> ImageReader:
        """A picklable reader of a temporary file of all the pixels, which is deleted with this object."""
        self._temporary = tempfile.TemporaryDirectory(prefix="advattack-")
        path, layout = Path(self._temporary.name, "pixels"), []
        with path.open("wb") as file:
            for pixels in map(self.read, range(len(self))):
                layout.append((file.tell(), *pixels.shape))
                file.write(pixels.tobytes())
        return functools.partial(_read_from_file, path, np.array(layout))


def _read_from_file(path: Path, layout: np.ndarray, row: int) -> np.ndarray:
    offset, *shape = layout[row].tolist()
    return np.fromfile(path, np.uint8, math.prod(shape), offset=offset).reshape(shape)


def _reduce_dataset(failures: FailureDataset) -> tuple[type[FailureDataset], tuple[object, ...]]:
    """A DataLoader pickles its dataset for each worker, and `read` may hold models that cannot be pickled."""
    return FailureDataset, (failures.index, failures._read_from_copy)


ForkingPickler.register(FailureDataset, _reduce_dataset)
