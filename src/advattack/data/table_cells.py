"""Infers the types of text columns. A partly numeric column is an error, never silently categorical."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from advattack.errors import AdvattackError

_SPACE = r" '’\x{a0}\x{202f}"  # noqa: RUF001
_MINUS = "\N{MINUS SIGN}"
_EXPONENT = r"([eE][-+]?\d+)?"
_SIGN = rf"[-+({_MINUS}]?"
# What a person would read as a number, whether or not we can convert it.
_LOOKS_NUMERIC = (
    rf"^{_SIGN}[$€£¥]?\s?{_SIGN}(\d+([.,{_SPACE}]\d{{3}})*([.,]\d*)?|[.,]\d+){_EXPONENT}[{_SPACE}]?[%$€£)-]?$"
)
_OTHER_MARK = {".": ",", ",": "."}
_PADDED_CODE = r"^(0\d+|\d{19,})$"  # 00123 or a card number: digits, but not a quantity
_SAMPLE_SIZE = 5000


def type_columns(
    columns: dict[str, pa.ChunkedArray],
    decimal: str | None,
    usual_decimal: str | None,
    missing: Sequence[str],
    declared: Mapping[str, str],
) -> pd.DataFrame:
    """Convert text columns to numbers, booleans and categoricals.

    Args:
        columns: Text cells by column name. The dict is emptied, to free memory.
        decimal: The decimal mark, or None to infer it.
        usual_decimal: The mark to assume if the cells are ambiguous, or None to raise an error.
        missing: Missing-value markers. They apply to numeric columns only, since NA is a country code.
        declared: The types from dataset.columns.
    """
    names, numeric, typed = list(columns), {}, {}
    for name in names:
        cells = columns[name]
        marked = pc.is_in(cells, pa.array(missing, pa.string()))
        values = pc.if_else(marked, None, cells) if pc.any(marked).as_py() else cells
        if (integers := _parse_canonical_integers(values)) is not None:
            typed[name] = integers.to_pandas()
            del columns[name]  # frees the text as we go
        elif declared.get(name) in ("integer", "number") or _is_quantity(values):
            numeric[name] = values
    decimal = decimal or _infer_decimal_mark(numeric, usual_decimal)
    for name in list(columns):
        cells = columns.pop(name)
        if name in numeric:
            values = numeric.pop(name)
            if (numbers := _to_numbers(values, decimal)) is not None:
                typed[name] = numbers.to_pandas()
                continue
            if declared.get(name) not in ("category", "ignore"):
                row = pc.index(
                    pc.match_substring_regex(values, _build_number_pattern(decimal)), False
                ).as_py()
                raise AdvattackError(
                    f"Column {name} holds numbers, but data row {row + 1:,} has {values[row].as_py()!r}, "
                    f"which is not a plain number with {decimal!r} as its decimal mark (dataset.decimal). Correct it, "
                    f"list it in dataset.missing, or set dataset.columns.{name}.type=category."
                )
        typed[name] = _to_categories(cells)
    return pd.DataFrame({name: typed[name] for name in names}, copy=False)


def _try_cast(cells: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray | None:
    try:
        cells[:100].cast(dtype)  # a cast that fails is slow, so most fail here
        return cells.cast(dtype)
    except pa.ArrowInvalid:
        return None


def _parse_canonical_integers(cells: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Return int64 cells if their text round-trips, which 007 and 0x1F do not, else None."""
    integers = _try_cast(cells, pa.int64())
    return integers if integers is not None and integers.cast(pa.string()).equals(cells) else None


def _build_number_pattern(decimal: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{_OTHER_MARK[decimal]}{_SPACE}]\d{{3}})+)"
    return rf"^[-+{_MINUS}]?({whole}([{decimal}]\d*)?|[{decimal}]\d+){_EXPONENT}$"


def _sample_cells(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return an evenly spaced sample of the non-null cells."""
    present = cells.drop_null()
    return present.take(np.arange(0, len(present), len(present) // _SAMPLE_SIZE + 1))


def _is_quantity(cells: pa.ChunkedArray) -> bool:
    if not len(sample := _sample_cells(cells)):
        return True
    # Distinct cells count too, so that a column of numbers that is mostly "-" is not taken for categories.
    fraction, of_distinct = (
        pc.mean(pc.match_substring_regex(c, _LOOKS_NUMERIC)).as_py() for c in (sample, sample.unique())
    )
    if fraction < 0.5 and of_distinct <= 0.5:
        return False
    return not (
        pc.all(pc.utf8_is_digit(cells)).as_py()
        and pc.any(pc.match_substring_regex(cells, _PADDED_CODE)).as_py()
    )


def _infer_decimal_mark(numeric: dict[str, pa.ChunkedArray], usual: str | None) -> str:
    """Return the mark that some cell determines, as 0,5 does. Only ambiguous cells (1,234) are an error."""
    ambiguous = None
    for name, cells in numeric.items():
        for mark, other in _OTHER_MARK.items():
            marked = _sample_cells(cells.filter(pc.match_substring(cells, mark)))
            as_mark = pc.match_substring_regex(marked, _build_number_pattern(mark))
            as_other = pc.match_substring_regex(marked, _build_number_pattern(other))
            if pc.any(pc.and_not(as_mark, as_other)).as_py():
                return mark
            if len(either := marked.filter(pc.and_(as_mark, as_other))) and mark != usual:
                ambiguous = ambiguous or (name, either[0].as_py())
    if ambiguous:
        raise AdvattackError(
            f"Column {ambiguous[0]} has {ambiguous[1]!r}, whose mark may be decimal or separate thousands. "
            "Set dataset.decimal=point or dataset.decimal=comma."
        )
    return "."


def _to_numbers(cells: pa.ChunkedArray, decimal: str) -> pa.ChunkedArray | None:
    """None unless every cell is a number. Patterns are slow, so they are only for what a cast can't read."""
    other = _OTHER_MARK[decimal]
    floats = None
    if not pc.any(pc.match_substring(cells, other)).as_py():
        plain = cells if decimal == "." else pc.replace_substring(cells, ",", ".")
        floats = _try_cast(plain, pa.float64())
    if floats is None or not pc.all(pc.is_finite(floats)).as_py():
        if pc.all(pc.match_substring_regex(cells, _build_number_pattern(decimal))).as_py() is False:
            return None
        plain = pc.replace_substring_regex(cells, rf"^\+|[{other}{_SPACE}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, _MINUS, "-"), ",", ".")
        floats = plain.cast(pa.float64())
    integers = _try_cast(plain, pa.int64())
    return floats if integers is None else integers


def _to_categories(cells: pa.ChunkedArray) -> pd.Series:
    series = cells.dictionary_encode().to_pandas()
    names = series.cat.categories
    if not cells.null_count and len(names) <= 6 and {name.lower() for name in names} <= {"true", "false"}:
        return pc.equal(pc.utf8_lower(cells), "true").to_pandas()
    return series.cat.reorder_categories(names.sort_values())
