"""Exports a run's adversarial examples as tables. It needs only the output directory, no model or data."""

from pathlib import Path

import pandas as pd

from advattack.errors import AdvattackError
from advattack.files import write_atomically
from advattack.spreadsheet import write_csv
from advattack.storage import EVALUATIONS, ResultStore
from advattack.tabular.layout import CHANGES, ROWS, format_shard_name, get_finished_seeds
from advattack.tabular.schema import TabularManifest

_ATTACKS = ("evade", "ctgan_smote", "ctgan", "smote")


def export_rows(store: ResultStore, target: Path, include_all: bool) -> int:
    """Write CSV and Parquet files whose rows correspond one to one.

    Args:
        store: A tabular result.
        target: The directory to write to.
        include_all: Export every generated row, not only valid adversarial examples.

    Returns:
        The number of exported rows.
    """
    if not (seeds := sorted(get_finished_seeds(store))):
        raise AdvattackError(f"{store.path} has no finished seed. Repeat the run command first.")

    def read_table(table: str) -> pd.DataFrame:
        paths = [store.path / table / f"{format_shard_name(seed)}.parquet" for seed in seeds]
        shards = [store.read_shard(path).to_pandas() for path in paths]
        return pd.concat([shard for shard in shards if len(shard)] or shards, ignore_index=True)

    index, cells = read_table(EVALUATIONS), read_table(ROWS)
    index = index[index["set"].isin(_ATTACKS)].reset_index(drop=True)
    is_exported = (index["success"] | include_all).to_numpy(bool)
    write_csv(index[is_exported], target / "index.csv")
    if index.empty:
        return 0
    table = TabularManifest.from_json(store.manifest).table
    labels = [table.classes[label] for label in index["label"][is_exported]]
    files: dict[str, tuple[str, ...]] = {"attacks": _ATTACKS}
    if store.config["search"]["kind"] == "evade":
        files["originals"] = ("original",)
        write_csv(read_table(CHANGES), target / "changes.csv")
    for name, sets in files.items():
        rows = cells[cells["_set"].isin(sets)][is_exported].drop(columns=["_set", "_seed"])
        rows[table.label] = labels
        write_csv(rows, target / f"{name}.csv")
        with write_atomically(target / f"{name}.parquet") as temporary:
            rows.to_parquet(temporary, index=False)
    return int(is_exported.sum())
