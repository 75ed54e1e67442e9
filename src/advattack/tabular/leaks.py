"""Detects label leakage: a single column that nearly predicts the label."""

import numpy as np
import pandas as pd
from sklearn.tree import DecisionTreeClassifier

from advattack.tabular.row_schema import RowSchema
from advattack.tabular.sample import MIN_PER_CLASS, Sample


def score_columns(sample: Sample, schema: RowSchema) -> dict[str, float]:
    """Return each column's balanced accuracy, descending: a small tree with two-fold cross-validation."""
    labels = sample.labels
    counts = pd.Series(labels).value_counts()
    if len(counts) < 2 or counts.min() < MIN_PER_CLASS:
        return {}
    odd = pd.Series(labels).groupby(labels).cumcount().to_numpy() % 2 == 1
    scores = {}
    for column, cells in zip(schema.used, schema.encode(sample.rows).T, strict=True):
        predicted = np.empty_like(labels)
        for fit in (odd, ~odd):
            feature = cells
            if column.type == "category":  # codes have no order, so order them by their rows' mean class
                feature = pd.Series(labels[fit]).groupby(cells[fit]).mean().reindex(cells).to_numpy()
            tree = DecisionTreeClassifier(
                max_leaf_nodes=4 * len(counts), class_weight="balanced", random_state=0
            )
            predicted[~fit] = tree.fit(feature[fit, None], labels[fit]).predict(feature[~fit, None])
        scores[column.name] = float(pd.Series(predicted == labels).groupby(labels).mean().mean())
    return dict(sorted(scores.items(), key=lambda item: -item[1]))
