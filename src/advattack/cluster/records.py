"""The records of submitted tasks, in an output directory's .slurm/."""

import json
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from advattack.errors import wrap_errors
from advattack.files import write_text

# Hidden, because a run rejects a new output directory that holds any visible file.
SLURM_DIRECTORY = ".slurm"
STARTED = "Task started on"  # the first line of each attempt in a log
FINISHED = "The task finished its work."  # the last line of one that succeeded
_LOG_TAIL_BYTES = 2**16
Stage = Literal["search", "report"]


@dataclass(frozen=True)
class SubmittedTask:
    """One task of a submitted array."""

    record: Path
    index: int
    stage: Stage
    unit: str  # the family's name for a work unit
    units: tuple[int, ...]
    settings: str  # from `plan.hash_settings`
    log: Path

    @property
    def name(self) -> str:
        """The array's job name. Unlike a job ID, it is known before sbatch returns and is never reused."""
        return self.record.stem


def get_log_path(logs: Path, name: str, index: int | str) -> Path:
    return logs / f"{name}_{index}.log"


def write_record(
    directory: Path,
    name: str,
    stage: Stage,
    unit: str,
    units: Mapping[int, Sequence[int]],
    settings: str,
    logs: Path,
) -> None:
    """Record an array's tasks for `directory`. `units` maps each task's array index to its work units."""
    record = {
        "stage": stage,
        "unit": unit,
        f"{unit}s": units,
        "settings": settings,
        "logs": os.path.relpath(logs, directory),
    }
    write_text(directory / SLURM_DIRECTORY / f"{name}.json", json.dumps(record | {"time": time.time()}))


def list_record_paths(directory: Path) -> list[Path]:
    return sorted((directory / SLURM_DIRECTORY).glob("advattack-*.json"))


def read_records(directory: Path) -> list[SubmittedTask]:
    """Return the tasks submitted for `directory`, oldest first."""
    timed_tasks = []
    for path in list_record_paths(directory):
        with wrap_errors(f"{path} is damaged", "Delete it once its jobs have left the queue."):
            record = json.loads(path.read_bytes())
            logs = Path(os.path.normpath(directory / record["logs"]))
            unit = record.get("unit", "seed")  # format 1 has no other
            for index, units in record[f"{unit}s"].items():
                log = get_log_path(logs, path.stem, index)
                task = SubmittedTask(
                    path, int(index), record["stage"], unit, tuple(units), record["settings"], log
                )
                timed_tasks.append((record["time"], task))
    return [task for _, task in sorted(timed_tasks, key=lambda entry: entry[0])]


def list_job_names(directories: Iterable[Path]) -> set[str]:
    return {path.stem for directory in directories for path in list_record_paths(directory)}


def read_failure_reason(log: Path) -> str:
    """Return why the log's last attempt ended. SLURM logs its reasons there, so no accounting database is needed."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        _, marker, attempt = file.read().decode(errors="replace").rpartition(STARTED)
    if re.search(r"error: Detected \d+ oom.kill", attempt):
        return "it ran out of memory. Raise cluster.memory"
    if match := re.search(r"error: \*\*\* JOB \d+ ON \S+ (.+) \*\*\*", attempt):
        return match[1]
    lines = attempt.splitlines()[1:] if marker else attempt.splitlines()
    messages = [line for line in lines if line.strip() and not re.search(r"\d%\|", line)]  # no progress bars
    return messages[-1].strip().removeprefix("advattack: ") if messages else "it left no message"
