"""A spectrally normalised residual discriminator, as in Miyato and Koyama, "cGANs with Projection
Discriminator"."""

from collections.abc import Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import parametrize


class SpectralNorm(nn.Module):
    """Spectral normalization whose power iteration runs only in `update_vectors`, so that `forward` is pure.

    The buffers `left` and `right` are the estimated singular vectors.
    """

    left: Tensor
    right: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.register_buffer("left", torch.randn(len(weight)))
        self.register_buffer("right", torch.zeros(weight[0].numel()))
        for _ in range(10):
            self.update_vectors(weight)

    @torch.no_grad()
    def update_vectors(self, weight: Tensor) -> None:
        """Take one step of the power iteration."""
        matrix = weight.flatten(1)
        self.right.copy_(F.normalize(self.left @ matrix, dim=0))
        self.left.copy_(F.normalize(matrix @ self.right, dim=0))

    def forward(self, weight: Tensor) -> Tensor:
        return weight / (weight * (self.left[:, None] * self.right).view(weight.shape)).sum()


class DownBlock(nn.Module):
    """A residual block that halves the height and width."""

    def __init__(self, in_channels: int, out_channels: int, is_first: bool) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            nn.Identity() if is_first else nn.LeakyReLU(0.1),
            nn.Conv2d(in_channels, out_channels, 3, 1, 1),
            nn.LeakyReLU(0.1),
            nn.Conv2d(out_channels, out_channels, 4, 2, 1),
        )
        self.skip = nn.Sequential(nn.AvgPool2d(2), nn.Conv2d(in_channels, out_channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.residual(x) + self.skip(x)


class Discriminator(nn.Module):
    """Scores images in consecutive groups of `per_class` with one label.

    Each group's feature standard deviation adds to the score. Without it, a small generator collapses to one
    image for each class.
    """

    def __init__(self, channels: int, classes: int, widths: Sequence[int], per_class: int) -> None:
        super().__init__()
        self.per_class = per_class
        self.variety = nn.Linear(widths[-1], 1)
        pairs = enumerate(zip([channels, *widths], widths, strict=False))
        self.blocks = nn.Sequential(
            *(
                DownBlock(in_channels, out_channels, index == 0)
                for index, (in_channels, out_channels) in pairs
            )
        )
        self.realness = nn.Linear(widths[-1], 1)
        self.projection = nn.Embedding(classes, widths[-1])
        layers = [
            layer for layer in self.modules() if isinstance(layer, nn.Conv2d | nn.Linear | nn.Embedding)
        ]
        for layer in layers:
            nn.init.orthogonal_(layer.weight)
            parametrize.register_parametrization(layer, "weight", SpectralNorm(layer.weight))

    def refine_norms(self) -> None:
        """Update the singular vectors of every layer."""
        for module in self.modules():
            if isinstance(module, parametrize.ParametrizationList):
                cast(SpectralNorm, module[0]).update_vectors(module.original)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        maps = F.leaky_relu(self.blocks(images), 0.1).float()
        group_std = (maps.unflatten(0, (-1, self.per_class)).var(1, correction=0) + 1e-4).sqrt().sum((2, 3))
        features = maps.sum((2, 3))
        scores = self.realness(features)[:, 0].float() + (features * self.projection(labels)).sum(1)
        return (scores.view(-1, self.per_class) + self.variety(group_std)).flatten()
