"""Chooses the groups and conditions that the repair of an evaluation trains on."""

import dataclasses
from collections.abc import Collection

from advattack.config.instantiate import instantiate
from advattack.errors import AdvattackError, suggest_name
from advattack.evaluation.comparison.adapter import Run
from advattack.evaluation.config import EvaluationConfig
from advattack.evaluation.plan import EvaluationPlan
from advattack.evaluation.schema import EvaluationManifest, EvaluationSummary
from advattack.perturbations.base import Perturbation
from advattack.repair.config import RepairOptions
from advattack.settings import get_setting_names

ALL_GROUPS = "all"


def build_plan(run: Run[EvaluationConfig]) -> EvaluationPlan:
    """Return the groups and conditions of `run.experiment` that apply to its images."""
    shape = EvaluationManifest.from_json(run.store.manifest).shape
    return EvaluationPlan(run.experiment, run.experiment.ranges.restrict_to_channels(shape[0]), shape)


def resolve_targets(
    run: Run[EvaluationConfig], options: RepairOptions
) -> tuple[Run[EvaluationConfig], RepairOptions]:
    """Decide what to train on.

    Returns:
        `run`, whose experiment gains any group or condition that only `options` defines; and `options`, whose
        `groups` and `conditions` map the names to train on to their definitions.

    Raises:
        AdvattackError: A name is unknown, a definition is invalid, or nothing is left to train on.
    """
    experiment = run.experiment
    if options.groups is None and options.conditions is None:
        options = dataclasses.replace(
            options, groups=_find_weakest_groups(run), conditions=tuple(experiment.conditions)
        )
    groups, conditions = _define_groups(run, options), _define_conditions(experiment, options)
    if not groups and not conditions:
        raise AdvattackError("There is no group or condition to train on. Add one, as in groups=[light].")
    values = {name: getattr(experiment, name) for name in get_setting_names(experiment)}
    values |= {"groups": experiment.groups | groups, "conditions": experiment.conditions | conditions}
    extended = Run(run.store, instantiate(EvaluationConfig, values))
    for name in groups.keys() - build_plan(extended).groups.keys():
        raise AdvattackError(f"The group {name} needs 3-channel images, got 1. Remove it from groups.")
    return extended, dataclasses.replace(
        options,
        groups={name: extended.experiment.groups[name] for name in groups},
        conditions={name: extended.experiment.conditions[name] for name in conditions},
    )


def _find_weakest_groups(run: Run[EvaluationConfig]) -> tuple[str, ...]:
    """Return the weaker half of the groups, and any other that misses its `require` limit."""
    summary = EvaluationSummary.from_json(run.store.summary)
    names = sorted(summary.groups, key=lambda name: summary.groups[name].mean_min_strength)
    unmet = [name for name, entry in summary.requirements.items() if name in names and not entry.passed]
    return tuple(dict.fromkeys([*names[: max(1, len(names) // 2)], *unmet]))


def _define_groups(run: Run[EvaluationConfig], options: RepairOptions) -> dict[str, object]:
    if isinstance(options.groups, dict):
        return dict(options.groups)
    references: Collection[str | Perturbation] = options.groups or ()
    if references == (ALL_GROUPS,) and ALL_GROUPS not in run.experiment.groups:
        references = build_plan(run).groups.keys()
    names = {entry.name if isinstance(entry, Perturbation) else entry: entry for entry in references}
    return {name: run.experiment.groups.get(name, (reference,)) for name, reference in names.items()}


def _define_conditions(experiment: EvaluationConfig, options: RepairOptions) -> dict[str, object]:
    if isinstance(options.conditions, dict):
        return dict(options.conditions)
    for name in set(options.conditions or ()) - experiment.conditions.keys():
        raise AdvattackError(
            f"The evaluation has no condition {name}. {suggest_name(name, experiment.conditions)} To define one, "
            "write conditions={NAME:{exposure:[0.3,0.6]}}."
        )
    return {name: experiment.conditions[name] for name in options.conditions or ()}
