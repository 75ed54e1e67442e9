"""The misclassification criterion for tables. `probabilities` has shape (rows, models, classes)."""

from dataclasses import dataclass

import numpy as np

from advattack.tasks.criterion import Criterion

_EPSILON = 1e-6  # keeps the log-odds of 0 and 1 finite, while 0.9999 still differs from 0.99999


@dataclass(frozen=True)
class TabularCriterion:
    """Which rows are attacked, and which predictions count as adversarial."""

    threshold: float = 0.5  # with two classes, the positive one is predicted above this probability
    positive: int | None = 1  # the class whose rows are attacked, or None for all
    target: int | None = None  # the only incorrect class that counts

    def applies_to(self, labels: np.ndarray) -> np.ndarray:
        """Return a boolean (rows,) mask of the `labels` that are attacked."""
        return np.asarray(labels != self.target if self.positive is None else labels == self.positive)

    def predict_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """Return class indices of shape (rows, models)."""
        if probabilities.shape[2] == 2:
            return (probabilities[..., 1] > self.threshold).astype(int)
        return np.asarray(probabilities.argmax(axis=2))

    def compute_margins(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return log-odds margins (rows, models), negative where adversarial. Zero is not a success."""
        if probabilities.shape[2] == 2:
            sign = np.where(labels == 1, 1, -1)[:, None]
            threshold_log_odds = _compute_log_odds(np.array([self.threshold]))
            margins: np.ndarray = _compute_log_odds(probabilities[..., 1]) - threshold_log_odds
            return sign * margins
        criterion = Criterion(self.target)
        return np.column_stack(
            [
                criterion.compute_margins(model_probabilities + _EPSILON, labels)
                for model_probabilities in probabilities.swapaxes(0, 1)
            ]
        )

    def is_adversarial(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return a boolean (rows,) mask: the row is adversarial for every model."""
        return np.asarray((self.compute_margins(probabilities, labels) < 0).all(axis=1))

    def is_correct(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return a boolean (rows, models) mask: the row is attacked and correctly classified."""
        is_match: np.ndarray = self.predict_classes(probabilities) == labels[:, None]
        return self.applies_to(labels)[:, None] & is_match


def _compute_log_odds(probability: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(probability + _EPSILON) - np.log(1 - probability + _EPSILON))
