"""The fitness functions of section 4.3 of the latent-search paper. Higher is better."""

import hashlib
from collections.abc import Callable
from typing import Annotated, ClassVar

import numpy as np
from pydantic import BeforeValidator, InstanceOf

from advattack.errors import AdvattackError, wrap_errors
from advattack.settings import settings
from advattack.tasks.criterion import Criterion


@settings
class Fitness:
    """The objective that a search maximizes. Subclasses set `kind` and implement `__call__`."""

    kind: ClassVar[str]

    def __call__(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the (N,) fitness for (N, classes) `probabilities` and the (N,) true `labels`."""
        raise NotImplementedError

    def score_targeted(self, target: int, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return the (N,) fitness of a targeted attack. Defaults to the untargeted fitness."""
        return self(probabilities, labels)

    def compute_fingerprint(self, classes: int) -> str | None:
        """Return a digest of the scores of fixed inputs, or None if scoring fails or is not deterministic."""
        random, count = np.random.RandomState(0), max(classes, 64)
        # The exponents give low to high confidence.
        weights = random.rand(count, classes) ** random.choice([1, 8, 64], (count, 1))
        probabilities = (weights / weights.sum(1, keepdims=True)).astype(np.float32)
        labels = np.arange(count) % max(classes, 1)
        try:
            scores = [
                self.score(probabilities, labels, Criterion(target=target)) for target in (None, None, 0)
            ]
        except AdvattackError:
            return None
        digits = " ".join(f"{score:.3g}" for score in np.concatenate(scores))
        return hashlib.sha256(digits.encode()).hexdigest()[:16] if (scores[0] == scores[1]).all() else None

    def score(self, probabilities: np.ndarray, labels: np.ndarray, criterion: Criterion) -> np.ndarray:
        """Return the validated float32 (N,) fitness under `criterion`.

        Raises:
            AdvattackError: The fitness raised an exception, or returned NaN or a shape other than (N,).
        """
        with wrap_errors("The fitness failed", "It is called as f(probabilities, labels), on NumPy arrays."):
            arguments = probabilities.copy(), labels.copy()  # the originals are stored
            raw_scores = (
                self(*arguments)
                if criterion.target is None
                else self.score_targeted(criterion.target, *arguments)
            )
            scores = np.asarray(raw_scores, np.float32)
        if scores.shape != labels.shape or np.isnan(scores).any():
            problem = "NaN" if scores.shape == labels.shape else f"shape {scores.shape}"
            raise AdvattackError(
                f"The fitness returned {problem} for {len(labels)} queries. It must return a number for each."
            )
        return scores


@settings
class F1(Fitness):
    """Rewards low confidence in every class or, with a target, high confidence in the target."""

    kind = "f1"

    def __call__(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.asarray(1 - probabilities.max(1))

    def score_targeted(self, target: int, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return probabilities[:, target]


@settings
class F2(Fitness):
    """Rewards a small gap between the top two classes, and low confidence in the label.

    With a target, it rewards confidence in the target until that equals the strongest other class.
    """

    kind = "f2"

    def __call__(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        second, first = np.partition(probabilities, -2, axis=1)[:, -2:].T
        label_probability = probabilities[np.arange(len(labels)), labels]
        return 1 - (first - second) + 1 - label_probability

    def score_targeted(self, target: int, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        target_probability, rival_probability = (
            probabilities[:, target],
            np.delete(probabilities, target, 1).max(1),
        )
        return np.asarray(target_probability + np.minimum(target_probability, rival_probability))


@settings
class Function(Fitness):
    """Wraps a plain function `f(probabilities, labels)` passed from Python."""

    kind = "function"

    function: Callable[[np.ndarray, np.ndarray], object]

    def __call__(self, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return np.asarray(self.function(probabilities, labels))


def _coerce_fitness(value: object) -> object:
    return Function(function=value) if callable(value) and not isinstance(value, Fitness | type) else value


# The type of a `fitness` setting.
AnyFitness = Annotated[InstanceOf[Fitness], BeforeValidator(_coerce_fitness)]
