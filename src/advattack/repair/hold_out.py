"""Scores checkpoints on the training images that a repair holds out."""

import dataclasses
import math
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from advattack.models.logits import compute_margins
from advattack.repair.mix import LogitsFunction, PerturbationMix
from advattack.repair.training_images import TrainingImages, use_seed

MAX_ACCURACY_DROP = 0.01  # or one image, if that is more
MAX_SMOOTHED_DROP = 0.025
SMOOTHING_WIDTH = 0.12  # of the mean margin
MIN_PERTURBED_COUNT = 128
BATCH_VALUE_COUNT = 2**20


@dataclasses.dataclass(frozen=True)
class Score:
    """`margins` is (N,): for each held-out image, its label's logit minus the highest other."""

    margins: Tensor

    @property
    def is_correct(self) -> Tensor:
        return self.margins > 0

    @property
    def accuracy(self) -> float:
        return float(self.is_correct.double().mean())

    @property
    def smoothed_accuracy(self) -> float:
        """An image near the decision boundary counts in part. Scaling the logits does not change it.

        A few dozen images cannot resolve a point of accuracy, but they show their margins closing.
        """
        width = SMOOTHING_WIDTH * self.margins.abs().mean()
        return float((self.margins / width).sigmoid().nan_to_num().mean())

    def is_worse_than(self, reference: "Score", tolerance_factor: float = 1) -> bool:
        """Return whether either accuracy is below that of `reference` by more than its tolerance."""
        lost_count = int(reference.is_correct.sum() - self.is_correct.sum())
        tolerated_count = max(1, MAX_ACCURACY_DROP * len(self.margins))
        smoothed_drop = reference.smoothed_accuracy - self.smoothed_accuracy
        return max(lost_count / tolerated_count, smoothed_drop / MAX_SMOOTHED_DROP) > tolerance_factor

    def is_better_than(self, reference: "Score") -> bool:
        """Return whether the accuracy exceeds that of `reference` by over one standard error of the difference."""
        gained_count = int(self.is_correct.sum() - reference.is_correct.sum())
        return gained_count > math.sqrt(int((self.is_correct != reference.is_correct).sum()))


class HoldOutSet:
    """Every model gets the same crops of the held-out `images`, and the same draws from `mix`."""

    def __init__(self, images: TrainingImages, mix: PerturbationMix) -> None:
        self.images, self.mix = images, mix
        self.batch_size = max(1, BATCH_VALUE_COUNT // math.prod(images.shape))

    def score_clean(self, model: LogitsFunction) -> Score:
        with use_seed(0):
            batches = ((self.images.crop_views(windows), labels) for windows, labels in self._read_batches(1))
            return _score_batches(model, batches)

    def score_perturbed(self, model: LogitsFunction) -> Score:
        """Score at least MIN_PERTURBED_COUNT images under the requested ranges. Part are searched on `model`."""
        repeat_count = math.ceil(MIN_PERTURBED_COUNT / len(self.images.held_out_indices))
        perturb_batch = partial(
            self.mix.perturb_batch, model, view=self.images.view, search_fraction=0.25, corner_fraction=0.5
        )
        with use_seed(0):
            batches = (
                (perturb_batch(windows, labels), labels)
                for windows, labels in self._read_batches(repeat_count)
            )
            return _score_batches(model, batches)

    def _read_batches(self, repeat_count: int) -> Iterator[tuple[Tensor, Tensor]]:
        indices = self.images.held_out_indices.repeat(repeat_count)
        return map(self.images.read_batch, indices.split(self.batch_size))


@torch.no_grad()
def _score_batches(model: LogitsFunction, batches: Iterator[tuple[Tensor, Tensor]]) -> Score:
    return Score(
        torch.cat([compute_margins(model(views).float(), labels) for views, labels in batches]).cpu()
    )
