"""Tiny models that need no training. Each class is a fixed 8x8 pattern, which the latent disturbs."""

import os
import signal
import time

import numpy as np
import torch
from torch import nn

CLASSES, LATENT, SIDE = 3, 12, 8


def _sample_normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


PATTERNS = _sample_normal(0, CLASSES, SIDE * SIDE).sign()


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("patterns", PATTERNS.clone())
        self.mix = nn.Parameter(_sample_normal(1, LATENT, SIDE * SIDE) * 0.4)

    def forward(self, z, labels):
        return (self.patterns[labels] + z @ self.mix).sigmoid().view(-1, 1, SIDE, SIDE)


class Matcher(nn.Module):
    """Scores each pattern. `flaw` adds weights that have nothing to do with the class."""

    def __init__(self, flaw, seed, gain=1.0):
        super().__init__()
        self.weight = nn.Parameter(gain * (PATTERNS + flaw * _sample_normal(seed, CLASSES, SIDE * SIDE)))
        self.dropout = nn.Dropout(0.5)

    def forward(self, images):
        return self.dropout(images.flatten(1) - 0.5) @ self.weight.T


def classifier():
    return Matcher(2.0, 2, gain=0.3)


def judge():
    return Matcher(0.3, 3, gain=0.4)


def strict_validator():
    return Matcher(0.3, 4, gain=0.25)


def guide():
    return Matcher(0.3, 5, gain=0.4)


def embed_images(images):
    """Stands in for DINOv2, which is a download."""
    return nn.functional.normalize(torch.tensor(np.stack(images)).flatten(1).float())


_WEIGHT = classifier().weight.detach().numpy()


def function(images):
    return (images.reshape(len(images), -1) - 0.5) @ _WEIGHT.T


def breaks_on_last_class(images):
    """Fails as TOY_FAULT says, once a search shows it a whole batch of the last class."""
    logits = function(images)
    classes = ((images.reshape(len(images), -1) - 0.5) @ PATTERNS.numpy().T).argmax(1)
    if len(images) >= 32 and (classes == CLASSES - 1).all():
        if os.environ.get("TOY_FAULT") == "raise":
            raise RuntimeError("out of cheese")
        if os.environ.get("TOY_FAULT") == "nan":
            return logits * np.nan
    return logits


def build_signalling_classifier():
    """Returns `function`, which sends its process the signal TOY_SIGNAL once it has seen TOY_SIGNAL_AFTER images."""
    signal_name, image_count = os.environ.get("TOY_SIGNAL"), 0

    def predict_logits(images):
        nonlocal signal_name, image_count
        image_count += len(images)
        if signal_name and image_count >= int(os.environ["TOY_SIGNAL_AFTER"]):
            os.kill(os.getpid(), signal.Signals[signal_name])
            signal_name = None
            time.sleep(0.5)  # releases the GIL, so that the main thread runs the handler
        return function(images)

    return predict_logits


GENERATOR = [
    "dataset=images",
    "generator=torch",
    "generator.factory=toy_models:Generator",
    "generator.latent_dim=12",
]
MODELS = [*GENERATOR, "classifier=torch", "classifier.factory=toy_models:classifier"]
VALIDATOR = ["judges.first=torch", "judges.first.factory=toy_models:judge"]
GUIDE = ["guide=torch", "guide.factory=toy_models:guide"]
SMALL = ["seeds=2", "search.population=20", "search.generations=10"]
