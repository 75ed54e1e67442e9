"""An array's sbatch script. It embeds the experiments' settings, so later edits to configs do not affect it."""

import math
import re
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import yaml

from advattack.cluster.options import Cluster
from advattack.cluster.records import STARTED, Stage, get_log_path
from advattack.cluster.sizing import Resources
from advattack.cluster.slurm import parse_duration
from advattack.cluster.task import DEADLINE_VARIABLE
from advattack.experiment.config import ExperimentConfig
from advattack.settings import describe

WARNING_SECONDS = 180  # between USR1 and the time limit, capped at a quarter of the limit
# SLURM may send USR1 up to 60 s early, which is over a third of a shorter task's working time.
MIN_SIGNALED_SECONDS = 240
_PURPOSE = {
    "search": "Each task runs some work units of an experiment.",
    "report": "Once the searches have ended, each task audits an experiment and writes its report.",
}


@dataclass(frozen=True)
class Task:
    """Some work units of one experiment, for one array index."""

    experiment: ExperimentConfig  # with `output` set
    units: tuple[int, ...]
    resources: Resources


@dataclass(frozen=True)
class Array:
    """A SLURM job array of one stage."""

    name: str
    stage: Stage
    tasks: tuple[Task, ...]  # with the same resources
    logs: Path
    cluster: Cluster

    @property
    def _limit_seconds(self) -> int:
        """SLURM rounds a time limit up to whole minutes."""
        return 60 * math.ceil((parse_duration(self.tasks[0].resources.time) or 0) / 60)

    @property
    def _warning_seconds(self) -> int:
        return min(WARNING_SECONDS, self._limit_seconds // 4)

    @property
    def _uses_timer(self) -> bool:
        """Whether the task stops itself before the time limit, without a signal from SLURM."""
        return self._limit_seconds < MIN_SIGNALED_SECONDS

    def build_options(self) -> list[str]:
        """Return the sbatch options, with the user's last."""
        cluster, resources = self.cluster, self.tasks[0].resources
        limit = f"%{cluster.max_running}" if cluster.max_running else ""
        log = get_log_path(Path(str(self.logs).replace("%", "%%")), self.name, "%a")
        # sbatch keeps only the last --gres, so the GPU and the user's resources go in one.
        generic_resources = [
            option.removeprefix("--gres=") for option in cluster.options if option.startswith("--gres=")
        ]
        if resources.gpus and not cluster.is_overridden("gres") and "gpu" not in "".join(generic_resources):
            generic_resources.insert(0, f"gpu:{resources.gpus}")
        gres = [f"--gres={','.join(generic_resources)}"] if generic_resources else []
        values = {
            "job-name": self.name,
            "array": f"0-{len(self.tasks) - 1}{limit}",
            "partition": cluster.partition,
            "account": cluster.account,
            "nodes": 1,
            "cpus-per-task": resources.cpus,
            "mem": resources.memory,
            "time": resources.time,
            "signal": None if self._uses_timer else f"B:USR1@{self._warning_seconds}",
            "output": log,
            "open-mode": "append",
        }
        custom_options = [option for option in cluster.options if not option.startswith("--gres=")]
        default_options = [
            f"--{name}={value}" for name, value in values.items() if value and not cluster.is_overridden(name)
        ]
        requeue = [] if cluster.is_overridden("requeue") else ["--requeue"]
        return [
            *default_options,
            *requeue,
            *gres,
            *custom_options,
        ]

    def render_script(self) -> str:
        """Return the bash script, which has a function for each experiment and a case for each task."""
        working_seconds = self._limit_seconds - self._warning_seconds
        timer = f"export {DEADLINE_VARIABLE}=$(($(date +%s) + {working_seconds}))  # when to save and requeue"
        lines = [
            "#!/bin/bash",
            f"# {_PURPOSE[self.stage]}",
            *(f"#SBATCH {_quote_directive(option)}" for option in self.build_options()),
            "",
            "set -e",
            "trap '' USR1  # until Python handles it as the time limit warning",
            *([timer] if self._uses_timer else []),
            f'echo "{STARTED} $HOSTNAME, $(date)"',
            "export TQDM_MININTERVAL=30  # seconds between progress lines in the log",
            f"cd {shlex.quote(str(Path.cwd()))}",
            *self.cluster.setup,
        ]
        experiment_indices: dict[Path, int] = {}
        cases = []
        for index, task in enumerate(self.tasks):
            if (directory := task.experiment.get_output_directory()) not in experiment_indices:
                experiment_indices[directory] = len(experiment_indices)
                lines += [
                    "",
                    *self._render_function(f"experiment_{experiment_indices[directory]}", task.experiment),
                ]
            cases.append(
                f"    {index}) experiment_{experiment_indices[directory]} {' '.join(map(str, task.units))} ;;"
            )
        return "\n".join(
            [
                *lines,
                "",
                "case $SLURM_ARRAY_TASK_ID in  # the work units of each task",
                *cases,
                "esac",
                "",
            ]
        )

    def _render_function(self, name: str, experiment: ExperimentConfig) -> list[str]:
        settings = describe(experiment, classes=True) | {"shared": self.stage == "search"}
        del settings[f"{experiment.unit}s"]
        python = shlex.quote(str(Path(self.cluster.python or sys.executable).expanduser()))
        return [
            f"{name}() {{",
            f"exec {python} -m advattack task \"$@\" <<'SETTINGS'",  # exec, so that signals reach Python
            yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True).rstrip(),
            "SETTINGS",
            "}",
        ]


def _quote_directive(option: str) -> str:
    """Quote an option for an #SBATCH line, where double quotes and backslashes work and nothing is expanded."""
    name, equals, value = option.partition("=")
    if re.fullmatch(r"[\w%:,./@+=-]*", value):
        return option
    escaped = re.sub(r'["\\]', r"\\\g<0>", value)
    return f'{name}{equals}"{escaped}"'
