"""Separates the compare.* and repair.* settings from those of the experiment."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from advattack.config.instantiate import instantiate
from advattack.config.overrides import parse_overrides
from advattack.config.stored import rebuild_experiment
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig
from advattack.files import StrPath
from advattack.storage import ResultStore


@dataclass(frozen=True)
class Overrides:
    """Settings as `key=value` strings and as Python keywords."""

    strings: Sequence[str]
    keywords: Mapping[str, object]

    def drop_groups(self, *names: str) -> "Overrides":
        """Return a copy without the settings in the groups `names`."""
        strings = [override for override in self.strings if not _is_in_groups(override, names)]
        keywords = {key: value for key, value in self.keywords.items() if not _is_in_groups(key, names)}
        return Overrides(strings, keywords)

    def nest_settings(self, group: str, *names: str) -> "Overrides":
        """Return a copy in which each of the settings `names` belongs to `group`."""
        strings = [
            f"{group}.{override.lstrip('+')}" if _is_in_groups(override, names) else override
            for override in self.strings
        ]
        keywords = {f"{group}.{key}" if key in names else key: value for key, value in self.keywords.items()}
        return Overrides(strings, keywords)

    def build_options[T](self, name: str, cls: type[T]) -> T:
        """Instantiate `cls` from the settings in the group `name`."""
        values = {}
        strings = [override for override in self.strings if _is_in_groups(override, [name])]
        for key, (value, *others) in parse_overrides(strings).items():
            if others or "." not in key:
                raise AdvattackError(f"Cannot read {key}. Write it as {name}.SETTING=VALUE, with one value.")
            values[key.partition(".")[2]] = value
        if not isinstance(nested := self.keywords.get(name, {}), dict):
            raise AdvattackError(f"{name} must be a dict of settings, got {type(nested).__name__}.")
        dotted = {
            key.partition(".")[2]: value for key, value in self.keywords.items() if key.startswith(f"{name}.")
        }
        return instantiate(cls, values | nested | dotted, f"{name}.")

    def build_experiment(self, store: ResultStore, config_dir: StrPath | None) -> ExperimentConfig:
        """Return the config of `store` with these settings applied, ready for a new search."""
        return rebuild_experiment(store, self.strings, self.keywords, config_dir, searches=True)


def _is_in_groups(override: str, names: Collection[str]) -> bool:
    return override.lstrip("+").partition("=")[0].partition(".")[0] in names
