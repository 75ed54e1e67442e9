"""Parses `key=value` overrides in Hydra's grammar, except that paths and plain text need no quotes."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from advattack.config.coercion import LiteralText, attach_source_text
from advattack.errors import AdvattackError

MAX_SWEEP = 10_000
Assignments = dict[str, Any]  # dotted key to value


def parse_overrides(overrides: Sequence[str]) -> dict[str, list[object]]:
    """Return each key's values: one, or several in a sweep."""
    parser, parsed = OverridesParser.create(), {}
    for override in overrides:
        if not isinstance(override, str):
            raise AdvattackError(
                f"A {type(override).__name__} needs a keyword, as in classifier=model. Only strings such as "
                '"seeds=2" are positional, one setting in each.'
            )
        key, equals, value = override.partition("=")
        if not equals or not key.lstrip("+") or key.startswith("~"):
            raise AdvattackError(
                f"Cannot read {override!r}. Write a setting as key=value, as in dataset=mnist."
            )
        key = key.lstrip("+")
        parsed[key] = _parse_paths(key, value) if _is_path(key) else _parse_values(parser, key, value)
    return parsed


def expand_sweep(choices: dict[str, list[object]]) -> list[Assignments]:
    """Return the Cartesian product of `choices`, which may have at most MAX_SWEEP elements."""
    swept = list(itertools.islice(itertools.product(*choices.values()), MAX_SWEEP + 1))
    if len(swept) > MAX_SWEEP:
        raise AdvattackError(f"The sweep has more than {MAX_SWEEP:,} experiments. Split it.")
    return [dict(zip(choices, values, strict=True)) for values in swept]


def _is_path(key: str) -> bool:
    return key.rpartition(".")[2] in ("output", "path", "weights", "ratings")


def _parse_paths(key: str, value: str) -> list[object]:
    if not value:
        raise AdvattackError(f"{key} is empty. Set it to a path.")
    if value == "null":
        return [None]
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        return [LiteralText(value[1:-1])]
    is_sweep = key != "output" and all(path and Path(path).expanduser().exists() for path in value.split(","))
    return [LiteralText(path) for path in (value.split(",") if is_sweep else [value])]


def _parse_values(parser: OverridesParser, key: str, value: str) -> list[object]:
    try:
        (override,) = parser.parse_overrides([f"key={value}"])
    except HydraException:
        if value.startswith("[") and value.endswith("]") and not set("[]{}'\"") & set(value[1:-1]):
            return [[LiteralText(item.strip()) for item in value[1:-1].split(",")]]
        if value.startswith(("[", "{")):
            raise AdvattackError(f"Cannot read {key}={value}. Close each bracket, as in [0,4].") from None
        return [LiteralText(value)]
    if override.is_interval_sweep() or (override.is_sweep_override() and not override.is_discrete_sweep()):
        raise AdvattackError(f"Cannot sweep {key}={value}. List the values, as in a,b or range(0,3).")
    if not override.is_sweep_override():
        return attach_source_text([override.value()], value)
    values = itertools.islice(override.sweep_iterator(), MAX_SWEEP + 1)
    return attach_source_text([Override._convert_value(item) for item in values], value)
