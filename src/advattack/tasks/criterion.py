"""Which predicted classes make an adversarial example, on NumPy arrays."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from advattack.data.accepted_labels import is_accepted
from advattack.errors import AdvattackError, suggest_name

MAX_LISTED_NAMES = 20


@dataclass(frozen=True)
class Criterion:
    """A misclassification, or with a `target` the prediction of that class.

    In its methods, `labels` is one class index or (N,), and `alternatives` is as for `is_accepted`.
    """

    target: int | None = None

    @classmethod
    def from_target(cls, target: int | str | None, class_names: Sequence[str]) -> "Criterion":
        """Parse the `target` setting: a class index or a class name."""
        if target is None:
            return cls()
        if isinstance(target, str) and target in class_names:
            return cls(class_names.index(target))
        if not str(target).removeprefix("-").isdecimal():
            hint = suggest_name(str(target), class_names)
            if len(class_names) > MAX_LISTED_NAMES and hint.startswith("Choose"):
                hint = f"Give its number, or a name such as {class_names[0]}."
            raise AdvattackError(f"target={target} is not a class. {hint}")
        if not 0 <= int(target) < len(class_names):
            raise AdvattackError(
                f"There is no target={target}. Give a class from 0 to {len(class_names) - 1}."
            )
        return cls(int(target))

    def applies_to(self, labels: np.ndarray | int, alternatives: np.ndarray | None = None) -> np.ndarray:
        """Return a mask that is False where the target is an acceptable label, and so no mistake."""
        if self.target is None:
            return np.ones(np.shape(labels), bool)
        return ~is_accepted(np.asarray(self.target), labels, alternatives)

    def is_met(
        self, predicted: np.ndarray, labels: np.ndarray | int, alternatives: np.ndarray | None = None
    ) -> np.ndarray:
        is_wrong = np.asarray(~is_accepted(predicted, labels, alternatives))
        return is_wrong if self.target is None else np.asarray(is_wrong & (predicted == self.target))

    def compute_margins(
        self, probabilities: np.ndarray, labels: np.ndarray | int, alternatives: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (N,) log odds of the likeliest harmless class against the likeliest adversarial one.

        `probabilities` is (N, classes). A margin is negative where the criterion is met.
        """
        alternatives = None if alternatives is None else alternatives[:, None]
        is_adversarial = self.is_met(
            np.arange(probabilities.shape[1]), np.reshape(labels, (-1, 1)), alternatives
        )
        adversarial, harmless = (
            np.where(side, probabilities, 0).max(1) for side in (is_adversarial, ~is_adversarial)
        )
        floor = np.finfo(np.result_type(probabilities, np.float32)).tiny  # replaces only an underflow
        harmless, adversarial = np.maximum(harmless, floor), np.maximum(adversarial, floor)
        return np.log(harmless) - np.log(adversarial)
