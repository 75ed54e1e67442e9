"""Reads weights as training scripts save them, without running any code that the file holds."""

import contextlib
import logging
import pickle
import re
import tarfile
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import hash_file, require_file

log = logging.getLogger(__name__)
State = dict[str, Tensor]
# Files in the old format that are known to hold only tensors: Y. Idelbayev's ResNet56.
TRUSTED_SHA256 = {"4bfd97631478d6b638d2764fd2baff3edb1d7d82252d54439343b6596b9b5367"}
# No object in a checkpoint is built: a placeholder replaces it. Unpickling these also calls them, harmlessly.
_METADATA_GLOBALS = (
    *("argparse.", "numpy.", "pathlib.", "datetime.", "collections.", "typing.", "types.SimpleNamespace"),
    *("omegaconf.", "easydict.", "yacs.", "lightning.", "pytorch_lightning.", "lightning_fabric."),
    *("functools.partial", "torch.torch_version."),
    *(
        f"builtins.{name}"
        for name in ("dict", "list", "tuple", "int", "float", "str", "bool", "range", "slice")
    ),
)
_STATE_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "network",
    "module",
    "weights",
)
_EMA_NAME = re.compile(r"(^|_)(ema|swa)(_|$)")
# Counters that AveragedModel, batch norm and profilers store beside the weights. They affect no output.
_COUNTERS = {"n_averaged", "num_batches_tracked", "total_ops", "total_params"}
_WRAPPER_NAMES = re.compile(r"_orig_mod\.|_checkpoint_wrapped_module\.|_fsdp_wrapped_module\.")
_SAVE_STATE_HINT = "save the weights alone, with torch.save(model.state_dict(), FILE)"


