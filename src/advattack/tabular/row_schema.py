"""Row validity: every cell is valid, dependent columns agree, and the rules hold."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from advattack.data.table import Table
from advattack.data.tables import ColumnRule
from advattack.errors import AdvattackError, wrap_errors
from advattack.tabular.columns import Column, infer_column
from advattack.tabular.dependencies import ColumnDependency, find_dependencies
from advattack.tabular.rules import Rules


@dataclass(frozen=True)
class RowSchema:
    """The columns of a table, their dependencies and the declared rules."""

    columns: tuple[Column, ...]
    dependencies: tuple[ColumnDependency, ...]
    rules: Rules

    @property
    def used(self) -> list[Column]:
        return [column for column in self.columns if column.type != "ignore"]

    def allows(self, rows: pd.DataFrame) -> np.ndarray:
        """Return a boolean (rows,) mask of the valid rows."""
        cells = [column.allows(rows[column.name]) for column in self.used]
        return np.all(
            [
                *cells,
                *(dependency.allows(rows) for dependency in self.dependencies),
                self.rules.are_satisfied(rows),
            ],
            axis=0,
        )

    def encode(self, rows: pd.DataFrame) -> np.ndarray:
        """Label encoding, as floats (rows, used columns)."""
        return np.column_stack([column.encode(rows[column.name]) for column in self.used]).astype(
            float, copy=False
        )

    def decode(self, matrix: np.ndarray, template: pd.DataFrame) -> pd.DataFrame:
        """Invert `encode`, with the dtypes and ignored columns of `template`. Nothing is clipped."""
        rows = dict(template.reset_index(drop=True).items())
        for column, numbers in zip(self.used, matrix.T, strict=True):
            dtype = template[column.name].dtype
            if column.codes is not None:
                cells = pd.Series(
                    np.array([*column.codes, np.nan], object)[numbers.astype(int)], dtype=object
                )
            else:
                cells = pd.Series(
                    numbers.round() if column.type == "integer" or dtype.kind in "iu" else numbers
                )
                if dtype.kind in "iu":  # a value out of range must not overflow
                    dtype = "int64" if isinstance(dtype, np.dtype) else "Int64"
            rows[column.name] = cells.astype(dtype)
        return pd.DataFrame(rows)


def infer_schema(table: Table) -> RowSchema:
    """Infer columns and dependencies from all rows of `table`, and apply its declared constraints."""
    columns = []
    for name, cells in table.features.items():
        with wrap_errors(f"Cannot read column {name}", f"Set dataset.columns.{name}.type=ignore."):
            columns.append(infer_column(name, cells, table.columns.get(name, ColumnRule())))
    used = [column for column in columns if column.type != "ignore"]
    if not used:
        reasons = "; ".join(f"{column.name} is {column.ignore_reason}" for column in columns[:5])
        raise AdvattackError(f"{table.name} has no column to learn from: {reasons}.")
    rules = Rules(table.rules, table.features, used)
    independent_names = {name for name, rule in table.columns.items() if rule.tied is False} | set(
        rules.derived
    )
    dependencies = find_dependencies(
        table.features, [column for column in used if column.name not in independent_names]
    )
    return RowSchema(tuple(columns), dependencies, rules)
