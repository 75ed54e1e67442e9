"""Perturbs one 8-bit image at a time, on a CPU. Its bytes are the ones that are graded and exported."""

import math
import zlib
from functools import cached_property

import cv2
import numpy as np

from advattack.errors import AdvattackError, wrap_errors
from advattack.perturbations.base import Perturbation
from advattack.perturbations.builtin import FUSED_PERTURBATIONS
from advattack.perturbations.render_parameters import (
    BLUR_RADIUS,
    HAZE_GRAY,
    Box,
    RenderParameters,
    get_noise_field,
    normalize_positions,
)

_GRAY_VALUES = np.arange(256) / 255

type Parameters = RenderParameters[np.ndarray]


class SourceImage:
    """A clean image, with the region of it that the model sees.

    Args:
        pixels: uint8 (channels, height, width).
        view: The model's crop.
    """

    def __init__(self, pixels: np.ndarray, view: Box) -> None:
        self.interleaved, self.view = np.ascontiguousarray(pixels.transpose(1, 2, 0)), view
        self.height, self.width, self.channels = self.interleaved.shape

    @property
    def pixels(self) -> np.ndarray:
        return self.interleaved.transpose(2, 0, 1)

    @property
    def clean_view(self) -> np.ndarray:
        return self.interleaved[self.view.slices].transpose(2, 0, 1)

    @cached_property
    def mean(self) -> float:
        return sum(cv2.mean(self.interleaved)) / self.channels

    @cached_property
    def checksum(self) -> int:
        return zlib.crc32(self.interleaved.data)

    def render_view(self, parameters: Parameters, index: int) -> np.ndarray:
        """Return the model's uint8 (channels, height, width) view under entry `index` of `parameters`."""
        if any(parameters.magnitudes[entry.name][index] for entry in parameters.functions):
            return self.render_full(parameters, index)[:, *self.view.slices]
        return self._render_fused(parameters, index, self.view).transpose(2, 0, 1)

    def render_full(self, parameters: Parameters, index: int) -> np.ndarray:
        """Return the uncropped image, whose crop equals `render_view`."""
        magnitudes = {name: float(values[index]) for name, values in parameters.magnitudes.items()}
        if all(magnitudes[entry.name] == entry.neutral for entry in FUSED_PERTURBATIONS):
            image = self.interleaved.copy()
        else:
            image = self._render_fused(parameters, index, Box(0, 0, self.height, self.width))
            if self.view[2:] != image.shape[:2]:  # a warp's rounding depends on where it starts
                image[self.view.slices] = self._render_fused(parameters, index, self.view)
        for perturbation in parameters.functions:
            if magnitudes[perturbation.name]:
                image = self._apply_function(perturbation, image, magnitudes)
        return image.transpose(2, 0, 1)

    def _apply_function(
        self, perturbation: Perturbation, image: np.ndarray, magnitudes: dict[str, float]
    ) -> np.ndarray:
        assert perturbation.function is not None
        rng = np.random.default_rng([self.checksum, zlib.crc32(perturbation.name.encode())])
        positions = [magnitudes[position.name] for position in perturbation.positions]
        fix = "It is called as function(image, magnitude, rng), and returns uint8 (height, width, channels)."
        with wrap_errors(f"The perturbation {perturbation.name} failed", fix):
            result = np.asarray(perturbation.function(image, magnitudes[perturbation.name], rng, *positions))
        result = result[..., None] if result.ndim == 2 else result  # OpenCV drops a single channel
        if result.shape != image.shape or result.dtype != np.uint8:
            raise AdvattackError(
                f"The perturbation {perturbation.name} must return uint8 {image.shape}, "
                f"got {result.dtype} {result.shape}."
            )
        return np.require(result, requirements=["C", "W"])

    def _render_fused(self, parameters: Parameters, index: int, box: Box) -> np.ndarray:
        view, magnitudes = self.view, parameters.magnitudes
        pixels = self._warp_and_blur(parameters.warp[index], magnitudes["blur"][index], box)

        offset = np.full(self.channels, parameters.offset[index] * self.mean)
        color_matrix = np.column_stack([parameters.color[index], offset])
        colored = cv2.transform(pixels.astype(np.float32), color_matrix).reshape(box.height, -1)

        relative_box = box._replace(top=box.top - view.top, left=box.left - view.left)
        x = normalize_positions(relative_box.left, box.width, view.width).repeat(self.channels)
        y = normalize_positions(relative_box.top, box.height, view.height)
        row_factors, column_factors = parameters.compute_light_factors(x, y, index)
        gains = np.array(row_factors, np.float32).T @ np.array(column_factors, np.float32)
        lit = cv2.multiply(colored, gains, dtype=cv2.CV_8U)

        haze = magnitudes["haze"][index]
        tone_curve = 255 * (_GRAY_VALUES ** magnitudes["gamma"][index] * (1 - haze) + haze * HAZE_GRAY)
        toned = cv2.LUT(lit, tone_curve.astype(np.float32))

        noise = get_noise_field(relative_box, self.channels).reshape(box.height, -1)
        noisy = cv2.addWeighted(toned, 1, noise, 255 * magnitudes["noise"][index], 0, dtype=cv2.CV_8U)
        return noisy.reshape(box.height, box.width, self.channels)

    def _warp_and_blur(self, warp: np.ndarray, sigma: float, box: Box) -> np.ndarray:
        radius = math.ceil(BLUR_RADIUS * sigma)  # the blur reads real pixels around the box
        center_x = self.view.left + (self.view.width - 1) / 2
        center_y = self.view.top + (self.view.height - 1) / 2
        from_box = _build_translation(box.left - radius - center_x, box.top - radius - center_y)
        pixels = cv2.warpPerspective(
            self.interleaved,
            _build_translation(center_x, center_y) @ warp @ from_box,
            (box.width + 2 * radius, box.height + 2 * radius),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REFLECT,
        )
        if not radius:
            return pixels
        return cv2.GaussianBlur(pixels, (2 * radius + 1,) * 2, sigma)[radius:-radius, radius:-radius]


def _build_translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])
