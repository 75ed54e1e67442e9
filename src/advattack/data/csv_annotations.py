"""Image labels from a table: a CSV file, a Hugging Face metadata file or a DataFrame."""

import ast
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from advattack.errors import AdvattackError, suggest_name, wrap_errors

if TYPE_CHECKING:
    import pandas as pd

FILE_COLUMNS = (  # in order of precedence
    *("file_name", "file", "filename", "file_path", "filepath", "path", "image_path", "img_path"),
    *("image", "image_file", "image_name", "img", "image_id", "id"),
)
LABEL_COLUMNS = ("label", "labels", "class", "classes", "class_name", "category", "target")
CAPTION_COLUMNS = ("text", "caption", "prompt")
TRUE_FLAGS, FALSE_FLAGS = ("1", "true", "yes"), ("0", "-1", "false", "no", "")
DELIMITERS = ",;\t|"
MAX_BYTES = 512 * 2**20
MAX_TITLE_ROWS = 50
MAX_LABELS_PER_IMAGE = 100
# Class names contain spaces, so a space separates only class indices and WordNet ids.
_SPACE_SEPARATED_IDS = re.compile(r"n?\d+(\s+n?\d+)+")


class MissingColumnError(AdvattackError):
    """The table has no recognisable file column or label column."""


@dataclass(frozen=True)
class LabelRow:
    """One parsed row of a label table."""

    file: str
    labels: tuple[str, ...]  # empty if the image is unlabelled
    split: str  # empty without a `split` column


@dataclass(frozen=True)
class LabelTable:
    """Trimmed text cells under their column names."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]

    def has_only_captions(self) -> bool:
        """Return whether the table has no column other than file names and captions."""
        return all(_normalize_name(name) in FILE_COLUMNS + CAPTION_COLUMNS for name in self.header)

    def parse_rows(
        self, label_column: str | None, class_names: Sequence[str], infer_label_column: bool
    ) -> list[LabelRow]:
        """Return each row's file and labels.

        Args:
            label_column: The value of `dataset.label`, or None for one of `LABEL_COLUMNS`.
            class_names: Cells equal to one of these are not split into several labels.
            infer_label_column: Whether the only other column holds the labels, whatever its name.

        Raises:
            MissingColumnError: The file column or the label column is absent or ambiguous.
        """
        label_index = self.find_label_column(label_column, infer_label_column)
        unsplit_cells = set(class_names)

        def parse_labels(cells: Sequence[str]) -> tuple[str, ...]:
            cell = cells[label_index]
            return (cell,) if cell in unsplit_cells else _split_labels(cell)

        return self.map_rows(parse_labels)

    def map_rows(self, parse_labels: Callable[[Sequence[str]], tuple[str, ...]]) -> list[LabelRow]:
        """Return each row's file, with the labels that `parse_labels` reads from its cells."""
        file_index, split_index = self._find_file_column(), next(iter(self._find_columns(["split"])), None)
        parsed_rows = []
        for cells in self.rows:
            if not (file := cells[file_index]):
                raise AdvattackError(f"{self.title} has a row with no file name: {list(cells)!s:.80}.")
            with wrap_errors(f"Cannot read the labels of {file} in {self.title}"):
                labels = parse_labels(cells)
            parsed_rows.append(LabelRow(file, labels, "" if split_index is None else cells[split_index]))
        return parsed_rows

    def find_flag_columns(self) -> list[int]:
        """Return the columns of a table that has a column of flags for each label, or else an empty list."""
        if self._find_columns(LABEL_COLUMNS):
            return []
        other_indices = self._find_columns([*FILE_COLUMNS, "split"])
        indices = []
        for index, name in enumerate(self.header):
            cells = {cells[index].casefold().removesuffix(".0") for cells in self.rows}
            if name and index not in other_indices and cells <= {*TRUE_FLAGS, *FALSE_FLAGS} and any(cells):
                if {"0", "-1"} <= cells:
                    raise AdvattackError(
                        f"The column {name!r} of {self.title} has both 0 and -1. Write 1 for a label that is "
                        "present and 0 for one that is absent, and remove the uncertain rows."
                    )
                indices.append(index)
        return indices if len(indices) > 1 else []

    def _find_file_column(self) -> int:
        if not (indices := self._find_columns(FILE_COLUMNS)):
            raise _make_file_column_error(self.title)
        return indices[0]

    def _find_columns(self, names: Iterable[str]) -> list[int]:
        header = [_normalize_name(name) for name in self.header]
        return [index for name in names for index, column in enumerate(header) if column == name]

    def find_label_column(self, requested: str | None, infer: bool) -> int:
        """Return the index of the label column. The arguments are as in `parse_rows`."""
        file_index = self._find_file_column()
        other_indices = [index for index, name in enumerate(self.header) if name and index != file_index]
        if requested is not None:
            candidates = self._find_columns([_normalize_name(requested)])
            if not candidates:
                hint = suggest_name(requested, self.header)
                raise AdvattackError(f"{self.title} has no column {requested!r} (dataset.label). {hint}")
        else:
            candidates = self._find_columns(LABEL_COLUMNS) or (other_indices if infer else [])
        if len(candidates) != 1:
            names = ", ".join(self.header[index] for index in candidates or other_indices)
            fix = f"Set dataset.label to one of: {names:.300}." if names else "Add a column named label."
            raise MissingColumnError(f"Cannot tell which column of {self.title} holds the labels. {fix}")
        return candidates[0]


