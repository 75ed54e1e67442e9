"""Builds the configs of `advattack evaluate`: one for each model."""

import dataclasses
from collections.abc import Mapping, Sequence

from advattack.config.experiments import build_experiments
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig
from advattack.files import StrPath
from advattack.natural.config import ImageSearchConfig
from advattack.tasks.instances import InstanceTask


def build_evaluations(
    overrides: Sequence[str], keywords: Mapping[str, object], config_dir: StrPath | None
) -> list[ExperimentConfig]:
    """Return a config for each model of the sweep. A list in `keywords["classifier"]` is a sweep too."""
    # A natural run's settings may be reused as they are.
    overrides = ["search=min_strength", *(entry for entry in overrides if entry != "space=natural")]
    if isinstance(models := keywords.get("classifier"), list | tuple):
        experiments = [
            _nest_output(experiment, f"classifier={index}")
            for index, model in enumerate(models)
            for experiment in build_experiments(overrides, {**keywords, "classifier": model}, config_dir)
        ]
    else:
        experiments = build_experiments(overrides, keywords, config_dir)
    if not experiments:
        raise AdvattackError("classifier is an empty list. Give at least one model.")
    if any(experiment.family != "evaluation" for experiment in experiments):
        raise AdvattackError(
            "evaluate has its own search and space. Leave out search= and space=, and set groups=."
        )
    identities = [experiment.get_identity() for experiment in experiments]
    for key, value in identities[0].items():
        if not key.startswith("classifier.") and any(identity.get(key) != value for identity in identities):
            raise AdvattackError(
                f"evaluate sweeps only over models, got several values of {key}. Run it once for each."
            )
    return [experiments[0], *(_add_reference(experiment, experiments[0]) for experiment in experiments[1:])]


def _add_reference(experiment: ExperimentConfig, first: ExperimentConfig) -> ExperimentConfig:
    """Where an `InstanceTask` may have no ground truth, the first model's predictions stand for it."""
    assert isinstance(experiment, ImageSearchConfig) and isinstance(first, ImageSearchConfig)
    if not isinstance(first.task, InstanceTask) or getattr(first.dataset, "annotations", None) is not None:
        return experiment
    return dataclasses.replace(experiment, reference=first.reference or first.classifier)


def _nest_output(experiment: ExperimentConfig, name: str) -> ExperimentConfig:
    return dataclasses.replace(experiment, output=experiment.output and experiment.output / name)
