"""The tabular options of `dataset=`: the source of the rows, and their declared constraints."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import find_local_path, get_cache_directory, hash_file, require_file
from advattack.settings import UserPath, as_list, settings

if TYPE_CHECKING:
    import pandas as pd

Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
Values = Annotated[tuple[Any, ...], BeforeValidator(as_list), Field(min_length=1)]


def _check_codec(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("give one of Python's text codecs, such as cp1252, utf-16 or shift_jis") from None
    return name


def _parse_max_change(value: object) -> float | str:
    text = str(value).strip()
    try:
        if 0 <= (magnitude := float(text.removesuffix("%"))) < math.inf:
            return f"{magnitude:g}%" if text.endswith("%") else magnitude
    except ValueError:
        pass
    raise ValueError("give a number such as 500, or a percentage of the cell such as 10%")


@settings
class ColumnRule:
    """Overrides the inferred domain of one column, and limits how an attacker may change it."""

    added: ClassVar[tuple[str, ...]] = ("direction", "max_change", "tied")

    type: Literal["category", "integer", "number", "ignore"] | None = None
    min: float | None = None
    max: float | None = None
    values: Values | None = None
    direction: Literal["up", "down"] | None = None
    max_change: Annotated[float | str, BeforeValidator(_parse_max_change)] | None = None
    tied: bool | None = None  # false excludes it from inferred column dependencies


@settings
class TableDataset:
    """The settings that all tabular datasets share."""

    kind: ClassVar[str]
    download_hint: ClassVar[str]
    added: ClassVar[tuple[str, ...]] = ("rules", "model_classes", "sheet", "separator")

    path: UserPath | None = None
    label: str | None = None
    positive: Any = None  # the label's value for fraud, or whatever the models should detect
    mutable: Annotated[Names, Field(min_length=1)] | None = None
    columns: dict[str, ColumnRule] = field(default_factory=dict)
    rules: Annotated[Names, Field(max_length=1000)] | None = None  # comparisons between columns
    model_classes: Values | None = None  # the label's values, in the order of a custom model's outputs
    per_class: Annotated[int, Field(ge=10)] = 10_000
    negatives_where: dict[str, Any] = field(default_factory=dict)
    decimal: Literal["point", "comma"] | None = None
    encoding: Annotated[str, AfterValidator(_check_codec)] = "utf-8"
    separator: Literal["comma", "semicolon", "tab", "pipe", "space"] | None = None
    sheet: str | None = None
    missing: Names = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "?")
    stand_in: bool = False  # if no file is available, use one that scikit-learn bundles

    def is_in_memory(self) -> bool:
        return False

    def uses_fallback_data(self) -> bool:
        return self.stand_in and not self.is_in_memory() and not self._find_files()

    def read_file(self, path: Path) -> pd.DataFrame:
        """Read a Parquet, Excel or CSV file with this dataset's parsing settings."""
        from advattack.data import table_files

        if path.suffix.lower() in table_files.PARQUET:
            return table_files.read_parquet(path)
        decimal = {"point": ".", "comma": ",", None: None}[self.decimal]
        declared = {name: rule.type for name, rule in self.columns.items() if rule.type}
        if path.suffix.lower() in table_files.EXCEL:
            return table_files.read_excel(path, self.sheet, self.label, decimal, self.missing, declared)
        return table_files.read_csv(
            path, self.encoding, decimal, self.missing, declared, separator=self.separator, label=self.label
        )

    def _find_files(self) -> list[Path]:
        return [self.path] if self.path else []

    def read_frame(self) -> tuple[str, str | None, pd.DataFrame]:
        """Return the table's name, its file's hash (None unless there is exactly one file) and its rows."""
        import pandas as pd

        files = [require_file(path, "dataset.path") for path in self._find_files()]
        if not files:
            raise AdvattackError(f"dataset={self.kind} has no file. {self.download_hint}")
        name = " and ".join(path.name for path in files)
        if len(files) == 1:
            return name, hash_file(files[0]), self.read_file(files[0])
        return name, None, pd.concat([self.read_file(path) for path in files])


@settings
class CustomTable(TableDataset):
    """A user's file or DataFrame."""

    kind = "table"
    download_hint = "Set dataset.path to a CSV, Excel or Parquet file, and dataset.label to its label column."

    frame: Any = None  # a DataFrame, from Python

    def is_in_memory(self) -> bool:
        return self.frame is not None

    def read_frame(self) -> tuple[str, str | None, pd.DataFrame]:
        import pandas as pd

        from advattack.data.table_files import check_size

        if self.frame is None:
            return super().read_frame()
        if self.path or not isinstance(self.frame, pd.DataFrame):
            raise AdvattackError("Give dataset either a pandas DataFrame, from Python, or a path.")
        check_size(len(self.frame), len(self.frame.columns), "The DataFrame")
        return "the DataFrame", None, self.frame


@settings
class Baf(TableDataset):
    """Bank Account Fraud (Jesus et al., NeurIPS 2022). Its licence forbids shipping it."""

    kind = "baf"
    download_hint = (
        "Its licence forbids shipping it: download Base.csv from Kaggle's 'Bank Account Fraud Dataset Suite "
        "(NeurIPS 2022)', and set dataset.path or put it in $ADVATTACK_DATA/baf/."
    )

    def _find_files(self) -> list[Path]:
        names = ("Base.csv", "baf_balanced_26col.parquet", "baf_32col_months0to5.parquet")
        return super()._find_files() or _find_local_files(f"baf/{name}" for name in names)[:1]


@settings
class Adult(TableDataset):
    """UCI Adult (Becker and Kohavi, 1996), both of its splits: from ADVATTACK_DATA, else from OpenML."""

    kind = "adult"

    def _find_files(self) -> list[Path]:
        return super()._find_files() or _find_local_files(
            f"adult/adult_{split}.parquet" for split in ("train", "test")
        )

    def read_frame(self) -> tuple[str, str | None, pd.DataFrame]:
        if self._find_files():
            name, digest, frame = super().read_frame()
        else:
            from sklearn.datasets import fetch_openml

            name, digest = "Adult from OpenML", None
            with wrap_errors("Cannot download Adult", "Without a network, set dataset.path to a copy."):
                frame = fetch_openml(
                    data_id=1590, as_frame=True, data_home=str(get_cache_directory("data"))
                ).frame
        # Copies spell the columns in several ways, and the preset names them.
        names = {column: column.replace("-", "_").replace(".", "_") for column in frame}
        names |= {"educational-num": "education_num"} | ({} if self.label in frame else {"class": "income"})
        return name, digest, frame.rename(columns=names)


def _find_local_files(names: Iterable[str]) -> list[Path]:
    return [path for name in names if (path := find_local_path("ADVATTACK_DATA", name))]
