"""Trains on natural perturbations while held-out images guard the clean accuracy."""

import copy
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator

from torch import Tensor

from advattack.evaluation.comparison.result import ORIGINAL_CHECKPOINT
from advattack.models.classifier import Classifier
from advattack.repair.dense import DenseTargets
from advattack.repair.hold_out import HoldOutSet, Score
from advattack.repair.mix import PerturbationMix, TrainingGroup
from advattack.repair.mix_tuning import MixTuner
from advattack.repair.training_config import TrainingBudget, TrainingConfig
from advattack.repair.training_images import TrainingImages
from advattack.repair.tuning import Checkpoint

log = logging.getLogger(__name__)
CHECK_PROGRESS = (0.1, 0.2, 0.4, 0.6)  # later, too little of the schedule is left to recover from a rollback
# The weights are noisy while the learning rate is high, so only a clear drop in accuracy counts.
CHECK_TOLERANCE_FACTOR = 2.5
TRIAL_FRACTION, MIN_TRIAL_STEPS = 0.1, 4  # of the whole training, for one trial of each group together
MAX_HALVINGS = 4  # after which a group is dropped
BLEND_FACTORS = (0.75, 0.5, 0.25)

type Weights = dict[str, Tensor]


class GuardedTuner(MixTuner):
    """A check that finds a loss of clean accuracy lowers the groups that cause it, and rolls the weights back.

    Attributes:
        mix: The groups at their current strengths.
        safe_weights: The last checkpoint that passed a check, from `safe_step`.
    """

    def __init__(
        self,
        classifier: Classifier,
        images: TrainingImages,
        config: TrainingConfig,
        mix: PerturbationMix,
        dense_targets: DenseTargets | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(classifier, images, config, mix, dense_targets, clock)
        self.hold_out = HoldOutSet(images, mix)
        self.original_weights = self.safe_weights = self._copy_weights()
        self.original_score = self.hold_out.score_clean(self.compute_float_logits)
        self.safe_step, self.check_count = 0, 0

    def run_steps(self, budget: TrainingBudget) -> float:
        loss = super().run_steps(budget)
        progress = budget.compute_progress(self.steps, self.seconds)
        due_count = sum(progress >= threshold for threshold in CHECK_PROGRESS)
        if due_count > self.check_count and progress < 1:
            start_time, self.check_count = self.clock(), due_count
            self._check_clean_accuracy(expected_steps=self.steps / progress)
            self.seconds += self.clock() - start_time
        return loss

    def select_checkpoint(self) -> dict[str, object]:
        """Load the first candidate that beats the original's accuracy under the requested perturbations, and keeps
        its clean accuracy. If there is none, load the original.

        Returns:
            The choice and its figures, by caption.
        """
        candidates = self._iter_candidates(self._copy_weights())
        self._load_weights(self.original_weights)
        original = self.hold_out.score_perturbed(self.compute_float_logits)
        for description, weights in candidates:
            self._load_weights(weights)
            clean = self.hold_out.score_clean(self.compute_float_logits)
            if clean.is_worse_than(self.original_score):
                continue
            perturbed = self.hold_out.score_perturbed(self.compute_float_logits)
            if perturbed.is_better_than(original):
                return {
                    "Checkpoint": description,
                    "Held-out accuracy, clean": f"{clean.accuracy:.1%}, from {self.original_score.accuracy:.1%}",
                    "Held-out accuracy, perturbed": f"{perturbed.accuracy:.1%}, from {original.accuracy:.1%}",
                }
        self._load_weights(self.original_weights)
        return {"Checkpoint": ORIGINAL_CHECKPOINT}

    def get_state(self) -> Checkpoint:
        scales = [group.scale for group in self.mix.groups]
        return super().get_state() | {"guard": (scales, self.safe_weights, self.safe_step, self.check_count)}

    def load_state(self, state: Checkpoint) -> None:
        super().load_state(state)
        if guard := state.get("guard"):  # a format 1 checkpoint has none
            scales, self.safe_weights, self.safe_step, self.check_count = guard
            pairs = zip(self.mix.groups, scales, strict=True)
            self.set_groups([dataclasses.replace(group, scale=scale) for group, scale in pairs])

    def _check_clean_accuracy(self, expected_steps: float) -> None:
        score = self.hold_out.score_clean(self.compute_float_logits)
        if not score.is_worse_than(self.original_score, CHECK_TOLERANCE_FACTOR):
            self.safe_weights, self.safe_step = self._copy_weights(), self.steps
            return
        trial_steps = math.ceil(TRIAL_FRACTION * expected_steps / len(self.mix.groups))
        if trial_steps < MIN_TRIAL_STEPS:  # the budget is too short to tell the groups apart
            groups = [dataclasses.replace(group, scale=group.scale / 2) for group in self.mix.groups]
        else:
            unperturbed = self._run_trial(dataclasses.replace(self.mix.groups[0], scale=0), trial_steps)
            groups = [self._lower_group(group, unperturbed, trial_steps) for group in self.mix.groups]
        if groups != [*self.mix.groups]:
            self.set_groups(groups)
            self._load_weights(self.safe_weights)
            self.optimizer.state.clear()
            self.dense_optimizer.state.clear()

    def _lower_group(self, group: TrainingGroup, reference: Score, trial_steps: int) -> TrainingGroup:
        """Halve the ranges of `group` until a trial of it alone keeps the clean score of `reference`."""
        while group.scale and self._run_trial(group, trial_steps).is_worse_than(
            reference, CHECK_TOLERANCE_FACTOR
        ):
            group = dataclasses.replace(group, scale=group.scale / 2 if group.scale > 2**-MAX_HALVINGS else 0)
            log.info("%s costs clean accuracy. Trying %s.", group.name, group.format_strength())
        return group

    def _run_trial(self, group: TrainingGroup, step_count: int) -> Score:
        """Return the clean score of `safe_weights` after `step_count` steps on `group` alone."""
        classifier = copy.deepcopy(self.classifier)
        classifier.network.load_state_dict(self.safe_weights)
        tuner = MixTuner(
            classifier, self.images, self.config, self.mix.replace_groups([group]), self.dense_targets
        )
        # Every check is within the dense phase, if any.
        tuner.dense_fraction = math.ceil(tuner.dense_fraction)
        while tuner.steps < step_count:
            tuner.run_steps(TrainingBudget(step_count))
        return self.hold_out.score_clean(tuner.compute_float_logits)

    def _iter_candidates(self, last: Weights) -> Iterator[tuple[str, Weights]]:
        """Yield the most trained first. A blend with the original trades robustness for clean accuracy."""
        yield "the last", last
        for factor in BLEND_FACTORS:
            blend = {
                name: original.lerp(last[name], factor) if _is_float(original) else original
                for name, original in self.original_weights.items()
            }
            yield f"{factor:.0%} of the way from the original to the last", blend
        if self.safe_step:
            yield f"that of step {self.safe_step:,}", self.safe_weights

    def _copy_weights(self) -> Weights:
        return copy.deepcopy(self.classifier.network.state_dict())

    def _load_weights(self, weights: Weights) -> None:
        self.classifier.network.load_state_dict(weights)


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()
