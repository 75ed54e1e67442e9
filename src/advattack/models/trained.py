"""Files that `advattack train` writes: safetensors whose metadata says how to build the network."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import write_bytes
from advattack.models.architectures import ARCHITECTURES

BUNDLED_DIRECTORY = Path(__file__).parent / "weights"


@dataclass(frozen=True)
class ArchitectureSpec:
    """How to rebuild a network. A weights file stores it as JSON under the metadata key `blueprint`."""

    architecture: str
    arguments: dict[str, Any]
    shape: list[int]
    class_names: list[str]
    truncation: float = 1.0  # a generator multiplies its latent by this

    def build(self) -> nn.Module:
        """Return the network with random weights."""
        return ARCHITECTURES[self.architecture](self.shape, len(self.class_names), **self.arguments)


def save_trained(path: Path, network: nn.Module, architecture_spec: ArchitectureSpec) -> None:
    """Write `network` to `path`, in float16 to halve the file. Scores and runs use the rounded weights."""
    tensors = {
        name: (tensor.half() if "running" not in name and tensor.is_floating_point() else tensor).contiguous()
        for name, tensor in network.state_dict().items()
    }
    write_bytes(path, safetensors.torch.save(tensors, {"blueprint": json.dumps(asdict(architecture_spec))}))


def load_trained(path: Path) -> tuple[nn.Module, ArchitectureSpec]:
    """Return the frozen network in a file from `save_trained`, and its specification."""
    with wrap_errors(f"Cannot load {path}", "It should be a whole file written by `advattack train`."):
        with safetensors.safe_open(path, "pt") as file:
            architecture_spec = ArchitectureSpec(**json.loads(file.metadata()["blueprint"]))
        with torch.random.fork_rng([]):
            network = architecture_spec.build()
        network.load_state_dict(safetensors.torch.load_file(path))
    return network.eval().requires_grad_(False), architecture_spec


def get_bundled_path(dataset: str, role: str, setting: str) -> Path:
    """Return the bundled weights for `dataset` and `role`. `setting` names the alternative if there are none."""
    if not (path := BUNDLED_DIRECTORY / f"{dataset}_{role}.safetensors").exists():
        raise AdvattackError(
            f"No {role} is bundled for dataset={dataset}. Name your own, as in {setting}=onnx {setting}.path=FILE, "
            f"or make one with `advattack train` and pass {setting}=trained {setting}.path=FILE."
        )
    return path


def list_bundled_roles(dataset: str) -> list[str]:
    """Return the sorted roles that have bundled weights for `dataset`."""
    return sorted(
        path.stem.removeprefix(f"{dataset}_") for path in BUNDLED_DIRECTORY.glob(f"{dataset}_*.safetensors")
    )
