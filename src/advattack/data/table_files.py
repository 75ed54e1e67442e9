"""Reads a CSV, Excel or Parquet file into a DataFrame."""

import csv
import glob
import io
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from advattack.data.table_cells import type_columns
from advattack.data.table_labels import normalize_text
from advattack.errors import AdvattackError, suggest_name, wrap_errors

PARQUET, EXCEL = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
MAX_CSV_BYTES = 4 * 2**30
MAX_EXCEL_BYTES = 200 * 2**20
MAX_CELLS = 500_000_000
MAX_COLUMNS = 1000
_TITLE_ROWS = 50
_SEPARATOR_BY_NAME = {"comma": ",", "semicolon": ";", "tab": "\t", "pipe": "|", "space": " "}
_SEPARATOR_BY_EXTENSION = {".tsv": "\t", ".tab": "\t", ".psv": "|"}
# With no header, types or quotes to guess, DuckDB decides at most the separator. An empty cell comes as '',
# and one that a short row lacks as null. Padding allows line breaks in cells only without threads.
_SPLIT_ONLY = (
    """$path, header=false, all_varchar=true, quote='"', escape='"', comment='', hive_partitioning=false, """
    "nullstr=chr(1), null_padding=true, parallel=false"
)


def check_size(rows: int, columns: int, name: str) -> None:
    """Raise AdvattackError if the table `name` exceeds `MAX_COLUMNS` or `MAX_CELLS`."""
    if columns > MAX_COLUMNS or rows * columns > MAX_CELLS:
        raise AdvattackError(
            f"{name} has {rows:,} rows and {columns:,} columns. The limits are {MAX_COLUMNS:,} columns and "
            f"{MAX_CELLS:,} cells: keep a part of it."
        )


