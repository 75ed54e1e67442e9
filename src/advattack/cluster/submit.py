"""Submits a plan's arrays to SLURM."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from advattack.cluster import records, slurm
from advattack.cluster.options import Cluster
from advattack.cluster.plan import Plan, hash_settings
from advattack.cluster.script import Array
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig
from advattack.files import get_cache_directory, write_text
from advattack.settings import describe
from advattack.storage.locks import hold_lock

SUBMIT_LOCK_TIMEOUT = 600  # seconds


def submit_experiments(
    experiments: Sequence[ExperimentConfig], cluster: Cluster
) -> tuple[Plan, dict[str, Array]]:
    """Submit the work that is neither done nor active. Return the plan, and its arrays by job ID."""
    # Concurrent submissions would both queue the same missing units.
    with hold_lock(get_cache_directory("submit"), "queue", SUBMIT_LOCK_TIMEOUT):
        plan, queued = Plan(experiments, cluster), dict[str, Array]()
        slurm.cancel_pending(plan.earlier_reports)
        # A running report task locks its whole directory.
        old_reports = [job.id for job in plan.earlier_reports]
        searches = sorted({job.array for job in plan.earlier_searches})
        for array in [*plan.searches, *plan.reports]:
            dependencies = [*old_reports, *(searches if array.stage == "report" else [])]
            if cluster.max_running:  # SLURM applies the limit to each array, so they run in sequence
                dependencies += [*queued][-1:]
            job = _submit_array(array, dependencies, [*queued])
            queued[job] = array
            searches += [job] if array.stage == "search" else []
    return plan, queued


def _submit_array(array: Array, dependencies: Sequence[str], queued: Sequence[str]) -> str:
    """Write the records before submitting, so that every queued task is known to its output directory."""
    script = array.render_script()
    write_text(array.logs / f"{array.name}.sbatch", script)
    units: dict[Path, dict[int, Sequence[int]]] = defaultdict(dict)
    for index, task in enumerate(array.tasks):
        units[task.experiment.get_output_directory()][index] = task.units
    for directory, units_by_index in units.items():
        experiment = array.tasks[min(units_by_index)].experiment
        settings = hash_settings(describe(experiment), experiment.unit)
        records.write_record(
            directory, array.name, array.stage, experiment.unit, units_by_index, settings, array.logs
        )
    # afterany, since a job whose afterok cannot be met stays in the queue forever.
    dependency = [f"--dependency=afterany:{':'.join(dict.fromkeys(dependencies))}"] if dependencies else []
    try:
        return slurm.submit_script(script, [*array.build_options(), *dependency])
    except AdvattackError as error:
        advice = (
            f"Arrays {', '.join(queued)} are queued. Repeat the command later to submit the rest."
            if queued
            else "Check the cluster.* settings: --dry-run shows the requested resources."
        )
        raise AdvattackError(f"{error} {advice}") from None
