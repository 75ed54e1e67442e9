"""Finds columns that must change together: dummies of one category, and columns in one-to-one mappings."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from advattack.tabular.columns import Column

_SCREENED_ROWS = 5000  # only columns that match on this many rows are compared on all
_MIN_EVIDENCE_ROWS = 10  # rows that could have contradicted a dependency
_ONE_HOT_FRACTION = 0.99  # dummies that share a name are a group if this fraction of rows have exactly one
_MAX_P_VALUE = 1e-6  # p-value of flags never co-occurring, below which they are dummies

Unit = tuple[Column, ...]  # a group of dummies, or one column


@dataclass(frozen=True)
class ColumnDependency:
    """Columns whose values are valid only in combinations that the table contains."""

    columns: tuple[Column, ...]
    combinations: pd.DataFrame  # the valid ones, most frequent first
    dummies: bool

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def allows(self, rows: pd.DataFrame) -> np.ndarray:
        """Return a boolean (rows,) mask: the row has a valid combination."""
        return np.isin(hash_rows(rows, self.columns), hash_rows(self.combinations, self.columns))

    def describe(self) -> str:
        reason = "dummies of one category" if self.dummies else "they determine each other"
        return f"{format_names(self.names)} ({reason})"


def format_names(names: Sequence[str]) -> str:
    """Join `names` with commas, abbreviating more than six."""
    return ", ".join(names if len(names) <= 6 else [*names[:4], f"and {len(names) - 4} more"])


def hash_rows(rows: pd.DataFrame, columns: Iterable[Column]) -> np.ndarray:
    """Return a uint64 (rows,) hash of each row's cells in `columns`."""
    encoded = {column.name: column.encode(rows[column.name]) + 0.0 for column in columns}
    return pd.util.hash_pandas_object(pd.DataFrame(encoded), index=False).to_numpy()


