"""Magnitudes as the matrices and fields that both renderers apply.

The order is: warp, blur, colour matrix, light field, gamma, haze, noise.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from advattack.perturbations.base import Perturbation

HAZE_GRAY = 0.8
BLUR_RADIUS = 3  # standard deviations
NOISE_TILE = 256
_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


class Box(NamedTuple):
    """A region of an image, in pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


@dataclass(frozen=True)
class RenderParameters[T: (np.ndarray, Tensor)]:
    """The parameters of N images. Coordinates are in pixels from the centre of the model's view.

    Attributes:
        warp: (N, 3, 3) homographies from a perturbed image to its source.
        color: (N, channels, channels) matrices.
        offset: (N,) values that are added after `color`, as fractions of the image's mean.
        magnitudes: (N,) magnitudes by name.
        functions: The perturbations that the OpenCV renderer applies after the fused pass.
    """

    warp: T
    color: T
    offset: T
    magnitudes: Mapping[str, T]
    functions: tuple[Perturbation, ...] = ()

    @staticmethod
    def from_tensors(
        magnitudes: Mapping[str, Tensor], height: int, width: int, channels: int
    ) -> RenderParameters[Tensor]:
        """Build the parameters for a view of this shape. Gradients flow back to `magnitudes`."""
        gain = magnitudes["exposure"] * magnitudes["contrast"]
        color = gain[:, None, None] * (_build_color_matrices(magnitudes) if channels == 3 else 1)
        warp = _build_warps(magnitudes, height, width)
        return RenderParameters(warp, color, magnitudes["exposure"] - gain, magnitudes)

    @staticmethod
    def from_arrays(
        magnitudes: Mapping[str, np.ndarray],
        height: int,
        width: int,
        channels: int,
        functions: tuple[Perturbation, ...] = (),
    ) -> RenderParameters[np.ndarray]:
        """As `from_tensors`, for the OpenCV renderer."""
        tensors = {name: torch.from_numpy(values) for name, values in magnitudes.items()}
        built = RenderParameters.from_tensors(tensors, height, width, channels)
        return RenderParameters(
            built.warp.numpy(), built.color.numpy(), built.offset.numpy(), magnitudes, functions
        )

    def compute_light_factors(self, x: T, y: T, indices: int | slice) -> tuple[list[T], list[T]]:
        """Return two factors for each pixel row and two for each column, whose dot product is a pixel's gain.

        Args:
            x: (width,) column positions, which are -1 and 1 at the view's edges. The light is constant past them.
            y: (height,) row positions, likewise.
            indices: The images to compute them for.
        """
        x, y = x.clip(-1, 1), y.clip(-1, 1)
        vignette = self.magnitudes["vignette"][indices, None]
        column_gain = 1 + self.magnitudes["shade_x"][indices, None] * x
        row_gain = 1 + self.magnitudes["shade_y"][indices, None] * y
        row_factors = [row_gain * (1 - vignette), row_gain * vignette * (1 - y**2)]
        return row_factors, [column_gain, column_gain * (1 - x**2)]


def normalize_positions(start: int, count: int, side: int) -> np.ndarray:
    """Return the positions of `count` pixels from index `start`, scaled so that a view's edges are -1 and 1."""
    return (np.arange(start, start + count) - (side - 1) / 2) / (side / 2)


@lru_cache(8)
def get_noise_field(box: Box, channels: int, seed: int = 0) -> np.ndarray:
    """Return (height, width, channels) unit noise for a `box` that is relative to the view's corner."""
    # NumPy promises never to change RandomState's stream, and stored failures are rendered again.
    tile = np.random.RandomState(seed).standard_normal((NOISE_TILE, NOISE_TILE, channels)).astype(np.float32)
    rows, columns = (np.arange(axis.start, axis.stop) % NOISE_TILE for axis in box.slices)
    field = tile[rows][:, columns]
    return np.ascontiguousarray(field)


def _build_warps(magnitudes: Mapping[str, Tensor], height: int, width: int) -> Tensor:
    angle = magnitudes["rotate"].deg2rad()
    cos, sin = angle.cos(), angle.sin()
    zero, one = torch.zeros_like(angle), torch.ones_like(angle)
    scale_x, scale_y = magnitudes["zoom"] * magnitudes["stretch"], magnitudes["zoom"] / magnitudes["stretch"]
    shift_x, shift_y = magnitudes["shift_x"] * width, magnitudes["shift_y"] * height
    tilt_x, tilt_y = magnitudes["tilt_x"] / (width / 2), magnitudes["tilt_y"] / (height / 2)
    scaling = _stack_matrices(
        [1 / scale_x, magnitudes["shear"] / scale_x, zero], [zero, 1 / scale_y, zero], [zero, zero, one]
    )
    rotation = _stack_matrices([cos, -sin, zero], [sin, cos, zero], [zero, zero, one])
    translation = _stack_matrices([one, zero, -shift_x], [zero, one, -shift_y], [zero, zero, one])
    perspective = _stack_matrices([one, zero, zero], [zero, one, zero], [tilt_x, tilt_y, one])
    return scaling @ rotation @ translation @ perspective


def _build_color_matrices(magnitudes: Mapping[str, Tensor]) -> Tensor:
    """Saturation and hue scale and rotate the chroma of YIQ. Warmth and tint are a camera's white balance."""
    angle, saturation = magnitudes["hue"].deg2rad(), magnitudes["saturation"]
    cos, sin, zero = saturation * angle.cos(), saturation * angle.sin(), torch.zeros_like(angle)
    chroma = _stack_matrices([zero + 1, zero, zero], [zero, cos, sin], [zero, -sin, cos])
    red_gain = magnitudes["warmth"].sqrt()
    white_balance = torch.stack([red_gain, magnitudes["tint"], 1 / red_gain], 1)
    to_yiq, from_yiq = _get_yiq_matrices(angle.dtype, angle.device)
    return white_balance[:, :, None] * (from_yiq @ chroma @ to_yiq)


@lru_cache
def _get_yiq_matrices(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # a later caller may need gradients
        return torch.tensor(np.stack([_YIQ, np.linalg.inv(_YIQ)]), dtype=dtype, device=device)


def _stack_matrices(*rows: list[Tensor]) -> Tensor:
    return torch.stack([entry for row in rows for entry in row], 1).view(-1, 3, 3)
