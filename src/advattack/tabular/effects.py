"""A surrogate model of each move's effect on a row's loss, fitted to the queries of all rows."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import lsqr

from advattack.tabular.moves import NONE, RowEditor

# In units of an unchanged row's loss.
SHARED_STD = 0.4  # prior of a value that no row has queried
ROW_STD = 0.15  # prior of a row's deviation from the shared effect of a band
NOISE_STD = 0.1  # of the residual of the additive model
RIDGE = 0.5
_FITTED_QUERIES = 8000  # the most recent, so that the shared effects adapt to the remaining rows


class EffectModel:
    """An additive model: a move's effect is the new value's minus the old value's, plus a per-row term."""

    def __init__(self, editor: RowEditor, width: int) -> None:
        self.editor, moves = editor, editor.moves
        self._band, self._value_band = np.append(moves.band, NONE), moves.value_band
        value_count, band_count = len(moves.value_band), moves.value_band[-1] + 1
        # A value's effect is its weight plus its band's. The last entry of each array is for NONE.
        identities = [
            sparse.eye_array(value_count),
            sparse.eye_array(band_count, format="csr")[moves.value_band],
        ]
        self._basis = sparse.hstack(identities, format="csr")
        self._value_effects, self._query_counts = np.zeros((2, value_count + 1), np.float32)
        self._row_effects = np.zeros((editor.count, moves.band[-1] + 2), np.float32)
        self._variance = np.full_like(self._row_effects, ROW_STD**2)
        self._variance[:, NONE] = 0
        self._history = np.empty((0, 2 * width), int)  # new and old value indices of each query
        self._loss_deltas = np.empty(0)
        self._count = self._fitted = 0

    def predict_effects(self, rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return the expected loss difference of each move in `candidates`. The arguments are broadcast."""
        new = self.editor.new_value_index[rows, candidates]
        old = self.editor.old_value_index[rows, self.editor.moves.group_index[candidates]]
        shared_effects: np.ndarray = self._value_effects[new] - self._value_effects[old]
        row_effects: np.ndarray = self._row_effects[rows, self._band[candidates]]
        return shared_effects + row_effects

    def sample_effects(self, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return a Thompson sample (rows, moves), so that uncertain moves are explored. Forbidden: inf."""
        moves, query_counts = np.arange(len(self.editor.moves)), self._query_counts[:-1]
        band_counts = np.bincount(self._value_band, query_counts)[self._value_band]
        relative_variance = 0.5 / (1 + query_counts) + 0.5 / (1 + band_counts)
        shared_std = SHARED_STD * np.sqrt(relative_variance, dtype=np.float32)
        row_noise = np.sqrt(self._variance[rows]) * rng.standard_normal(
            self._row_effects[rows].shape, np.float32
        )
        effects = self.predict_effects(rows[:, None], moves) + row_noise[:, self._band[:-1]]
        value_indices = self.editor.new_value_index[rows, :-1]
        effects += shared_std[value_indices] * rng.standard_normal(effects.shape, np.float32)
        is_allowed = self.editor.allowed[rows, :-1]
        return np.where(is_allowed, effects, np.inf)

    def tell(self, rows: np.ndarray, candidates: np.ndarray, loss_delta: np.ndarray) -> None:
        """Update the model with query results.

        Args:
            rows: Row indices, shape (N,).
            candidates: Moves, shape (N, candidates, width).
            loss_delta: Loss minus the unmodified row's, shape (N, candidates). Infinite if not queried.
        """
        is_queried = np.isfinite(loss_delta)
        row_indices, queried = rows[np.nonzero(is_queried)[0], None], candidates[is_queried]
        new = self.editor.new_value_index[row_indices, queried]
        np.add.at(self._query_counts, new, 1)
        old = self.editor.old_value_index[row_indices, self.editor.moves.group_index[queried]]
        padding = np.full((len(queried), self._history.shape[1] // 2 - queried.shape[1]), NONE)
        self._history = np.vstack([self._history, np.hstack([new, padding, old, padding])])[-_FITTED_QUERIES:]
        self._loss_deltas = np.append(self._loss_deltas, loss_delta[is_queried])[-_FITTED_QUERIES:]
        self._count += len(queried)
        if self._count > 1.2 * self._fitted:
            self._fit_shared_effects()
        for candidate in range(candidates.shape[1]):  # a Kalman filter for each row, without covariances
            mask = is_queried[:, candidate]
            row_indices, queried = rows[mask, None], candidates[mask, candidate]
            index = row_indices, self._band[queried]
            variance = self._variance[index]
            gain = variance / (variance.sum(axis=1, keepdims=True) + NOISE_STD**2)
            self._row_effects[index] += (
                gain
                * (loss_delta[mask, candidate] - self.predict_effects(row_indices, queried).sum(axis=1))[
                    :, None
                ]
            )
            self._variance[index] = variance * (1 - gain)

    def _fit_shared_effects(self) -> None:
        value_indices, loss_delta = self._history, self._loss_deltas
        signs = np.where(value_indices == NONE, 0.0, np.repeat([1, -1], value_indices.shape[1] // 2))
        starts = np.arange(0, value_indices.size + 1, value_indices.shape[1])
        design = sparse.csr_array(
            (signs.ravel(), value_indices.clip(0).ravel(), starts),
            (len(value_indices), len(self._value_effects) - 1),
        )
        self._value_effects[:-1] = (
            self._basis @ lsqr(design @ self._basis, loss_delta, damp=RIDGE, iter_lim=30)[0]
        )
        self._fitted = self._count
