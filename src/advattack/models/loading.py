"""Loads a user's torch model: imports its factory, loads its weights, and copies it."""

import copy
import hashlib
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import find_local_path, get_cache_directory, hash_file, import_user_module, require_file
from advattack.models.weight_files import load_weights


def import_factory(factory: str, setting: str) -> Callable[..., object]:
    """Import `factory`, written as package.module:function. `setting` names it in errors."""
    module, colon, name = factory.rpartition(":")
    if not colon:
        raise AdvattackError(f"{setting}={factory} is not valid. Write it as package.module:function.")
    with wrap_errors(f"Cannot import {factory}", f"Check {setting}."):
        return getattr(import_user_module(module), name)


def build_module(factory: str | None, weights: Path | None, role: str, ema: bool | None = None) -> nn.Module:
    """Return a frozen module. `factory` runs under a fixed seed, so that random weights are reproducible.

    Args:
        factory: Names a module, or a function without arguments that returns one. None requires a .pt2 file.
        weights: A file to load into the module.
        role: The setting that chose the model, for messages.
        ema: See `read_state`.
    """
    if factory is None:
        if weights is None or weights.suffix != ".pt2":
            raise AdvattackError(f"{role}.factory is required, unless {role}.weights is a .pt2 file.")
        from advattack.models.exported_program import ExportedModel

        return ExportedModel(require_file(weights, f"{role}.weights"))
    target = import_factory(factory, f"{role}.factory")
    with wrap_errors(f"{factory} failed", "It is called with no arguments."), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        module = target if isinstance(target, nn.Module) else target()
    if not isinstance(module, nn.Module):
        raise AdvattackError(
            f"{factory} returned {type(module).__name__}, not a torch.nn.Module. Check {role}=."
        )
    module = copy_frozen(module)
    if weights is not None:
        load_weights(module, weights, role, ema)
    return module


def copy_frozen(module: nn.Module) -> nn.Module:
    """Return a frozen copy on the CPU in evaluation mode. `module` keeps its mode, device and hooks."""
    module = getattr(module, "_orig_mod", module)
    module = module.module if isinstance(module, nn.DataParallel) else module
    # Spectral and weight norm leave computed tensors on a module, which deepcopy refuses.
    computed = {
        id(value): value.detach().clone()
        for submodule in module.modules()
        for value in vars(submodule).values()
        if isinstance(value, Tensor) and not value.is_leaf
    }
    with (
        wrap_errors("Cannot copy the model", "Wrap it in a function, and pass that as a callable."),
        torch.no_grad(),
    ):
        module = copy.deepcopy(module, computed).cpu().eval()
    for parameter in module.parameters():
        parameter.requires_grad_(False)
    return module


def hash_module(module: nn.Module) -> str:
    """Return a SHA-256 of the module's `repr`, without memory addresses, and of its state dict's tensors."""
    digest = hashlib.sha256(re.sub(r"0x[0-9a-f]+", "", repr(module)).encode())
    for value in module.state_dict().values():
        if isinstance(value, Tensor):
            tensor = value.dequantize() if value.is_quantized else value
            digest.update(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def fetch_file(url: str) -> Path:
    """Return a public file from ADVATTACK_MODELS or the cache, downloading it if necessary.

    The stem of `url` ends in a prefix of the file's SHA-256, which is verified.
    """
    name = url.rpartition("/")[2]
    checksum = Path(name).stem.rpartition("-")[2]
    path = find_local_path("ADVATTACK_MODELS", name) or get_cache_directory("models") / name
    if not path.exists():
        with wrap_errors(f"Cannot download {url}", "Without a network, put the file in ADVATTACK_MODELS."):
            torch.hub.download_url_to_file(url, str(path), hash_prefix=checksum)
    if not hash_file(path).startswith(checksum):
        raise AdvattackError(f"{path} does not match its checksum. Delete it, and it is downloaded again.")
    return path
