"""Generates synthetic rows from encoded boundary rows: CTGAN, SMOTE and two controls.

In every function, `discrete` lists the indices of the discrete columns.
"""

import warnings
from dataclasses import dataclass

import joblib
import numpy as np
import pandas as pd
from imblearn.over_sampling import SMOTE, SMOTENC
from sklearn.neighbors import NearestNeighbors

from advattack.errors import wrap_errors
from advattack.tabular.searches import NO_CTGAN, CtganSmote


@dataclass(frozen=True)
class EncodedRows:
    """Label-encoded rows and their class indices."""

    matrix: np.ndarray  # (rows, columns)
    labels: np.ndarray  # (rows,)

    def group_by_class(self, min_rows: int = 1) -> dict[int, np.ndarray]:
        """Return the rows of each class that has at least `min_rows`."""
        groups = {label: self.matrix[self.labels == label] for label in np.unique(self.labels).tolist()}
        return {label: rows for label, rows in groups.items() if len(rows) >= min_rows}


def sample_ctgan(
    source: EncodedRows, discrete: list[int], count: int, search: CtganSmote, seed: int
) -> EncodedRows:
    """Fit CTGAN, with the label as a discrete column, and sample `count` rows.

    It runs on one CPU thread, so that a seed is reproducible.
    """
    with wrap_errors("Cannot import ctgan", NO_CTGAN):
        import ctgan as library
    from advattack.hardware import limit_torch_threads

    rows = pd.DataFrame(np.column_stack([source.matrix, source.labels])).add_prefix("c")
    with (
        wrap_errors(
            f"CTGAN failed on {len(rows)} boundary rows", "search.ctgan=false runs the rest without it."
        ),
        limit_torch_threads(1),
        joblib.parallel_config(backend="sequential"),
        warnings.catch_warnings(action="ignore"),  # its mixture models warn of every small or constant column
    ):
        model = library.CTGAN(
            epochs=search.epochs,
            batch_size=search.batch_size,
            generator_dim=search.generator_dim,
            discriminator_dim=search.discriminator_dim,
            embedding_dim=search.embedding_dim,
            enable_gpu=False,
        )
        model.set_random_state(seed)
        model.fit(rows, discrete_columns=list(rows.columns[[*discrete, -1]]))
        synthetic = model.sample(count).to_numpy(float)
    return EncodedRows(synthetic[:, :-1], synthetic[:, -1].astype(int))


def sample_smote(
    source: EncodedRows, discrete: list[int], count: int, neighbors: int, seed: int
) -> EncodedRows:
    """Return `count` rows, divided equally among the classes with at least two rows."""
    groups = source.group_by_class(min_rows=2)
    quotas = _compute_quotas(groups, count)
    return _concatenate_classes(
        {c: _interpolate_rows(groups[c], discrete, quotas[c], neighbors, seed) for c in groups}
    )


def balance_classes(source: EncodedRows, discrete: list[int], neighbors: int, seed: int) -> EncodedRows:
    """Equalize the classes at the same total size: oversample with SMOTE, and truncate larger classes."""
    groups = source.group_by_class(min_rows=2)
    for label, quota in _compute_quotas(groups, len(source.labels)).items():
        added = _interpolate_rows(groups[label], discrete, quota - len(groups[label]), neighbors, seed)
        retained = groups[label][:quota]
        groups[label] = np.concatenate([retained, added])
    return _concatenate_classes(groups) if groups else source


def sample_marginals(source: EncodedRows, count: int, rng: np.random.Generator) -> EncodedRows:
    """Sample each cell from its column, independently of the label: label noise with correct marginals."""
    rows, columns = source.matrix.shape
    return _concatenate_classes(
        {
            label: source.matrix[rng.integers(rows, size=(quota, columns)), np.arange(columns)]
            for label, quota in _compute_quotas(source.group_by_class(), count).items()
        }
    )


def resample_rows(source: EncodedRows, count: int, rng: np.random.Generator) -> EncodedRows:
    """Sample rows with replacement, as a generator that only memorizes would."""
    groups = source.group_by_class()
    return _concatenate_classes(
        {label: rng.choice(groups[label], quota) for label, quota in _compute_quotas(groups, count).items()}
    )


def _interpolate_rows(
    rows: np.ndarray, discrete: list[int], count: int, neighbors: int, seed: int
) -> np.ndarray:
    if count <= 0:
        return rows[:0]
    neighbors = min(neighbors, len(rows) - 1)
    if len(discrete) == rows.shape[1]:
        return _cross_over_rows(rows, count, neighbors, np.random.default_rng(seed))
    options = {"sampling_strategy": {1: len(rows) + count}, "k_neighbors": neighbors, "random_state": seed}
    sampler = SMOTENC(discrete, **options) if discrete else SMOTE(**options)
    # SMOTE requires a second class, and never reads it.
    synthetic, _ = sampler.fit_resample(
        np.concatenate([rows, rows[:1]]), np.append(np.ones(len(rows), int), 0)
    )
    return np.asarray(synthetic[len(rows) + 1 :], float)


def _cross_over_rows(rows: np.ndarray, count: int, neighbors: int, rng: np.random.Generator) -> np.ndarray:
    """SMOTE for categorical rows: take a random fraction of each row's cells from a nearest neighbor.

    imbalanced-learn's SMOTEN is unusable here: its distance uses class frequencies, which are constant
    within one class.
    """
    nearest = NearestNeighbors(n_neighbors=neighbors, metric="hamming").fit(rows).kneighbors()[1]
    first = rng.integers(len(rows), size=count)
    second = nearest[first, rng.integers(neighbors, size=count)]
    is_swapped = rng.random((count, rows.shape[1])) < rng.random((count, 1))
    first_parents, second_parents = rows[first], rows[second]
    return np.where(is_swapped, second_parents, first_parents)


def _compute_quotas(groups: dict[int, np.ndarray], count: int) -> dict[int, int]:
    return {label: (count + index) // len(groups) for index, label in enumerate(groups)}


def _concatenate_classes(groups: dict[int, np.ndarray]) -> EncodedRows:
    labels = np.repeat(list(groups), [len(rows) for rows in groups.values()])
    return EncodedRows(np.concatenate(list(groups.values())), labels)
