"""Preserves the source text of scalars. Hydra parses 2024_01 as 202401 and NULL as None, even for text settings."""

import dataclasses
import math
import re
import typing
from collections.abc import Mapping

_SCALARS = re.compile(r"""\s*('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^,\[\]\s][^,\[\]]*)""")


class LiteralText(str):
    """A string that is exempt from interpolation."""


@dataclasses.dataclass(frozen=True)
class ParsedScalar:
    """A number, boolean or null as Hydra parsed it, with its source text."""

    value: object
    text: str


def attach_source_text(values: list[object], text: str) -> list[object]:
    """Wrap the non-string scalars of `values`, parsed from `text`. A range() or a dict is left unchanged."""
    tokens = [token.strip() for token in _SCALARS.findall(text)]
    has_call_or_dict = any(token[0] not in "'\"" and set("({") & set(token) for token in tokens)
    if has_call_or_dict or len(tokens) != _count_scalars(values):
        return values

    def wrap_scalars(value: object) -> object:
        if isinstance(value, list):
            return [wrap_scalars(item) for item in value]
        token = tokens.pop(0)
        return value if isinstance(value, str) else ParsedScalar(value, token)

    return [wrap_scalars(value) for value in values]


def coerce_value(value: object, annotation: object = object, in_list: bool = False) -> object:
    """Replace each `ParsedScalar` in `value` by its parsed value or its text, whichever `annotation` accepts."""
    types = _list_types(annotation)
    if type(value) is list:
        return [coerce_value(item, annotation, True) for item in value]
    if type(value) is dict:
        return {key: coerce_value(item, _get_entry_type(types, key)) for key, item in value.items()}
    if not isinstance(value, ParsedScalar):
        return str(value) if isinstance(value, LiteralText) else value
    match value.value:
        case None:
            is_accepted = value.text == "null" and not in_list
        case bool():
            is_accepted = bool in types
        case int() | float() as number:
            has_numeric_type = float in types or type(number) in types
            is_accepted = has_numeric_type and math.isfinite(number) and "_" not in value.text
        case _:
            is_accepted = False
    return value.text if str in types and not is_accepted else value.value


def _count_scalars(value: object) -> int:
    return sum(map(_count_scalars, value)) if isinstance(value, list) else 1


def _list_types(annotation: object) -> list[object]:
    """Return the types that `annotation` allows for a value, or for an item of a list."""
    annotation = getattr(annotation, "__value__", annotation)  # of a `type` statement
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is None or origin in (dict, Mapping):
        return [annotation]
    return [
        item_type
        for item in arguments[: 1 if origin is typing.Annotated else None]
        for item_type in _list_types(item)
    ]


def _get_entry_type(types: list[object], key: object) -> object:
    for item_type in types:
        if typing.get_origin(item_type) in (dict, Mapping):
            return typing.get_args(item_type)[1]
        if field := getattr(item_type, "__pydantic_fields__", {}).get(key):
            return field.annotation
    return object
