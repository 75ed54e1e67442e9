"""Images of stripes, across or down, whose slight tint gives their class away; and a small CNN for them."""

import torch
from torch import nn

SIDE = 16


def generate_stripes(count, seed, width=SIDE):
    """Images in 0..1, and their labels."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 2
    down, across = torch.meshgrid(torch.arange(SIDE), torch.arange(width), indexing="ij")
    coordinate = torch.where(labels.view(-1, 1, 1, 1) == 0, down, across)
    waves = torch.sin(coordinate * 0.9 + 6.3 * torch.rand(count, 1, 1, 1, generator=generator))
    tint = (labels.view(-1, 1, 1, 1) - 0.5) * torch.tensor([0.06, 0, -0.06]).view(3, 1, 1)
    return 0.5 + 0.04 * waves + tint + 0.01 * torch.randn(count, 3, SIDE, width, generator=generator), labels


class Flattened(nn.Module):
    def forward(self, maps):
        return maps.view(len(maps), 8, -1).square().mean(2)


def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), Flattened(), nn.Linear(8, 2))
