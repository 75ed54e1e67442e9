"""Turns composed dicts into settings objects, and validation errors into short messages."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import pydantic
from pydantic_core import ErrorDetails

from advattack.config.coercion import coerce_value
from advattack.config.suggestions import suggest_setting
from advattack.errors import AdvattackError, wrap_errors
from advattack.files import import_user_module
from advattack.settings import JsonObject, get_setting_names, is_settings

TARGET = "_target_"


def import_target(target: str | type) -> Any:
    """Return the class that a `_target_` entry names."""
    if isinstance(target, type):
        return target
    module, _, name = target.rpartition(".")
    with wrap_errors(f"Cannot import {target}", f"Check {TARGET} in the config."):
        return getattr(import_user_module(module), name)


def instantiate(cls: Any, values: JsonObject, prefix: str = "", outer_keys: Sequence[str] = ()) -> Any:
    """Build `cls`, and first every nested dict that names its class. A missing class is the field's default.

    `outer_keys` are the dotted names of the enclosing groups' settings, which an error may suggest.
    """
    known_keys = [*dict.fromkeys([*outer_keys, *_list_keys(cls, values, prefix)])]
    fields = {name: cls.__pydantic_fields__[name] for name in get_setting_names(cls)}
    arguments = {}
    for key, value in values.items():
        if key not in fields:
            context = f" for {prefix.rstrip('.')}={cls.kind}" if prefix and hasattr(cls, "kind") else ""
            hint = suggest_setting(f"{prefix}{key}", known_keys)
            raise AdvattackError(f"There is no setting {prefix}{key}{context}. {hint}")
        arguments[key] = coerce_value(
            _instantiate_nested(value, f"{prefix}{key}.", known_keys, fields[key].default),
            fields[key].annotation,
        )
    try:
        return cls(**arguments)
    except pydantic.ValidationError as error:
        raise AdvattackError(_format_validation_error(error.errors()[0], prefix)) from None


def _list_keys(cls: type, values: JsonObject, prefix: str) -> list[str]:
    """Return the dotted names of the settings of `cls`, and of the groups that `values` selects in it."""
    keys = []
    for name in get_setting_names(cls):
        keys.append(prefix + name)
        value = values.get(name)
        if isinstance(value, dict) and TARGET in value:
            keys += _list_keys(import_target(value[TARGET]), value, f"{prefix}{name}.")
        elif is_settings(value):
            keys += _list_keys(type(value), {}, f"{prefix}{name}.")
    return keys


def _instantiate_nested(
    value: object, prefix: str, outer_keys: Sequence[str], default: object = None
) -> object:
    if not isinstance(value, dict):
        return value
    if TARGET in value:
        values = {key: item for key, item in value.items() if key != TARGET}
        return instantiate(import_target(value[TARGET]), values, prefix, outer_keys)
    if dataclasses.is_dataclass(default):
        return instantiate(type(default), vars(default) | value, prefix, outer_keys)
    return {key: _instantiate_nested(item, f"{prefix}{key}.", outer_keys) for key, item in value.items()}


def _format_validation_error(error: ErrorDetails, prefix: str) -> str:
    location = [
        component for component in error["loc"] if isinstance(component, str) and component.isidentifier()
    ]
    key = (prefix + ".".join(location)).rstrip(".")
    reason = error["msg"].removeprefix("Value error, ")
    reason += "" if reason.endswith((".", "?")) else "."
    if error["type"] == "missing" and isinstance(error["loc"][-1], str):
        return f"{key} is required. Add {key}=VALUE."
    if error["type"] == "is_instance_of":
        return f"{key} is not of a kind that this search takes. Choose it by name, as in {key}=NAME."
    if not location:
        # A setting's name keeps its case.
        sentence = reason if re.match(r"\w+[=.]", reason) else reason[0].upper() + reason[1:]
        return f"{key}: {reason}" if key else sentence
    return f"{key}={error['input']!s:.200} is not valid: {reason[0].lower()}{reason[1:]}"