class _Ignored:
    """A placeholder that discards its constructor arguments and its state."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _NeverCalled(_Ignored):
    """Unpickling makes a plain object, such as a dataclass or a layer, without calling its class."""

    def __init__(self, *arguments: object) -> None:
        raise pickle.UnpicklingError


def _make_empty_dict(*arguments: object) -> dict[object, object]:
    return {}


def load_weights(module: nn.Module, path: Path, role: str, ema: bool | None = None) -> None:
    """Load the file `path` into `module`. See `read_state` for `role` and `ema`."""
    is_timm_model = hasattr(module, "pretrained_cfg")
    state = read_state(require_file(path, f"{role}.weights"), role, ema, is_timm_model)
    set_state(module, state, f"{path} does not fit the {role}")


def read_state(
    path: Path, role: str = "classifier", ema: bool | None = None, is_timm_model: bool = False
) -> dict[str, Tensor]:
    """Return the state dict of a safetensors, torch or .pt2 file.

    Args:
        path: The file.
        role: The setting that chose the model, for the log.
        ema: Whether to prefer the averaged weights of a checkpoint that has both. None follows timm:
            it prefers `state_dict_ema`, and for a timm model `model_ema` too.
        is_timm_model: Whether the weights are for a model that timm built.
    """
    plain_state, averaged_states = _read_states(path)
    if not averaged_states:
        if ema:
            log.info("%s has one set of weights, so %s.ema has no effect.", path, role)
        return plain_state
    timm_keys = ("state_dict_ema", "model_ema") if is_timm_model else ("state_dict_ema",)
    timm_key = next((key for key in timm_keys if key in averaged_states), None)
    key = timm_key or next(iter(averaged_states))
    if not plain_state:
        return averaged_states[key]
    use_ema = timm_key is not None if ema is None else ema
    if use_ema:
        log.info(
            "Using the averaged weights (%s) of %s. For the plain ones, set %s.ema=false.", key, path, role
        )
        return averaged_states[key]
    log.info("Using the plain weights of %s. For the averaged ones (%s), set %s.ema=true.", path, key, role)
    return plain_state


def _read_states(path: Path) -> tuple[State, dict[str, State]]:
    """Return the plain state dict, which may be empty, and the averaged ones by their checkpoint keys."""
    with wrap_errors(f"Cannot read {path}", "It may be truncated: copy or download it again."):
        with path.open("rb") as file:
            start = file.read(16)
        if start[8:9] == b"{":
            return safetensors.torch.load_file(path), {}
        if path.suffix == ".pt2":
            from advattack.models.exported_program import read_tensors

            return read_tensors(path), {}
        checkpoint = _read_zip(path) if start.startswith(b"PK") else _read_old_format(path, start)
    states = _find_state(checkpoint), _find_averaged_states(checkpoint)
    if not any(states):
        raise AdvattackError(
            f"{path} has no state dict at its top or under 'state_dict'. In your script, {_SAVE_STATE_HINT}."
        )
    return states


def _find_averaged_states(checkpoint: object) -> dict[str, State]:
    """Return the EMA or SWA copies: under a key of the checkpoint, or under a prefix in its state dict."""
    if not isinstance(checkpoint, dict):
        return {}
    states = {key: _find_state(value) for key, value in checkpoint.items() if _EMA_NAME.search(str(key))}
    plain_state = _find_state(checkpoint)
    prefixes = {key.partition(".")[0] for key in plain_state if "." in key}
    if len(prefixes) > 1:
        for prefix in sorted(filter(_EMA_NAME.search, prefixes)):
            states[prefix] = {
                key: value for key, value in plain_state.items() if key.startswith(f"{prefix}.")
            }
    # A copy has about as many tensors as the original. Fewer are a layer or a metric with a similar name.
    return {key: state for key, state in states.items() if state and 3 * len(state) >= len(plain_state)}


def _find_state(checkpoint: object) -> dict[str, Tensor]:
    """Return the state dict at the top of `checkpoint` or nested under `_STATE_KEYS`, else an empty dict."""
    if not isinstance(checkpoint, dict):
        return {}
    nested = next(filter(None, (_find_state(checkpoint.get(key)) for key in _STATE_KEYS)), {})
    if nested or not any(isinstance(value, Tensor) for value in checkpoint.values()):
        return nested
    return {key: value for key, value in checkpoint.items() if isinstance(key, str)}


def _read_zip(path: Path) -> object:
    with zipfile.ZipFile(path) as archive:
        if any(name.endswith("/constants.pkl") for name in archive.namelist()):
            raise AdvattackError(
                f"{path} is TorchScript, which torch no longer loads. Export the model to ONNX, or {_SAVE_STATE_HINT}."
            )
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    placeholders: list[Callable[..., object] | tuple[Callable[..., object], str]] = [
        (_get_placeholder(name), name) for name in names
    ]
    unknown_names = sorted(name for name in names if not name.startswith(_METADATA_GLOBALS))
    with contextlib.suppress(pickle.UnpicklingError), torch.serialization.safe_globals(placeholders):
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if not unknown_names or _find_state(checkpoint) or _find_averaged_states(checkpoint):
            return checkpoint
    listed_names = f" ({', '.join(unknown_names[:3])})" if unknown_names else ""
    raise AdvattackError(
        f"{path} holds more than tensors{listed_names}, and loading it could run code. "
        f"In your script, {_SAVE_STATE_HINT}."
    )


def _get_placeholder(name: str) -> Callable[..., object]:
    """Return the substitute for the pickled global `name`. torch fills only plain mappings, so those get one."""
    if not name.startswith(_METADATA_GLOBALS):
        return _NeverCalled
    if name == "collections.defaultdict":
        return _make_empty_dict
    return OrderedDict if name.endswith(("AttributeDict", "EasyDict", "CfgNode")) else _Ignored


def _read_old_format(path: Path, start: bytes) -> object:
    if not start:
        raise ValueError("it is empty")
    if not start.startswith(b"\x80") and not tarfile.is_tarfile(path):  # the oldest are tar files
        raise AdvattackError(
            f"{path} is not a safetensors or torch file: it begins with {start!r}. If it is a web page, download "
            "the weights again. A model from another framework can be converted to ONNX."
        )
    if hash_file(path) not in TRUSTED_SHA256:
        raise AdvattackError(
            f"{path} is pickled as torch did before version 1.6, and reading such a file could run code. If you "
            "trust it, convert it: torch.save(torch.load(FILE, map_location='cpu', weights_only=False), NEW)."
        )
    return torch.load(path, map_location="cpu", weights_only=False)


def set_state(module: nn.Module, state: dict[str, Tensor], error_prefix: str) -> None:
    """Load `state` into `module`. The keys of either may have wrapper prefixes, such as `model.` or `module.`.

    Raises:
        AdvattackError: A tensor is missing, unused or of another shape. The message begins with `error_prefix`.
    """
    model_state = module.state_dict()
    full_names = {_strip_wrappers(key): key for key in model_state}
    required_keys = [key for key in full_names if not _is_counter(key)]
    saved_state = _select_best_prefix(
        {_strip_wrappers(key): value for key, value in state.items()}, required_keys
    )
    matched_state = {full_names[key]: value for key, value in saved_state.items() if key in full_names}
    tensors = [key for key in matched_state if isinstance(model_state[key], Tensor)]
    extra_keys = [key for key in saved_state if key not in full_names and not _is_counter(key)]
    unused = [key for key in extra_keys if isinstance(saved_state[key], Tensor)]
    if missing := [key for key in required_keys if key not in saved_state]:
        problem = f"it lacks {len(missing)} of {len(required_keys)} tensors, such as {missing[0]}"
        problem += f", and begins with {next(iter(state))}"
    elif unused:
        problem = f"the model has no parameter for {len(unused)} of its tensors, such as {unused[0]}"
    elif key := next((key for key in tensors if matched_state[key].shape != model_state[key].shape), None):
        problem = f"its {key} is {tuple(matched_state[key].shape)}, and the model's is {tuple(model_state[key].shape)}"
    else:
        model_state.update(matched_state)
        with wrap_errors(error_prefix):
            module.load_state_dict(model_state)
        return
    raise AdvattackError(f"{error_prefix}: {problem}. Check that both are the same architecture.")


def _select_best_prefix(state: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
    """Return the entries under the shortest prefix that has most of `names`, without a loss or an averaged copy."""
    prefixes = {
        key.removesuffix(name) for name in names[:1] for key in state if f".{key}".endswith(f".{name}")
    }
    best = min(
        prefixes, key=lambda p: (sum(p + name not in state for name in names), rank_prefix(p)), default=""
    )
    return {key.removeprefix(best): value for key, value in state.items() if key.startswith(best)}


def _strip_wrappers(key: str) -> str:
    return _WRAPPER_NAMES.sub("", key).removeprefix("module.")


def rank_prefix(prefix: str) -> tuple[bool, int, str]:
    """Return a sort key for state dict prefixes: the plain copy before an averaged one, then the shortest."""
    return bool(_EMA_NAME.search(prefix.partition(".")[0])), len(prefix), prefix


def _is_counter(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTERS


def find_tensor(state: State, name: str) -> Tensor | None:
    """Return the tensor `name` of a state dict whose keys may have wrapper prefixes, or None."""
    keys = [key for key in state if f".{_strip_wrappers(key)}".endswith(f".{name}")]
    return state[min(keys, key=rank_prefix)] if keys else None
