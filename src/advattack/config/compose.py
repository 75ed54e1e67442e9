"""Composes the YAML files with Hydra, and applies assignments on top."""

import dataclasses
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import hydra
from hydra.core.global_hydra import GlobalHydra
from omegaconf import DictConfig, OmegaConf

from advattack.config.coercion import ParsedScalar, coerce_value
from advattack.config.instantiate import TARGET
from advattack.config.overrides import Assignments
from advattack.errors import AdvattackError, suggest_name, wrap_errors
from advattack.files import CONFIGS, StrPath
from advattack.settings import JsonObject, get_setting_names, is_settings

_SCALAR_TYPES = (str, int, float, bool, type(None))


@dataclasses.dataclass(frozen=True)
class Composer:
    """Composes configs from the YAML files under `root`."""

    root: Path
    excluded_groups: tuple[str, ...] = ()  # directories of `root` that belong to another command

    def list_options(self, group: str) -> list[str]:
        """Return the names of a config group's options."""
        return sorted(path.stem for path in (self.root / group).glob("*.yaml"))

    def get_group(self, key: str) -> str | None:
        """Return the config group that `key` selects from. Guides and validators use the classifier group."""
        if key in ("guide", "reference") or (key.startswith("judges.") and key.count(".") == 1):
            return "classifier"
        is_group = key.isidentifier() and key not in self.excluded_groups and (self.root / key).is_dir()
        return key if is_group else None

    def compose_groups(self, name: str, assignments: Assignments) -> DictConfig:
        """Compose the primary config `name` with the selected option of each group."""
        primary = OmegaConf.load(self.root / f"{name}.yaml")
        defaults = {key for entry in primary.defaults if not isinstance(entry, str) for key in entry}
        overrides = []
        for key, value in self.get_selected_options(assignments).items():
            if group := self.get_group(key):
                if value not in self.list_options(group):
                    hint = suggest_name(value, self.list_options(group))
                    if group == "classifier":
                        hint += f" For a pretrained model, write {key}=hub {key}.name=NAME."
                    raise AdvattackError(f"There is no {key}={value}. {hint}")
                overrides.append(f"{key}={value}" if key in defaults else f"+{group}@{key}={value}")
        with wrap_errors("Cannot compose the config"), _initialize_hydra(self.root):
            config = hydra.compose(name, overrides)
        OmegaConf.set_struct(config, False)
        return config

    def get_selected_options(self, assignments: Assignments) -> dict[str, str]:
        """Return each group's option, selected by name or by a settings object, whose `kind` supplies defaults."""
        selected = {}
        for key, value in assignments.items():
            if (group := self.get_group(key)) and coerce_value(value) is not None:
                if not _is_object(value):
                    selected[key] = str(coerce_value(value, str))
                elif is_settings(value) and (option := getattr(value, "kind", "")) in self.list_options(
                    group
                ):
                    selected[key] = option
        return selected

    def apply_assignments(self, config: DictConfig, assignments: Assignments) -> JsonObject:
        """Return `config` as plain dicts with `assignments` applied. Unknown keys are left for validation."""
        values = {
            key: value
            for key, value in assignments.items()
            if not self.get_group(key) or coerce_value(value) is None or _is_object(value)
        }
        objects = tuple(f"{key}." for key, value in values.items() if is_settings(value))
        interpolated = {
            key for key, value in values.items() if type(value) is str and not key.startswith(objects)
        }
        with wrap_errors("Cannot resolve the config"):
            for key, value in values.items():
                if isinstance(value, ParsedScalar) or type(value) in _SCALAR_TYPES:
                    OmegaConf.update(config, key, coerce_value(value), merge=False)
            tree = to_dict(config, resolve=True, throw_on_missing=True)
        for key in sorted(values.keys() - interpolated, key=lambda key: (key.count("."), key)):
            _set_nested(tree, key, values[key])
        return tree


def to_dict(config: DictConfig, resolve: bool = False, throw_on_missing: bool = False) -> JsonObject:
    """Convert an OmegaConf mapping to plain containers."""
    return cast(
        JsonObject, OmegaConf.to_container(config, resolve=resolve, throw_on_missing=throw_on_missing)
    )


def _is_object(value: object) -> bool:
    return not isinstance(coerce_value(value), str | int | float | list | dict | None)


def _set_nested(tree: JsonObject, key: str, value: object) -> None:
    name, dot, rest = key.partition(".")
    if not dot:
        tree[name] = value
        return
    if is_settings(node := tree.get(name)):  # an override replaces one setting of an object
        node = {TARGET: type(node)} | {setting: getattr(node, setting) for setting in get_setting_names(node)}
    tree[name] = dict(node) if isinstance(node, dict) else {}
    _set_nested(tree[name], rest, value)


@contextmanager
def open_composer(config_dir: StrPath | None = None) -> Iterator[Composer]:
    """Yield a composer for the bundled configs, overlaid with those in `config_dir`.

    The files are merged in a temporary directory: on Hydra's search path, the bundled ones would silently win.
    """
    if config_dir is None:
        yield Composer(CONFIGS)
        return
    if not (custom_directory := Path(config_dir).expanduser()).is_dir():
        raise AdvattackError(f"There is no directory {config_dir}. Check --config-dir.")
    with tempfile.TemporaryDirectory() as merged:
        for source in (CONFIGS, custom_directory):
            for path in [*source.glob("*.yaml"), *source.glob("*/*.yaml")]:
                target = Path(merged, path.relative_to(source))
                target.parent.mkdir(exist_ok=True)
                shutil.copyfile(path, target)
        yield Composer(Path(merged))


@contextmanager
def _initialize_hydra(root: Path) -> Iterator[None]:
    """Hydra is a singleton, and the calling program may be a Hydra application itself."""
    previous_instance = GlobalHydra.instance().hydra
    GlobalHydra.instance().hydra = None
    try:
        with hydra.initialize_config_dir(str(root), version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = previous_instance