def read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file, after checking its size from the metadata."""
    with wrap_errors(f"Cannot read {path} as Parquet", "Check dataset.path."), pq.ParquetFile(path) as file:
        check_size(file.metadata.num_rows, file.metadata.num_columns, path.name)
        return file.read().to_pandas(self_destruct=True)


def read_csv(
    path: Path,
    encoding: str,
    decimal: str | None,
    missing: Sequence[str],
    declared: Mapping[str, str],
    *,
    separator: str | None = None,
    label: str | None = None,
) -> pd.DataFrame:
    """Read a delimited text file, which may be compressed.

    `separator` is a value of dataset.separator, and `label` a column that the header should contain. See
    `type_columns` for `decimal`, `missing` and `declared`.
    """
    _check_file_size(path, path.stat().st_size, MAX_CSV_BYTES)
    if path.suffix.lower() in (".zip", ".json"):
        raise AdvattackError(f"{path} is not a CSV, Excel or Parquet file. Save the table as one.")
    fix = (
        "Its rows need one separator (dataset.separator), paired double quotes and no more cells than the header. "
        "Text that is not UTF-8 needs dataset.encoding."
    )
    with (
        wrap_errors(f"Cannot read {path} as CSV", fix),
        tempfile.TemporaryDirectory() as directory,
        duckdb.connect() as database,
    ):
        decoded_path = Path(directory, "table.csv")
        _transcode_file(path, encoding, decoded_path)
        arguments = {"path": glob.escape(str(decoded_path))}
        database.execute("SET autoinstall_known_extensions=false; SET enable_progress_bar=false")
        options = _SPLIT_ONLY
        if (
            delimiter := _SEPARATOR_BY_NAME[separator]
            if separator
            else _infer_separator(path, decoded_path, label)
        ):
            options += f", delim='{delimiter}'"
        sniff = f"SELECT Delimiter, len(Columns) FROM sniff_csv({options})"
        ((delimiter, width),) = database.execute(sniff, arguments).fetchall()
        check_size(1, width, path.name)
        cells = pa.table(database.sql(f"FROM read_csv({options})", params=arguments))
    if cells.num_columns < 2 or not cells.num_rows:
        raise AdvattackError(f"{path} is empty, or does not split into columns. {fix}")
    columns = _extract_columns(cells, path)
    del cells
    # Where commas separate the cells, 1.234 is not a thousand.
    return type_columns(columns, decimal, "." if delimiter == "," else None, missing, declared)


def _infer_separator(path: Path, decoded_path: Path, label: str | None) -> str | None:
    """Return the only separator that makes `label` a header cell, else the one that the extension names.

    Data rows cannot decide it: an address column may give each more commas than it has tabs.
    """
    with decoded_path.open(encoding="utf-8-sig") as file:
        lines = file.read(csv.field_size_limit()).split("\n")[:_TITLE_ROWS]
    matches = [
        separator
        for separator in ",;\t|"
        for cells in csv.reader(lines, delimiter=separator)
        if label is not None and len(cells) > 1 and normalize_text(label) in map(normalize_text, cells)
    ]
    if len(set(matches)) == 1:
        return matches[0]
    return next(filter(None, (_SEPARATOR_BY_EXTENSION.get(suffix.lower()) for suffix in path.suffixes)), None)


def read_excel(
    path: Path,
    sheet: str | None,
    label: str | None,
    decimal: str | None,
    missing: Sequence[str],
    declared: Mapping[str, str],
) -> pd.DataFrame:
    """Read one sheet. Cells are converted to text and typed as in a CSV file, so both give the same table."""
    _check_file_size(path, path.stat().st_size, MAX_EXCEL_BYTES)
    mark = decimal or "."
    with (
        wrap_errors(f"Cannot read {path} as a workbook", "Save it again without a password, or as CSV."),
        CalamineWorkbook.from_path(path) as book,
    ):
        if sheet is not None and sheet not in book.sheet_names:
            raise AdvattackError(f"{path} has no sheet {sheet}. {suggest_name(sheet, book.sheet_names)}")
        visible_names = [
            worksheet.name
            for worksheet in book.sheets_metadata
            if worksheet.visible == SheetVisibleEnum.Visible
        ]
        sheets = [
            book.get_sheet_by_name(name, load_merged_cells=False)
            for name in ([sheet] if sheet else visible_names)
        ]
        filled = [worksheet for worksheet in sheets if worksheet.height]
        if not filled:
            raise AdvattackError(f"{path} is empty.")
        filled = [
            worksheet
            for worksheet in filled
            if any(
                normalize_text(cell) == normalize_text(label)
                for row in worksheet.to_python(nrows=_TITLE_ROWS)
                for cell in row
            )
        ] or filled
        if len(filled) > 1:
            names = ", ".join(worksheet.name for worksheet in filled)
            raise AdvattackError(f"{path} has several sheets. Set dataset.sheet to one of: {names}.")
        check_size(filled[0].height, filled[0].width, path.name)
        columns = zip(*filled[0].to_python(preserve_errors=True), strict=True)
        cells = pa.table({str(i): [_format_cell(cell, mark) for cell in c] for i, c in enumerate(columns)})
    return type_columns(_extract_columns(cells, path), mark, None, missing, declared)


def _format_cell(cell: object, mark: str) -> str:
    if isinstance(cell, CellError):
        return cell.value
    return repr(cell).removesuffix(".0").replace(".", mark) if isinstance(cell, float) else str(cell)


def _check_file_size(path: Path, size: int, limit: int) -> None:
    if size > limit:
        raise AdvattackError(f"{path} is over the limit of {limit >> 20:,} MiB. Keep a part of it.")


def _transcode_file(path: Path, encoding: str, decoded_path: Path) -> None:
    """Copy `path` as UTF-8 with one kind of line end, which is all that DuckDB reads."""
    with io.TextIOWrapper(pa.input_stream(path), encoding) as source, decoded_path.open("wb") as target:
        try:
            while text := source.read(2**20):
                target.write(text.encode())
                _check_file_size(path, target.tell(), MAX_CSV_BYTES)  # it may be compressed
        except UnicodeError:
            raise AdvattackError(
                f"{path} is not {encoding} text. Set dataset.encoding to the codec that it was saved with: "
                "cp1252 for Excel's CSV in western languages, utf-16 for its Unicode Text, or any of Python's."
            ) from None


def _extract_columns(cells: pa.Table, path: Path) -> dict[str, pa.ChunkedArray]:
    """Trimmed cells under their names, without title rows, blank rows and blank columns."""
    top = [list(row.values()) for row in cells.slice(0, _TITLE_ROWS).to_pylist()]
    filled = [sum(bool(cell and cell.strip()) for cell in row) for row in top]
    header = next((i for i, count in enumerate(filled) if count > max(1, max(filled) / 2)), 0)
    names = [cell.strip() for cell in top[header] if cell is not None]
    if all(name.replace(".", "", 1).isdecimal() for name in names if name):
        raise AdvattackError(f"{path} has no column names. Add a header row.")
    body, columns = cells.slice(header + 1), {}
    occupied = ragged = pa.chunked_array([np.zeros(len(body), bool)])
    for number, raw in enumerate(body.columns):
        text = pc.utf8_trim_whitespace(raw)
        present = pc.fill_null(pc.not_equal(text, ""), False)
        occupied = pc.or_(occupied, present)
        if number >= len(names):
            ragged = pc.or_(ragged, present)
        elif names[number] or pc.any(present).as_py():
            name = names[number] or f"unnamed_{number + 1}"
            if name in columns:
                raise AdvattackError(
                    f"The header of {path} has {name!r} twice. Give each column its own name."
                )
            ragged = pc.or_(ragged, raw.is_null())
            clean = text.equals(raw) and pc.all(present).as_py()
            columns[name] = raw if clean else pc.if_else(present, text, None)
    if (row := pc.index(pc.and_(ragged, occupied), True).as_py()) >= 0:
        raise AdvattackError(
            f"Data row {row + 1:,} of {path}, which starts with {body[0][row].as_py()!r:.40}, does not have the "
            f"header's {len(names)} cells. Correct or remove it, quote cells that hold the separator, "
            "or set dataset.separator."
        )
    if pc.all(occupied).as_py() is False:
        for name in columns:
            columns[name] = columns[name].filter(occupied)
    return columns
