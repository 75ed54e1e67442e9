"""The CIFAR ResNet of He et al., "Deep Residual Learning for Image Recognition", section 4.2.

Attribute names are those of the public checkpoints, which therefore load as they are.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Block(nn.Module):
    """A basic residual block. It halves the height and width if it adds channels."""

    widen: Tensor | None

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(
            in_channels, out_channels, 3, 2 if out_channels > in_channels else 1, 1, bias=False
        )
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(out_channels)
        nn.init.zeros_(self.bn2.weight)  # starting as the identity lets a deep stack train in few epochs
        # The shortcut's subsampling and zero channels, as a convolution: ONNX Runtime then fuses each sum.
        widen = torch.eye(out_channels, in_channels).roll((out_channels - in_channels) // 2, 0)[
            :, :, None, None
        ]
        self.register_buffer("widen", widen if out_channels > in_channels else None, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(residual + (x if self.widen is None else F.conv2d(x, self.widen, stride=2)))


class ResNet(nn.Module):
    """6 * `blocks` + 2 layers."""

    def __init__(self, shape: Sequence[int], classes: int, blocks: int, width: int = 16) -> None:
        super().__init__()

        def build_stage(in_channels: int, out_channels: int) -> nn.Module:
            return nn.Sequential(
                Block(in_channels, out_channels),
                *(Block(out_channels, out_channels) for _ in range(blocks - 1)),
            )

        self.conv1 = nn.Conv2d(shape[0], width, 3, 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.layer1 = build_stage(width, width)
        self.layer2 = build_stage(width, 2 * width)
        self.layer3 = build_stage(2 * width, 4 * width)
        self.linear = nn.Linear(4 * width, classes)

    def compute_stages(self, x: Tensor) -> list[Tensor]:
        """Return the feature map after each of the three stages."""
        first = self.layer1(F.relu(self.bn1(self.conv1(x))))
        second = self.layer2(first)
        return [first, second, self.layer3(second)]

    def apply_head(self, last_stage: Tensor) -> Tensor:
        """Return the (N, classes) logits for the last stage's feature map."""
        return self.linear(last_stage.mean((2, 3)))

    def forward(self, x: Tensor) -> Tensor:
        return self.apply_head(self.compute_stages(x)[-1])
