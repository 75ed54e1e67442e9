"""The valid values of a column: inferred from the whole table, then overridden by dataset.columns."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api import types

from advattack.data.table_labels import normalize_text
from advattack.data.tables import ColumnRule
from advattack.errors import AdvattackError, wrap_errors

MAX_DISCRETE_VALUES = 20  # a numeric column with at most this many frequent values is discrete
_ROWS_PER_VALUE = 20
_MAX_DECIMALS = 8
_ID_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|key)$|^index$|^unnamed)|[a-z]I[dD]$")
# How a date or a time begins. pandas alone would also take "May" and "1-5" for dates.
_DATE = r"\d{1,4}[-/. ]+(\d\d?|[^\W\d]{3,})[-/., ]+\d{2,4}|[^\W\d]{3,}\.? \d\d?,? \d{4}|\d\d?:\d\d"


@dataclass(frozen=True)
class Column:
    """The type, domain and change limits of one column."""

    name: str
    type: str  # category, integer, number, or ignore: neither trained on nor changed
    has_missing: bool = False
    low: float = -np.inf
    high: float = np.inf
    values: tuple[object, ...] | None = None  # the only valid ones, if they are few
    codes: tuple[object, ...] | None = None  # if it isn't numbers: every value, in the order of its code
    decimals: int | None = None  # that its numbers are rounded to
    direction: str | None = None
    max_change: float | str | None = None  # text is a percentage of the cell
    ignore_reason: str = ""
    unseen_values: tuple[object, ...] = ()  # declared text that no row has

    def allows(self, cells: pd.Series) -> np.ndarray:
        """Return a boolean mask of the valid `cells`."""
        if self.values is not None:
            valid = cells.isin(self.values).to_numpy(bool)
        else:
            numbers = to_floats(cells)
            valid = (numbers >= self.low) & (numbers <= self.high)
            if self.type == "integer":
                valid &= numbers == np.round(numbers)
        return np.where(cells.isna(), self.has_missing, valid)

    @property
    def is_limited(self) -> bool:
        return self.direction is not None or self.max_change is not None

    def to_ordinals(self, cells: pd.Series) -> np.ndarray:
        """Return the scale of `direction`: the numbers, or indices into `values`. NaN if undefined."""
        if self.codes is None:
            return to_floats(cells)
        indices = _get_value_indices(cells, self.values or ())
        return np.where(indices < 0, np.nan, indices)

    def compute_bounds(self, ordinals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds that `direction` and `max_change` permit from `ordinals`."""
        step: float | np.ndarray
        if isinstance(self.max_change, str):
            step = np.abs(ordinals) * float(self.max_change.removesuffix("%")) / 100
        else:
            step = np.inf if self.max_change is None else self.max_change
        step = step * (1 + 1e-9)  # 0.8 is not quite 0.2 above 0.6
        down, up = (0 if self.direction == other else step for other in ("up", "down"))
        return ordinals - down, ordinals + up

    def encode(self, cells: pd.Series) -> np.ndarray:
        """Label encoding. A missing or unknown category is -1."""
        return to_floats(cells) if self.codes is None else _get_value_indices(cells, self.codes)

    def find_similar_values(self) -> list[object]:
        """Return the first values that differ only in spelling. They stay distinct, as for a user's model."""
        spellings: dict[str, list[object]] = {}
        for value in self.codes or ():
            spellings.setdefault(normalize_text(value), []).append(value)
        return next((values for values in spellings.values() if len(values) > 1), [])

    def describe(self) -> str:
        if self.type == "ignore":
            return self.ignore_reason
        valid = f"from {self.low:g} to {self.high:g}"
        phrases = [valid if self.values is None else f"one of {len(self.values):,} values"]
        if self.direction:
            phrases.append(f"{self.direction} only")
        if (step := self.max_change) is not None:
            phrases.append(f"by at most {step if isinstance(step, str) else format(step, 'g')}")
        return ", ".join(phrases)


