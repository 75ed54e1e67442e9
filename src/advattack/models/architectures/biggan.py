"""A residual generator with conditional batch norm, after Brock et al., "Large Scale GAN Training for
High Fidelity Natural Image Synthesis". ECGAN's generator has this form, and its attribute names."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EMBEDDING_SIZE = 128
EPSILON = 1e-4


class ConditionalNorm(nn.Module):
    """Batch normalization whose gain and bias are linear in a condition vector."""

    def __init__(self, channels: int, condition: int) -> None:
        super().__init__()
        self.bn = nn.BatchNorm2d(channels, EPSILON, affine=False)
        self.gain = nn.Linear(condition, channels, bias=False)
        self.bias = nn.Linear(condition, channels, bias=False)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        return (
            self.bn(x) * (1 + self.gain(condition))[:, :, None, None] + self.bias(condition)[:, :, None, None]
        )


class UpConvolution(nn.Conv2d):
    """Nearest 2x upsampling and a 3x3 convolution, computed as one 4x4 transposed one: 4/9 of the work."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3)

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(self.weight.flip(2, 3), (1, 1, 1, 1))
        rows = padded[:, :, 1:] + padded[:, :, :-1]
        kernel = rows[..., 1:] + rows[..., :-1]
        return F.conv_transpose2d(x, kernel.transpose(0, 1), self.bias, stride=2, padding=1)


class UpBlock(nn.Module):
    """A conditional residual block that doubles the height and width."""

    def __init__(self, in_channels: int, out_channels: int, condition: int) -> None:
        super().__init__()
        self.bn1 = ConditionalNorm(in_channels, condition)
        self.conv2d1 = UpConvolution(in_channels, out_channels)
        self.bn2 = ConditionalNorm(out_channels, condition)
        self.conv2d2 = nn.Conv2d(out_channels, out_channels, 3, padding=1)
        self.conv2d0 = nn.Conv2d(in_channels, out_channels, 1)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        residual = self.conv2d2(F.relu(self.bn2(self.conv2d1(F.relu(self.bn1(x, condition))), condition)))
        return residual + F.interpolate(self.conv2d0(x), scale_factor=2.0)


class Attention(nn.Module):
    """Self-attention over the positions of a feature map, with pooled keys and values."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1x1_theta = nn.Conv2d(channels, channels // 8, 1, bias=False)
        self.conv1x1_phi = nn.Conv2d(channels, channels // 8, 1, bias=False)
        self.conv1x1_g = nn.Conv2d(channels, channels // 2, 1, bias=False)
        self.conv1x1_attn = nn.Conv2d(channels // 2, channels, 1, bias=False)
        self.sigma = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor) -> Tensor:
        queries = self.conv1x1_theta(x).flatten(2).mT
        keys = F.max_pool2d(self.conv1x1_phi(x), 2).flatten(2)
        values = F.max_pool2d(self.conv1x1_g(x), 2).flatten(2).mT
        attended = ((queries @ keys).softmax(-1) @ values).mT.unflatten(2, x.shape[2:])
        return x + self.sigma * self.conv1x1_attn(attended)


class BigGanGenerator(nn.Module):
    """`widths` are the channels at 4x4, 8x8 and so on. With `ecgan`, each block is conditioned on its own
    slice of the latent, and attention follows the second block."""

    def __init__(
        self, shape: Sequence[int], classes: int, latent_dim: int, widths: Sequence[int], ecgan: bool = False
    ) -> None:
        super().__init__()
        self.size = tuple(shape[1:])
        self.slice_size = latent_dim // len(widths) if ecgan else latent_dim
        self.shared = nn.Embedding(classes, EMBEDDING_SIZE)
        self.linear0 = nn.Linear(self.slice_size, widths[0] * 16)
        self.blocks = nn.ModuleList(
            UpBlock(in_channels, out_channels, EMBEDDING_SIZE + self.slice_size)
            for in_channels, out_channels in pairwise(widths)
        )
        self.attention = Attention(widths[2]) if ecgan else None
        self.bn4 = nn.BatchNorm2d(widths[-1], EPSILON)
        self.conv2d5 = nn.Conv2d(widths[-1], shape[0], 3, padding=1)

    def forward(self, z: Tensor, labels: Tensor) -> Tensor:
        latent_slices, embedded = z.split(self.slice_size, 1), self.shared(labels)
        x = self.linear0(latent_slices[0]).unflatten(1, (-1, 4, 4))
        for index, block in enumerate(self.blocks):
            x = block(x, torch.cat([embedded, latent_slices[(index + 1) % len(latent_slices)]], 1))
            if self.attention is not None and index == 1:
                x = self.attention(x)
        x = self.conv2d5(F.relu(self.bn4(x))).tanh()
        return x if x.shape[2:] == self.size else F.interpolate(x, self.size, mode="bilinear")
