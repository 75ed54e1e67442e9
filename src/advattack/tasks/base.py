"""The interface between a model's outputs and a search's margins."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from advattack.settings import settings

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Targets:
    """The ground truth of a batch of N images, on the model's device.

    Attributes:
        labels: int64 (N,) class indices. For unlabelled images, the predictions on the clean ones.
        accepted: Boolean (N, classes): the label and every other acceptable class.
        target_class: The only wrong prediction that counts, if the `target` setting names one.
        min_confidence: The probability from which a wrong prediction counts, if that setting is given.
    """

    labels: Tensor
    accepted: Tensor
    target_class: int | None = None
    min_confidence: float | None = None


@settings
class Task:
    """Decides which outputs are failures. A subclass sets `kind` and implements `compute_margins`.

    Its fields are the `task.*` settings. Threads call its methods concurrently.
    """

    kind: ClassVar[str]
    # Whether `outputs` are log-probabilities. Margins then agree with the stored probabilities to the last bit,
    # which matters because a search's choice between equally good candidates follows their rounding.
    normalizes_logits: ClassVar[bool] = False

    def compute_margins(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return float (N,) margins: negative for a failure, and otherwise smaller the closer one is.

        Shrinking keeps a failure only at a margin of -0.1 or less, so use a scale like that of log odds.

        Args:
            outputs: The model's (N, classes) logits.
            targets: The ground truth, after `transform_targets`.
        """
        raise NotImplementedError

    def transform_targets(self, targets: Targets, homographies: Tensor) -> Targets:
        """Return the ground truth of the perturbed images. By default it does not depend on the pose.

        Args:
            targets: The ground truth of the clean images.
            homographies: (N, 3, 3) maps from a clean to a perturbed image, in pixels from the view's centre.
        """
        return targets

    def is_correct(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return a boolean (N,) mask of the outputs that count towards clean accuracy."""
        return self.compute_margins(outputs, targets) >= 0
