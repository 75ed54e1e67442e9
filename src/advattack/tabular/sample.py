"""The rows that one seed samples from the table, and their train/test split."""

from dataclasses import dataclass
from typing import cast

import numpy as np
import pandas as pd

from advattack.data.table import Table
from advattack.data.table_labels import suggest_value
from advattack.errors import AdvattackError
from advattack.settings import as_list

TEST_FRACTION = 0.2
MIN_PER_CLASS = 10


@dataclass(frozen=True)
class Sample:
    """Sampled rows with their labels and split."""

    rows: pd.DataFrame  # in random order; the index is the position in the table
    labels: np.ndarray  # (rows,): indices into the table's classes
    in_test: np.ndarray  # bool (rows,); the others train the models
    refit: tuple[pd.DataFrame, np.ndarray] | None = None  # rows and labels that train them instead

    @property
    def training(self) -> tuple[pd.DataFrame, np.ndarray]:
        """The rows and labels that the models are fitted to."""
        return self.refit or (self.rows[~self.in_test], self.labels[~self.in_test])


def draw_split_sample(table: Table, per_class: int, rng: np.random.Generator) -> Sample:
    """Sample up to `per_class` rows of each class, split 80/20 within each.

    Two classes are balanced to the same row count.

    Raises:
        AdvattackError: A class has fewer than `MIN_PER_CLASS` rows.
    """
    labels, pools = table.labels, _get_class_indices(table)
    rarest = int(np.argmin([len(pool) for pool in pools]))
    if (min_count := len(pools[rarest])) < MIN_PER_CLASS:
        if None in labels.classes:
            only = next(value for value in labels.classes if value is not None)
            raise AdvattackError(
                f"The label {labels.column} has one class only, {only!r}. Training needs two."
            )
        raise AdvattackError(
            f"Only {min_count} rows have {labels.column} = {labels.classes[rarest]!r}. Training needs "
            f"{MIN_PER_CLASS} of each class: correct or remove those rows, or check dataset.label."
        )
    counts = [min(per_class, min_count if len(pools) == 2 else len(pool)) for pool in pools]
    indices = [rng.choice(pool, count, replace=False) for pool, count in zip(pools, counts, strict=True)]
    in_test = [np.arange(count) < round(count * TEST_FRACTION) for count in counts]
    return _build_shuffled_sample(table, np.concatenate(indices), np.concatenate(in_test), rng)


def draw_unsplit_sample(table: Table, per_class: int, rng: np.random.Generator) -> Sample:
    """Sample up to `per_class` test rows of each class, for models that are already fitted."""
    labels = table.labels
    if len(labels.classes) == 2 and not labels.codes.any():
        raise AdvattackError(
            f"The label {labels.column} has one class only, {labels.classes[0]!r}. If that is the class "
            "that the models should detect, set dataset.positive to it."
        )
    class_samples = [rng.permutation(pool)[:per_class] for pool in _get_class_indices(table)]
    indices = np.concatenate(class_samples)
    return _build_shuffled_sample(table, indices, np.ones(len(indices), bool), rng)


def _get_class_indices(table: Table) -> list[np.ndarray]:
    """Return the row indices of each class, filtered by dataset.negatives_where."""
    labels = table.labels
    negative = labels.codes != labels.positive
    is_eligible = np.ones(len(negative), bool)
    for name, value in table.negatives_where.items():
        cells = table.features[name]
        for item in cast("list[object]", as_list(value)):
            if not cells.isin([item]).any():
                hint = suggest_value(item, cells.dropna().unique().tolist())
                raise AdvattackError(
                    f"No negative row has {name} = {item!r} (dataset.negatives_where). {hint}"
                )
        is_eligible &= cells.isin(as_list(value)).to_numpy(bool) | ~negative
        if not (is_eligible & negative).any():
            raise AdvattackError(f"No negative row has {name} = {value!r}. Check dataset.negatives_where.")
    return [np.flatnonzero(is_eligible & (labels.codes == code)) for code in range(len(labels.classes))]


def _build_shuffled_sample(
    table: Table, indices: np.ndarray, in_test: np.ndarray, rng: np.random.Generator
) -> Sample:
    order = rng.permutation(len(indices))
    shuffled = indices[order]
    return Sample(table.features.take(shuffled), table.labels.codes[shuffled], in_test[order])
