"""Differentiable data augmentation of a batch of images, on its device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from advattack.settings import Index, NonNegative, Probability, settings


@settings
class Augment:
    """The maximum magnitude of each random transformation. Zero disables it."""

    shift: Index = 0  # pixels
    rotate: NonNegative = 0.0  # degrees
    zoom: Probability = 0.0
    flip: bool = False
    cutout: Probability = 0.0  # side of a grey square, as a fraction of the image's
    colour: Probability = 0.0  # brightness, saturation and contrast

    def __call__(self, images: Tensor) -> Tensor:
        """Return augmented copies of float (N, channels, height, width) `images` in -1..1, channels last."""
        count, _, height, width = images.shape

        def sample_uniform(extent: float) -> Tensor:
            return (torch.rand(count, 1, 1, device=images.device) * 2 - 1) * extent

        y = ((torch.arange(height, device=images.device) * 2 + 1) / height - 1)[None, :, None]
        x = ((torch.arange(width, device=images.device) * 2 + 1) / width - 1)[None, None, :]
        if self.colour:
            images = images + sample_uniform(self.colour / 2)[:, None]
            for axes, extent in (((1,), self.colour), ((1, 2, 3), self.colour / 2)):
                mean = images.mean(axes, keepdim=True)
                images = mean + (images - mean) * (1 + sample_uniform(extent)[:, None])
        if self.shift or self.rotate or self.zoom or self.flip:
            angle, scale = sample_uniform(math.radians(self.rotate)), 1 + sample_uniform(self.zoom)
            mirrored = torch.where(sample_uniform(1) < 0, -x, x) if self.flip else x
            dx, dy = (sample_uniform(self.shift + 0.499).round() * 2 / side for side in (width, height))
            source_x = scale * (angle.cos() * mirrored - angle.sin() * y) + dx
            source_y = scale * (angle.sin() * mirrored + angle.cos() * y) + dy
            grid = torch.stack([source_x, source_y], -1)
            images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
        if self.cutout:
            outside = ((x - sample_uniform(1)).abs() > self.cutout) | (
                (y - sample_uniform(1)).abs() > self.cutout
            )
            images = images * outside[:, None]
        return images.contiguous(memory_format=torch.channels_last)
