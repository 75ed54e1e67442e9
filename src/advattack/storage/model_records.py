"""Compares the records that identify models. `advattack.models.identity` creates them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

KEYS = ("models", "behaviour")  # manifest entries that only `find_model_differences` may compare
RUN_IMAGES = "run_images"  # a key of a classifier's `behaviour`
# An ONNX model's hash starts with that of its main file, which is all that the oldest manifests store.
FILE_DIGITS = 32

type _Record = Mapping[str, Any]


def find_model_differences(stored: _Record, current: _Record) -> list[str]:
    """Return a phrase for each model of `current` that differs from `stored`. Both have a manifest's KEYS."""
    differences = []
    for role, digest in current.get("models", {}).items():
        expected, actual = (manifest.get("behaviour", {}).get(role) for manifest in (stored, current))
        if role not in stored.get("models", {}):
            differences.append(f"there was no {role}")
        elif expected and actual:
            if aspect := find_record_difference(expected, actual):
                differences.append(f"the {role}'s {aspect} differ")
        elif stored["models"][role][:FILE_DIGITS] != digest[:FILE_DIGITS]:
            differences.append(f"the {role}'s weights differ")
    return differences


def _exceeds_tolerance(expected: Sequence[float], actual: Sequence[float], tolerance: float) -> bool:
    return len(expected) != len(actual) or math.dist(expected, actual) > tolerance * math.hypot(*expected)


def find_record_difference(expected: _Record, actual: _Record) -> str | None:
    """Return the aspect in which two models' records differ, or None if they are the same model."""
    if expected["weights"] != actual["weights"]:
        return "weights"
    # Other hardware changes an output's last bits, and other library versions use other operations.
    if _exceeds_tolerance(expected["answers"], actual["answers"], expected["tolerance"]):
        return "outputs on fixed inputs"
    old, new = expected.get(RUN_IMAGES), actual.get(RUN_IMAGES)  # older manifests have none
    has_same_images = old and new and old["digest"] == new["digest"]
    if has_same_images and _exceeds_tolerance(
        expected[RUN_IMAGES]["answers"], actual[RUN_IMAGES]["answers"], expected["tolerance"]
    ):
        return "outputs on the run's own images"
    are_comparable = expected["calls"] and actual["calls"] and expected["runtime"] == actual["runtime"]
    return "operations" if are_comparable and expected["calls"] != actual["calls"] else None
