"""The work units of a natural run, and their files. Seed s has the units from s times `units_per_seed`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from advattack.storage import EVALUATIONS, ResultStore

if TYPE_CHECKING:
    import pandas as pd

UNIT_SIZE = 50  # images at most. More would teach the search little
IMAGES_TABLE, SENSITIVITY_TABLE, AUDIT, EXAMPLES = "photos", "survey", "audit", "examples"
ALONE, AT_RANDOM, SEARCHED = "alone", "at random", "searched"  # the tests of the sensitivity analysis
VERDICTS = ["confirmed", "similarity"]
STATISTICS_TABLE = "statistics"  # what the metrics of an InstanceTask need from each clean or sampled query
RANDOM_STAGE = "random"  # a natural run's draws for those metrics


def format_shard_name(unit: int) -> str:
    return f"block{unit:05d}"


def get_seed_units(seeds: Iterable[int], units_per_seed: int) -> list[int]:
    return [seed * units_per_seed + index for seed in seeds for index in range(units_per_seed)]


def count_units(image_count: int) -> int:
    """Return the number of non-empty work units of one seed."""
    return math.ceil(image_count / UNIT_SIZE)


def get_unit_shards(store: ResultStore, table: str) -> dict[int, Path]:
    """Return the shards of `table` by work unit, in order."""
    return dict(sorted((int(shard.stem.removeprefix("block")), shard) for shard in store.list_shards(table)))


def get_finished_shards(store: ResultStore) -> dict[int, Path]:
    """Return the shard of outcomes of each finished work unit."""
    evaluated, analyzed = get_unit_shards(store, EVALUATIONS), get_unit_shards(store, SENSITIVITY_TABLE)
    return {
        unit: shard
        for unit, shard in get_unit_shards(store, store.manifest.get("outcome_table", IMAGES_TABLE)).items()
        if unit in evaluated and (unit in analyzed or not store.read_shard_metadata(shard).get("surveyed"))
    }


def is_audited(store: ResultStore) -> bool:
    """Return whether every finished unit is audited. A count over some would read as a count over all."""
    return get_unit_shards(store, AUDIT).keys() >= get_finished_shards(store).keys()


def read_outcome_shard(store: ResultStore, shard: Path) -> pd.DataFrame:
    """Return one work unit's outcomes, where `failed` is true only for a failure that a perturbation causes."""
    rows = store.read_shard(shard).to_pandas()
    return rows.assign(failed=rows["failed"] & rows["right"])


def read_outcomes(store: ResultStore) -> pd.DataFrame:
    """Return the finished outcomes, ordered by seed and image, with the audit's verdicts or nulls."""
    import pandas as pd

    audit_shards, frames = get_unit_shards(store, AUDIT), []
    for unit, shard in get_finished_shards(store).items():
        frame = read_outcome_shard(store, shard)
        if unit in audit_shards:  # it has a row for each failure, in order
            verdicts = store.read_shard(audit_shards[unit], VERDICTS).to_pandas()
            frame = frame.join(verdicts.set_axis(frame.index[frame["failed"]]))
        frames.append(frame)
    if not frames:
        return pd.DataFrame()
    rows = pd.concat(frames).sort_values(["seed", "image"], ignore_index=True)  # stable, with two keys
    rows = rows.reindex(columns=[*dict.fromkeys([*rows.columns, *VERDICTS])])
    nullable_flags = rows.columns.intersection(["confirmed", "control_failed"])
    return rows.astype({**dict.fromkeys(nullable_flags, "boolean"), "similarity": float})


def is_searched(rows: pd.DataFrame) -> pd.Series:
    """Return the mask of a natural run's searched samples. An instance may fail without a query of its own."""
    return (rows["queries"] > 0) | rows["failed"]


def select_foreground(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the outcomes that count towards accuracy: all but those of an `InstanceTask`'s backgrounds."""
    return rows[~rows["is_background"]] if "is_background" in rows else rows


def select_headline_failures(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the failures that the audit has not rejected."""
    return rows[rows["failed"] & rows["confirmed"].fillna(True)]
