"""Fine-tunes a classifier through its own preprocessing, for a number of steps or of seconds, resumably."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import write_atomically
from advattack.hardware import get_fastest_dtype
from advattack.models.classifier import Classifier
from advattack.repair.features import forward_with_features
from advattack.repair.mix import LogitsFunction
from advattack.repair.training_config import TrainingBudget, TrainingConfig
from advattack.repair.training_images import TrainingImages

CHECKPOINT_SECONDS = 30
WARM_UP_FRACTION = 0.1
WEIGHT_DECAY = 0.05
# A GPU attacks the images of several steps together, because the attack's many small kernels would leave it idle.
ATTACK_VALUE_COUNT, MAX_STEPS_PER_ATTACK = 2**25, 16

type Checkpoint = dict[str, Any]  # as `torch.load` returns it
# Maps the model, training windows, their labels and the progress (0 to 1) to the views and labels that replace them.
type BatchAttack = Callable[[LogitsFunction, Tensor, Tensor, float], tuple[Tensor, Tensor]]


class Tuner:
    """Trains `classifier` in-place, without an `attack` for the control. Each step is seeded by its index."""

    def __init__(
        self,
        classifier: Classifier,
        images: TrainingImages,
        config: TrainingConfig,
        attack: BatchAttack | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.classifier, self.images, self.config, self.attack = classifier, images, config, attack
        self.device, self.clock, self.steps, self.seconds = images.device, clock, 0, 0.0
        fitting_steps = ATTACK_VALUE_COUNT // (config.batch_size * math.prod(images.shape))
        self.steps_per_attack = (
            min(MAX_STEPS_PER_ATTACK, max(1, fitting_steps)) if self.device.type == "cuda" else 1
        )
        classifier.to(self.device).float().input_dtype = torch.float32
        weights = [
            weight.requires_grad_() for weight in classifier.parameters() if weight.is_floating_point()
        ]
        self.batch_norms = [
            module for module in classifier.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)
        ]
        self._choose_formats()
        self.original = (
            copy.deepcopy(classifier).requires_grad_(False) if attack and config.anchor_weight else None
        )
        self.optimizer = torch.optim.AdamW(
            _group_by_depth(weights, config.depth_factors), weight_decay=WEIGHT_DECAY, fused=True
        )
        self._order = -1, torch.zeros(0)

    def compute_logits(self, views: Tensor) -> Tensor:
        return self._run_model(self.classifier, views)

    def compute_float_logits(self, views: Tensor) -> Tensor:
        """As `compute_logits`, without autocast, whose rounding can change a prediction."""
        return self.classifier(views.contiguous(memory_format=self.layout))

    def compute_loss(self, views: Tensor, labels: Tensor, clean_views: Tensor) -> Tensor:
        """Return the cross-entropy, plus the anchor: the cosine distance between the features of `views` and
        the original model's features of `clean_views`. A label alone says little about an image."""
        if self.original is None:
            return F.cross_entropy(self.compute_logits(views), labels)
        _, expected_features = forward_with_features(
            partial(self._run_model, self.original), self.original, clean_views
        )
        logits, features = forward_with_features(self.compute_logits, self.classifier, views)
        drift = 1 - F.cosine_similarity(features, expected_features).mean()
        return F.cross_entropy(logits, labels) + self.config.anchor_weight * drift

    def run_steps(self, budget: TrainingBudget) -> float:
        """Attack, take `steps_per_attack` steps, and return the last loss. It leaves the model in evaluation mode."""
        start_time, config = self.clock(), self.config
        with torch.random.fork_rng([self.device] * (self.device.type == "cuda")):
            self._seed_generators(self.steps)
            windows, labels = self.images.read_batch(
                self._get_indices(self.steps * config.batch_size, self.steps_per_attack * config.batch_size)
            )
            windows = config.augment(windows * 2 - 1).contiguous() / 2 + 0.5
            attacked_count = (
                self.steps_per_attack * max(1, round(config.adversarial_fraction * config.batch_size))
                if self.attack
                else 0
            )
            clean_views = self.images.crop_views(windows)
            groups = [(clean_views[attacked_count:], labels[attacked_count:], clean_views[attacked_count:])]
            if self.attack:
                progress = budget.compute_progress(self.steps, self.seconds)
                groups.append(
                    (
                        *self.attack(
                            self.compute_logits, windows[:attacked_count], labels[:attacked_count], progress
                        ),
                        clean_views[:attacked_count],
                    )
                )
        self._set_batch_norm_training(config.updates_statistics)
        for step in range(self.steps_per_attack):
            if step and self.steps >= budget.steps:
                break
            batch = [
                torch.cat([tensor[step :: self.steps_per_attack] for tensor in tensors])
                for tensors in zip(*groups, strict=True)
            ]
            progress = budget.compute_progress(self.steps + 0.5, self.seconds + self.clock() - start_time)
            loss = self.compute_loss(*batch)
            self._take_step(self.optimizer, loss, config.learning_rate * self._compute_schedule(progress))
        self._set_batch_norm_training(False)
        return self._finish_steps(loss, start_time)

    def get_state(self) -> Checkpoint:
        return {"network": self.classifier.network.state_dict(), "optimiser": self.optimizer.state_dict()}

    def load_state(self, state: Checkpoint) -> None:
        self.classifier.network.load_state_dict(state["network"])
        self.optimizer.load_state_dict(state["optimiser"])

    def _compute_schedule(self, progress: float) -> float:
        """Return the factor on the learning rate: a linear warm-up, then a linear decay."""
        return max(0, min(progress / WARM_UP_FRACTION, (1 - progress) / (1 - WARM_UP_FRACTION)))

    def _take_step(self, optimizer: torch.optim.Optimizer, loss: Tensor, learning_rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = learning_rate * group["factor"]
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        self.steps += 1

    def _finish_steps(self, loss: Tensor, start_time: float) -> float:
        if not math.isfinite(last_loss := loss.item()):
            raise AdvattackError(
                f"Training diverged. Set repair.learning_rate below {self.config.learning_rate:.1e}."
            )
        self.seconds += self.clock() - start_time
        return last_loss

    def _run_model(self, model: Classifier, views: Tensor) -> Tensor:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return model(views.contiguous(memory_format=self.layout))

    def _seed_generators(self, *numbers: int) -> None:
        seed = int(np.random.SeedSequence([self.config.seed, *numbers]).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def _get_indices(self, start: int, count: int) -> Tensor:
        """Return `count` indices from position `start` of the concatenated shuffled epochs."""
        training_indices = self.images.training_indices
        epoch, offset = divmod(start, len(training_indices))
        if self._order[0] != epoch:
            shuffled = np.random.default_rng([self.config.seed, epoch]).permutation(len(training_indices))
            self._order = epoch, training_indices[torch.from_numpy(shuffled)]
        indices = self._order[1][offset : offset + count]
        return (
            indices
            if len(indices) == count
            else torch.cat([indices, self._get_indices(start + len(indices), count - len(indices))])
        )

    def _set_batch_norm_training(self, is_training: bool) -> None:
        """No other layer leaves evaluation mode, because some models return other outputs in training mode."""
        for norm in self.batch_norms:
            norm.training = is_training

    def _choose_formats(self) -> None:
        """Select the fastest dtype and memory format that work. A model that calls `view` needs the default format."""
        views = torch.rand(2, self.images.shape[0], *self.images.view[2:], generator=torch.Generator()).to(
            self.device
        )
        fast, contiguous = get_fastest_dtype(self.device), torch.contiguous_format
        for self.dtype, self.layout in (
            (fast, torch.channels_last),
            (fast, contiguous),
            (torch.float32, contiguous),
        ):
            try:
                self.classifier.to(memory_format=self.layout)
                self.compute_logits(views).sum().backward()
                return
            except RuntimeError as error:
                failure = error
        with wrap_errors(
            "The classifier gives no gradients, so it cannot be trained", "Remove any no_grad or detach."
        ):
            raise failure


def _group_by_depth(weights: list[Tensor], factors: Sequence[float]) -> list[dict[str, object]]:
    """Return an equally large parameter group for each learning rate factor, in declaration order."""
    groups = np.array_split(np.arange(len(weights)), len(factors))
    return [
        {"params": [weights[index] for index in group], "factor": factor}
        for group, factor in zip(groups, factors, strict=True)
        if len(group)
    ]


def run_tuner(
    tuner: Tuner, budget: TrainingBudget, checkpoint: Path, title: str, search_seconds: float = 0
) -> float:
    """Use up `budget`, resuming from `checkpoint` if it exists. Return the seconds taken plus `search_seconds`."""
    if checkpoint.exists():
        with wrap_errors(f"Cannot read {checkpoint}", "Delete it to train from the start."):
            state = torch.load(checkpoint, map_location=tuner.device, weights_only=True)
            tuner.load_state(state)
            tuner.steps, tuner.seconds, search_seconds = state["progress"]
    last_save_time = -math.inf
    bar_format = "{desc}: {percentage:3.0f}%|{bar}| [{elapsed}<{remaining}{postfix}]"
    progress = budget.compute_progress(tuner.steps, tuner.seconds)
    with tqdm(
        desc=title, total=1, initial=progress, bar_format=bar_format, mininterval=2, smoothing=0
    ) as bar:
        while progress < 1:
            with wrap_errors("Training failed", "If memory ran out, lower repair.batch."):
                loss = tuner.run_steps(budget)
            progress = budget.compute_progress(tuner.steps, tuner.seconds)
            bar.set_postfix(step=tuner.steps, loss=loss, refresh=False)
            bar.update(progress - bar.n - 1e-9)  # tqdm warns if rounding takes it past its total
            if progress == 1 or time.monotonic() - last_save_time > CHECKPOINT_SECONDS:
                state = tuner.get_state() | {"progress": (tuner.steps, tuner.seconds, search_seconds)}
                with write_atomically(checkpoint) as temporary, temporary.open("wb") as file:
                    torch.save(state, file)
                last_save_time = time.monotonic()
    return float(tuner.seconds + search_seconds)
