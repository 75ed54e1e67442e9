"""Untrained models for the benchmark, defined as a user would define them."""

import torch
from torch import nn

from advattack.models.architectures.biggan import BigGanGenerator


class Dcgan(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 10)
        self.layers = nn.Sequential(
            *(nn.Linear(110, 48 * 7 * 7), nn.Unflatten(1, (48, 7, 7)), nn.BatchNorm2d(48), nn.ReLU()),
            *(nn.ConvTranspose2d(48, 24, 4, 2, 1), nn.BatchNorm2d(24), nn.ReLU()),
            *(nn.ConvTranspose2d(24, 1, 4, 2, 1), nn.Sigmoid()),
        )

    def forward(self, z, labels):
        return self.layers(torch.cat([z, self.embedding(labels)], 1))


def convnet():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(), nn.Linear(32 * 7 * 7, 10)),
    )


def full_width_ecgan():
    return BigGanGenerator((3, 32, 32), 10, 80, [384] * 4, ecgan=True)
