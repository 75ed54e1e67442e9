"""Tiny models, copied to the directory that a test submits from."""

import os
import time
from pathlib import Path

import numpy as np
import torch


class Generator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.pixels, self.classes = torch.nn.Linear(4, 64), torch.nn.Embedding(3, 64)

    def forward(self, z, labels):
        return (self.pixels(z) + self.classes(labels)).sigmoid().reshape(-1, 1, 8, 8)


def cnn():
    layers = torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(4 * 6 * 6, 2)
    return torch.nn.Sequential(*layers)


def classifier():
    weights = np.random.default_rng(0).normal(size=(64, 3)).astype(np.float32)
    calls = 0

    def logits(images):
        """While a file named `slow` exists, a task crawls once its search has begun, and says so."""
        nonlocal calls
        calls += 1
        if calls > 12 and "SLURM_ARRAY_TASK_ID" in os.environ and Path("slow").exists():
            Path("searching-{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format(**os.environ)).touch()
            time.sleep(1)
        return (images.reshape(len(images), -1, 1) * weights).sum(1)

    return logits
