"""One seed's sample and models, and the scoring of rows, shared by both attacks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from advattack.tabular.criterion import TabularCriterion
from advattack.tabular.row_schema import RowSchema
from advattack.tabular.sample import Sample
from advattack.tabular.victims import Victims

type MetricsRow = dict[str, str | float]


@dataclass(frozen=True)
class ScoredRows:
    """Rows with their labels and the models' probabilities."""

    rows: pd.DataFrame
    labels: np.ndarray  # (rows,): indices into the table's classes
    probabilities: np.ndarray  # (rows, models, classes)

    def take(self, indices: np.ndarray) -> "ScoredRows":
        return ScoredRows(self.rows.take(indices), self.labels[indices], self.probabilities[indices])


@dataclass(frozen=True)
class SeedContext:
    """The sample, the models and the scored test rows of one seed."""

    seed: int
    schema: RowSchema
    sample: Sample
    victims: Victims
    criterion: TabularCriterion
    test: ScoredRows

    def score(self, rows: pd.DataFrame, labels: np.ndarray) -> ScoredRows:
        """Query every model on `rows`."""
        return ScoredRows(rows, labels, self.victims.predict_probabilities(rows))

    def is_adversarial(self, scored: ScoredRows) -> np.ndarray:
        """Return a boolean (rows,) mask: the row is adversarial for every model."""
        return self.criterion.is_adversarial(scored.probabilities, scored.labels)

    def build_evaluations(
        self, name: str, scored: ScoredRows, valid: np.ndarray | bool, **extra_columns: object
    ) -> pd.DataFrame:
        """Return the `evaluations` table of the set `name`.

        p_MODEL is the probability of the positive class or, with more than two classes, of the true class.
        """
        labels, is_binary = scored.labels, scored.probabilities.shape[2] == 2
        reported = scored.probabilities[np.arange(len(labels)), :, 1 if is_binary else labels]
        model_columns: dict[str, object] = {
            f"p_{model}": p for model, p in zip(self.victims.names, reported.T, strict=True)
        }
        if not is_binary:
            predicted = self.criterion.predict_classes(scored.probabilities).astype(np.int8).T
            model_columns |= {
                f"predicted_{model}": p for model, p in zip(self.victims.names, predicted, strict=True)
            }
        metadata = {"row": scored.rows.index, "label": labels.astype(np.int8), "valid": valid}
        return pd.DataFrame(
            {
                "set": name,
                **metadata,
                "success": valid & self.is_adversarial(scored),
                **model_columns,
                **extra_columns,
            }
        )

    def compute_metrics(self, name: str, scope: str, *row_sets: ScoredRows) -> list[MetricsRow]:
        """Return one row of metrics per model, over the union of `row_sets`. Undefined metrics are NaN."""
        labels = np.concatenate([row_set.labels for row_set in row_sets])
        probabilities = np.concatenate([row_set.probabilities for row_set in row_sets])
        predicted = self.criterion.predict_classes(probabilities)
        return [
            {
                "set": name,
                "scope": scope,
                "model": model,
                **_compute_rates(labels, predicted[:, n], probabilities[:, n]),
            }
            for n, model in enumerate(self.victims.names)
        ]


def get_accuracies(metrics: list[MetricsRow]) -> dict[str, float]:
    """Return the accuracy by model name."""
    return {str(row["model"]): float(row["accuracy"]) for row in metrics}


def _compute_rates(labels: np.ndarray, predicted: np.ndarray, probabilities: np.ndarray) -> dict[str, float]:
    """Return the metrics of the positive class or, with more than two classes, their macro averages."""
    class_count = probabilities.shape[1]
    counts = np.bincount(class_count * labels + predicted, minlength=class_count**2).reshape(
        class_count, class_count
    )
    correct_counts, class_counts = counts.diagonal(), counts.sum(axis=1)
    with np.errstate(invalid="ignore"):
        recall, precision = correct_counts / class_counts, correct_counts / counts.sum(axis=0)
    scored = [1] if class_count == 2 else np.flatnonzero(class_counts)
    aucs = [
        roc_auc_score(labels == c, probabilities[:, c]) if 0 < class_counts[c] < len(labels) else np.nan
        for c in scored
    ]
    rates = {
        "accuracy": correct_counts.sum() / len(labels),
        "auc": np.mean(aucs),
        "balanced_accuracy": recall.mean() if class_count == 2 else recall[scored].mean(),
        "recall": recall[scored].mean(),
        "precision": pd.Series(precision[scored]).mean(),
    }
    cells = {"tp": (1, 1), "tn": (0, 0), "fp": (0, 1), "fn": (1, 0)} if class_count == 2 else {}
    return {key: float(rate) for key, rate in rates.items()} | {
        key: int(counts[index]) for key, index in cells.items()
    }
