"""The shards that one seed adds to the output directory."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa

from advattack.storage import EVALUATIONS, ResultStore
from advattack.tabular.layout import CHANGES, METRICS, ROWS, format_shard_name

_CHANGED_CELLS_SCHEMA = pa.schema(
    {"row": pa.int64(), "column": pa.string(), "before": pa.string(), "after": pa.string()}
)


@dataclass
class SeedOutcome:
    """The results of an attack for one seed."""

    evaluations: list[pd.DataFrame] = field(default_factory=list)  # a frame for each set
    rows: dict[str, pd.DataFrame] = field(default_factory=dict)  # the cells of each set, in the same order
    metrics: list[dict[str, str | float]] = field(default_factory=list)
    changed_cells: list[dict[str, object]] = field(default_factory=list)
    figures: dict[str, object] = field(default_factory=dict)  # nested numbers, which the summary averages
    leaks: dict[str, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def write_seed(store: ResultStore, seed: int, outcome: SeedOutcome) -> None:
    """Write one shard of each table. The figures go in the metadata of the `evaluations` shard."""
    cells = [_normalize_dtypes(rows).assign(_set=name, _seed=seed) for name, rows in outcome.rows.items()]
    tables = {
        ROWS: pa.concat_tables(map(_to_arrow, cells), promote_options="permissive")
        if cells
        else pa.table({}),
        METRICS: _to_arrow(pd.DataFrame(outcome.metrics)),
        CHANGES: pa.Table.from_pylist(outcome.changed_cells, _CHANGED_CELLS_SCHEMA),
        EVALUATIONS: _to_arrow(pd.concat(outcome.evaluations)),
    }
    metadata = {"seed": seed, "figures": outcome.figures, "leaks": outcome.leaks, "notes": outcome.notes}
    for name, table in tables.items():
        numbered = table if name == ROWS else table.add_column(0, "seed", pa.array(np.full(len(table), seed)))
        store.write_shard(name, format_shard_name(seed), numbered, metadata if name == EVALUATIONS else None)


def _to_arrow(frame: pd.DataFrame) -> pa.Table:
    return pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata()


def _normalize_dtypes(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop categorical dictionaries, which differ between shards, and cast mixed objects to text."""
    rows = rows.astype({name: object for name, dtype in rows.dtypes.items() if dtype == "category"})
    for name in rows:
        if pd.api.types.infer_dtype(rows[name]).startswith("mixed"):
            rows[name] = rows[name].astype("string")
    return rows
