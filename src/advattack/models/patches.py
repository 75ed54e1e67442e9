"""The input of SigLIP2: an image keeps its aspect ratio, and reaches the network as a sequence of patches."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from advattack.models.interface import Interpolation
from advattack.models.resize_crop import Box, ResizeCrop

# transformers is optional, and each of its image processor classes has different attributes.
type ImageProcessor = Any


def is_patch_processor(processor: object) -> bool:
    """Return whether a transformers image processor returns patches instead of an image."""
    return "spatial_shapes" in getattr(processor, "model_input_names", ())


@dataclass(frozen=True)
class PatchResize(ResizeCrop):
    """Resizes to the most whole patches that fit. `resize` and `crop` are the size for a square image."""

    patch_size: int
    max_patch_count: int

    @classmethod
    def from_processor(cls, processor: ImageProcessor, interpolation: Interpolation) -> Self:
        limits = processor.patch_size, processor.max_num_patches
        square = _compute_size(224, 224, *limits)
        return cls(square, square, interpolation, "transformers", *limits)

    @property
    def has_variable_view(self) -> bool:
        return True

    def get_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        return _compute_size(height, width, self.patch_size, self.max_patch_count)

    def get_crop_box(self, height: int, width: int) -> Box:
        return 0, 0, height, width

    def pad(self, pixels: Tensor) -> Tensor:
        return pixels


def _compute_size(height: int, width: int, patch_size: int, max_patch_count: int) -> tuple[int, int]:
    from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches

    return get_image_size_for_max_num_patches(height, width, patch_size, max_patch_count)


def register_patch_input(network: nn.Module, patch_size: int) -> None:
    """Let `network` take (N, channels, height, width) images. A hook keeps its state dict's keys unchanged."""
    network.register_forward_pre_hook(partial(_convert_to_patches, patch_size))


def _convert_to_patches(patch_size: int, network: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor, ...]:
    """Return SigLIP2's `pixel_values`, `pixel_attention_mask` and `spatial_shapes`."""
    (images,) = inputs
    image_count, channels, height, width = images.shape
    if height % patch_size or width % patch_size:
        raise ValueError(f"the crop must be a multiple of patch_size={patch_size}, got {height}x{width}")
    grid = height // patch_size, width // patch_size
    patch_grid = images.reshape(image_count, channels, grid[0], patch_size, grid[1], patch_size)
    patches = patch_grid.permute(0, 2, 4, 3, 5, 1).reshape(image_count, grid[0] * grid[1], -1)
    mask = torch.ones(patches.shape[:2], dtype=torch.int32, device=images.device)
    return patches, mask, torch.tensor([grid] * image_count)


def from_patches(patches: Tensor, grid: Sequence[int], patch_size: int) -> Tensor:
    """Return the (1, channels, height, width) image behind a processor's padded (1, patches, values)."""
    row_count, column_count = grid
    patch_grid = patches[0, : row_count * column_count].reshape(
        row_count, column_count, patch_size, patch_size, -1
    )
    return patch_grid.permute(4, 0, 2, 1, 3).reshape(1, -1, row_count * patch_size, column_count * patch_size)
