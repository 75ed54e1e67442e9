"""Distorts real images into blobs, which keep their colours and textures and lose their shape.

A small classifier predicts a class from texture alone, and so does a search that it guides. One that is trained
to be uncertain on blobs keeps the search among images that still show an object.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

KNOT_COUNT = 5  # along each side of the random fields; their features are about as large as an object's parts
MAX_WARP = 0.3  # the standard deviation of a knot's displacement, where the image is 2 wide
MAX_SHIFT = 0.8  # of a patch
PATCH_COUNT = 4
FADE_START, FADE_END = 0.2, 0.6  # severities between which the target fades to a uniform distribution


def destroy_shapes(images: Tensor) -> tuple[Tensor, Tensor]:
    """Warp each image, or blend shifted patches of it, at a random severity.

    Args:
        images: Float (N, channels, height, width).

    Returns:
        The distorted images, and the (N,) weights in 0..1 of a uniform target. The weight is 0 at low
        severities, so that the blur of resampling does not predict it.
    """
    count, _, height, width = images.shape
    device = images.device

    def sample_smooth_field(channels: int) -> Tensor:
        knots = torch.randn(count, channels, KNOT_COUNT, KNOT_COUNT, device=device)
        return F.interpolate(knots, (height, width), mode="bicubic")

    def displace_pixels(offsets: Tensor) -> Tensor:
        return F.grid_sample(images, grid + offsets, padding_mode="reflection", align_corners=False)

    y, x = ((torch.arange(side, device=device) * 2 + 1) / side - 1 for side in (height, width))
    grid = torch.stack(torch.meshgrid(x, y, indexing="xy"), -1)
    severity = torch.rand(count, 1, 1, 1, device=device)
    warped = displace_pixels(sample_smooth_field(2).permute(0, 2, 3, 1) * severity * MAX_WARP)
    shifts = (torch.rand(PATCH_COUNT, count, 1, 1, 2, device=device) * 2 - 1) * severity * MAX_SHIFT
    masks = (6 * sample_smooth_field(PATCH_COUNT)).softmax(1).split(1, 1)  # patches with soft edges
    patched = torch.stack(
        [mask * displace_pixels(shift) for mask, shift in zip(masks, shifts, strict=True)]
    ).sum(0)
    distorted = torch.where(torch.rand_like(severity) < 0.5, warped, patched)
    return distorted, ((severity.flatten() - FADE_START) / (FADE_END - FADE_START)).clamp(0, 1)
