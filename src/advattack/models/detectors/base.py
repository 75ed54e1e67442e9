"""The interface of an object detector."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Detections:
    """The M boxes that a detector reports for one image, at any score.

    Attributes:
        boxes: (M, 4) corners x0, y0, x1, y1, in the image's pixels.
        scores: (M,) in 0..1.
        labels: (M,) class numbers or names.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    def select(self, selection: np.ndarray) -> Self:
        return type(self)(self.boxes[selection], self.scores[selection], self.labels[selection])


class Detector(ABC):
    """Threads may call it concurrently.

    Attributes:
        class_names: By class number, if the model or its settings name them.
        fingerprint: A hash of its weights or, for a function, of its name.
        channels: Of the images that it takes.
    """

    class_names: tuple[str, ...] | None
    fingerprint: str
    channels: int = 3

    def detect_objects(self, images: Sequence[np.ndarray]) -> list[Detections]:
        """Return the boxes of each uint8 (channels, height, width) image.

        Only images of one size share a batch, since padding would change the boxes.
        """
        batches = (np.stack([*batch]) for _, batch in groupby(images, np.shape))
        return [detections for batch in batches for detections in self.detect_batch(batch)]

    @abstractmethod
    def detect_batch(self, images: np.ndarray) -> Sequence[Detections]:
        """Return the boxes of each of the uint8 (N, channels, height, width) `images`."""
