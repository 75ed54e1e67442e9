"""One numbering for a dataset's categories and a detector's classes."""

from collections.abc import Mapping, Sequence

import numpy as np

from advattack.data.boxes.base import BoxDataset
from advattack.data.categories import match_categories
from advattack.data.file_scanning import format_names, warn_once
from advattack.data.images import get_default_class_names
from advattack.errors import AdvattackError, suggest_name

BACKGROUND = "background"
OTHER = "another class"  # what a model without a list of classes names beyond the dataset's
NUMBERED_CLASSES = get_default_class_names(1_000)  # where neither the data nor the model has names
CLASSES_HINT = "List the model's classes in the order of their numbers, as in classifier.classes=[cat,dog]."


class Categories:
    """Matches by name. A model without names must number its classes as the dataset's files do.

    Args:
        annotated: The dataset, if it has annotations.
        model_names: The detector's classes, if it has a list.
        requested_names: The `task.classes` setting.

    Attributes:
        names: The dataset's categories, then the model's other classes, then `BACKGROUND`.
        is_tested: A boolean mask over `names` of the requested classes that both the dataset and the model have.
    """

    def __init__(
        self,
        annotated: BoxDataset | None,
        model_names: Sequence[str] | None,
        requested_names: Sequence[str] | None,
    ) -> None:
        self.is_labeled, self.has_model_names = annotated is not None, model_names is not None
        labels_by_id: Mapping[int, int]
        if annotated is None:
            dataset_names = tuple(model_names or NUMBERED_CLASSES)
            labels_by_id, other_names = dict(enumerate(range(len(dataset_names)))), []
        elif model_names is None:
            dataset_names, labels_by_id, other_names = (
                annotated.images.class_names,
                annotated.labels_by_id,
                [OTHER],
            )
        else:
            dataset_names = annotated.images.class_names
            matches = match_categories(model_names, dataset_names)
            other_ids = [key for key, label in enumerate(matches) if label is None]
            shared = {key: label for key, label in enumerate(matches) if label is not None}
            labels_by_id = shared | {key: label for label, key in enumerate(other_ids, len(dataset_names))}
            other_names = [model_names[key] for key in other_ids]
        self.names, self.dataset_names = (*dataset_names, *other_names, BACKGROUND), dataset_names
        self.background = len(self.names) - 1
        self._labels_by_key: dict[int | str, int] = dict(labels_by_id.items())

        known = set(labels_by_id.values()) if model_names else range(len(dataset_names))
        requested = self._find_requested(requested_names) if requested_names else range(len(dataset_names))
        self.is_tested = np.isin(np.arange(len(self.names)), [label for label in requested if label in known])
        if not self.is_tested.any():
            raise AdvattackError(
                f"None of the categories {format_names([dataset_names[label] for label in requested])} is among the "
                f"model's classes, {format_names(model_names or ())}. {CLASSES_HINT}"
            )
        if unknown_names := [dataset_names[label] for label in requested if label not in known]:
            warn_once(
                f"The model has no class for {format_names(unknown_names)}, so those objects are not tested."
            )

    def convert_labels(self, model_labels: np.ndarray) -> np.ndarray:
        """Return the index in `names` of each of a model's (M,) class numbers or names."""
        for key in set(model_labels.tolist()) - self._labels_by_key.keys():
            self._labels_by_key[key] = self._find_label(key)
        return np.array([self._labels_by_key[key] for key in model_labels.tolist()], np.int64)

    def _find_label(self, key: int | str) -> int:
        if isinstance(key, str) and (label := match_categories([key], self.names[:-1])[0]) is not None:
            return label
        if isinstance(key, str) and self.is_labeled and not self.has_model_names:
            return self.names.index(OTHER)
        if self.has_model_names:
            reason = "is not among its own classes"
        elif self.is_labeled:
            reason = "is not among the dataset's category numbers"
        else:
            reason = "needs a list of classes, as the dataset has no annotations"
        raise AdvattackError(f"The classifier returned the class {key!r}, which {reason}. {CLASSES_HINT}")

    def _find_requested(self, requested_names: Sequence[str]) -> list[int]:
        labels = []
        for name, label in zip(
            requested_names, match_categories(requested_names, self.dataset_names), strict=True
        ):
            if label is None:
                raise AdvattackError(
                    f"task.classes: there is no category {name}. {suggest_name(name, self.dataset_names)}"
                )
            labels.append(label)
        return labels
