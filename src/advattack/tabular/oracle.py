"""The search's access to the models: enforces the query budget and records each row's best candidate."""

import numpy as np

from advattack.tabular.criterion import TabularCriterion
from advattack.tabular.moves import NONE, RowEditor
from advattack.tabular.seed_context import ScoredRows
from advattack.tabular.victims import Victims

_MARGIN = 0.1  # in log-odds; the loss ignores misclassification beyond this margin
_HARD_LABEL_WEIGHT = 0.15  # a model that outputs only 0 or 1 gives no gradient, so it has less weight


class Oracle:
    """A query is one candidate scored by every model. None violates a rule, repeats or exceeds the budget."""

    def __init__(
        self,
        victims: Victims,
        criterion: TabularCriterion,
        editor: RowEditor,
        before: ScoredRows,
        budget: int,
        width: int,
    ) -> None:
        """`budget` is the query limit per row, and `width` the maximum number of moves in a candidate."""
        self.victims, self.criterion, self.editor = victims, criterion, editor
        self.budget, self.width = budget, width
        self.moves, self.count, self.labels = editor.moves, editor.count, before.labels
        margins = criterion.compute_margins(before.probabilities, before.labels)
        # Normalize each model by its mean margin, so that the scale of its outputs does not matter.
        is_hard_label = np.mean(before.probabilities.max(axis=2) == 1, axis=0) > 0.9
        weights = np.where(is_hard_label, _HARD_LABEL_WEIGHT, 1)
        self._weights = weights / weights.sum() / (margins + _MARGIN).mean(axis=0)
        self.initial_loss = self._compute_loss(margins)
        self.queries = np.zeros(self.count, int)
        self.is_adversarial = np.zeros(self.count, bool)
        self.best = np.full((self.count, width), NONE)
        self._best_rank = self.initial_loss.copy()
        keys = np.random.default_rng(0).integers(2**64, size=len(self.moves) + self.count, dtype=np.uint64)
        self._row_keys, self._move_keys = keys[: self.count], np.append(keys[self.count :], np.uint64(0))
        self._queried_keys = set(self._row_keys.tolist())

    def get_active_rows(self) -> np.ndarray:
        """Return the indices of the rows with remaining budget and no adversarial example yet."""
        return np.flatnonzero(~self.is_adversarial & (self.queries < self.budget))

    def get_adversarial_rows(self, modification_count: int) -> np.ndarray:
        """Return the rows with remaining budget whose best adversarial example has `modification_count` moves."""
        move_counts = (self.best != NONE).sum(axis=1)
        return np.flatnonzero(
            self.is_adversarial & (move_counts == modification_count) & (self.queries < self.budget)
        )

    def query(
        self, rows: np.ndarray, candidates: np.ndarray, max_queries: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Query each row's new, valid candidates in order.

        Args:
            rows: Row indices, shape (N,).
            candidates: Moves, shape (N, candidates, width).
            max_queries: The limit per row for this call.

        Returns:
            The normalized candidates, and their losses (N, candidates), which are infinite if not queried.
        """
        shape, row_indices = candidates.shape, np.repeat(rows, candidates.shape[1])
        flat = self.editor.normalize_candidates(row_indices, candidates.reshape(-1, shape[2]))
        keys = self._row_keys[row_indices] + self._move_keys[flat].sum(axis=1)
        first = np.unique(keys, return_index=True)[1]
        is_new = np.zeros(len(keys), bool)
        is_new[first] = [key not in self._queried_keys for key in keys[first].tolist()]
        is_new[is_new] = self.editor.satisfies_rules(row_indices[is_new], flat[is_new])
        spent_queries = self.queries[rows]
        allowed = np.minimum(max_queries, self.budget - spent_queries)
        is_new &= (is_new.reshape(shape[:2]).cumsum(axis=1) <= allowed[:, None]).ravel()
        self._queried_keys.update(keys[is_new].tolist())
        self.queries[rows] += is_new.reshape(shape[:2]).sum(axis=1)

        loss, rank = np.full((2, len(keys)), np.inf)
        if is_new.any():
            new_rows = row_indices[is_new]
            probabilities = self.victims.predict_probabilities(
                self.editor.apply_moves(new_rows, flat[is_new])
            )
            margins = self.criterion.compute_margins(probabilities, self.labels[new_rows])
            loss[is_new], max_margin = self._compute_loss(margins), margins.max(axis=1)
            # Below zero for a success: the fewest changes first, then the widest margin.
            success = (flat[is_new] != NONE).sum(axis=1) + np.exp(max_margin.clip(max=0)) - self.width - 2
            rank[is_new] = np.where(max_margin < 0, success, loss[is_new])
        candidates, rank = flat.reshape(shape), rank.reshape(shape[:2])
        improved = np.flatnonzero(rank.min(axis=1) < self._best_rank[rows])
        self.best[rows[improved]] = NONE
        self.best[rows[improved], : shape[2]] = candidates[improved, rank[improved].argmin(axis=1)]
        self._best_rank[rows[improved]] = rank[improved].min(axis=1)
        self.is_adversarial = self._best_rank < 0
        return candidates, loss.reshape(shape[:2])

    def _compute_loss(self, margins: np.ndarray) -> np.ndarray:
        """Return the distance from misclassification by every model: about 1 for an unmodified row."""
        hinge_losses: np.ndarray = np.maximum(margins + _MARGIN, 0)
        return hinge_losses @ self._weights
