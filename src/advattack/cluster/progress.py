"""The progress of an experiment, from its output directory and SLURM's queue."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from advattack.cluster import records
from advattack.cluster.records import Stage, SubmittedTask
from advattack.cluster.slurm import Job, Queue
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig
from advattack.experiment.families import get_config_class
from advattack.settings import describe
from advattack.storage import EVALUATIONS, ResultStore
from advattack.storage.locks import get_busy_reason

STATES = ("done", "running", "queued", "failed", "missing")


@dataclass(frozen=True)
class State:
    """The state of a work unit or report."""

    name: str  # one of STATES
    reason: str = ""
    log: Path | None = None


def get_done_units(experiment: ExperimentConfig) -> set[int]:
    """Return the finished work units in the experiment's output directory."""
    store = experiment.find_store()
    return experiment.get_finished_units(store, describe(experiment)) if store else set()


def require_finished(result: ResultStore) -> None:
    """Raise AdvattackError if a work unit that was requested or submitted for `result` is unfinished."""
    family = get_config_class(result.family)
    requested = set(family.get_stored_units(result))
    for task in records.read_records(result.path):  # config.yaml gains a task's units only when it starts
        if task.stage == "search":
            requested.update(task.units)
    if missing := requested - family.get_finished_units(result, result.config):
        raise AdvattackError(
            f"{result.path} is unfinished: it lacks {len(missing):,} of {len(requested):,} {family.unit}s "
            f"({format_ranges(missing)}). Repeat the run command to finish it, or export the finished work with "
            "--partial (partial=True in Python)."
        )


def format_ranges(numbers: Iterable[int]) -> str:
    """Format integers as ranges, such as 0-3,7."""
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)


class Progress:
    """The states of one directory's work. Read `queue` first, or a task that ends in between appears failed."""

    def __init__(self, path: Path, queue: Queue) -> None:
        self.path, self.queue = path, queue
        self.tasks = records.read_records(path)
        self.store = ResultStore(path) if (path / "manifest.json").exists() else None

    def get_active_jobs(self, stage: Stage) -> dict[SubmittedTask, Job]:
        """Return the queued and running tasks of `stage`."""
        jobs = {task: self.queue.get((task.name, task.index)) for task in self.tasks if task.stage == stage}
        return {task: job for task, job in jobs.items() if job and job.active}

    @cached_property
    def external_state(self) -> State | None:
        """A running state if a process outside the queue has locked the directory, and otherwise None."""
        active_jobs = self.get_active_jobs("search") or self.get_active_jobs("report")
        busy = None if active_jobs else get_busy_reason(self.path)
        return State("running", f"not submitted. {busy}") if busy else None

    @property
    def unit(self) -> str:
        return get_config_class(self.store.family).unit if self.store else self.tasks[-1].unit

    def get_unit_states(self) -> dict[int, State]:
        """Return the state of each requested or submitted work unit."""
        states, done = dict[int, State](), set[int]()
        if self.store:
            family = get_config_class(self.store.family)
            unstarted = self.external_state or State("missing")
            states = dict.fromkeys(family.get_stored_units(self.store), unstarted)
            done = family.get_finished_units(self.store, self.store.config)
        latest = {number: task for task in self.tasks if task.stage == "search" for number in task.units}
        task_states = {
            task: self._get_task_state(task) for task in {latest[number] for number in latest.keys() - done}
        }
        states |= {number: task_states[latest[number]] for number in latest.keys() - done}
        return dict(sorted((states | dict.fromkeys(done, State("done"))).items()))

    def get_report_state(self) -> State:
        """Return the state of report.html."""
        if active := self.get_active_jobs("report"):
            return self._get_task_state([*active][-1])
        tasks = [task for task in self.tasks if task.stage == "report"]
        # A report that predates the last task does not count: that task may have rejected changed weights.
        if tasks and not self._is_report_newer([tasks[-1].record]):
            return self._get_task_state(tasks[-1])
        return State("done" if self._is_report_newer(self._list_result_files()) else "missing")

    def is_report_current(self, inputs: Iterable[Path]) -> bool:
        """Return whether the report is newer than `inputs`, by ctime, since a moved or copied file keeps its mtime."""
        if self.get_report_state().name != "done":
            return False
        report_time = (self.path / "report.html").stat().st_mtime_ns
        return all(path.exists() and path.stat().st_ctime_ns <= report_time for path in inputs)

    def _list_result_files(self) -> list[Path]:
        return [self.path / "config.yaml", *self.store.list_shards(EVALUATIONS)] if self.store else []

    def _is_report_newer(self, paths: Iterable[Path]) -> bool:
        if not (report := self.path / "report.html").exists():
            return False
        report_time = report.stat().st_mtime_ns
        return all(path.stat().st_mtime_ns <= report_time for path in paths)

    def _get_task_state(self, task: SubmittedTask) -> State:
        """Return the state of a task whose work is not done."""
        job = self.queue.get((task.name, task.index))
        if job and job.active:
            name = "running" if job.state in ("RUNNING", "COMPLETING") else "queued"
            return State(name, f"job {job.id}, {job.reason}" if job.reason else f"job {job.id}")
        if self.external_state:
            return self.external_state
        if not task.log.exists():
            return State(
                "failed", f"it never started: {job.state} {job.reason}".strip() if job else "it never started"
            )
        reason = records.read_failure_reason(task.log)
        if reason == records.FINISHED:  # its shards have since been deleted
            return State("missing")
        if job and job.state not in ("FAILED", "COMPLETED") and job.state not in reason:
            reason = f"{job.state}: {reason}"
        return State("failed", reason, task.log)
