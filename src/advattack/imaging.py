"""Conversions between float tensors, uint8 arrays and encoded images."""

from __future__ import annotations

import base64
import io
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

if TYPE_CHECKING:
    from torch import Tensor

LOSSLESS_SIDE = 128  # above it, a high-quality JPEG looks the same at a fifth of the size


def to_bytes(images: Tensor) -> np.ndarray:
    """Convert floats in [0, 1] to a uint8 array of the same shape."""
    return (images * 255).round().byte().cpu().numpy()


def to_image(pixels: np.ndarray) -> Image.Image:
    """Convert uint8 (C, H, W) pixels, where C is 1 or 3, to a PIL image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def to_data_uri(file: bytes) -> str:
    """Return a data URI for the content of a PNG or JPEG file."""
    image_format = "png" if file.startswith(b"\x89PNG") else "jpeg"
    return f"data:image/{image_format};base64,{base64.b64encode(file).decode()}"


def encode_thumbnail(pixels: np.ndarray, largest_side: int, jpeg_quality: int = 92) -> bytes:
    """Encode uint8 (C, H, W) pixels for display. The result may be lossy, so it is no model input."""
    (image := to_image(pixels)).thumbnail((largest_side, largest_side))
    image_format = "jpeg" if max(image.size) > LOSSLESS_SIDE else "png"
    image.save(file := io.BytesIO(), image_format, quality=jpeg_quality, subsampling=0)
    return file.getvalue()


def to_thumbnail_uri(pixels: np.ndarray, largest_side: int) -> str:
    """Return `encode_thumbnail` of the pixels as a data URI."""
    return to_data_uri(encode_thumbnail(pixels, largest_side))
