"""Plans the SLURM arrays for the unfinished work of some experiments."""

import dataclasses
import glob
import importlib.util
import itertools
import logging
import os
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from advattack.cluster import records, sizing, slurm
from advattack.cluster.options import Cluster
from advattack.cluster.progress import Progress, get_done_units
from advattack.cluster.records import SLURM_DIRECTORY, Stage
from advattack.cluster.script import Array, Task
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig, hash_values
from advattack.settings import JsonObject, describe, flatten, is_in_memory
from advattack.storage import ResultStore
from advattack.storage.locks import get_busy_reason

log = logging.getLogger(__name__)
MAX_TASKS = 100_000
_CODE_OR_WEIGHTS = {".py", ".pt", ".pth", ".pt2", ".ckpt", ".safetensors", ".onnx", ".npz", ".joblib", ".pkl"}
_PLACEMENT = ("output", "device", "workers", "shared")


def hash_settings(config: JsonObject, unit: str) -> str:
    """Return a digest of `config` without its work units and placement."""
    return hash_values({key: value for key, value in config.items() if key not in (f"{unit}s", *_PLACEMENT)})


class Plan:
    """The arrays to submit. Planning has no side effects, and with `dry_run` SLURM need not respond."""

    def __init__(
        self, experiments: Sequence[ExperimentConfig], cluster: Cluster, dry_run: bool = False
    ) -> None:
        self.cluster = cluster
        by_directory = _group_by_directory(experiments)
        self.directories, self.experiments = list(by_directory), list(by_directory.values())
        self.root_directory = self.directories[0].parent if len(by_directory) > 1 else self.directories[0]
        if {"\\", "\n", "\r"} & set(str(self.root_directory)):
            raise AdvattackError(
                f"SLURM cannot write logs to {str(self.root_directory)!r}. "
                "Set output to a path without a backslash or newline."
            )
        try:
            self._nodes = slurm.list_nodes(cluster.partition or os.environ.get("SBATCH_PARTITION"))
            self._array_size = slurm.get_max_array_size()
            queue = slurm.read_queue(records.list_job_names(self.directories))
        except AdvattackError as error:
            if not dry_run:
                raise
            log.warning("%s The scripts assume an empty queue and nodes with a GPU.", error)
            self._nodes, self._array_size, queue = [], slurm.MAX_ARRAY, {}
        self.done_count = self.active_count = 0  # work units
        self.unit_label = " and ".join(
            dict.fromkeys(f"{experiment.unit}s" for experiment in experiments)
        ).capitalize()
        self.earlier_searches: list[slurm.Job] = []  # which the new reports must wait for
        self.earlier_reports: list[slurm.Job] = []  # which the new reports replace
        self._tasks: dict[Stage, list[Task]] = {"search": [], "report": []}
        for directory, experiment in by_directory.items():
            self._add_experiment(experiment, Progress(directory, queue))
        self.searches, self.reports = list(self._iter_arrays("search")), list(self._iter_arrays("report"))

    def format_summary(self) -> str:
        """Return the counts of done, active and missing work units, and of new tasks."""
        tasks = self._tasks["search"]
        if not self.reports and not self.active_count:
            return f"Nothing is missing. {self.unit_label}: {self.done_count:,} done."
        return (
            f"{self.unit_label}: {self.done_count:,} done, {self.active_count:,} queued or running, "
            f"{sum(len(task.units) for task in tasks):,} missing. "
            f"New tasks: {len(tasks):,} to search, {len(self._tasks['report']):,} to report."
        )

    def _add_experiment(self, experiment: ExperimentConfig, progress: Progress) -> None:
        store = experiment.find_store()
        settings_hash = hash_settings(describe(experiment), experiment.unit)
        searches, reports = progress.get_active_jobs("search"), progress.get_active_jobs("report")
        if not (searches or reports) and (busy_reason := get_busy_reason(progress.path)):
            raise AdvattackError(busy_reason)
        if conflicts := {
            job.array for task, job in (searches | reports).items() if task.settings != settings_hash
        }:
            raise AdvattackError(
                f"Jobs with other settings are working on {progress.path}. "
                f"Wait for them, choose another output, or run: scancel {' '.join(sorted(conflicts))}"
            )
        requested, done = set(experiment.get_units()), get_done_units(experiment)
        covered = done | {unit for task in searches for unit in task.units}
        self.done_count += len(requested & done)
        self.active_count += len((requested & covered) - done)
        if not (missing := sorted(requested - covered)):
            if any(requested <= set(task.units) <= covered for task in reports):
                return
            is_unchanged = store and hash_settings(store.config, experiment.unit) == settings_hash
            if (
                is_unchanged
                and requested <= done
                and progress.is_report_current(_iter_input_files(experiment))
            ):
                return

        task_config, resources = self._assign_resources(experiment, store)
        groups = sizing.split_units(
            missing, sizing.count_units_per_task(self.cluster, task_config, resources)
        )
        self._tasks["search"] += [Task(task_config, units, resources) for units in groups]
        self._tasks["report"].append(Task(task_config, tuple(sorted(requested)), resources))
        self.earlier_searches += searches.values()
        self.earlier_reports += reports.values()
        if len(self._tasks["search"]) > MAX_TASKS:
            raise AdvattackError(f"The plan has over {MAX_TASKS:,} tasks. Raise cluster.runs_per_task.")

    def _assign_resources(
        self, experiment: ExperimentConfig, store: ResultStore | None
    ) -> tuple[ExperimentConfig, sizing.Resources]:
        """Return the config that the experiment's tasks run, and the resources that they request."""
        device, workers = experiment.device, experiment.workers
        if device == "auto" and store:  # resume on the original device
            device = store.manifest.get("device", device)
        resources = sizing.resolve_resources(self.cluster, self._nodes, experiment.uses_gpu, device)
        if device == "auto" and not resources.gpus:
            device = "cpu"
        elif device == "auto" and self._nodes:  # otherwise a node with a broken driver would use the CPU
            device = "cuda"
        if workers == "auto" and device == "cpu":  # not every cluster confines a task to its cores
            workers = resources.cpus
        task_config = dataclasses.replace(
            experiment, output=experiment.get_output_directory(), device=device, workers=workers
        )
        return task_config, resources

    def _iter_arrays(self, stage: Stage) -> Iterator[Array]:
        by_resources = defaultdict(list)
        for task in self._tasks[stage]:
            by_resources[task.resources].append(task)
        for tasks in by_resources.values():
            for array_tasks in itertools.batched(tasks, self._array_size):
                name = f"advattack-{stage}-{secrets.token_hex(4)}"
                yield Array(name, stage, array_tasks, self.root_directory / SLURM_DIRECTORY, self.cluster)


