"""Trains on a mix of natural perturbations: first on dense targets if there are any, then on labels."""

import math
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from advattack.models.classifier import Classifier
from advattack.repair.dense import DenseTargets, keep_aligned_groups
from advattack.repair.mix import LogitsFunction, PerturbationMix, TrainingGroup
from advattack.repair.training_config import (
    TrainingBudget,
    TrainingConfig,
    compute_median_weight,
    compute_rms,
)
from advattack.repair.training_images import TrainingImages
from advattack.repair.tuning import Checkpoint, Tuner

DENSE_FRACTION = 0.7  # of the budget
# After the dense phase, labels only adjust the model. At the full rate, their noisy gradients would undo that phase,
# and a search would halve the few steps that they get.
ADJUSTMENT_RATE_FACTOR, ADJUSTMENT_SEARCH_FRACTION = 0.1, 0.1
DENSE_PERTURBED_FRACTION = 0.875
# On a CPU, several steps of small images are rendered together, because the renderer has many small operations.
RENDER_VALUE_COUNT, MAX_STEPS_PER_RENDER = 2**18, 4


class MixTuner(Tuner):
    """With `dense_targets`, the first `dense_fraction` of the budget has a schedule and an optimizer of its own."""

    def __init__(
        self,
        classifier: Classifier,
        images: TrainingImages,
        config: TrainingConfig,
        mix: PerturbationMix,
        dense_targets: DenseTargets | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        super().__init__(classifier, images, config, self._attack_batch, clock)
        self.mix, self.dense_targets = mix, dense_targets
        self.dense_fraction = DENSE_FRACTION if dense_targets else 0.0
        if self.device.type == "cpu" and config.search_fraction < 0.5:  # a search needs the current weights
            fitting_steps = RENDER_VALUE_COUNT // (config.batch_size * math.prod(images.shape))
            self.steps_per_attack = min(MAX_STEPS_PER_RENDER, max(1, fitting_steps))
        median_weight = compute_median_weight(classifier)
        self.dense_optimizer = torch.optim.Adam(
            [
                {"params": [weight], "factor": compute_rms(weight) / median_weight}
                for weight in classifier.parameters()
                if weight.requires_grad
            ],
            betas=(0.9, 0.99),
            fused=True,
        )

    def set_groups(self, groups: Sequence[TrainingGroup]) -> None:
        self.mix = self.mix.replace_groups(groups)

    def run_steps(self, budget: TrainingBudget) -> float:
        progress = budget.compute_progress(self.steps + 0.5, self.seconds)
        if self.dense_targets and progress < self.dense_fraction:
            return self._run_dense_step(self.dense_targets, progress / self.dense_fraction)
        return super().run_steps(budget)

    def get_state(self) -> Checkpoint:
        return super().get_state() | {"dense_optimizer": self.dense_optimizer.state_dict()}

    def load_state(self, state: Checkpoint) -> None:
        super().load_state(state)
        if "dense_optimizer" in state:  # a format 1 checkpoint has none
            self.dense_optimizer.load_state_dict(state["dense_optimizer"])

    def _compute_schedule(self, progress: float) -> float:
        factor = super()._compute_schedule((progress - self.dense_fraction) / (1 - self.dense_fraction))
        return factor * ADJUSTMENT_RATE_FACTOR if self.dense_targets else factor

    def _attack_batch(
        self, model: LogitsFunction, windows: Tensor, labels: Tensor, progress: float
    ) -> tuple[Tensor, Tensor]:
        views = self.mix.perturb_batch(
            model,
            windows,
            labels,
            self.images.view,
            search_fraction=ADJUSTMENT_SEARCH_FRACTION if self.dense_targets else self.config.search_fraction,
            corner_fraction=self.config.corner_fraction,
            has_uneven_light=True,
        )
        return views, labels

    def _run_dense_step(self, dense_targets: DenseTargets, progress: float) -> float:
        start_time, config, mix = self.clock(), self.config, keep_aligned_groups(self.mix)
        with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
            self._seed_generators(self.steps)
            crops, targets = dense_targets.sample_batch(config.batch_size, config.augment.flip)
            if mix.groups:
                count = round(DENSE_PERTURBED_FRACTION * len(crops))
                strengths = mix.sample_strengths(*mix.sample_bounds(count), config.corner_fraction)
                crops[:count] = mix.render(crops[:count], strengths, side=min(self.images.view[2:]))
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = dense_targets.compute_loss(
                self.classifier, crops.contiguous(memory_format=self.layout), targets
            )
        learning_rate = config.learning_rate * super()._compute_schedule(progress)
        self._take_step(self.dense_optimizer, loss, learning_rate)
        return self._finish_steps(loss, start_time)
