"""Occlusion by a fallen leaf on the lens."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from advattack.perturbations.compositing import (
    Field,
    Image,
    blend_overlay,
    get_coordinates,
    get_field_shape,
    match_channels,
    resize_field,
    sample_noise,
)

MAX_CENTER_OFFSET = 0.35  # of the shorter side, at x or y = ±1
LEAF_ANGLE = math.radians(-50)
LEAF_ASPECT_RATIO = 0.6
LEAF_COLORS = np.array([(122, 76, 36), (104, 104, 42)], np.float32)  # the ends of the range: brown, olive
EDGE_WIDTH = 0.015  # of the shorter side; the leaf is out of focus


@dataclass(frozen=True)
class _Leaf:
    """A leaf's geometry as fields, in units of the image's shorter side."""

    along: Field  # the coordinate along the midrib
    across: Field  # the signed distance from the midrib
    depth: Field  # positive inside the outline, and growing towards the centre
    half_length: float


def get_occlusion_mask(height: int, width: int, magnitude: float, x: float, y: float) -> NDArray[np.bool_]:
    """Return a boolean (height, width) mask. `apply_occlusion` changes no pixel outside it.

    The arguments are those of `apply_occlusion`. The mask of a larger magnitude contains a smaller one's.
    """
    return resize_field(_get_leaf(height, width, magnitude, x, y).depth, (height, width)) > 0


def apply_occlusion(
    image: Image, magnitude: float, rng: np.random.Generator, x: float = 0.0, y: float = 0.0
) -> Image:
    """Return a copy of `image` with an opaque, slightly defocused leaf in front of it.

    Args:
        image: uint8 (height, width, 1 or 3).
        magnitude: The fraction of the image's area that is covered, at any position.
        rng: Determines the leaf's colour and mottling, but not its outline.
        x: The leaf's position in the image's central square, from -1 (left) to 1 (right).
        y: The same, from -1 (top) to 1 (bottom).
    """
    height, width, channel_count = image.shape
    leaf = _get_leaf(height, width, magnitude, x, y)
    opacity = resize_field(leaf.depth / EDGE_WIDTH, (height, width))
    np.clip(opacity, 0, 1, out=opacity)
    texture = cv2.resize(match_channels(_render_texture(leaf, rng), channel_count), (width, height))
    return blend_overlay(image, np.asarray(texture, np.uint8), opacity)


def _get_leaf(height: int, width: int, magnitude: float, x: float, y: float) -> _Leaf:
    """Return the leaf at (`x`, `y`) whose visible part covers `magnitude` of the image."""
    grid_x, grid_y = get_coordinates(get_field_shape(height, width, max_side=64))
    grid_x, grid_y = grid_x - MAX_CENTER_OFFSET * float(x), grid_y - MAX_CENTER_OFFSET * float(y)
    along = grid_x * math.cos(LEAF_ANGLE) + grid_y * math.sin(LEAF_ANGLE)
    across = grid_y * math.cos(LEAF_ANGLE) - grid_x * math.sin(LEAF_ANGLE)

    # The half-length of the smallest leaf that covers each point. The outline is two parabolas,
    # skewed so that the base is wider than the tip.
    lateral = np.abs(across) / (2 * LEAF_ASPECT_RATIO)
    covering_size = lateral + np.sqrt(lateral**2 + along**2)
    angle = np.arctan2(across, along)
    covering_size *= 1 + 0.1 * np.cos(angle) - 0.09 * np.cos(3 * angle) + 0.015 * np.sin(19 * angle)

    covered_count = min(round(magnitude * covering_size.size), covering_size.size - 1)
    half_length = float(np.partition(covering_size.ravel(), covered_count)[covered_count])
    return _Leaf(along, across, half_length - covering_size, half_length)


def _render_texture(leaf: _Leaf, rng: np.random.Generator) -> Image:
    """Return the RGB surface of `leaf`, at the resolution of its fields."""
    color = LEAF_COLORS[0] + rng.random() * (LEAF_COLORS[1] - LEAF_COLORS[0])
    mottling = sample_noise(leaf.depth.shape, rng, (10, 30))
    midrib_distance = np.abs(leaf.across)
    midrib = np.clip(1 - midrib_distance / 0.012, 0, 1)
    vein_phase = (leaf.along - 0.9 * midrib_distance) * (22 / max(leaf.half_length, EDGE_WIDTH))
    veins = np.clip(4 * np.cos(vein_phase) - 3, 0, 1)
    fold_shading = np.clip(leaf.across / 0.02, -1, 1)
    brightness = 1 + 0.09 * mottling + 0.1 * fold_shading + 0.45 * np.maximum(midrib, 0.5 * veins)
    return np.asarray(
        cv2.merge([cv2.convertScaleAbs(brightness, alpha=float(value)) for value in color]), np.uint8
    )
