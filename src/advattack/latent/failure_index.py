"""Builds the index of a latent run's `Failures`: one row for each image, with the audit's verdicts."""

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from advattack.latent.schema import LatentManifest
from advattack.latent.shard_names import format_file_name
from advattack.latent.shards import get_audit_shards, get_finished_runs
from advattack.storage import ResultStore

KEY_COLUMNS = ["seed", "label", "step"]
QUERY_COLUMNS = [*KEY_COLUMNS, "predicted", "probability"]
INTERNAL_COLUMNS = ("pixels", "features", "sample", "distinct_in_run", "new_kind", "new_kind_in_run")


def read_verdicts(store: ResultStore, distinct_only: bool) -> pd.DataFrame | None:
    """Return the audit's rows, each with its `shard` path and its `row` there.

    Returns None unless every finished run was audited with at least one validator.
    """
    runs = get_finished_runs(store)
    audits = get_audit_shards(store, runs)
    if not runs or sum(bool(metadata["method"]["judges"]) for _, metadata in audits.values()) < len(runs):
        return None
    frames = []
    for path, _ in audits.values():
        columns = [name for name in pq.read_schema(path).names if name not in INTERNAL_COLUMNS]
        table = store.read_shard(path, columns)
        indices = np.flatnonzero(table["distinct"].to_numpy()) if distinct_only else np.arange(len(table))
        flags = {name: "boolean" for name in columns if table[name].type == "bool"}
        frames.append(table.take(indices).to_pandas().astype(flags).assign(shard=path, row=indices))
    return pd.concat(frames, ignore_index=True)


def insert_names(store: ResultStore, rows: pd.DataFrame) -> pd.DataFrame:
    """Insert the columns `file`, `label_name` and `predicted_name` into `rows`, and return it."""
    names = np.array(LatentManifest.from_json(store.manifest).class_names, object)
    keys = rows[KEY_COLUMNS].to_numpy().tolist()
    rows.insert(0, "file", [format_file_name((seed, label), step) for seed, label, step in keys])
    rows.insert(1 + len(QUERY_COLUMNS), "label_name", names[rows["label"].to_numpy(int)])
    rows.insert(2 + len(QUERY_COLUMNS), "predicted_name", names[rows["predicted"].to_numpy(int)])
    return rows
