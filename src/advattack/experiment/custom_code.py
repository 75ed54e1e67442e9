"""Digests of custom classes and functions in settings, so that edited code does not resume an old result."""

import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from types import CodeType, FunctionType

from advattack.settings import get_setting_names, is_settings

_CONSTANT = (bool, int, float, str, bytes, type(None))
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def hash_code(value: object) -> str | None:
    """Return a digest of the custom code in a setting, or None if it has none.

    It covers the functions, classes and constants that the code references, and depends on the Python version.
    Comments and line numbers do not affect it.
    """
    seen: set[int] = set()
    roots = [*_iter_roots(value)]
    custom_packages = {_get_package(root) for root in roots if hasattr(root, "__pydantic_fields__")}
    fragments = [fragment for root in roots for fragment in _iter_fragments(root, seen, custom_packages)]
    return hashlib.sha256(repr(fragments).encode()).hexdigest()[:16] if fragments else None


def _iter_roots(value: object) -> Iterator[type | FunctionType | functools.partial[object]]:
    if is_settings(value):
        yield type(value)
        value = [getattr(value, name) for name in get_setting_names(value)]
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_roots(item)
    elif callable(value):
        yield value if isinstance(value, FunctionType | functools.partial) else type(value)


def _iter_fragments(value: object, seen: set[int], custom_packages: set[str]) -> Iterator[object]:
    """Yield the immutable values that define `value`. Lists and other state may change during a run."""
    if isinstance(value, _CONSTANT):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _iter_fragments(item, seen, custom_packages)
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _iter_fragments(value.co_consts, seen, custom_packages)
    elif isinstance(value, functools.partial):
        yield from _iter_fragments((value.func, value.args, *value.keywords.items()), seen, custom_packages)
    elif isinstance(value, staticmethod | classmethod | property):
        yield from _iter_fragments(
            value.fget if isinstance(value, property) else value.__func__, seen, custom_packages
        )
    elif (
        isinstance(value, type | FunctionType)
        and _is_custom(value, custom_packages)
        and id(value) not in seen
    ):
        seen.add(id(value))
        yield from _iter_fragments(_list_members(value), seen, custom_packages)


def _list_members(value: type | FunctionType) -> tuple[object, ...]:
    if isinstance(value, type):
        public = (item for name, item in vars(value).items() if callable(item) or not name.startswith("__"))
        return (*value.__bases__, *public)
    captured = (cell.cell_contents for cell in value.__closure__ or ())
    referenced = (
        value.__globals__[name] for name in _iter_global_names(value.__code__) if name in value.__globals__
    )
    return (value.__code__, value.__defaults__, *(value.__kwdefaults__ or {}).items(), *captured, *referenced)


def _iter_global_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _iter_global_names(inner)


def _get_package(value: object) -> str:
    return (value.__module__ or "").partition(".")[0]


def _is_custom(value: type | FunctionType, custom_packages: set[str]) -> bool:
    """Installed packages count as libraries, except the `custom_packages` that define the setting's classes."""
    package = _get_package(value)
    libraries = () if package in custom_packages else _INSTALLED
    if package == "advattack" or package in sys.stdlib_module_names:
        return False
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
        is_generated = value.__name__.startswith("__") and file == "<string>"
        return not (is_generated or file.startswith(libraries))
    return not (getattr(sys.modules.get(value.__module__), "__file__", None) or "").startswith(libraries)
