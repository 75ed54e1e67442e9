"""Small classifiers of different designs, so that the victim, validators and guide do not share errors."""

import math
from collections.abc import Sequence

from torch import nn


def build_mlp(shape: Sequence[int], classes: int, widths: Sequence[int]) -> nn.Module:
    """Return a multilayer perceptron with batch normalization and hidden layers of `widths`."""
    layers: list[nn.Module] = [nn.Flatten()]
    for in_width, out_width in zip([math.prod(shape), *widths], widths, strict=False):
        layers += [nn.Linear(in_width, out_width, bias=False), nn.BatchNorm1d(out_width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], classes))


def build_vgg(shape: Sequence[int], classes: int, widths: Sequence[int], depth: int = 1) -> nn.Module:
    """Stages of `depth` convolutions and a max pool, then a linear head on the flattened map."""
    layers: list[nn.Module] = []
    channels, height, width = shape
    for stage_width in widths:
        for _ in range(depth):
            layers += [*_build_conv_batch_norm(channels, stage_width, 3, 1), nn.ReLU()]
            channels = stage_width
        layers.append(nn.MaxPool2d(2))
        height, width = height // 2, width // 2
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, classes))


def build_all_convolutional(
    shape: Sequence[int], classes: int, widths: Sequence[int], depth: int = 1
) -> nn.Module:
    """Stages of a strided convolution and `depth` plain ones, with smooth activations; then an average."""
    layers: list[nn.Module] = []
    for in_width, out_width in zip([shape[0], *widths], widths, strict=False):
        layers += [*_build_conv_batch_norm(in_width, out_width, 4, 2), nn.SiLU()]
        for _ in range(depth):
            layers += [*_build_conv_batch_norm(out_width, out_width, 3, 1), nn.SiLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes))


def _build_conv_batch_norm(in_width: int, out_width: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(in_width, out_width, kernel, stride, padding=1, bias=False), nn.BatchNorm2d(out_width)]
