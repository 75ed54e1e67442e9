"""Coordinate grids, noise fields and alpha blending for the perturbations that draw over an image.

A field is a float32 (rows, columns) array that spans the whole image, usually at a lower resolution.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

type Image = NDArray[np.uint8]
type Field = NDArray[np.float32]
type Shape = tuple[int, int]
type Color = tuple[int, int, int]


def get_field_shape(height: int, width: int, max_side: int, min_side: int = 1) -> Shape:
    """Return (height, width), scaled so that the shorter side is between `min_side` and `max_side`."""
    shorter_side = min(height, width)
    scale = min(max(shorter_side, min_side), max_side) / shorter_side
    return round(height * scale), round(width * scale)


def get_coordinates(shape: Shape) -> tuple[Field, Field]:
    """Return x (1, columns) and y (rows, 1), from the centre, in units of the shorter side."""
    x, y = ((np.arange(size, dtype=np.float32) - (size - 1) / 2) / min(shape) for size in shape[::-1])
    return x[None, :], y[:, None]


def resize_field(field: np.ndarray, shape: Shape) -> np.ndarray:
    """Return `field` at `shape`: averaged when it shrinks, interpolated when it grows."""
    interpolation = cv2.INTER_AREA if shape[0] < field.shape[0] else cv2.INTER_LINEAR
    return np.asarray(cv2.resize(field, shape[::-1], interpolation=interpolation))


def sample_noise(shape: Shape, rng: np.random.Generator, frequencies: tuple[int, ...]) -> Field:
    """Return smooth fractal noise with mean 0 and standard deviation 1.

    Args:
        shape: The field's (rows, columns).
        rng: The source of the lattice values.
        frequencies: Each octave's lattice cells along the shorter side. Amplitude is 1 / frequency.
    """
    noise = np.zeros(shape, np.float32)
    for frequency in frequencies:
        lattice_shape = get_field_shape(*shape, max_side=frequency, min_side=frequency)
        lattice = rng.random(lattice_shape).astype(np.float32) / frequency
        noise += cv2.resize(lattice, shape[::-1], interpolation=cv2.INTER_CUBIC)
    return (noise - noise.mean()) / noise.std()


def blend_overlay(image: Image, overlay: Image, opacity: Field) -> Image:
    """Return `overlay` over `image`, both (height, width, channels), with `opacity` in 0..1."""
    height, width, channel_count = image.shape
    # 8-bit arithmetic in place avoids the full-size float arrays of `cv2.blendLinear`.
    alpha = resize_field(cv2.convertScaleAbs(opacity, alpha=255), (height, width))
    if channel_count == 3:
        alpha = cv2.cvtColor(alpha, cv2.COLOR_GRAY2RGB)
    foreground = cv2.multiply(overlay, alpha, scale=1 / 255)
    transparency = cv2.bitwise_not(alpha, dst=alpha)
    background = cv2.multiply(image, transparency, dst=transparency, scale=1 / 255)
    return np.asarray(cv2.add(foreground, background, dst=foreground), np.uint8).reshape(image.shape)


def match_channels(rgb_image: Image, channel_count: int) -> Image:
    """Return `rgb_image` (height, width, 3), converted to luma if `channel_count` is 1."""
    if channel_count == 3:
        return rgb_image
    return np.asarray(cv2.cvtColor(rgb_image, cv2.COLOR_RGB2GRAY), np.uint8)[..., None]


def blend_color(image: Image, color: Color, opacity: Field) -> Image:
    """Return the RGB `color` over `image` (height, width, 1 or 3), with `opacity` in 0..1."""
    height, width, channel_count = image.shape
    row = match_channels(np.full((1, width, 3), color, np.uint8), channel_count)
    return blend_overlay(image, row.repeat(height, axis=0), opacity)
