"""Compares predictions with images that may have several acceptable labels."""

import numpy as np


def is_accepted(
    predicted: np.ndarray, labels: np.ndarray | int, alternatives: np.ndarray | None = None
) -> np.ndarray:
    """Return whether each prediction is its image's label or one of its other acceptable labels.

    Args:
        predicted: (N,) class indices.
        labels: (N,) class indices, or one for all.
        alternatives: (N, K) further acceptable class indices, padded with -1.
    """
    accepted = np.asarray(predicted == labels)
    if alternatives is None:
        return accepted
    return np.asarray(accepted | (np.asarray(predicted)[..., None] == alternatives).any(-1))
