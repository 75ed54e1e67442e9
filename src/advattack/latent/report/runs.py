"""Reduces each (seed, label) run of a result to counts and curves, reading one shard at a time."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from advattack.errors import wrap_errors
from advattack.latent.schema import LatentManifest
from advattack.latent.shard_names import AUDIT, RunKey, format_run_name, parse_step_name
from advattack.storage import EVALUATIONS, ResultStore
from advattack.tasks.criterion import Criterion

DELTAS = (0.5, 0.4, 0.3, 0.2, 0.1)
THRESHOLDS = (0.0, 0.5, 0.6, 0.7, 0.8, 0.9)
_QUERY = {"step": "i4", "predicted": "i4", "probability": "f4"}
_VERDICTS = ("confirmed", "distinct", "distinct_in_run", "realistic", "sample")
_MODE_FLAGS = ("new_kind", "new_kind_in_run")  # the oldest audits have no failure modes
ATTACK = np.dtype([*_QUERY.items(), *((flag, "?") for flag in _VERDICTS + _MODE_FLAGS), ("kind", "O")])


@dataclass(frozen=True)
class Audit:
    """The contents of one run's audit shard that a report needs."""

    shard_path: Path
    confirmed: int
    attacks: np.ndarray  # of ATTACK: the distinct attacks and the samples
    unvalidated: int  # rows that no validator saw
    unmeasured: int  # distinct attacks whose realism is unknown
    mode_counts: Counter[str] | None  # confirmed attacks by failure mode


@dataclass(frozen=True)
class Run:
    """The statistics of one finished run."""

    queries: np.ndarray  # [generations], like the next three
    misclassified: np.ndarray
    mean_fitness: np.ndarray
    best_fitness: np.ndarray  # so far
    # [DELTAS]: correct queries whose two highest probabilities are closer than delta.
    low_margin_counts: np.ndarray
    mistaken_for: np.ndarray  # the classes predicted in place of the label
    confusion: np.ndarray  # [mistaken_for, THRESHOLDS]: attacks whose probability is above the threshold
    audit: Audit | None


def group_shards_by_run(store: ResultStore) -> dict[RunKey, list[Path]]:
    """Return the shards of every started run, in step order."""
    return {key: list(shards) for key, shards in groupby(store.list_shards(EVALUATIONS), _parse_run_key)}


def read_run(store: ResultStore, shards: list[Path], detailed: bool = True) -> Run | None:
    """Return the run's statistics, or None if it is unfinished. Probabilities and audit need `detailed`."""
    manifest = LatentManifest.from_json(store.manifest)
    classes = len(manifest.class_names) if detailed else 0
    step, generation, fitness, predicted, top, gap = map(
        np.concatenate, zip(*(_read_queries(store, shard, classes) for shard in shards), strict=True)
    )
    if not np.array_equal(step, np.arange(manifest.queries_per_run)):
        return None
    seed, label = _parse_run_key(shards[0])
    is_adversarial = Criterion(manifest.target).is_met(predicted, label)
    starts = np.flatnonzero(np.diff(generation, prepend=-1))
    queries = np.diff(starts, append=len(step))
    mistakes, confidence, margins = predicted[is_adversarial], top[is_adversarial], gap[predicted == label]
    width = mistakes.max(initial=0) + 1
    confusion = np.stack([np.bincount(mistakes[confidence > t], minlength=width) for t in THRESHOLDS], axis=1)
    mistaken_for = np.flatnonzero(confusion[:, 0])
    audit = store.path / AUDIT / f"{format_run_name((seed, label))}.parquet"
    return Run(
        queries=queries,
        misclassified=np.add.reduceat(is_adversarial, starts, dtype=np.int64),
        mean_fitness=np.add.reduceat(fitness, starts, dtype=np.float64) / queries,
        best_fitness=np.maximum.accumulate(np.maximum.reduceat(fitness, starts)),
        low_margin_counts=np.array([np.count_nonzero(margins < delta) for delta in DELTAS]),
        mistaken_for=mistaken_for,
        confusion=confusion[mistaken_for],
        audit=_read_audit(store, audit, step[is_adversarial]) if detailed and audit.exists() else None,
    )


def _parse_run_key(shard: Path) -> RunKey:
    return parse_step_name(shard)[0]


def _read_queries(store: ResultStore, shard: Path, classes: int) -> tuple[np.ndarray, ...]:
    """Return step, generation, fitness, predicted, the top probability and its gap to the second."""
    plain, probabilities = ["step", "generation", "fitness", "predicted"], [f"p{i}" for i in range(classes)]
    rows = store.read_shard(shard, plain + probabilities)
    first, second = np.zeros((2, len(rows)), np.float32)
    with wrap_errors(f"{shard} is damaged", "Delete that file and repeat the run command to make it again."):
        for name in probabilities:
            p = rows[name].to_numpy()
            runner_up = np.minimum(first, p)
            np.maximum(second, runner_up, out=second)
            np.maximum(first, p, out=first)
        return *(rows[name].to_numpy() for name in plain), first, first - second


def _read_audit(store: ResultStore, shard: Path, misclassified_steps: np.ndarray) -> Audit | None:
    """None if the file describes other queries than the run's."""
    with wrap_errors(f"{shard} is damaged", "Delete that file and run `advattack audit` on the result."):
        has_modes = "kind" in pq.read_schema(shard).names
        flags = _VERDICTS + _MODE_FLAGS if has_modes else _VERDICTS
        rows = store.read_shard(shard, [*_QUERY, *flags, *(["kind"] if has_modes else [])])
        columns = {name: rows[name].to_numpy() for name in _QUERY} | {
            name: _to_flags(rows[name]) for name in flags
        }
    if not np.array_equal(columns["step"], misclassified_steps):
        return None
    distinct = columns["distinct"] | columns["distinct_in_run"]
    is_needed = distinct | columns["sample"]
    indices = np.flatnonzero(is_needed)
    attacks = np.zeros(len(indices), ATTACK)
    for name, column in columns.items():
        attacks[name] = column[indices]
    if has_modes:
        attacks["kind"] = rows["kind"].take(indices).to_pylist()
    return Audit(
        shard_path=shard,
        confirmed=int(columns["confirmed"].sum()),
        attacks=attacks,
        unvalidated=rows["confirmed"].null_count,
        unmeasured=int((distinct & rows["realistic"].is_null().to_numpy()).sum()),
        mode_counts=Counter(rows["kind"].drop_null().to_pylist()) if has_modes else None,
    )


def _to_flags(column: pa.ChunkedArray) -> np.ndarray:
    return np.asarray(column.cast(pa.bool_()).fill_null(False).to_numpy())
