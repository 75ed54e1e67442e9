"""`advattack status`, and the polling of `advattack submit --wait`."""

import logging
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from advattack.cluster import records, slurm
from advattack.cluster.progress import STATES, Progress, State, format_ranges, get_done_units
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig

log = logging.getLogger(__name__)
MAX_POLL_INTERVAL = 30  # seconds between two queue queries
QUERY_TIMEOUT = 1800  # seconds for which SLURM may be unreachable, as during a restart


def find_experiments(path: Path) -> list[Path]:
    """Return `path` if it is an output directory, or else its children that are. A queued one has no manifest."""
    if not path.is_dir():
        raise AdvattackError(f"There is no directory {path}. Pass the directory that run or submit printed.")
    for candidates in ([path], sorted(path.iterdir())):
        if matches := [
            candidate
            for candidate in candidates
            if (candidate / "manifest.json").exists() or records.list_record_paths(candidate)
        ]:
            return [candidate.absolute() for candidate in matches]
    raise AdvattackError(f"{path} holds no experiment. Pass the directory that run or submit printed.")


def format_status(directories: Sequence[Path]) -> str:
    """Return the state of each directory's work units and report, with the reason for each failure."""
    try:
        queue, queue_error = slurm.read_queue(records.list_job_names(directories)), None
    except AdvattackError as error:
        queue, queue_error = {}, error
    paragraphs, reports = [], Counter[str]()
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for directory in directories:
        progress = Progress(directory, queue)
        units, report = progress.get_unit_states(), progress.get_report_state()
        totals[progress.unit].update(state.name for state in units.values())
        reports[report.name] += 1
        paragraphs.append(_format_experiment(directory, progress.unit, units, report))
    if len(directories) > 1:
        counts = " ".join(f"{unit.title()}s: {_format_counts(states)}." for unit, states in totals.items())
        paragraphs.append(f"{len(directories):,} experiments. {counts} Reports: {_format_counts(reports)}.")
    if {"failed", "missing"} & set(reports).union(*totals.values()):
        if queue_error:
            paragraphs.append(f"A task shown as failed may still be queued or running. {queue_error}")
        paragraphs.append("Repeat the run or submit command to do the remaining work.")
    return "\n\n".join(paragraphs)


def wait_for_tasks(directories: Sequence[Path]) -> None:
    """Poll until no task of `directories` is queued or running, whoever submitted it."""
    started = last_response = time.monotonic()
    last_line = ""
    while True:
        try:
            jobs = [
                job for job in slurm.read_queue(records.list_job_names(directories)).values() if job.active
            ]
        except AdvattackError as error:
            if time.monotonic() - last_response > QUERY_TIMEOUT:
                raise
            line = f"{error} Trying again."
        else:
            if not jobs:
                return
            last_response = time.monotonic()
            states = Counter(f"{job.state.lower()} ({job.reason})".removesuffix(" ()") for job in jobs)
            line = f"Tasks: {', '.join(f'{count:,} {state}' for state, count in sorted(states.items()))}"
        if line != last_line:
            log.info("%s", line)
            last_line = line
        time.sleep(min(MAX_POLL_INTERVAL, 1 + (time.monotonic() - started) / 50))


def list_unfinished(experiments: Sequence[ExperimentConfig]) -> list[Path]:
    """Return the output directories that lack a requested work unit or the report."""
    failed = []
    for experiment in experiments:
        progress = Progress(experiment.get_output_directory(), {})
        if (
            set(experiment.get_units()) - get_done_units(experiment)
            or progress.get_report_state().name != "done"
        ):
            failed.append(progress.path)
    return failed


def _format_experiment(directory: Path, unit: str, units: dict[int, State], report: State) -> str:
    groups = defaultdict(list)
    for number, state in units.items():
        groups[state].append(number)
    lines = [
        f"{directory}: {_format_counts(Counter(state.name for state in units.values()))} of {len(units):,} {unit}s"
    ]
    for state in sorted(groups, key=lambda state: STATES.index(state.name)):
        noun = f"{unit}s" if len(groups[state]) > 1 else unit
        lines += _format_state(f"{noun} {format_ranges(groups[state])}", state)
    return "\n".join([*lines, *_format_state("report", report)])


def _format_state(label: str, state: State) -> list[str]:
    line = f"  {state.name:<8} {label}" + (f": {state.reason}" if state.reason else "")
    return [line, f"{'':<11}log: {state.log}"] if state.log else [line]


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{counts[name]:,} {name}" for name in STATES if counts[name] or name == "done")
