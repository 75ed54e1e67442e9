"""Finds realistic inputs that a classifier gets wrong, and shows which of them are real failures."""

import importlib
import os
from typing import TYPE_CHECKING

# onnxruntime sends telemetry unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
# Hub mirror setups disable this timeout with a value of decades, which overflows the hub client's socket timeout.
if len(os.environ.get("HF_HUB_ETAG_TIMEOUT", "")) > 6:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "999999"

# Importing a subpackage binds its name here, once. The function `repair` must be bound after that.
importlib.import_module("advattack.repair")

from advattack.api import analyze, audit, compare, evaluate, export, load, repair, reproduce, run  # noqa: E402
from advattack.errors import AdvattackError  # noqa: E402
from advattack.version import __version__  # noqa: E402

if TYPE_CHECKING:
    from advattack.perturbations.base import Perturbation
    from advattack.repair.transform import NaturalSearch
    from advattack.result import Result
    from advattack.storage.failures import Failures

__all__ = [
    "AdvattackError",
    "Failures",
    "NaturalSearch",
    "Perturbation",
    "Result",
    "__version__",
    "analyze",
    "audit",
    "compare",
    "evaluate",
    "export",
    "load",
    "repair",
    "reproduce",
    "run",
]
# Imported on first access, because their modules load heavy libraries.
_DEFERRED = {
    "Failures": "storage.failures",
    "NaturalSearch": "repair.transform",
    "Perturbation": "perturbations.base",
    "Result": "result",
}


def __getattr__(name: str) -> object:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'advattack' has no attribute {name!r}")
    return getattr(importlib.import_module(f"advattack.{_DEFERRED[name]}"), name)