def to_floats(cells: pd.Series) -> np.ndarray:
    """Return `cells` as float64, with NaN for missing values."""
    plain = isinstance(cells.dtype, np.dtype)
    return np.asarray(cells.values, float) if plain else cells.to_numpy(float, na_value=np.nan)


def find_differences(before: pd.Series, after: pd.Series) -> np.ndarray:
    """Return a boolean mask of unequal cells, for any dtypes. Two missing cells are equal."""
    old, new = (
        cells.to_numpy(object, na_value=None) for cells in (before.astype(object), after.astype(object))
    )
    return np.asarray(old != new, bool)


def _get_value_indices(cells: pd.Series, among: tuple[object, ...]) -> np.ndarray:
    indices, seen = pd.factorize(cells)
    return np.append(pd.Index(among, dtype=object).get_indexer(seen.astype(object)), -1)[indices]


def infer_column(name: str, cells: pd.Series, rule: ColumnRule) -> Column:
    """Infer the column from all of its `cells`, and apply `rule`.

    Raises:
        AdvattackError: The cells are unusable, or `rule` contradicts them.
    """
    if rule.type == "ignore":
        return Column(name, "ignore", ignore_reason="declared as ignored")
    present = cells.dropna()
    distinct = pd.Series(present.unique())
    numeric = types.is_numeric_dtype(cells) and not types.is_bool_dtype(cells)
    if reason := _get_ignore_reason(name, present, distinct, numeric, declared=rule != ColumnRule()):
        return Column(name, "ignore", ignore_reason=reason)
    column = Column(
        name, "category", len(present) < len(cells), direction=rule.direction, max_change=rule.max_change
    )
    return (
        _infer_numeric_column(column, distinct, len(present), rule)
        if numeric
        else _infer_text_column(column, distinct, rule)
    )


def _get_ignore_reason(
    name: str, present: pd.Series, distinct: pd.Series, numeric: bool, declared: bool
) -> str:
    if present.empty:
        return "empty"
    if present.dtype.kind in "mM" or types.infer_dtype(distinct) in ("date", "datetime", "time"):
        return "a date or time"
    if not declared and not numeric and _is_date_column(distinct):
        return "a date or time"
    if declared or len(present) < _ROWS_PER_VALUE or len(distinct) <= len(present) / 2:
        return ""
    if not numeric:
        return "an identifier or free text"
    if not (distinct % 1 == 0).all():
        return ""
    # A row number takes nearly every value of its range, once. Amounts don't, however they are sorted.
    span = float(distinct.max()) - float(distinct.min()) + 1
    counts_rows = len(distinct) >= 0.9 * max(span, len(present))
    return "an identifier" if counts_rows or _ID_NAME.search(name) else ""


def _is_date_column(distinct: pd.Series) -> bool:
    """Test for a majority of dates, so that a few cells such as "unknown" don't make it categorical."""
    text = pd.Series([str(value) for value in distinct[:50]], dtype=object)
    shaped = text[text.str.match(_DATE)]
    return bool(pd.to_datetime(shaped, format="mixed", errors="coerce", utc=True).count() > len(text) / 2)


