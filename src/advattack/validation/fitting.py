"""Fits a probe to a dataset's labeled images, or loads a bundled or cached one."""

import hashlib
import logging
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from advattack.data.images import ImageSet
from advattack.files import get_cache_directory
from advattack.models.classifier import adapt_pixels
from advattack.validation.distances import compute_median_spacing
from advattack.validation.distortions import DISTORTIONS, distort_images
from advattack.validation.embeddings import Embedder, quantize_features
from advattack.validation.failure_modes import compute_mode_radius
from advattack.validation.probe import Probe, fit_heads

log = logging.getLogger(__name__)
BUNDLED_PROBES = Path(__file__).with_name("probes")
VERSION = 1  # of the method, in the names of cached probes
IMAGES = 3000  # over all classes. Three times as many add about one point of accuracy on CIFAR-10
MIN_IMAGES_PER_CLASS = 8
MIN_DISTORTED_IMAGES = 400
# Real images of a class are all far apart in feature space: at the median, all attacks would share one mode.
MODE_PERCENTILE = 10
BATCH_SIZE = 16 * len(DISTORTIONS)


def load_bundled_probe(dataset: str, shape: tuple[int, ...]) -> Probe | None:
    """Return the bundled probe of `dataset`, or None if there is none for images of `shape`."""
    path = BUNDLED_PROBES / f"{dataset}.safetensors"
    return probe if path.exists() and (probe := Probe.load(path)).shape == shape else None


def load_or_fit_probe(images: ImageSet, classes: int, shape: tuple[int, ...], embedder: Embedder) -> Probe:
    """Fit a probe once and cache it, so that every audit of these images on this machine uses the same one."""
    digest = hashlib.sha256(repr((VERSION, classes, shape)).encode())
    for row in _sample_balanced_indices(images.labels, classes, IMAGES):
        digest.update(images.pixels[row].tobytes() + int(images.labels[row]).to_bytes(4))
    path = get_cache_directory("probes") / f"{digest.hexdigest()[:32]}.safetensors"
    if not path.exists():
        log.info("Fitting a probe to the dataset's training images; later audits reuse it.")
        fit_probe(images, classes, shape, embedder).save(path)
    return Probe.load(path)


def fit_probe(
    images: ImageSet, classes: int, shape: tuple[int, ...], embedder: Embedder, count: int = IMAGES
) -> Probe:
    """Fit a probe for generated images of (C, H, W) `shape`, on about `count` of `images`.

    Each of the first `classes` classes needs at least MIN_IMAGES_PER_CLASS images.
    """
    rows, rng = _sample_balanced_indices(images.labels, classes, count), torch.Generator().manual_seed(0)
    sources = np.arange(max(MIN_DISTORTED_IMAGES, len(rows) // 2)) % len(rows)
    with tqdm(desc="probe", total=len(rows) + len(sources), unit=" images", delay=2) as bar:

        def embed_images(chosen: np.ndarray, distorted: bool) -> Tensor:
            features = []
            for start in range(0, len(chosen), BATCH_SIZE):
                batch_indices = chosen[start : start + BATCH_SIZE]
                pixels = convert_to_shape(images.pixels[batch_indices], shape)
                features.append(embedder(distort_images(pixels, rng) if distorted else pixels))
                bar.update(len(pixels))
            return torch.cat(features)

        real, distorted_features = (
            embed_images(rows, distorted=False),
            embed_images(rows[sources], distorted=True),
        )
    labels = torch.from_numpy(images.labels[rows]).long()
    by_class = [quantize_features(real[labels == label]) for label in range(classes)]
    return Probe(
        *fit_heads(real, labels, classes, distorted_features, torch.from_numpy(sources)),
        shape=shape,
        radii=[compute_median_spacing(points) for points in by_class],
        kind_radii=[compute_mode_radius(points, MODE_PERCENTILE) for points in by_class],
    )


def convert_to_shape(pixels: np.ndarray, shape: tuple[int, ...]) -> Tensor:
    """Convert uint8 (N, C, H, W) `pixels` to the generator's `shape`, so that size and color reveal nothing."""
    if pixels.shape[1:] == shape:
        return torch.from_numpy(pixels)
    batches = torch.from_numpy(pixels).split(BATCH_SIZE)
    return torch.cat(
        [adapt_pixels(batch.float(), shape[0], shape[1:]).round().to(torch.uint8) for batch in batches]
    )


def _sample_balanced_indices(labels: np.ndarray, classes: int, count: int) -> np.ndarray:
    """Return shuffled indices, equally many per class where the class has enough images."""
    rng, per_class = np.random.default_rng(0), max(MIN_IMAGES_PER_CLASS, count // classes)
    rows = [rng.permutation(np.flatnonzero(labels == label))[:per_class] for label in range(classes)]
    return rng.permutation(np.concatenate(rows))
