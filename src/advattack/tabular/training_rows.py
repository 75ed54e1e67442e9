"""The file of training rows that `repair` reads and writes."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from advattack.data.table import Table
from advattack.data.table_labels import find_class, format_classes
from advattack.data.tables import TableDataset
from advattack.errors import AdvattackError, wrap_errors
from advattack.files import require_file, write_atomically
from advattack.tabular.sample import Sample

SEED_COLUMN = "_seed"


@dataclass(frozen=True)
class TrainingRows:
    rows: pd.DataFrame
    labels: np.ndarray  # indices into the table's classes
    seeds: np.ndarray | None = None  # for the default models, whose split differs by seed

    @classmethod
    def read(cls, path: Path, setting: str, dataset: TableDataset, table: Table) -> "TrainingRows":
        """Read `path` with the columns and dtypes of `table`. Errors name `setting`."""
        frame = dataset.read_file(require_file(path, setting)).rename(columns=str).reset_index(drop=True)
        label, classes = table.labels.column, table.labels.classes
        if absent := [name for name in (*table.features, label) if name not in frame]:
            raise AdvattackError(
                f"{path} has no column {absent[0]}. {setting} needs the columns of {table.name}."
            )
        positions, values = pd.factorize(frame[label], use_na_sentinel=False)
        codes = [find_class(value, classes) for value in values]
        if set(codes) != set(range(len(classes))):
            raise AdvattackError(
                f"{label} has the values {format_classes(values.tolist())} in {path}, "
                f"and needs {format_classes(classes)}."
            )
        with wrap_errors(f"The columns of {path} don't have the types of those of {table.name}"):
            rows = cast_like(frame, table.features)
        return cls(
            rows, np.array(codes)[positions], frame[SEED_COLUMN].to_numpy() if SEED_COLUMN in frame else None
        )

    def write(self, path: Path, table: Table) -> None:
        """Write the rows and their label values atomically, as Parquet."""
        frame = self.rows.assign(
            **{table.labels.column: [table.labels.classes[code] for code in self.labels]}
        )
        with write_atomically(path) as temporary:
            (frame if self.seeds is None else frame.assign(**{SEED_COLUMN: self.seeds})).to_parquet(
                temporary, index=False
            )

    def replace_training_rows(self, sample: Sample, seed: int) -> Sample:
        """Return `sample` with the rows of `seed` as its training rows."""
        is_selected = np.ones(len(self.rows), bool) if self.seeds is None else self.seeds == seed
        if not is_selected.any():
            raise AdvattackError(
                f"refit.path has no rows for seed {seed}, and those of other seeds hold its test rows. "
                "Run the seeds that were repaired."
            )
        return replace(sample, refit=(self.rows[is_selected], self.labels[is_selected]))


def cast_like(rows: pd.DataFrame, template: pd.DataFrame) -> pd.DataFrame:
    """Return the columns of `template` in its dtypes, losslessly: categories are added, numbers not cast."""
    typed = {}
    for name, dtype in template.dtypes.items():
        cells = rows[name]
        if dtype == "category":
            unseen = [value for value in cells.dropna().unique() if value not in dtype.categories]
            typed[name] = cells.astype(object).astype(template[name][:0].cat.add_categories(unseen).dtype)
        else:
            typed[name] = (
                cells if dtype.kind in "biuf" and cells.dtype.kind in "biuf" else cells.astype(dtype)
            )
    return pd.DataFrame(typed)
