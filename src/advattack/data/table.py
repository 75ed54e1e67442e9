"""A loaded table: its features, labels and declared constraints."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from advattack.data.table_labels import Labels, read_labels
from advattack.data.tables import ColumnRule, TableDataset
from advattack.errors import AdvattackError, suggest_name, wrap_errors


@dataclass(frozen=True)
class Table:
    name: str
    sha256: str
    features: pd.DataFrame  # the index is the position in the file
    labels: Labels
    columns: dict[str, ColumnRule] = field(default_factory=dict)
    rules: tuple[str, ...] = ()
    mutable: tuple[str, ...] | None = None
    negatives_where: dict[str, object] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def select_rows(self, rows: np.ndarray, note: str) -> "Table":
        """Return the table restricted to the boolean mask `rows`, with `note` appended."""
        labels = replace(self.labels, codes=self.labels.codes[rows])
        return replace(self, features=self.features[rows], labels=labels, notes=(*self.notes, note))


def load_table(dataset: TableDataset, target: object = None, known_classes: Sequence[object] = ()) -> Table:
    """Read the rows of `dataset`, and resolve the column names in its settings.

    Args:
        dataset: The table's settings.
        target: The class of a targeted attack, or None.
        known_classes: A fitted model's classes, of which the rows may contain only some.
    """
    if dataset.uses_fallback_data():
        return _load_fallback_table(dataset.kind)
    name, digest, frame = dataset.read_frame()
    frame = _normalize_frame(frame, name)
    if dataset.label is None:
        raise AdvattackError(f"Set dataset.label to the column of {name} that the models predict.")
    label = find_column(dataset.label, frame, "dataset.label")
    labels = read_labels(frame[label], dataset.positive, target, known_classes)
    features = frame.drop(columns=label)
    mutable = [find_column(column, features, "dataset.mutable") for column in dataset.mutable or ()]
    where = dataset.negatives_where.items()
    return Table(
        name,
        digest or _hash_frame(frame),
        features,
        labels,
        {find_column(column, features, "dataset.columns"): rule for column, rule in dataset.columns.items()},
        dataset.rules or (),
        tuple(dict.fromkeys(mutable)) or None,
        {find_column(key, features, "dataset.negatives_where"): value for key, value in where},
        labels.notes,
    )


def _load_fallback_table(kind: str) -> Table:
    from sklearn.datasets import load_diabetes

    features, progression = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    note = (
        f"dataset={kind} has no file, so scikit-learn's diabetes table stands in, labelled by whether the "
        "disease progressed more than the median. Set dataset.path to use your own."
    )
    labels = Labels("progression", ("low", "high"), (progression > progression.median()).to_numpy(int), 1)
    return Table("scikit-learn's diabetes table", _hash_frame(features), features, labels, notes=(note,))


def _normalize_frame(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Return a shallow copy with string column names and a RangeIndex."""
    frame = frame.copy(deep=False)
    frame.columns = pd.Index([str(column) for column in frame.columns])
    frame.index = pd.RangeIndex(len(frame))
    if frame.columns.has_duplicates:
        raise AdvattackError(f"{name} has two columns named {frame.columns[frame.columns.duplicated()][0]}.")
    if not len(frame) or frame.shape[1] < 2:
        raise AdvattackError(f"{name} is empty. It needs rows, a label column and at least one other column.")
    return frame


def find_column(name: str, frame: pd.DataFrame, setting: str) -> str:
    """Return the column that `name` matches, ignoring case and padding. Errors name `setting`."""
    matches = (
        [name] if name in frame else [c for c in frame.columns if c.strip().lower() == name.strip().lower()]
    )
    if len(matches) != 1:
        hint = suggest_name(name, frame.columns)[:500]
        raise AdvattackError(f"{setting} names {name}, and the table has no such column to use. {hint}")
    return matches[0]


def _hash_frame(frame: pd.DataFrame) -> str:
    with wrap_errors("Cannot read the table's cells", "Each must be one number or one text."):
        rows = pd.util.hash_pandas_object(frame, index=False).to_numpy()
    return hashlib.sha256(repr(list(frame.columns)).encode() + rows.tobytes()).hexdigest()