def find_dependencies(rows: pd.DataFrame, columns: list[Column]) -> tuple[ColumnDependency, ...]:
    """Return the dependencies among `columns` that `rows` show, in column order."""
    flags = {
        column.name: is_set
        for column in columns
        if (is_set := _to_flag(column, rows[column.name])) is not None
    }
    by_name = {column.name: column for column in columns}
    groups = [tuple(by_name[name] for name in group) for group in _find_dummy_groups(flags)]
    grouped = {column.name for group in groups for column in group}
    units = groups + [(column,) for column in columns if column.name not in grouped]
    screened = rows[:: len(rows) // _SCREENED_ROWS + 1]
    dependencies = []
    for candidates in _group_equivalent_units(units, screened, require_evidence=False):
        for equivalent in (
            _group_equivalent_units(candidates, rows, require_evidence=True)
            if len(candidates) > 1
            else [candidates]
        ):
            names = {column.name for unit in equivalent for column in unit}
            if len(names) > 1:
                members = tuple(column for column in columns if column.name in names)
                clean = [
                    _is_valid_one_hot(np.sum([flags[c.name] for c in u], axis=0))
                    for u in equivalent
                    if len(u) > 1
                ]
                valid = rows[np.all(clean, axis=0)] if clean else rows
                dependencies.append(
                    ColumnDependency(
                        members, _list_combinations(valid, members), dummies=len(equivalent) == 1
                    )
                )
    return tuple(sorted(dependencies, key=lambda dependency: columns.index(dependency.columns[0])))


def _list_combinations(rows: pd.DataFrame, columns: tuple[Column, ...]) -> pd.DataFrame:
    _, first, counts = np.unique(hash_rows(rows, columns), return_index=True, return_counts=True)
    chosen = first[np.lexsort((first, -counts))]
    return rows[[column.name for column in columns]].take(chosen).reset_index(drop=True)


def _to_flag(column: Column, cells: pd.Series) -> np.ndarray | None:
    """Return where the column is set, if it is boolean, two-valued (possibly scaled) or all zeros."""
    if column.has_missing or not set(column.codes or ()) <= {False, True}:
        return None
    numbers = cells.to_numpy(float)
    low, high = numbers.min(), numbers.max()
    is_flag = ((numbers == low) | (numbers == high)).all() and (low < high or low == 0)
    return numbers > low if is_flag else None


def _is_valid_one_hot(counts: np.ndarray) -> np.ndarray:
    """Validate each row's count of set dummies. Zero is valid if one category has no column."""
    return np.asarray(
        counts == 1 if np.mean(counts == 1) >= _ONE_HOT_FRACTION and counts.max() > 1 else counts <= 1
    )


def _find_dummy_groups(flags: dict[str, np.ndarray]) -> list[list[str]]:
    """Group mutually exclusive flags: by name prefix first, then by their values alone."""
    by_prefix, remaining, groups = defaultdict(list), dict(flags), []
    for name in flags:
        for delimiter in re.finditer(r"[\W_]", name):
            by_prefix[name[: delimiter.end()]].append(name)
    for prefix in sorted(by_prefix, key=len):
        names = [name for name in by_prefix[prefix] if name in remaining]
        if sum(remaining[name].any() for name in names) > 1:
            counts = np.sum([remaining[name] for name in names], axis=0)
            if counts.max() == 1 or np.mean(counts == 1) >= _ONE_HOT_FRACTION:
                groups.append(names)
                remaining = {name: is_set for name, is_set in remaining.items() if name not in names}
    return groups + _find_unnamed_groups({name: is_set for name, is_set in remaining.items() if is_set.any()})


def _find_unnamed_groups(flags: dict[str, np.ndarray]) -> list[list[str]]:
    if len(flags) < 2:
        return []
    names, is_set = list(flags), np.array(list(flags.values()))
    total, counts = is_set.shape[1], is_set.sum(axis=1)
    batches = (batch.astype(np.float32) for batch in np.array_split(is_set, total // 10_000 + 1, axis=1))
    cooccurs = np.asarray(sum(batch @ batch.T for batch in batches)) > 0
    groups, remaining = [], list(range(len(names)))
    # Adjacent flags that cover every row come first: flags of different categories may also never co-occur.
    for require_cover in (True, False):
        for first in list(remaining) if require_cover else sorted(remaining, key=lambda flag: -counts[flag]):
            if first not in remaining:
                continue
            group = [first]
            for flag in (
                remaining[remaining.index(first) + 1 :]
                if require_cover
                else sorted(remaining, key=lambda f: -counts[f])
            ):
                covered = counts[group].sum()
                if cooccurs[flag, group].any():
                    if require_cover:
                        break
                elif (
                    require_cover
                    or covered + counts[flag] == total
                    or (1 - covered / total) ** counts[flag] < _MAX_P_VALUE
                ):
                    group.append(flag)
            if len(group) > 1 and (not require_cover or (counts[group].sum() == total >= _MIN_EVIDENCE_ROWS)):
                groups.append([names[flag] for flag in sorted(group)])
                remaining = [flag for flag in remaining if flag not in group]
    return groups


def _group_equivalent_units(
    units: list[Unit], rows: pd.DataFrame, require_evidence: bool
) -> list[list[Unit]]:
    """Group units that partition the rows identically, excluding coincidences if `require_evidence`."""
    units_by_partition = defaultdict(list)
    for index, unit in enumerate(units):
        pattern = pd.factorize(hash_rows(rows, unit))[0]
        counts = np.bincount(pattern)
        repeats = len(rows) - counts.max() - (len(counts) - 1)  # beyond those of the mode
        if repeats < _MIN_EVIDENCE_ROWS:
            # Values that seldom repeat all split the rows alike, so numbers must also rise or fall together.
            if len(counts) >= _MIN_EVIDENCE_ROWS and len(unit) == 1 and unit[0].codes is None:
                cells = rows[unit[0].name]
                ranks = [cells.rank(ascending=up).fillna(0).to_numpy(float) for up in (True, False)]
                pattern = min(ranks, key=np.ndarray.tobytes)
            elif require_evidence:
                pattern = np.array([-1, index])
        units_by_partition[hash(pattern.tobytes())].append(unit)
    return list(units_by_partition.values())
