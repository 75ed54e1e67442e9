"""Runs one task. TERM, USR1 or a deadline interrupts it, and after the last two it is requeued."""

import logging
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from advattack.cluster import slurm
from advattack.cluster.progress import format_ranges, get_done_units
from advattack.cluster.records import FINISHED
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig

log = logging.getLogger(__name__)
DEADLINE_VARIABLE = "ADVATTACK_TASK_DEADLINE"  # Unix time; the sbatch script sets it under a short time limit
_TIME_LIMIT_SIGNALS = {signal.SIGUSR1, signal.SIGALRM}


def run_task(build: Callable[[], ExperimentConfig], execute: Callable[[ExperimentConfig], object]) -> None:
    """Call `execute(build())`. `build` runs after the signal handlers are installed, since its imports are slow."""
    received: list[int] = []
    deadline = os.environ.get(DEADLINE_VARIABLE)

    def handle_signal(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # a second interrupt would abandon the checkpoint
            raise KeyboardInterrupt

    experiment, initial_shards = None, set[tuple[Path, int]]()
    try:
        for number in (signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, handle_signal)
        if deadline:
            signal.signal(signal.SIGALRM, handle_signal)
            signal.alarm(max(1, round(int(deadline) - time.time())))
        built = build()
        initial_shards, experiment = _snapshot_shards(built), built
        if not experiment.shared:
            _require_searched(experiment)
        execute(experiment)
        log.info(FINISHED)
    except KeyboardInterrupt:
        # TERM means a cancellation, or a requeue that SLURM has already performed.
        if not received or set(received) - _TIME_LIMIT_SIGNALS:
            raise
        if experiment is None or _snapshot_shards(experiment) <= initial_shards:
            raise AdvattackError(
                "The time limit came before anything new was saved, so a requeue would not help. Raise cluster.time."
            ) from None
        log.info("The time limit is near. The work is saved, and the task is requeued.")
        slurm.requeue_this_task()
    finally:
        if deadline:
            signal.alarm(0)


def _require_searched(experiment: ExperimentConfig) -> None:
    """A plain run would search the missing units itself, in a job that was sized for none."""
    if missing := set(experiment.get_units()) - get_done_units(experiment):
        raise AdvattackError(
            f"It needs every {experiment.unit}, and these did not finish: {format_ranges(missing)}."
        )


def _snapshot_shards(experiment: ExperimentConfig) -> set[tuple[Path, int]]:
    """Return (path, mtime) of each shard and query journal of the experiment's work units."""
    prefixes = {f"{experiment.unit}{number:05d}" for number in experiment.get_units()}
    shards = experiment.get_output_directory().glob(f"*/{experiment.unit}*")
    return {(shard, shard.stat().st_mtime_ns) for shard in shards if shard.stem.partition("-")[0] in prefixes}
