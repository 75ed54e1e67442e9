"""The cluster.* settings of `advattack submit`, and the experiment that a task reads from its script."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from advattack.cluster.options import Cluster
from advattack.config.coercion import coerce_value
from advattack.config.compose import open_composer, to_dict
from advattack.config.instantiate import TARGET, import_target, instantiate
from advattack.config.overrides import parse_overrides
from advattack.errors import wrap_errors
from advattack.experiment.config import ExperimentConfig


def build_cluster(overrides: Sequence[str], config_dir: Path | None = None) -> tuple[Cluster, list[str]]:
    """Return the cluster settings, and the remaining overrides, which belong to the experiment."""
    choice, values, others = {}, {}, []
    for override in overrides:
        key, equals, value = override.lstrip("+").partition("=")
        if key == "cluster" and equals:
            choice[key] = value
        elif key.startswith("cluster.") and equals:
            values[key.removeprefix("cluster.")] = _parse_value(override, value)
        else:
            others.append(override)
    with open_composer(config_dir) as configs:
        # Not resolved: ${NAME} in a setup line is a shell variable.
        saved = to_dict(configs.compose_groups("submit", choice), resolve=False)
    return instantiate(Cluster, saved.get("cluster", {}) | values, "cluster."), others


def read_experiment(text: bytes, units: Sequence[int]) -> ExperimentConfig:
    """Build the config that an sbatch script embeds as YAML, for the work units `units`."""
    with wrap_errors("Cannot read the task's settings", "Only a script of `advattack submit` calls this."):
        values = dict(yaml.safe_load(text))
        cls = import_target(values.pop(TARGET))
    return instantiate(cls, values | {f"{cls.unit}s": units})


def _parse_value(override: str, value: str) -> object:
    """Parse a value without sweeping it: `a,b` is SLURM's syntax for two partitions."""
    if value == "null" or (value[:1] + value[-1:] in ("[]", "''", '""')):
        (choices,) = parse_overrides([override]).values()
        return coerce_value(choices[0], str) if len(choices) == 1 else value
    return value
