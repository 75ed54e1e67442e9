"""The moves of the local search, and the rows that they produce.

A move sets one mutable feature group to one valid value, and is identified by its index. A candidate is a
row with an array of moves, padded with NONE.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.tabular.columns import Column, find_differences, to_floats
from advattack.tabular.dependencies import hash_rows
from advattack.tabular.threat_model import MutableFeatureGroup, ThreatModel, is_allowed_modification

NONE = -1
GRID_SIZE_RANGE = (16, 128)  # of a numeric column's grid: the largest that keeps all within the total
TOTAL_GRID_SIZE = 4000
STEP_COUNT = 24  # grid size around a row's value, in a column with max_change
MAX_CATEGORIES = 256  # grid size of a categorical column, most frequent first
BAND_COUNT = 8  # adjacent grid values form a band, and are assumed to have similar effects


@dataclass(frozen=True)
class MoveOptions:
    """The values that one feature group can be set to."""

    feature_group: MutableFeatureGroup
    grid: pd.DataFrame  # valid values, in the columns' own types
    ordered: Column | None  # the numeric column that sorts the grid
    steps: np.ndarray | None = None  # if set, moves are these fractions of max_change, not grid values

    def __len__(self) -> int:
        return len(self.grid if self.steps is None else self.steps)

    def find_value_indices(self, rows: pd.DataFrame) -> np.ndarray:
        """Return each row's nearest index in `grid`, or -1 where there is none."""
        if self.ordered is None:
            columns = self.feature_group.columns
            return np.asarray(pd.Index(hash_rows(self.grid, columns)).get_indexer(hash_rows(rows, columns)))
        grid, numbers = to_floats(self.grid[self.ordered.name]), to_floats(rows[self.ordered.name])
        lower, upper = grid[:-1], grid[1:]
        midpoints = (upper + lower) / 2
        return np.where(np.isnan(numbers), -1, midpoints.searchsorted(numbers))


