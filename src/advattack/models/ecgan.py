"""Loads the generator checkpoint of Chen, Li and Lin, "A Unified View of cGANs with and without
Classifiers", as published."""

from pathlib import Path

import torch

from advattack.errors import wrap_errors
from advattack.models.architectures.biggan import BigGanGenerator
from advattack.models.weight_files import read_state

_RENAMED_PREFIXES = {
    "blocks.0.0": "blocks.0",
    "blocks.1.0": "blocks.1",
    "blocks.2.0": "attention",
    "blocks.3.0": "blocks.2",
}


def load_ecgan(path: Path) -> BigGanGenerator:
    """Load the checkpoint at `path`, with its spectral normalization folded into the weights."""
    saved = read_state(path)
    with wrap_errors(f"{path} is not an ECGAN generator", "Give the file named model=G_ema-*.pth."):
        state = {}
        for key, tensor in saved.items():
            if key.endswith(("weight_u", "weight_v")):
                continue
            if key.endswith("weight_orig"):
                key = key.removesuffix("_orig")
                tensor = tensor / (saved[f"{key}_u"] @ tensor.flatten(1) @ saved[f"{key}_v"])
            state[_RENAMED_PREFIXES.get(key[:10], key[:10]) + key[10:]] = tensor
        width, classes = len(state["bn4.weight"]), len(state["shared.weight"])
        with torch.random.fork_rng([]):
            network = BigGanGenerator((3, 32, 32), classes, 80, [width] * 4, ecgan=True)
        network.load_state_dict(state)
    return network
