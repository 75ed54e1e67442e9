"""CSV files in which users' text stays text when a spreadsheet opens them."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from advattack.files import write_bytes

if TYPE_CHECKING:
    import pandas as pd

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED_NUMBER = re.compile(r"[+-]\d+(\.\d+)?([eE][+-]?\d+)?%?")


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    """Write `frame` atomically, without its index. Text that would parse as a formula is prefixed with '."""
    write_bytes(path, to_csv_bytes(frame))


def to_csv_bytes(frame: pd.DataFrame) -> bytes:
    """Return the UTF-8 content that `write_csv` writes."""
    safe = frame.copy(deep=False)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind not in "biufmM":
            cells = frame.iloc[:, position].to_numpy(dtype=object, copy=True)
            cells[:] = [_escape_formula(cell) for cell in cells]
            safe.isetitem(position, cells)
    # With \r\n as the terminator, a lone \r in a cell is quoted too, so it cannot start a row.
    return safe.rename(columns=_escape_formula).to_csv(index=False, lineterminator="\r\n").encode()


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _SIGNED_NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell
