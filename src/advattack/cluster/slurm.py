"""Runs SLURM's commands and parses their output."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from advattack.errors import AdvattackError

MAX_ARRAY = 1000  # SLURM's default allows it, and a script of so many experiments is within its size limit
_NAMES_PER_CALL = 2000
# Variables that would hide jobs or partitions, send errors to another log, or make sbatch block.
_IGNORED = ("SQUEUE_", "SINFO_", "SCANCEL_", "SBATCH_ERROR", "SBATCH_WAIT")
_ENDED = {
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED"),
    *("NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"),
}


@dataclass(frozen=True)
class Job:
    """One task of an array, as squeue lists it. SLURM purges it a few minutes after it ends."""

    array: str
    index: int
    state: str
    reason: str

    @property
    def id(self) -> str:
        return f"{self.array}_{self.index}"

    @property
    def active(self) -> bool:
        return self.state not in _ENDED


@dataclass(frozen=True)
class Node:
    cpus: int
    megabytes: int
    seconds: int | None  # its partition's time limit
    has_gpu: bool


Queue = dict[tuple[str, int], Job]  # by job name and array index


def require_sbatch() -> None:
    if not shutil.which("sbatch"):
        raise AdvattackError(
            "There is no sbatch on PATH. Submit from a login node of a SLURM cluster, "
            "see the script with --dry-run, or use `advattack run` here."
        )


def parse_duration(time: str) -> int | None:
    """Return the seconds of M, M:S, H:M:S, D-H, D-H:M or D-H:M:S, or None for any other text."""
    if not (match := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)):
        return None
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if match[1] or len(fields) == 3 else (60, 1)
    return 86_400 * int(match[1] or 0) + sum(field * unit for field, unit in zip(fields, units, strict=False))


def list_nodes(partitions: str | None) -> list[Node]:
    """Return the node types of the comma-separated `partitions`, or of the default partition."""
    listing = _run_command("sinfo", "--all", "--exact", "--noheader", "--format=%P|%c|%m|%l|%G")
    rows = [line.split("|") for line in listing.splitlines()]
    known = sorted({row[0].rstrip("*") for row in rows})
    requested = partitions.split(",") if partitions else [row[0][:-1] for row in rows if row[0].endswith("*")]
    if unknown := sorted(set(requested) - set(known)):
        raise AdvattackError(
            f"There is no partition {unknown[0]}. Set cluster.partition to one of: {', '.join(known)}."
        )
    return [
        Node(int(cpus), int(megabytes), parse_duration(limit), "gpu" in resources)
        for name, cpus, megabytes, limit, resources in rows
        if name.rstrip("*") in requested and int(cpus)
    ]


def get_max_array_size() -> int:
    config = _run_command("scontrol", "show", "config")
    limits = [int(limit) for limit in re.findall(r"(?:MaxArraySize\s*= |max_array_tasks=)(\d+)", config)]
    if 0 in limits:
        raise AdvattackError(
            "This cluster allows no job arrays. Put `advattack run` in a custom sbatch script."
        )
    return min(MAX_ARRAY, *limits)


def read_queue(names: Iterable[str]) -> Queue:
    """Return the tasks of the arrays with these job names, including those that ended recently."""
    requested, jobs = sorted(set(names)), {}
    for start in range(0, len(requested), _NAMES_PER_CALL):
        selection = f"--name={','.join(requested[start : start + _NAMES_PER_CALL])}"
        listing = _run_command(
            "squeue", "--all", "--array", "--noheader", "--states=all", "--format=%j|%F|%K|%T|%r", selection
        )
        for line in listing.splitlines():
            name, array, index, state, reason = line.split("|", 4)
            if index.isdecimal():
                jobs[name, int(index)] = Job(array, int(index), state, "" if reason == "None" else reason)
    return jobs


def submit_script(script: str, options: Sequence[str]) -> str:
    """Submit an array and return its job ID. SBATCH_* variables override the script's options, but not `options`."""
    return _run_command("sbatch", "--parsable", *options, stdin=script).splitlines()[-1].partition(";")[0]


def cancel_pending(jobs: Iterable[Job]) -> None:
    if ids := [job.id for job in jobs if job.state == "PENDING"]:
        _run_command("scancel", "--quiet", "--state=PENDING", *ids)


def requeue_this_task() -> None:
    # Not SLURM_JOB_ID, which for an array's last task names the whole array.
    _run_command(
        "scontrol", "requeue", f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    )


def _run_command(program: str, *arguments: str, stdin: str = "") -> str:
    if not shutil.which(program):
        raise AdvattackError(f"SLURM's {program} is not on PATH.")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_IGNORED)}
    process = subprocess.run(
        [program, *arguments],
        input=stdin,
        env=environment,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
    )
    if process.returncode:
        raise AdvattackError(f"{program} failed: {' '.join(process.stderr.split()).rstrip('.')}.")
    return process.stdout
