"""Maps the outputs of a fitted model to the table's classes."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import mannwhitneyu, rankdata

from advattack.data.table_labels import Labels, find_class, format_classes
from advattack.errors import AdvattackError

_MAX_P_VALUE = 0.001  # the p-value below which the rows determine the order of two classes


class FittedModel(Protocol):
    """A user's classifier. `classes_`, `feature_names_in_`, `fit` and `get_params` are used if present."""

    def predict_proba(self, rows: object, /) -> object:
        """Return (rows, classes) probabilities, or (rows,) for the second of two classes."""


def get_model_classes(model: object) -> list[object]:
    """Return `model.classes_` as a list, which is empty if the model has none."""
    return list(np.asarray(getattr(model, "classes_", [])).tolist())


def match_outputs(
    name: str,
    model: object,
    labels: Labels,
    declared: Sequence[object] | None,
    probabilities: np.ndarray,
    codes: np.ndarray,
) -> tuple[list[int], str]:
    """Match by the model's class names, then by `declared`, then by its outputs.

    Args:
        name: The model's name, for messages.
        model: The fitted model.
        labels: The table's classes.
        declared: dataset.model_classes.
        probabilities: The model's outputs on some rows, shape (rows, classes).
        codes: The class indices of those rows.

    Returns:
        The output index of each of the table's classes, and a note if the outputs decided (else "").

    Raises:
        AdvattackError: The mapping is ambiguous or contradicts the outputs.
    """
    model_classes = get_model_classes(model)
    class_count = probabilities.shape[1]
    if class_count != len(labels.classes):
        raise AdvattackError(
            f"The model {name} has {class_count} classes, and the label {labels.column} has {len(labels.classes)}: "
            f"{format_classes(labels.classes)}. Check dataset.label, or name the model's in dataset.model_classes."
        )
    # Numbers from 0 may be an encoder's, so what is declared overrides them.
    numbered = not model_classes or model_classes == list(range(class_count))
    if declared and (numbered or not _match_by_name(labels, model_classes)):
        if len(declared) != class_count or not (order := _match_by_name(labels, declared)):
            raise AdvattackError(
                f"dataset.model_classes must list each value of {labels.column} once: {format_classes(labels.classes)}."
            )
        return order, ""
    # Without names, the last output may be that of class 1 or that of the positive class.
    if (model_classes or labels.classes[1] != 0) and (
        order := _match_by_name(labels, model_classes or range(class_count))
    ):
        if numbered and _match_by_probabilities(probabilities, codes) not in (order, None):
            raise AdvattackError(
                f"The model {name} seems to number its classes as {labels.column} does, but its outputs clearly "
                "fit another order. List the label's values in the order of its outputs in dataset.model_classes."
            )
        return order, ""
    if order := _match_by_probabilities(probabilities, codes):
        meanings = [
            f"{(model_classes or range(class_count))[order[i]]!r} is {labels.classes[i]!r}"
            for i in np.argsort(order)
        ]
        return (
            order,
            f"The model {name} has its own names for the classes. By its outputs, {', '.join(meanings)}.",
        )
    raise AdvattackError(
        f"The model {name} has the classes {format_classes(model_classes or range(class_count))}, "
        "and its outputs don't determine their mapping to "
        f"the values of {labels.column}: {format_classes(labels.classes)}. List those in the order of its "
        "outputs in dataset.model_classes."
    )


def _match_by_name(labels: Labels, names: Sequence[object]) -> list[int] | None:
    indices = [find_class(value, names) for value in labels.classes if value is not None]
    if None in indices or len(set(indices)) < len(indices):
        return None
    order, unmatched = iter(indices), iter(set(range(len(labels.classes))) - set(indices))
    return [next(unmatched if value is None else order) or 0 for value in labels.classes]


def _match_by_probabilities(probabilities: np.ndarray, codes: np.ndarray) -> list[int] | None:
    """Return the assignment that ranks the rows best, if every pairwise swap is significantly worse."""
    classes = range(probabilities.shape[1])
    if len(np.unique(codes)) < len(classes):
        return None
    ranks = rankdata(probabilities, axis=0)
    order = linear_sum_assignment([ranks[codes == code].mean(axis=0) for code in classes], maximize=True)[1]
    for one, other in itertools.combinations(classes, 2):
        one_output, other_output = order[one], order[other]
        lead = probabilities[:, one_output] - probabilities[:, other_output]
        if (
            not mannwhitneyu(lead[codes == one], lead[codes == other], alternative="greater").pvalue
            < _MAX_P_VALUE
        ):
            return None
    return list(order.tolist())
