"""Converts Python keywords to assignments with dotted keys. Objects pass through unchanged."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from advattack.config.coercion import LiteralText
from advattack.config.compose import Composer
from advattack.errors import AdvattackError
from advattack.settings import is_settings

# For each group, the settings that hold an in-memory object, and the option that each implies.
_IN_MEMORY_SETTINGS = {
    "classifier": {"model": "live"},
    "generator": {"model": "live"},
    "dataset": {"frame": "table", "images": "live", "annotations": "images"},
}


def iter_assignments(
    configs: Composer, values: Mapping[str, object], prefix: str = ""
) -> Iterator[tuple[str, object]]:
    """Yield (dotted key, value) for nested Python values. In a group's dict, `kind` selects the option."""
    for name, value in values.items():
        key = prefix + name
        group = configs.get_group(key)
        if group and isinstance(value, type):
            raise AdvattackError(f"{key} is a class. Pass an object, as in {key}={value.__name__}().")
        in_memory = _IN_MEMORY_SETTINGS.get(group or "", {})
        if in_memory and not (isinstance(value, str | dict | None) or is_settings(value)):
            value = {_infer_setting(in_memory, value): value}
        if group and isinstance(value, dict):
            implied_option = next((option for setting, option in in_memory.items() if setting in value), None)
            value = dict(value)
            if option := value.pop("kind", implied_option):
                yield key, option
        if isinstance(value, dict) and (group or (key == "judges" and value)):
            yield from iter_assignments(configs, value, f"{key}.")
        elif isinstance(value, str):
            yield key, LiteralText(value)
        else:
            yield (
                key,
                value if key.endswith((".images", ".labels", ".frame", ".model")) else _to_builtin(value),
            )


def _infer_setting(in_memory: dict[str, str], value: object) -> str:
    return "model" if "model" in in_memory else "frame" if hasattr(value, "columns") else "images"


def _to_builtin(value: Any) -> object:
    """Convert NumPy, pandas and torch scalars and vectors to Python values, as in labels=np.arange(3)."""
    if type(value) in (list, tuple):
        return type(value)(map(_to_builtin, value))
    if type(value) is dict:
        return {key: _to_builtin(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return Path(value)
    return value.tolist() if hasattr(value, "tolist") and np.ndim(value) <= 1 else value