class Moves:
    """All moves that a threat model permits, indexed consecutively by feature group."""

    def __init__(self, threat_model: ThreatModel, reference: pd.DataFrame) -> None:
        """Build the numeric grids from the quantiles of the `reference` rows."""
        self.rules = threat_model.schema.rules
        self.derived = [
            column for column in threat_model.modifiable_columns if column.name in self.rules.derived
        ]
        count = int(np.clip(TOTAL_GRID_SIZE // len(threat_model.feature_groups), *GRID_SIZE_RANGE))
        self.options = [
            _build_options(feature_group, reference, count) for feature_group in threat_model.feature_groups
        ]
        sizes = [len(options) for options in self.options]
        self.offsets = np.cumsum([0, *sizes])  # the first move of each feature group
        # The feature group of each move, with a last entry for NONE.
        self.group_index = np.append(np.repeat(np.arange(len(sizes)), sizes), NONE)
        self.band = self._assign_bands(sizes)  # of each move
        self.value_band = self._assign_bands([len(options.grid) for options in self.options])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def _assign_bands(self, sizes: list[int]) -> np.ndarray:
        counts = [min(n, BAND_COUNT) if o.ordered else n for o, n in zip(self.options, sizes, strict=True)]
        layouts = zip(np.cumsum([0, *counts]), counts, sizes, strict=False)
        return np.concatenate([first + np.arange(size) * count // size for first, count, size in layouts])


class RowEditor:
    """Applies moves to a fixed set of rows, preserving dtypes.

    In its methods, `rows` is an integer (N,) array of row indices, and `candidates` holds (N, width) moves.
    """

    def __init__(self, rows: pd.DataFrame, moves: Moves) -> None:
        self.moves, self.count = moves, len(rows)
        self.cells = {name: rows[name].array for name in rows}  # the original cells, then the moves' values
        self._group_by_column = {
            name: n for n, options in enumerate(moves.options) for name in options.feature_group.names
        }
        allowed, source, new_indices, old_indices = [], [], [], []
        grid_offset = 0
        for options in moves.options:
            values = options.grid if options.steps is None else _build_step_values(options, rows)
            indices = np.broadcast_to(
                np.arange(len(values)).reshape(-1, len(options)), (len(rows), len(options))
            )
            for name, cells in values.items():
                self.cells[name] = pd.concat([rows[name].astype(cells.dtype), cells]).array
            allowed.append(_get_allowed_moves(options, rows, values, indices))
            source.append((self.count + indices).astype(np.int32))
            new_indices.append(
                (grid_offset + options.find_value_indices(values).clip(0))[indices].astype(np.int32)
            )
            old_indices.append(
                np.where((current := options.find_value_indices(rows)) < 0, NONE, grid_offset + current)
            )
            grid_offset += len(options.grid)
        # Each of these has a last column for NONE.
        padding = np.full((self.count, 1), NONE, np.int32)
        self.allowed = np.hstack([*allowed, padding > 0])  # (rows, moves)
        self.new_value_index = np.hstack([*new_indices, padding])  # (rows, moves), into all grids
        self.old_value_index = np.hstack([np.column_stack(old_indices), padding])  # (rows, groups)
        self._source = np.hstack([*source, padding])
        # The number of allowed moves, shape (rows, groups).
        self.allowed_counts = np.add.reduceat(self.allowed[:, :-1], moves.offsets[:-1], axis=1, dtype=int)
        is_allowed = self.allowed[:, :-1]
        sort_keys = 2 * moves.group_index[:-1] - is_allowed
        self._allowed_first = np.argsort(sort_keys, axis=1, kind="stable")

    def sample_moves(
        self, rows: np.ndarray, feature_groups: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return a random allowed move of each feature group, or NONE. The arguments are broadcast."""
        choices = self.allowed_counts[rows, feature_groups]
        indices = self.moves.offsets[feature_groups] + (rng.random(choices.shape) * choices).astype(int)
        has_choices, moves = choices > 0, self._allowed_first[rows, indices]
        return np.where(has_choices, moves, NONE)

    def normalize_candidates(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Drop forbidden moves and later moves of an already modified group, and sort NONE last."""
        is_allowed = self.allowed[rows.reshape(-1, 1), candidates]
        candidates = np.where(is_allowed, candidates, NONE)
        feature_groups = self.moves.group_index[candidates]
        for slot in range(1, candidates.shape[1]):
            candidates[(feature_groups[:, :slot] == feature_groups[:, slot, None]).any(axis=1), slot] = NONE
        return np.sort(candidates, axis=1)[:, ::-1]

    def satisfies_rules(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return a boolean (N,) mask: the candidate satisfies the rules and the derived columns' limits."""
        rules = self.moves.rules
        if not rules.all:
            return np.ones(len(rows), bool)
        after = self.apply_moves(rows, candidates, rules.names)
        is_valid = rules.are_satisfied(after)
        for column in self.moves.derived:
            old, new = pd.Series(self.cells[column.name].take(rows)), after[column.name]
            is_valid &= is_allowed_modification(column, old, new) | ~find_differences(old, new)
        return is_valid

    def apply_moves(
        self, rows: np.ndarray, candidates: np.ndarray, names: Iterable[str] | None = None
    ) -> pd.DataFrame:
        """Return the modified rows with derived columns recomputed, restricted to `names` if given."""
        source = np.tile(rows, (len(self.moves.options) + 1, 1))  # the extra last row absorbs NONE
        feature_groups, row_indices = self.moves.group_index[candidates], np.arange(len(rows)).reshape(-1, 1)
        source[feature_groups, row_indices] = self._source[rows.reshape(-1, 1), candidates]
        after = self._take_cells(
            {
                n: source[self._group_by_column[n]] if n in self._group_by_column else rows
                for n in names or self.cells
            }
        )
        if self.moves.derived:
            self.moves.rules.recompute(self._take_cells(dict.fromkeys(self.moves.rules.names, rows)), after)
        return after

    def _take_cells(self, positions: dict[str, np.ndarray]) -> pd.DataFrame:
        taken = {name: self.cells[name].take(indices) for name, indices in positions.items()}
        return pd.DataFrame(
            {name: pd.Series(c, dtype=c.dtype, copy=False) for name, c in taken.items()}, copy=False
        )


def _get_allowed_moves(
    options: MoveOptions, rows: pd.DataFrame, values: pd.DataFrame, indices: np.ndarray
) -> np.ndarray:
    """Return a boolean (rows, moves) mask: `values` at `indices` are a permitted change of the row."""
    moved, allowed = np.zeros(indices.shape, bool), np.ones(indices.shape, bool)
    for column in options.feature_group.columns:
        old, new = rows[column.name], values[column.name]
        differs = column.encode(new)[indices] != column.encode(old)[:, None]
        in_limits = (column.allows(new) & new.notna().to_numpy())[indices]
        if column.is_limited:
            lower, upper = column.compute_bounds(column.to_ordinals(old)[:, None])
            ordinals = column.to_ordinals(new)[indices]
            in_limits &= (ordinals >= lower) & (ordinals <= upper)
            if options.steps is not None:  # rounding and the range make steps coincide
                in_limits[:, 1:] &= ordinals[:, 1:] != ordinals[:, :-1]
        moved |= differs
        allowed &= in_limits | ~differs
    return moved & allowed


def _build_step_values(options: MoveOptions, rows: pd.DataFrame) -> pd.DataFrame:
    """Return the values within max_change of each row, concatenated in row order."""
    column = options.feature_group.columns[0]
    grid, steps = options.grid[column.name], np.asarray(options.steps)
    current = np.nan_to_num(to_floats(rows[column.name]))[:, None]
    lower, upper = (np.clip(end, column.low, column.high) for end in column.compute_bounds(current))
    if (decimals := 0 if grid.dtype.kind in "iu" else column.decimals) is None:
        steps = steps * (1 - 1e-4)  # so that no cast carries a number past an end
    else:
        scale = 10**decimals
        lower = np.ceil((lower * scale).round(6)) / scale
        upper = np.floor((upper * scale).round(6)) / scale
    numbers = current + np.abs(steps) * (np.where(steps < 0, lower, upper) - current)
    numbers = (numbers if decimals is None else numbers.round(decimals)).clip(grid.min(), grid.max())
    return pd.Series(numbers.ravel()).astype(grid.dtype).to_frame(column.name)


def _build_options(feature_group: MutableFeatureGroup, reference: pd.DataFrame, count: int) -> MoveOptions:
    numbers = [
        column for column in feature_group.columns if column.codes is None and column.type != "category"
    ]
    if feature_group.dependency:
        grid = feature_group.dependency.combinations.dropna()
        ordered = next((column for column in numbers if grid[column.name].nunique() > 2), None)
        if ordered is None:
            return MoveOptions(feature_group, feature_group.dependency.combinations[:MAX_CATEGORIES], None)
        grid_indices = np.unique(np.linspace(0, len(grid) - 1, MAX_CATEGORIES).round().astype(int))
        return MoveOptions(
            feature_group, grid.sort_values(ordered.name).take(grid_indices).reset_index(drop=True), ordered
        )
    (column,) = feature_group.columns
    steps = None
    if column.max_change is not None and column.values is None:
        steps = np.linspace(
            0 if column.direction == "up" else -1, 0 if column.direction == "down" else 1, STEP_COUNT + 1
        )
        steps = steps[steps != 0]
    return MoveOptions(
        feature_group,
        _build_grid(column, reference[column.name], count).to_frame(column.name),
        next(iter(numbers), None),
        steps,
    )


def _build_grid(column: Column, observed: pd.Series, count: int) -> pd.Series:
    """Return the valid values to search, in the column's dtype."""
    dtype = observed.dtype
    if column.values is None:
        values = pd.Series(
            _build_numeric_grid(
                column, to_floats(observed)[column.allows(observed) & observed.notna()], count
            )
        )
    elif column.type == "category":
        counts = observed.value_counts().to_dict()
        values = pd.Series(
            sorted(column.values, key=lambda v: -counts.get(v, 0))[:MAX_CATEGORIES], dtype=object
        )
    else:
        values = pd.Series(column.values)
    if isinstance(dtype, pd.CategoricalDtype):
        unseen = [value for value in values if value not in dtype.categories]
        dtype = observed.cat.add_categories(unseen).dtype if unseen else dtype
    elif dtype.kind in "iu":
        limits = np.iinfo(getattr(dtype, "numpy_dtype", dtype))
        values = values.astype(float).round().loc[lambda v: (v >= limits.min) & (v < limits.max + 1.0)]
    values = values.astype(dtype).drop_duplicates()
    values = values[column.allows(values)]
    if values.empty:
        raise AdvattackError(
            f"No valid value of {column.name} fits its type, {dtype}. Check dataset.columns."
        )
    return values.reset_index(drop=True)


def _build_numeric_grid(column: Column, observed: np.ndarray, count: int) -> np.ndarray:
    """Return quantiles of `observed` and both bounds, plus uniform steps if these are few."""
    values = np.array([column.low, column.high])
    if len(observed):
        for pool in (
            observed,
            np.unique(observed),
        ):  # the second finds the tail of a column that is mostly zeros
            quantiles = np.quantile(pool, np.linspace(0, 1, count // 2), method="nearest")
            values = np.union1d(values, quantiles)
    if len(values) <= BAND_COUNT:
        values = np.union1d(values, np.linspace(column.low, column.high, count // 2))
    if column.type == "integer":
        return np.unique(values.round().clip(np.ceil(column.low), np.floor(column.high)))
    return values
