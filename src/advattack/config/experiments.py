"""Builds validated experiment configs from command-line overrides or Python keywords."""

import copy
import dataclasses
import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from advattack.config.coercion import coerce_value
from advattack.config.compose import Composer, open_composer, to_dict
from advattack.config.instantiate import TARGET, import_target, instantiate
from advattack.config.keywords import iter_assignments
from advattack.config.overrides import Assignments, expand_sweep, parse_overrides
from advattack.config.task_selection import (
    apply_default_task,
    expand_function_task,
    remove_classification_task,
)
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig
from advattack.experiment.families import get_config_class
from advattack.files import StrPath
from advattack.settings import flatten, get_setting_names, is_settings


def build_experiments(
    overrides: Sequence[str], keywords: Mapping[str, object] | None = None, config_dir: StrPath | None = None
) -> list[ExperimentConfig]:
    """Return one config for each combination in the sweep, so that all are validated before any runs."""
    with open_composer(config_dir) as configs:
        choices = parse_overrides(overrides)
        choices |= {key: [value] for key, value in iter_assignments(configs, keywords or {})}
        presets = [{"experiment": name} for name in choices.get("experiment", [])]
        experiments = []
        for preset in presets or [{}]:
            preset_sweep = _compose_cached(configs, tuple(preset.items())).get("sweep", OmegaConf.create())
            all_choices = flatten(to_dict(preset_sweep)) | choices
            swept_keys = [key for key, values in all_choices.items() if len(values) > 1]
            for assignments in expand_sweep(all_choices | {key: [name] for key, name in preset.items()}):
                experiment = build_from_assignments(configs, assignments, infer_task=True)
                if experiment.output and swept_keys:
                    name = ",".join(f"{key}={_slugify_value(assignments[key])}" for key in swept_keys)
                    experiment = dataclasses.replace(experiment, output=experiment.output / name)
                experiments.append(experiment)
    return experiments


def build_experiment(
    overrides: Sequence[str], keywords: Mapping[str, object] | None = None, config_dir: StrPath | None = None
) -> ExperimentConfig:
    """Return the config of a single experiment. A sweep is an error."""
    experiment, *others = build_experiments(overrides, keywords, config_dir)
    if others:
        raise AdvattackError("This takes one experiment, not a sweep. Call it once for each value.")
    return experiment


@functools.lru_cache(64)
def _compose_cached(configs: Composer, groups: tuple[tuple[str, object], ...]) -> DictConfig:
    """Composing takes a tenth of a second, and a sweep's experiments mostly select the same options."""
    return configs.compose_groups("config", dict(groups))


def build_from_assignments(
    configs: Composer, assignments: Assignments, infer_task: bool = False
) -> ExperimentConfig:
    """Compose and validate one config, of the family that its space or search belongs to.

    With `infer_task`, the default task is the one that the model's metadata names. A stored result keeps its own.
    """
    assignments = expand_function_task(assignments)
    configs = dataclasses.replace(configs, excluded_groups=("model",))  # a group of `advattack train`
    config = copy.deepcopy(_compose_cached(configs, tuple(configs.get_selected_options(assignments).items())))

    def get_selection(group: str) -> Any:
        if is_settings(assignments.get(group)):
            return assignments[group]
        return import_target(config[group][TARGET]) if TARGET in config.get(group, ()) else None

    search, dataset = get_selection("search"), get_selection("dataset")
    # A search serves several spaces, so a space that declares a family decides the family.
    if (family := getattr(get_selection("space") or search, "family", None)) is None:
        raise AdvattackError("search is not a search. Choose it by name, as in search=ea.")
    # A preset's `when` holds settings for one family, search or dataset, or for several of these at once.
    for condition, values in config.pop("when", {}).items():
        if set(condition.split()) <= {family, search.kind, getattr(dataset, "kind", None)}:
            config.merge_with(values)
    tree = configs.apply_assignments(config, assignments)
    for auxiliary_key in ("paper", "sweep"):
        if not any(key.partition(".")[0] == auxiliary_key for key in assignments):
            tree.pop(auxiliary_key, None)
    config_class = get_config_class(family)
    if "task" not in get_setting_names(config_class):
        remove_classification_task(tree, family)
    elif infer_task:
        apply_default_task(configs, tree)
    experiment: ExperimentConfig = instantiate(config_class, tree)
    unnamed = tuple(
        name for name in experiment.persisted_settings if name not in tree and hasattr(experiment, name)
    )
    return dataclasses.replace(experiment, unnamed=unnamed)


def _slugify_value(value: object) -> str:
    """Return a value as a component of a directory name, keeping different paths distinct."""
    return re.sub(r"[^\w.+-]+", "_", str(coerce_value(value))).strip("_")[-80:]