def _group_by_directory(experiments: Sequence[ExperimentConfig]) -> dict[Path, ExperimentConfig]:
    """Merge the experiments that share an output directory, as those of a sweep over seeds do."""
    merged: dict[Path, ExperimentConfig] = {}
    for experiment in experiments:
        config, directory = describe(experiment), experiment.get_output_directory()
        if in_memory_keys := [
            key
            for key, value in flatten(config).items()
            if is_in_memory(value) or (key.endswith(".kind") and value == "live")
        ]:
            raise AdvattackError(
                f"{in_memory_keys[0].partition('.')[0]} is an in-memory object, which cannot be submitted. "
                "Use a file or a factory."
            )
        if earlier := merged.get(directory):
            if hash_settings(describe(earlier), earlier.unit) != hash_settings(config, experiment.unit):
                raise AdvattackError(f"The sweep runs different settings in {directory}. Set output.")
            experiment = experiment.replace_units([*earlier.get_units(), *experiment.get_units()])
        merged[directory] = experiment
    return merged


def _iter_input_files(experiment: ExperimentConfig) -> Iterator[Path]:
    """Yield the user's model, code and data files. If one has changed, only a task can verify the results."""
    for key, value in flatten(describe(experiment, classes=True)).items():
        if value and key.endswith((".path", ".weights")):
            path = Path(value)  # an ONNX file's weights may be stored beside it, as in model.onnx.data
            yield from [*path.parent.glob(f"{glob.escape(path.name)}*"), *path.rglob("*")]
        elif value and key.endswith((".factory", "_target_")) and not value.startswith("advattack."):
            package_files = _iter_package_files(re.split(r"[.:]", value)[0])
            yield from (path for path in package_files if path.suffix in _CODE_OR_WEIGHTS)


def _iter_package_files(package: str) -> Iterator[Path]:
    """Yield the files that a user's module may read, without importing it, which would load torch."""
    yield from [*Path().iterdir(), *Path(package).rglob("*")]
    if spec := importlib.util.find_spec(package):
        for directory in spec.submodule_search_locations or ():
            yield from Path(directory).rglob("*")
        if spec.has_location and spec.origin:
            yield from Path(spec.origin).parent.iterdir()
