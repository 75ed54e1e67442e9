"""Rebuilds the config of a stored result from its config.yaml."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence

from advattack.config.compose import open_composer
from advattack.config.experiments import build_from_assignments
from advattack.config.keywords import iter_assignments
from advattack.config.overrides import expand_sweep, parse_overrides
from advattack.errors import AdvattackError
from advattack.experiment.config import INPUTS, ExperimentConfig
from advattack.experiment.families import create_runner
from advattack.experiment.runner import Runner
from advattack.files import StrPath
from advattack.settings import JsonObject, describe, flatten, is_in_memory
from advattack.storage import ResultStore
from advattack.tasks.function import MISSING_FUNCTION_MESSAGE

log = logging.getLogger(__name__)
CUSTOM_IMAGE_DATASETS = ("images", "live")


def rebuild_experiment(
    store: ResultStore,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, object] | None = None,
    config_dir: StrPath | None = None,
    searches: bool = False,
) -> ExperimentConfig:
    """Return the config that wrote `store`, with `overrides` and `keywords` applied.

    Selecting a group's option, as in `classifier=onnx`, replaces the stored group. The in-memory objects of a
    result that `run` returned are reused.

    Args:
        searches: Whether the config will run a search. If not, a custom search, fitness or task need not
            be available.
    """
    keywords, choices = keywords or {}, parse_overrides(overrides)
    explicit, *others = expand_sweep(choices)
    if others:
        raise AdvattackError("This takes one value for each setting, not a sweep.")
    replaced = {*keywords, *(key for key in choices if "." not in key)}
    if any(key.startswith("judges.") and key.count(".") == 1 for key in choices):
        replaced.add("judges")
    saved = {key: value for key, value in store.config.items() if key not in replaced}
    saved |= {"output": store.path, "device": "auto", "workers": "auto", "shared": False}
    with open_composer(config_dir) as configs:
        for key in list(saved):
            is_custom = key in ("search", "fitness", "task") and saved[key][
                "kind"
            ] not in configs.list_options(key)
            if not (is_custom or is_in_memory(saved[key])):
                continue
            if describe(in_memory := getattr(store.experiment, key, None)) == saved[key]:
                saved[key] = in_memory
            elif key == "task" and saved[key]["kind"] == "function":
                if searches:  # an export needs no margins, so the placeholder serves it
                    raise AdvattackError(MISSING_FUNCTION_MESSAGE)
            elif key in ("search", "fitness", "task") and not searches:
                del saved[key]
            elif is_custom:
                raise AdvattackError(
                    f"{store.path} was created with the custom {key}={saved[key]['kind']}. "
                    "Set its --config-dir, or pass it again from Python."
                )
        assignments = (
            dict(iter_assignments(configs, saved)) | explicit | dict(iter_assignments(configs, keywords))
        )
        saved_dataset = store.config["dataset"]
        if (
            saved_dataset["kind"] in CUSTOM_IMAGE_DATASETS
            and assignments.get("dataset") in CUSTOM_IMAGE_DATASETS
        ):
            # Results from before this setting were composited on white.
            assignments.setdefault("dataset.background", saved_dataset.get("background", "white"))
        return build_from_assignments(configs, assignments)


def reopen_experiment(
    store: ResultStore,
    overrides: Sequence[str] = (),
    keywords: Mapping[str, object] | None = None,
    verify_dataset: bool = True,
) -> ExperimentConfig:
    """Return the config for reading stored rows. No runner is imported unless a model or dataset is overridden.

    With `verify_dataset=False`, the caller must verify each image that it reads from the dataset.

    Raises:
        AdvattackError: A setting, model or dataset differs from those that wrote `store`.
    """
    experiment, inputs = _rebuild_unchanged(store, overrides, keywords or {})
    if not verify_dataset:
        inputs.discard("dataset")
    if inputs:
        create_runner(experiment).verify_provenance(store, inputs)
    return experiment


def reopen_runner(
    store: ResultStore, overrides: Sequence[str], keywords: Mapping[str, object]
) -> Runner[ExperimentConfig]:
    """As `reopen_experiment`, but return the runner, which caches the models and data that it verified."""
    experiment, inputs = _rebuild_unchanged(store, overrides, keywords)
    runner = create_runner(experiment)
    if inputs:
        runner.verify_provenance(store, inputs)
    return runner


def _rebuild_unchanged(
    store: ResultStore, overrides: Sequence[str], keywords: Mapping[str, object]
) -> tuple[ExperimentConfig, set[str]]:
    """Return the config and its overridden INPUTS. Raise if another setting that determines the rows differs."""
    experiment = rebuild_experiment(store, overrides, keywords)
    overridden = {key.partition(".")[0] for key in [*parse_overrides(overrides), *keywords]}
    fixed = {"seeds", "labels", f"{experiment.unit}s", "output", "shared"}
    mutable = set(experiment.non_identity_settings) - fixed
    current = describe(experiment)
    for name in sorted(overridden - mutable - INPUTS):
        stored, requested = (flatten({name: config.get(name)}) for config in (store.config, current))
        if name not in current or requested != stored:
            key = next((key for key in requested | stored if requested.get(key) != stored.get(key)), name)
            raise AdvattackError(f"{key} cannot change for stored results. Omit it, or use `advattack run`.")
    return experiment, overridden & INPUTS


def apply_persisted_settings(experiment: ExperimentConfig, store: ResultStore | None) -> ExperimentConfig:
    """Return `experiment` with the validators persisted in `store`, unless the command overrode them."""
    if store is None or not (names := experiment.get_persisted_overrides(store)):
        return experiment
    saved = {name: store.config[name] for name in names}
    if is_in_memory(saved):
        log.info("The verdicts are unchanged. To audit further runs, pass the same in-memory judges again.")
        replacements: JsonObject = {"audit": False, "unnamed": (*experiment.unnamed, "audit")}
    else:
        rebuilt = rebuild_experiment(ResultStore(store, experiment))
        replacements = {name: getattr(rebuilt, name) for name in names}
    return dataclasses.replace(experiment, **replacements)
