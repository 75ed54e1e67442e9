"""Applies the fused perturbations to a batch on any device. It differs from the OpenCV renderer only in rounding."""

import math
from collections.abc import Mapping

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advattack.perturbations.render_parameters import (
    BLUR_RADIUS,
    HAZE_GRAY,
    Box,
    RenderParameters,
    get_noise_field,
    normalize_positions,
)

MIN_INTENSITY = 1e-8  # gamma has no gradient at zero


def render_views(
    images: Tensor,
    magnitudes: Mapping[str, Tensor] | Mapping[str, np.ndarray],
    views: Box | list[Box] | None = None,
    *,
    sizes: np.ndarray | None = None,
    noise_seed: int = 0,
    max_blur: float | None = None,
) -> Tensor:
    """Return the model's view of each perturbed image, in 0..1 and not quantized. Gradients reach `magnitudes`.

    Args:
        images: (N, channels, height, width), as uint8 or in 0..1.
        magnitudes: (N,) magnitudes for every fused perturbation.
        views: Crops of one size. By default the whole images.
        sizes: (N, 2) heights and widths, if the images are padded with zeros at the right and bottom.
        noise_seed: Selects the noise field.
        max_blur: The largest blur in `magnitudes`, which saves synchronizing with a GPU.
    """
    image_count, channels = images.shape[:2]
    boxes = np.broadcast_to(Box(0, 0, *images.shape[2:]) if views is None else views, (image_count, 4))
    sizes = np.broadcast_to(images.shape[2:] if sizes is None else sizes, (image_count, 2))
    height, width = boxes[0, 2:].tolist()
    radius = math.ceil(BLUR_RADIUS * (magnitudes["blur"].max().item() if max_blur is None else max_blur))

    def to_device(values: np.ndarray | Tensor) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32).to(images.device, non_blocking=True)

    with torch.autocast(images.device.type, enabled=False):
        images = images / 255 if images.dtype == torch.uint8 else images.float()
        stacked = torch.stack([torch.as_tensor(values) for values in magnitudes.values()])  # one transfer
        on_device = dict(zip(magnitudes, to_device(stacked), strict=True))
        parameters = RenderParameters.from_tensors(on_device, height, width, channels)

        centers_xy = boxes[:, [1, 0]] + (boxes[:, [3, 2]] - 1) / 2
        centers, extents = to_device(np.stack([centers_xy, sizes[:, ::-1]]))
        pixels = _warp_images(
            images, parameters.warp, centers, extents, height + 2 * radius, width + 2 * radius
        )
        if radius:
            pixels = _blur_images(pixels, on_device["blur"][:, None], radius)

        offset = parameters.offset * images.sum((1, 2, 3)) / (channels * extents.prod(1))
        pixels = torch.baddbmm(offset[:, None, None], parameters.color, pixels.flatten(2)).unflatten(
            2, (height, width)
        )

        x, y = (to_device(normalize_positions(0, side, side)) for side in (width, height))
        row_factors, column_factors = parameters.compute_light_factors(x, y, slice(None))
        pixels = pixels * (torch.stack(row_factors, 2) @ torch.stack(column_factors, 1))[:, None]

        gamma, haze, noise = (on_device[name].view(-1, 1, 1, 1) for name in ("gamma", "haze", "noise"))
        pixels = torch.addcmul(haze * HAZE_GRAY, pixels.clamp(MIN_INTENSITY, 1) ** gamma, 1 - haze)
        field = to_device(get_noise_field(Box(0, 0, height, width), channels, noise_seed)).permute(2, 0, 1)
        return torch.addcmul(pixels, noise, field).clamp(0, 1)


def _warp_images(
    images: Tensor, warps: Tensor, centers: Tensor, sizes: Tensor, height: int, width: int
) -> Tensor:
    """`centers` and `sizes` are (N, 2), as x and y."""
    x, y = (torch.arange(side, device=images.device) - (side - 1) / 2 for side in (width, height))
    warps, centers, sizes = warps[..., None, None], centers[..., None, None], sizes[..., None, None]
    source = warps[:, :, 0] * x + (warps[:, :, 1] * y[:, None] + warps[:, :, 2])
    depth = source[:, 2:].masked_fill(source[:, 2:] == 0, 1)  # a blur's padding may reach a tilt's horizon
    from_edge = source[:, :2] / depth + (centers + 0.5)
    # grid_sample would reflect at the padding's edge, not at each image's.
    reflected = sizes - (from_edge % (2 * sizes) - sizes).abs()
    x, y = torch.minimum(reflected.clamp(min=0.5), sizes - 0.5).unbind(1)
    grid = torch.stack([x * (2 / images.shape[3]), y * (2 / images.shape[2])], 3) - 1
    return F.grid_sample(images, grid, align_corners=False)


def _blur_images(pixels: Tensor, sigma: Tensor, radius: int) -> Tensor:
    """Blur each image with its (N, 1) `sigma`. The result lacks `radius` pixels at each border."""
    offsets = torch.arange(-radius, radius + 1, device=pixels.device)
    weights = (-0.5 * (offsets / sigma.clamp(min=1e-3)) ** 2).softmax(1).repeat_interleave(pixels.shape[1], 0)
    planes = pixels.reshape(1, len(weights), *pixels.shape[2:])
    for kernel in (weights[:, None, :, None], weights[:, None, None, :]):
        planes = F.conv2d(planes, kernel, groups=len(weights))
    return planes.reshape(*pixels.shape[:2], *planes.shape[2:])
