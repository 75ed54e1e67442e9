"""The changes that an attacker may make to a row, and their validation."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.tabular.columns import Column, find_differences
from advattack.tabular.dependencies import ColumnDependency
from advattack.tabular.row_schema import RowSchema


@dataclass(frozen=True)
class MutableFeatureGroup:
    """The unit of one change: a column, or columns that depend on each other."""

    columns: tuple[Column, ...]
    dependency: ColumnDependency | None = None

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]


@dataclass(frozen=True)
class RowValidation:
    """The result of `ThreatModel.validate_rows`, for each row."""

    changed: pd.DataFrame  # bool, a column for each of the table's
    modification_counts: np.ndarray  # modified feature groups per row
    valid: np.ndarray


class ThreatModel:
    """The mutable feature groups, and the derived columns that change with them."""

    def __init__(self, schema: RowSchema, mutable: tuple[str, ...] | None) -> None:
        """`mutable` is dataset.mutable, or None for all. Naming one dependent column names its group."""
        self.schema = schema
        for column in schema.columns:
            if column.type == "ignore" and column.name in (mutable or ()):
                raise AdvattackError(
                    f"dataset.mutable names {column.name}, which is left out as {column.ignore_reason}. "
                    f"Remove it there, or set dataset.columns.{column.name}.type."
                )
        dependency_by_name = {
            name: dependency for dependency in schema.dependencies for name in dependency.names
        }
        feature_groups = {}
        for column in schema.used:
            if (mutable is None or column.name in mutable) and column.name not in schema.rules.derived:
                dependency = dependency_by_name.get(column.name)
                feature_group = MutableFeatureGroup(
                    dependency.columns if dependency else (column,), dependency
                )
                feature_groups[feature_group.names[0]] = feature_group
        self.feature_groups = list(feature_groups.values())
        if not self.feature_groups:
            raise AdvattackError(
                "Every mutable column is recomputed by a rule. Add what it is computed from to dataset.mutable."
            )
        self.modifiable_columns = [
            column for feature_group in self.feature_groups for column in feature_group.columns
        ]
        for rule in schema.rules.derived.values():
            if rule.result and any(column.name in rule.names for column in self.modifiable_columns):
                self.modifiable_columns.append(rule.result)

    def validate_rows(self, before: pd.DataFrame, after: pd.DataFrame, max_changes: int) -> RowValidation:
        """Check that each row of `after` is a permitted modification of the same row of `before`.

        It reads only the cells, so it is independent of the search's state.
        """
        changed = pd.DataFrame({name: find_differences(before[name], after[name]) for name in before})
        fixed = changed.drop(columns=[column.name for column in self.modifiable_columns])
        valid = ~fixed.any(axis=1).to_numpy() & self.schema.rules.are_satisfied(after)
        for column in self.modifiable_columns:
            valid &= (
                is_allowed_modification(column, before[column.name], after[column.name])
                | ~changed[column.name].to_numpy()
            )
        modification_counts = np.zeros(len(before), int)
        for feature_group in self.feature_groups:
            modification_counts += (moved := changed[feature_group.names].any(axis=1).to_numpy())
            if feature_group.dependency:
                valid &= feature_group.dependency.allows(after) | ~moved
        return RowValidation(changed, modification_counts, valid & (modification_counts <= max_changes))


def is_allowed_modification(column: Column, old: pd.Series, new: pd.Series) -> np.ndarray:
    """Return a boolean mask of the permitted changes from `old` to `new`.

    A missing value is never written, and a missing cell with a direction or max_change cannot change.
    """
    allowed = column.allows(new) & new.notna().to_numpy()
    if column.is_limited:
        (lower, upper), ordinals = column.compute_bounds(column.to_ordinals(old)), column.to_ordinals(new)
        allowed &= (ordinals >= lower) & (ordinals <= upper)
    return np.asarray(allowed)