def read_annotation_text(path: Path) -> str:
    """Return the text of the file that `dataset.annotations` names."""
    if path.is_dir():
        raise AdvattackError(
            f"dataset.annotations={path} is a directory. Set task=segmentation for masks, or task=detection for boxes."
        )
    if not path.is_file():
        raise AdvattackError(f"There is no file {path}. Check dataset.annotations.")
    if path.stat().st_size > MAX_BYTES:
        raise AdvattackError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB. Use a subset of its rows.")
    with wrap_errors(f"Cannot read {path}", "Save it as CSV in UTF-8."):
        return path.read_text("utf-8-sig")


def read_label_file(path: Path) -> LabelTable:
    """Read a delimited text file, or Hugging Face's JSON Lines metadata."""
    text = read_annotation_text(path)
    with wrap_errors(f"Cannot read {path}", "Save it as CSV in UTF-8, with paired double quotes."):
        if path.suffix.lower() != ".jsonl":
            return _parse_csv(text, str(path))
        import pandas as pd

        records = [json.loads(line) for line in text.split("\n") if line.strip()]
        return convert_frame(pd.DataFrame(records), str(path))


def convert_frame(frame: "pd.DataFrame", title: str) -> LabelTable:
    """Convert a DataFrame, whose cells may be lists of labels and whose named index counts as a column."""
    frame = frame.reset_index(drop=not any(frame.index.names))
    cells = frame.astype(object).where(frame.notna(), "").to_numpy()
    rows = [[_format_cell(cell) for cell in row] for row in cells]
    return LabelTable(title, [str(name) for name in frame.columns], [row for row in rows if any(row)])


def _format_cell(cell: object) -> str:
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    if isinstance(value, list | tuple | set):
        labels = [_format_cell(label) for label in value]
        return repr(sorted(labels) if isinstance(value, set) else labels)
    return str(value).strip()


def _parse_csv(text: str, title: str) -> LabelTable:
    header_index, delimiter = _find_header(text, title)
    lines = io.StringIO(text).readlines()[header_index:]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header, rows = [name.strip() for name in next(reader)], []
    column_count = max(index for index, name in enumerate(header) if name) + 1
    for raw_cells in reader:
        cells = [cell.strip() for cell in raw_cells]
        if any(cells[column_count:]):
            raise AdvattackError(
                f"Line {header_index + reader.line_num} of {title} has more cells than the header's "
                f"{column_count}. Quote a cell that contains {delimiter!r}."
            )
        if any(cells):
            rows.append(cells + [""] * (column_count - len(cells)))
    return LabelTable(title, header[:column_count], rows)


def _find_header(text: str, title: str) -> tuple[int, str]:
    """Return the header's line index and delimiter. Data rows are ambiguous: labels contain delimiters too."""
    for line_index, line in enumerate(text.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS]):
        for delimiter in DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if sum(map(bool, names)) > 1 and any(_normalize_name(name) in FILE_COLUMNS for name in names):
                return line_index, delimiter
    raise _make_file_column_error(title)


def _make_file_column_error(title: str) -> MissingColumnError:
    return MissingColumnError(
        f"{title} has no column of file names beside its labels. Give it a header such as `file,label`. "
        f"The file column may be named {', '.join(FILE_COLUMNS)}."
    )


def _normalize_name(column_name: str) -> str:
    return "_".join(column_name.casefold().replace("-", " ").split())


def _split_labels(cell: str) -> tuple[str, ...]:
    if cell.startswith("[") and cell.endswith("]"):
        inner = cell[1:-1].strip()
        if not inner.startswith(("'", '"')):
            return _split_labels(inner)
        fields = [str(label) for label in ast.literal_eval(cell)]
    elif _SPACE_SEPARATED_IDS.fullmatch(cell):
        fields = cell.split()
    else:
        fields = re.split(r"[;|]" if re.search(r"[;|]", cell) else ",", cell)
    # pandas writes the integers of a column with an empty cell as 3.0.
    labels = [re.sub(r"^(\d+)\.0+$", r"\1", " ".join(field.split())) for field in fields]
    return tuple(label for label in labels if label)
