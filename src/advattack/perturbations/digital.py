"""JPEG compression, loss of resolution and motion blur.

Each function takes uint8 (height, width, 1 or 3) and returns a new array of the same shape and type.
"""

import math

import cv2
import numpy as np

from advattack.perturbations.compositing import Field, Image

# Resampling by any factor blurs, so `apply_downscale` fades in until pixels are this fraction wider.
DOWNSCALE_FADE_IN = 0.25
# `cv2.filter2D` uses a Fourier transform above 11 x 11, which is slower than summing up to this many taps.
MAX_SPARSE_TAP_COUNT = 64


def apply_jpeg(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` encoded as a JPEG and decoded.

    Chroma is not subsampled, because that loss would remain at magnitude 0.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The scale of the standard quantisation tables, rounded to a whole libjpeg quality:
            0.5 is quality 75, 1 is quality 50 and 4 is quality 12.
        rng: Unused.
    """
    quality = max(1, round(100 - 50 * magnitude if magnitude < 1 else 50 / magnitude))
    if quality == 100:
        return image.copy()
    is_color = image.shape[2] == 3
    options = [cv2.IMWRITE_JPEG_QUALITY, quality]
    options += [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444]
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if is_color else image, options)
    decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR_RGB if is_color else cv2.IMREAD_GRAYSCALE)
    return np.asarray(decoded, np.uint8).reshape(image.shape)


def apply_downscale(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` averaged to a lower resolution and enlarged to its original size.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The growth of a pixel's width, as a fraction of the shorter side. At 0.01, a side
            of 200 pixels is sampled with pixels 1 + 2 times as wide.
        rng: Unused.
    """
    height, width = image.shape[:2]
    pixel_growth = magnitude * min(height, width)
    reduced_size = [max(1, round(side / (1 + pixel_growth))) for side in (width, height)]
    reduced = cv2.resize(image, reduced_size, interpolation=cv2.INTER_AREA)
    enlarged = cv2.resize(reduced, (width, height), interpolation=cv2.INTER_CUBIC)
    if pixel_growth < DOWNSCALE_FADE_IN:
        weight = pixel_growth / DOWNSCALE_FADE_IN
        enlarged = cv2.addWeighted(image, 1 - weight, enlarged, weight, 0)
    return np.asarray(enlarged, np.uint8).reshape(image.shape)


def apply_motion_blur(image: Image, magnitude: float, rng: np.random.Generator) -> Image:
    """Return `image` averaged along a straight line, as when the camera moves during the exposure.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The length of the motion, as a fraction of the shorter side.
        rng: Determines the direction.
    """
    kernel = _get_line_kernel(length=magnitude * min(image.shape[:2]), angle=math.pi * rng.random())
    if np.count_nonzero(kernel) > MAX_SPARSE_TAP_COUNT:
        blurred = cv2.filter2D(image, -1, kernel, borderType=cv2.BORDER_REFLECT)
        return np.asarray(blurred, np.uint8).reshape(image.shape)
    return _correlate_sparse(image, kernel)


def _get_line_kernel(length: float, angle: float) -> Field:
    """Return a square kernel that sums to 1: a centred line of `length` pixels, `angle` radians from +x."""
    direction = np.array([math.sin(angle), math.cos(angle)])
    major_component = np.abs(direction).max()
    # One tap for each pixel along the major axis. This many have the variance of the continuous line.
    tap_count = math.hypot(1, length * major_component)
    radius = math.ceil((tap_count - 1) / 2)
    steps = np.arange(-radius, radius + 1)
    rows, columns = radius + np.round(np.outer(direction / major_component, steps)).astype(np.intp)
    kernel = np.zeros((len(steps), len(steps)), np.float32)
    kernel[rows, columns] = np.minimum((tap_count + 1) / 2 - np.abs(steps), 1) / tap_count
    return kernel


def _correlate_sparse(image: Image, kernel: Field) -> Image:
    """Return the weighted mean of shifted copies of `image`, one for each non-zero tap of `kernel`."""
    height, width = image.shape[:2]
    radius = len(kernel) // 2
    padded = cv2.copyMakeBorder(image, radius, radius, radius, radius, cv2.BORDER_REFLECT)
    mean = np.zeros((height, width, *padded.shape[2:]), np.float32)
    total_weight = 0.0
    for row, column in np.argwhere(kernel):
        weight = float(kernel[row, column])
        total_weight += weight
        cv2.accumulateWeighted(
            padded[row : row + height, column : column + width], mean, weight / total_weight
        )
    return np.asarray(cv2.convertScaleAbs(mean), np.uint8).reshape(image.shape)
