"""Colored squares on gray, with a model for each task that is exact under any pose and occlusion."""

import numpy as np
from PIL import Image

CLASSES = ["background", "red", "green", "blue"]
COLORS = np.array([(110, 110, 110), (220, 20, 20), (20, 220, 20), (20, 20, 220)], np.uint8)
SIDE = 48


def generate_masks(count, height=SIDE, width=SIDE):
    """Return (count, height, width) classes: a square near the center, and in most images one in a corner."""
    masks = np.zeros((count, height, width), np.uint8)
    for index, mask in enumerate(masks):
        mask[16 + index % 4 : 30 + index % 4, 18:32] = 1 + index % 3
        if index % 4:
            mask[:8, :8] = 1 + (index + 1) % 3
    return masks


def save_images(directory, images, names=None):
    """Save (N, height, width[, 3]) arrays as PNG files, and return the directory."""
    for index, image in enumerate(images):
        path = directory / (names[index] if names else f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(path)
    return directory


def segment_images(images):
    """Return (N, height, width) classes of (N, 3, height, width) images in 0..1: the channel that dominates."""
    ordered = np.sort(images, 1)
    return np.where(ordered[:, 1] < 0.42 * ordered[:, 2], 1 + images.argmax(1), 0)


def tag_images(images):
    """Return (N, 3) logits, positive for a color that covers at least four pixels."""
    areas = (segment_images(images)[:, None] == np.arange(1, 4)[:, None, None]).sum((2, 3))
    return np.log((areas + 0.5) / 4)


def embed_images(images):
    """Return (N, 3): the chroma of the median pixel."""
    medians = np.median(images, (2, 3))
    return medians - medians.mean(1, keepdims=True)


def generate_identities(count):
    """Return (count, 16, 16, 3) plain images of three hues, and each one's identity."""
    identities = np.arange(count) % 3
    colors = 90 + 70 * np.eye(3)[identities] + np.random.default_rng(0).integers(0, 12, (count, 3))
    return np.tile(colors[:, None, None].astype(np.uint8), (1, 16, 16, 1)), identities


def is_noisy(images):
    """Return (N,) flags for the perturbation `noise`, the only one that makes a flat region rough."""
    return np.median(abs(np.diff(images, 2, axis=3)), (1, 2, 3)) > 0.015


def add_noise_weakness(model, wrong_output):
    """Return `model`, except that it gives `wrong_output` for a noisy image."""

    def weak_model(images):
        outputs = model(images)
        outputs[is_noisy(images)] = wrong_output
        return outputs

    return weak_model
