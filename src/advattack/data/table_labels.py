"""A table's classes, the attacked class and the target class."""

import difflib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError

MAX_CLASSES = 100
_POSITIVE_NAMES = ("1", "true", "yes", "y", "t", "fraud", "fraudulent", "positive")


@dataclass(frozen=True)
class Labels:
    """The label column, encoded as class indices."""

    column: str
    classes: tuple[object, ...]  # sorted, but two are (negative, positive), with None for one that no row has
    codes: np.ndarray  # each row's position in `classes`
    positive: int | None = None  # the class whose rows are attacked; None for all of three or more
    target: int | None = None  # of three or more, the only incorrect class that counts
    notes: tuple[str, ...] = ()


def find_class(name: object, classes: Sequence[object]) -> int | None:
    """Return the index of the class that `name` matches, exactly or by `normalize_text`, or None."""
    for is_match in (
        lambda value: value == name,
        lambda value: normalize_text(value) == normalize_text(name),
    ):
        if matches := [index for index, value in enumerate(classes) if value is not None and is_match(value)]:
            return matches[0]
    return None


def format_classes(classes: Sequence[object]) -> str:
    """Return the first ten values, for a message."""
    return ", ".join(f"{value!r:.40}" for value in classes[:10]) + (", ..." if len(classes) > 10 else "")


def read_labels(cells: pd.Series, positive: object, target: object, known: Sequence[object] = ()) -> Labels:
    """Encode a label column.

    Args:
        cells: The column, with its name.
        positive: dataset.positive, or None to infer it.
        target: The class of a targeted attack, or None.
        known: A fitted model's classes. If they include all of the table's, the others are added.
    """
    column = str(cells.name)
    if cells.isna().any():
        raise AdvattackError(
            f"The label {column} is empty in {cells.isna().sum():,} rows, first in data row "
            f"{cells.isna().argmax() + 1:,}. Fill them in or remove those rows."
        )
    spellings = cells.value_counts().loc[lambda counts: counts > 0].index.tolist()  # most frequent first
    canonical = _merge_spellings(spellings)
    classes = list(dict.fromkeys(canonical.values()))
    if len(classes) > MAX_CLASSES:
        raise AdvattackError(
            f"The label {column} has {len(classes):,} values ({format_classes(classes)}), and may have {MAX_CLASSES}. "
            "Check dataset.label."
        )
    if all(find_class(value, known) is not None for value in classes):
        classes += [value for value in known if find_class(value, classes) is None]
    classes.sort(key=lambda value: (isinstance(value, str), value))
    indices = np.array([classes.index(canonical[value]) for value in spellings])
    codes = indices[pd.Index(spellings, dtype=object).get_indexer(cells.astype(object))]
    merged = [f"{value!r} as {spelling!r}" for value, spelling in canonical.items() if value != spelling]
    notes = (f"The label {column} is read with {', '.join(merged[:10])}.",) if merged else ()

    if isinstance(target, int) and all(isinstance(value, str) for value in classes):
        target = classes[target] if 0 <= target < len(classes) else target
    positive_index, target_index = (
        None if name is None else _require_class(name, classes, setting, column)
        for name, setting in ((positive, "dataset.positive"), (target, "target"))
    )
    if target_index is not None and target_index == positive_index:
        raise AdvattackError(
            f"target and dataset.positive are both {classes[target_index]!r}. The positive class is that of the rows "
            "attacked, and the target is the class that they should be misclassified as."
        )
    if len(classes) > 2:
        return Labels(column, tuple(classes), codes, positive_index, target_index, notes)
    if positive_index is None:
        positive_index = (
            _infer_positive_class(classes, np.bincount(codes, minlength=2))
            if target_index is None
            else 1 - target_index
        )
    pair = [*classes, None]
    return Labels(
        column,
        (pair[1 - positive_index], pair[positive_index]),
        (codes == positive_index).astype(int),
        1,
        None,
        notes,
    )


def normalize_text(value: object) -> str:
    """Return `value` as text without differences of case, Unicode form or a trailing period."""
    return re.sub(r"(?<=\w)\.$", "", unicodedata.normalize("NFKC", str(value)).strip().casefold())


def suggest_value(value: object, known_values: Sequence[object]) -> str:
    """Return a sentence that offers the closest of `known_values` to `value`, or lists the first ones."""
    value_by_spelling = {normalize_text(known): known for known in known_values}
    if isinstance(value, str) and (
        close := difflib.get_close_matches(normalize_text(value), value_by_spelling, n=1)
    ):
        return f"Did you mean {value_by_spelling[close[0]]!r}?"
    return f"It has {format_classes(known_values)}."


def _merge_spellings(spellings: list[object]) -> dict[object, object]:
    """Yes, yes and YES are one class, under its first spelling. In an alphabet, a and A are two."""
    first = {normalize_text(value): value for value in reversed(spellings)}
    letters = len(first) != 2 and all(len(name) == 1 for name in first)
    return {value: value if letters else first[normalize_text(value)] for value in spellings}


def _require_class(name: object, classes: list[object], setting: str, column: str) -> int:
    if (index := find_class(name, classes)) is None:
        raise AdvattackError(f"{setting} is {name!r}, but {column} has only {format_classes(classes)}.")
    return index


def _infer_positive_class(classes: list[object], counts: np.ndarray) -> int:
    """Choose among one or two classes. With one, index 1 is the class that no row has."""
    if set(classes) <= {0, 1} or set(classes) <= {-1, 1}:
        return classes.index(1) if 1 in classes else 1
    for index, value in enumerate(classes):
        if isinstance(value, str) and normalize_text(value) in _POSITIVE_NAMES:
            return index
    if counts[0] == counts[1]:
        raise AdvattackError(
            f"Set dataset.positive to the class that the models should detect: {format_classes(classes)}."
        )
    return int(counts.argmin())
