"""A model's resize and center crop, pixel-exact to the library that published it."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from advattack.data.image_collection import convert_image
from advattack.models.interface import Interpolation

Box = tuple[int, int, int, int]  # top, left, height, width
Library = Literal["torchvision", "transformers"]
MAX_ASPECT = 50


@dataclass(frozen=True)
class ResizeCrop:
    """A resize followed by a center crop, with the rounding conventions of `library`."""

    resize: int | tuple[int, int]  # the shorter side, or height and width
    crop: tuple[int, int]
    interpolation: Interpolation
    library: Library

    @property
    def has_variable_view(self) -> bool:
        """Whether the size of the crop box depends on the image: the crop is padded along its shorter side."""
        return isinstance(self.resize, int) and self.resize < max(self.crop)

    def get_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) after the resize. Raise ValueError if the aspect ratio exceeds `MAX_ASPECT`."""
        if isinstance(self.resize, tuple):
            return self.resize
        if max(height, width) > MAX_ASPECT * min(height, width):
            raise ValueError(f"at {width}x{height}, one side is over {MAX_ASPECT} times the other")
        longer = int(self.resize * max(height, width) / min(height, width))
        return (self.resize, longer) if height <= width else (longer, self.resize)

    def resize_image(self, image: np.ndarray) -> np.ndarray:
        """Return a uint8 (channels, height, width) `image` resized, and not cropped."""
        size = self.get_resized_shape(*image.shape[1:])
        if size == image.shape[1:]:
            return image
        if self.library == "transformers" and self.interpolation in ("bilinear", "bicubic"):
            # It resizes 8-bit tensors, which rounds slightly differently from Pillow.
            batch = torch.tensor(image)[None]
            return F.interpolate(batch, size, mode=self.interpolation, antialias=True)[0].contiguous().numpy()
        return convert_image(image, size=size, resample=Image.Resampling[self.interpolation.upper()])

    def get_crop_box(self, height: int, width: int) -> Box:
        """Return the (top, left, height, width) of the crop within a resized image."""
        crop_height, crop_width = min(self.crop[0], height), min(self.crop[1], width)
        halve = int if self.library == "transformers" else round
        return halve((height - crop_height) / 2), halve((width - crop_width) / 2), crop_height, crop_width

    def pad(self, pixels: Tensor) -> Tensor:
        """Center `pixels` (N, channels, height, width) on black, where the crop is larger than they are."""
        rows, columns = self.crop[0] - pixels.shape[2], self.crop[1] - pixels.shape[3]
        if not (rows or columns):
            return pixels
        return F.pad(pixels, (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2))

    def __call__(self, pixels: Tensor) -> Tensor:
        """Resize and crop a float batch in 0..1 differentiably. A rare pixel differs from `resize_image` by 1/255."""
        size = self.get_resized_shape(*pixels.shape[2:])
        if size != pixels.shape[2:]:
            if self.interpolation == "nearest":
                pixels = F.interpolate(pixels, size, mode="nearest-exact")
            else:
                mode = "bicubic" if self.interpolation in ("bicubic", "lanczos") else "bilinear"
                for step in ((pixels.shape[2], size[1]), size):  # the libraries round after each axis
                    pixels = _quantize_straight_through(
                        F.interpolate(pixels, step, mode=mode, antialias=True)
                    )
        top, left, height, width = self.get_crop_box(*size)
        return self.pad(pixels[..., top : top + height, left : left + width])


def _quantize_straight_through(pixels: Tensor) -> Tensor:
    """Round to multiples of 1/255, ties up regardless of their last bits, with a straight-through gradient."""
    pixels = pixels.clamp(0, 1)
    return (pixels.detach() * 255 + 0.5001).floor() / 255 + (pixels - pixels.detach())
