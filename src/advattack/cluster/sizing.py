"""Resolves the `auto` settings: the resources of a task, and its number of work units."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from advattack.cluster.options import Cluster
from advattack.cluster.slurm import Node
from advattack.experiment.config import ExperimentConfig

DEFAULT_NODE = Node(cpus=4, megabytes=16_384, seconds=4 * 3600, has_gpu=True)
IMAGES_PER_GPU = 4096  # two of the largest batches: one on the device while the searches prepare the next
IMAGES_PER_CORE = 32


@dataclass(frozen=True)
class Resources:
    gpus: str | None
    cpus: int
    memory: str
    time: str


def resolve_resources(cluster: Cluster, nodes: Sequence[Node], uses_gpu: bool, device: str) -> Resources:
    """Return the resources that a task requests. `nodes` is empty if SLURM cannot be queried."""
    nodes, gpus = nodes or [DEFAULT_NODE], cluster.gpus
    if gpus == "auto":
        prefers_gpu = device == "auto" and uses_gpu and any(node.has_gpu for node in nodes)
        gpus = "1" if prefers_gpu or device.startswith("cuda") else "0"
    nodes = [node for node in nodes if node.has_gpu or gpus == "0"] or nodes
    node = max(nodes, key=lambda node: (node.megabytes, node.cpus))
    # A node reserves some of its memory for the system.
    megabytes = max(1, min(DEFAULT_NODE.megabytes, node.megabytes * 3 // 4))
    minutes = min(limit for node in (DEFAULT_NODE, *nodes) if (limit := node.seconds)) // 60
    return Resources(
        gpus=None if gpus == "0" else gpus,
        cpus=min(DEFAULT_NODE.cpus, node.cpus) if cluster.cpus == "auto" else cluster.cpus,
        memory=f"{megabytes}M" if cluster.memory == "auto" else cluster.memory,
        time=f"{minutes // 60}:{minutes % 60:02d}:00" if cluster.time == "auto" else cluster.time,
    )


def count_units_per_task(cluster: Cluster, experiment: ExperimentConfig, resources: Resources) -> int:
    """Return `runs_per_task` in work units, or else enough units to keep the task's device busy."""
    batch = IMAGES_PER_CORE * resources.cpus if experiment.device == "cpu" else IMAGES_PER_GPU
    return experiment.count_units_per_task(
        None if cluster.runs_per_task == "auto" else cluster.runs_per_task, batch
    )


def split_units(units: Sequence[int], max_units: int) -> list[tuple[int, ...]]:
    """Split `units` evenly into the fewest groups of at most `max_units`."""
    task_count = math.ceil(len(units) / max_units)
    bounds = [len(units) * index // task_count for index in range(task_count)]
    return [tuple(units[start:stop]) for start, stop in itertools.pairwise([*bounds, len(units)])]
