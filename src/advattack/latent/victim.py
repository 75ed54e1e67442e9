"""The classifier under attack, with a count of the images that it sees outside the budget."""

import threading

import numpy as np
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.models.backend import AcceleratedModel, accelerate_model
from advattack.models.classifier import Classifier


class Victim:
    """Wraps the attacked classifier. Thread-safe after `warm_up`."""

    def __init__(self, classifier: Classifier) -> None:
        self.classifier = classifier
        self.accelerated: AcceleratedModel | None = None
        self._accounted, self._lock = 0, threading.Lock()  # budgeted or already reported queries

    def warm_up(self, example: Tensor) -> AcceleratedModel:
        """Accelerate the classifier for batches with the shape of `example`."""
        self.accelerated = self.accelerated or accelerate_model(self.classifier, (example,), example.device)
        return self.accelerated

    def query(self, images: Tensor, in_budget: bool = True) -> np.ndarray:
        """Return (N, classes) probabilities for (N, C, H, W) `images` in [0, 1].

        Raises:
            AdvattackError: An image or a probability is not finite.
        """
        assert self.accelerated is not None
        with self._lock:
            self._accounted += len(images) if in_budget else 0
        probabilities = self.accelerated(images)
        # A ReLU or a max can hide a NaN in an image, so it is carried past the classifier.
        output = (probabilities + 0 * images.flatten(1).sum(1, keepdim=True)).cpu().numpy()
        if not np.isfinite(output).all():
            culprit = "classifier" if images.isfinite().all() else "generator"
            raise AdvattackError(
                f"The {culprit} returned NaN or infinity. Check its weights. Finished work is saved."
            )
        return output

    def take_unbudgeted_count(self) -> int:
        """Return the number of queries outside the budget since the previous call."""
        with self._lock:
            # The difference is negative while a budgeted query is in progress.
            count = max(0, self.classifier.query_count.count - self._accounted)
            self._accounted += count
        return count