def _infer_text_column(column: Column, distinct: pd.Series, rule: ColumnRule) -> Column:
    inferred_type = types.infer_dtype(distinct.astype(object) if distinct.dtype != "category" else distinct)
    if rule.type is None and inferred_type in (
        "mixed",
        "mixed-integer",
        "floating",
        "mixed-integer-float",
        "decimal",
    ):
        raise AdvattackError(
            f"Column {column.name} holds {inferred_type} objects, not plain numbers or text. Convert it, as with "
            f"pandas.to_numeric, or set dataset.columns.{column.name}.type=category."
        )
    if rule.type in ("integer", "number") or rule.min is not None or rule.max is not None:
        raise AdvattackError(
            f"Column {column.name} holds text such as {distinct.iloc[0]!r}, so it has no range. "
            f"List what is valid in dataset.columns.{column.name}.values."
        )
    seen = sorted(distinct.tolist(), key=str)
    by_text = {str(value): value for value in seen}
    as_text = isinstance(seen[0], str)
    declared = [by_text.get(str(value), str(value) if as_text else value) for value in rule.values or ()]
    _reject_misspelled_values(column.name, declared, seen)
    codes = tuple(dict.fromkeys([*seen, *declared]))
    if getattr(distinct.dtype, "ordered", False):
        seen = distinct.sort_values().tolist()
    elif column.is_limited and not declared and inferred_type != "boolean":
        raise AdvattackError(
            f"Column {column.name} holds text, which has no order for direction or max_change. "
            f"List its values from the lowest to the highest in dataset.columns.{column.name}.values."
        )
    if isinstance(rule.max_change, str):
        raise AdvattackError(f"Column {column.name} holds text, so its max_change is a number of steps.")
    return replace(
        column, values=tuple(dict.fromkeys(declared or seen)), codes=codes, unseen_values=codes[len(seen) :]
    )


def _reject_misspelled_values(name: str, declared_values: list[object], seen_values: list[object]) -> None:
    """A declared value may be new to the table, unless it replaces another spelling of itself."""

    def normalize_spelling(value: object) -> str:
        return re.sub(r"[\s_]|^0+(?=\d)", "", normalize_text(value))  # the command line reads 007 as 7

    omitted = {normalize_spelling(value): value for value in seen_values if value not in declared_values}
    for value in declared_values:
        if normalize_spelling(value) in omitted and value not in seen_values:
            raise AdvattackError(
                f"dataset.columns.{name}.values lists {value!r}, and the table spells it "
                f"{omitted[normalize_spelling(value)]!r}. Use the table's spelling."
            )


def _infer_numeric_column(column: Column, distinct: pd.Series, rows: int, rule: ColumnRule) -> Column:
    numbers, setting = to_floats(distinct), f"dataset.columns.{column.name}"
    if np.abs(numbers).max() > np.finfo(np.float32).max:
        raise AdvattackError(
            f"Column {column.name} holds {np.abs(numbers).max():g}, which is too large for the models. "
            f"Replace it, or set {setting}.type=ignore."
        )
    kind = rule.type or ("integer" if (numbers == numbers.round()).all() else "number")
    low = numbers.min() if rule.min is None else rule.min
    high = numbers.max() if rule.max is None else rule.max
    is_discrete = len(numbers) <= min(MAX_DISCRETE_VALUES, max(2, rows // _ROWS_PER_VALUE))
    values = None
    if rule.values is not None:
        with wrap_errors(f"{setting}.values must be numbers"):
            values = np.array(rule.values, float)
        if distinct.dtype == np.float32:
            values = values.astype(np.float32).astype(float)
        low = values.min() if rule.min is None else low
        high = values.max() if rule.max is None else high
    elif kind == "category" or (
        is_discrete and rule.type is None and low >= numbers.min() and high <= numbers.max()
    ):
        values = numbers
    if values is not None:
        values = np.unique(values[(values >= low) & (values <= high)])
    if low > high or (kind == "integer" and np.ceil(low) > high) or (values is not None and not len(values)):
        raise AdvattackError(f"{setting} leaves no valid value from {low:g} to {high:g}. Widen it.")
    listed = None if values is None else tuple(values.tolist())
    decimals = 0 if kind == "integer" else _count_decimals(distinct) or None
    return replace(column, type=kind, low=float(low), high=float(high), values=listed, decimals=decimals)


def _count_decimals(distinct: pd.Series) -> int | None:
    numbers = to_floats(distinct)[:: len(distinct) // 5000 + 1]
    tolerance = np.abs(numbers) * (2e-7 if distinct.dtype.itemsize == 4 else 1e-14)
    return next(
        (n for n in range(_MAX_DECIMALS + 1) if (abs(numbers.round(n) - numbers) <= tolerance).all()), None
    )
