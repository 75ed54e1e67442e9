"""A conditional DCGAN generator."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn


class DcganGenerator(nn.Module):
    """Each of `widths` is a feature map that a transposed convolution doubles in size."""

    def __init__(
        self, shape: Sequence[int], classes: int, latent_dim: int, widths: Sequence[int], hidden: int = 256
    ) -> None:
        super().__init__()
        channels, self.height, self.width = shape
        start = (widths[0], *(-(-side // 2 ** len(widths)) for side in (self.height, self.width)))
        size = start[0] * start[1] * start[2]
        self.embedding = nn.Embedding(classes, 32)
        layers: list[nn.Module] = [
            *(nn.Linear(latent_dim + 32, hidden, bias=False), nn.BatchNorm1d(hidden), nn.ReLU()),
            *(nn.Linear(hidden, size, bias=False), nn.BatchNorm1d(size), nn.ReLU(), nn.Unflatten(1, start)),
        ]
        for in_channels, out_channels in pairwise(widths):
            layers += [
                nn.ConvTranspose2d(in_channels, out_channels, 4, 2, 1, bias=False),
                nn.BatchNorm2d(out_channels),
                nn.ReLU(),
            ]
        self.layers = nn.Sequential(*layers, nn.ConvTranspose2d(widths[-1], channels, 4, 2, 1), nn.Tanh())

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        return self.layers(torch.cat([z, self.embedding(labels)], 1))[:, :, : self.height, : self.width]
