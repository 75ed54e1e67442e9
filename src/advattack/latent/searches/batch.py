"""The interface of a search that advances many samples together."""

from typing import Protocol

import numpy as np


class BatchSearch(Protocol):
    """`ask` and `tell` alternate. Each call names the samples that are still being searched."""

    def ask(self, sample_indices: np.ndarray) -> np.ndarray:
        """Return (N, D) normalized magnitudes: one candidate for each of the (N,) `sample_indices`."""

    def tell(
        self,
        sample_indices: np.ndarray,
        candidates: np.ndarray,
        margins: np.ndarray,
        probabilities: np.ndarray,
    ) -> None:
        """Record the results of the last `ask`.

        Args:
            sample_indices: (N,), as given to `ask`.
            candidates: (N, D), as they were queried after quantization.
            margins: (N,), negative for a failure.
            probabilities: (N, classes), or (N, 0) unless the search's options have `reads_probabilities`.
        """
