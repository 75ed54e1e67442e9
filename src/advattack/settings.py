"""Validated, frozen dataclasses: the only form in which library code accepts settings."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any, Literal, cast, dataclass_transform

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

type JsonValue = dict[str, JsonValue] | list[JsonValue] | str | int | float | bool | None
# A parsed config.yaml, manifest.json or summary.json. Its values are indexed without narrowing, so they are untyped.
type JsonObject = dict[str, Any]

MAX_SEEDS = 100_000
MAX_WORKERS = 1024
_PYDANTIC_CONFIG = pydantic.ConfigDict(
    extra="forbid",
    allow_inf_nan=False,
    arbitrary_types_allowed=True,
    coerce_numbers_to_str=True,
    defer_build=True,  # a command instantiates few of the classes that it imports
)


@dataclass_transform(kw_only_default=True, frozen_default=True)
def settings[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen, keyword-only dataclass that validates its fields and rejects unknown ones."""
    return cast(
        type[T], pydantic.dataclasses.dataclass(cls, config=_PYDANTIC_CONFIG, frozen=True, kw_only=True)
    )


def as_list(value: object) -> object:
    """Wrap a scalar in a list, and return any other value unchanged."""
    return [value] if isinstance(value, str | int | float) else value


def _expand_seed_count(value: object) -> object:
    if isinstance(value, list | tuple | range):
        return value
    if isinstance(value, bool) or not isinstance(value, int) or not 1 <= value <= MAX_SEEDS:
        raise ValueError(f"expected a seed count from 1 to {MAX_SEEDS:,}, or a list such as [0,4]")
    return range(value)


def _check_device(name: str) -> str:
    if name not in ("auto", "cpu", "cuda") and not name.removeprefix("cuda:").isdecimal():
        raise ValueError("expected auto, cpu, cuda or cuda:N")
    return f"cuda:{name}" if name.isdecimal() else name


def _check_workers(value: object) -> object:
    if value != "auto" and not (isinstance(value, int) and 1 <= value <= MAX_WORKERS):
        raise ValueError(f"expected auto or a number from 1 to {MAX_WORKERS}")
    return value


Device = Annotated[str, AfterValidator(_check_device)]
Workers = Annotated[int | Literal["auto"], BeforeValidator(_check_workers)]
Count = Annotated[int, Field(ge=1)]
Index = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Probability = Annotated[float, Field(ge=0, le=1)]
UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
_IndexSet = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=2**31)], ...],
    Field(min_length=1),
    AfterValidator(lambda values: tuple(sorted(set(values)))),
]
Seeds = Annotated[_IndexSet, BeforeValidator(_expand_seed_count)]
Labels = Annotated[_IndexSet, BeforeValidator(as_list)]


def is_settings(value: object) -> bool:
    """Return whether `value` is an instance of a `@settings` class."""
    return dataclasses.is_dataclass(value) and hasattr(type(value), "__pydantic_fields__")


def get_setting_names(settings: Any) -> list[str]:
    """Return the fields of a settings class or instance, except internal ones (those with compare=False)."""
    return [field.name for field in dataclasses.fields(settings) if field.compare]


def is_in_memory(described: object) -> bool:
    """Return whether the output of `describe` refers to a Python object that no file holds."""
    if isinstance(described, dict | list):
        return any(map(is_in_memory, described.values() if isinstance(described, dict) else described))
    return isinstance(described, str) and described.startswith("<live ")


def describe(value: Any, classes: bool = False) -> Any:
    """Convert settings to plain YAML values. Any other object becomes the string `<live TypeName>`.

    Args:
        value: A settings instance, or a container or scalar.
        classes: Identify each class by its import path, so that it can be rebuilt without the config groups.
            Otherwise it is identified by `kind`, the name of its option in the group.
    """
    if is_settings(value):
        kind = {"kind": value.kind} if hasattr(value, "kind") else {}
        head = {"_target_": f"{type(value).__module__}.{type(value).__name__}"} if classes else kind
        return head | {name: describe(getattr(value, name), classes) for name in get_setting_names(value)}
    if isinstance(value, dict):
        return {key: describe(item, classes) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [describe(item, classes) for item in value]
    if isinstance(value, Path):
        return str(value)
    if isinstance(value, str):
        return str.__str__(value)  # yaml.safe_dump rejects subclasses of str
    if value is None or isinstance(value, int | float):
        return float(value) if isinstance(value, float) else value
    return f"<live {type(value).__name__}>"


def flatten(tree: JsonObject, prefix: str = "") -> JsonObject:
    """Return nested settings as one dict with dotted keys."""
    flat: JsonObject = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat
