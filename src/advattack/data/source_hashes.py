"""Identifies the origin of each adversarial example, so that an export keeps those of one origin in one split."""

import hashlib

import pandas as pd

from advattack.data.images import ImageDataset
from advattack.errors import AdvattackError


def hash_sources(index: pd.DataFrame, dataset: ImageDataset) -> list[bytes]:
    """Return a SHA-256 digest for each row of `index`, equal for rows of one origin.

    The origin of a perturbed image is its source's decoded pixels, before any model's preprocessing. It is
    therefore the same under every file name and in every run. That of a generated image is its seed and label.

    Args:
        index: `Failures.index`.
        dataset: The run's dataset, which is read only for perturbed images.

    Raises:
        AdvattackError: A source image is not in `dataset`.
    """
    if "image" not in index:
        runs = zip(index["seed"], index["label"], strict=True)
        return [hashlib.sha256(f"{seed}-{label}".encode()).digest() for seed, label in runs]

    images = dataset.open_images("test", hold_out=False)
    image_indices = {images.get_source(image_index): image_index for image_index in range(len(images))}
    sources = index["source"] if "source" in index else "image " + index["image"].astype(str)
    digests = {}
    for source in sources.unique():
        if source not in image_indices:
            raise AdvattackError(
                f"--split reads each source image to find duplicates, but {source} is missing from the "
                "dataset. Restore it, or set dataset.path to the images' current location."
            )
        digests[source] = hashlib.sha256(images.read(image_indices[source]).tobytes()).digest()
    return [digests[source] for source in sources]
