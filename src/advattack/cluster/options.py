"""The settings of `cluster=`."""

import os
import re
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, model_validator
from pydantic_core import ArgsKwargs

from advattack.cluster.slurm import parse_duration
from advattack.settings import Count, as_list, settings

# Tasks are identified by their name, index and log, and each is one process.
_RESERVED_OPTIONS = (
    "array",
    "job-name",
    "output",
    "error",
    "open-mode",
    "dependency",
    "signal",
    "wait",
    "wrap",
    "clusters",
)
_SETTING_OF = {
    "partition": "partition",
    "account": "account",
    "cpus-per-task": "cpus",
    "mem": "memory",
    "time": "time",
}
_REPLACES = {
    "mem-per-cpu": "mem",
    "mem-per-gpu": "mem",
    "cpus-per-gpu": "cpus-per-task",
    "gpus": "gres",
    "gpus-per-node": "gres",
    "gpus-per-task": "gres",
    "no-requeue": "requeue",
}


def _require_pattern(pattern: str, message: str) -> BeforeValidator:
    def check_value(value: object) -> object:
        if not re.fullmatch(pattern, str(value)):
            raise ValueError(message)
        return value

    return BeforeValidator(check_value)


def _check_time(value: object) -> object:
    if isinstance(value, int):
        raise ValueError('in a YAML file put the time in quotes, as in "4:00:00", or it is read as a number')
    if value != "auto" and not parse_duration(str(value)):
        raise ValueError("expected auto, minutes, H:MM:SS or D-H:MM:SS")
    return value


def _check_option(option: str) -> str:
    name = option[2:].partition("=")[0]
    if name in _RESERVED_OPTIONS:
        raise ValueError(f"--{name} is reserved, because submit relies on it")
    return option


_Name = Annotated[str, _require_pattern(r"\S+", "expected a name without spaces")]
_Option = Annotated[
    str, _require_pattern(r"--[a-z-]+(=.+)?", "write it as --name=value"), AfterValidator(_check_option)
]
_AutoCount = Annotated[
    Count | Literal["auto"], _require_pattern(r"auto|[1-9]\d*", "expected auto or a number from 1")
]


@settings
class Cluster:
    """The resources and environment of each SLURM task. docs/cluster.md describes the settings."""

    partition: _Name | None = None
    account: _Name | None = None
    gpus: Annotated[
        str, _require_pattern(r"auto|0|([\w.-]+:)?1", "a task uses one GPU: expected auto, 0, 1 or TYPE:1")
    ] = "auto"
    cpus: _AutoCount = "auto"
    memory: Annotated[
        str, _require_pattern(r"auto|\d+([KMGTkmgt][Bb]?)?", "expected auto or a size such as 16G")
    ] = "auto"
    time: Annotated[str, BeforeValidator(_check_time)] = "auto"
    runs_per_task: _AutoCount = "auto"
    max_running: Count | None = None
    setup: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    options: Annotated[tuple[_Option, ...], BeforeValidator(as_list)] = ()
    python: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _move_options_to_settings(cls, arguments: ArgsKwargs) -> object:
        """Move each sbatch option that has an equivalent setting to that setting, which sizes the tasks."""
        values = dict(arguments.kwargs or {})
        options = as_list(values.get("options") or ())
        if not isinstance(options, list | tuple):
            return arguments
        values["options"] = []
        for option in options:
            name, equals, value = str(option).removeprefix("--").partition("=")
            setting = _SETTING_OF.get(name) or _SETTING_OF.get(_REPLACES.get(name, ""))
            if setting and values.get(setting) not in (None, "auto"):
                raise ValueError(f"cluster.{setting} and --{name} set the same thing. Set only one")
            if name in _SETTING_OF and equals:
                values[_SETTING_OF[name]] = value
            else:
                values["options"].append(option)
        return values

    def is_overridden(self, option: str) -> bool:
        """Return whether `options` or an SBATCH_* variable has an option that sbatch rejects beside `option`."""
        names = {custom_option[2:].partition("=")[0] for custom_option in self.options}
        names |= {name for name in _REPLACES if f"SBATCH_{name.upper().replace('-', '_')}" in os.environ}
        is_explicit = option in _SETTING_OF and getattr(self, _SETTING_OF[option]) != "auto"
        return not is_explicit and any(_REPLACES.get(name) == option for name in names)
