"""`repair` for runs on a generator: rounds of an audited search, each followed by training."""

import dataclasses
import logging
import math
import time

import numpy as np
import torch
from torch import Tensor

from advattack.data.image_collection import convert_image
from advattack.errors import AdvattackError
from advattack.evaluation.comparison.images import subsample_failures
from advattack.experiment.families import create_runner, load_failures
from advattack.latent.config import LatentConfig
from advattack.latent.schema import LatentSummary
from advattack.models.logits import compute_log_odds
from advattack.repair.mix import LogitsFunction
from advattack.repair.pixel import run_pgd
from advattack.repair.trainer import ImageTrainer
from advattack.repair.training_config import FamilyDefaults, TrainingBudget
from advattack.repair.training_images import use_seed
from advattack.repair.tuning import BatchAttack
from advattack.storage.failures import Failures
from advattack.training.augment import Augment

log = logging.getLogger(__name__)
DEFAULT_ROUNDS = 3
FIRST_SEED = 2**30  # of the searches for training; far above the seeds that runs count up from
MAX_ROUND_BYTES = 2**28  # of one round's failures
# Of the adversarial part of a batch. The failures are few, and each is seen many times.
FAILURE_FRACTION = 0.2
# The fraction that PGD perturbs decays in the last round, which recovers the clean accuracy that it costs.
INITIAL_PGD_FRACTION, FINAL_PGD_FRACTION = 0.8, 0.15
PGD_STEPS = 2
MAX_EPSILON = 0.1  # of the pixel range, so that a perturbed image keeps its class


class LatentTrainer(ImageTrainer[LatentConfig]):
    defaults = FamilyDefaults(learning_rate_factor=2, augment=Augment(shift=1, rotate=10, zoom=0.1))
    always_holds_out = True  # the search itself uses no real image

    def train_repaired(self) -> float:
        if LatentSummary.from_json(self.run.store.summary).distinct is None:
            raise AdvattackError(
                f"{self.run.store.path} is not audited, and a model must not learn from images that may have "
                "lost their class. Run `advattack audit` on it with a validator (judges=)."
            )
        round_count = self.options.rounds or DEFAULT_ROUNDS
        round_budget = TrainingBudget(
            max(1, self.budget.steps / round_count), self.budget.seconds / round_count
        )
        pixels, labels, seconds = [], [], 0.0
        for round_number in range(1, round_count + 1):
            log.info("Round %d of %d.", round_number, round_count)
            start_time = time.monotonic()
            failures = self._search_failures(round_number)
            pixels += [self._to_window(failures.read(index)) for index in range(len(failures))]
            labels += failures.index["label"].tolist()
            attack = self._build_attack(pixels, labels, round_number == round_count) if labels else None
            seconds += self.run_phase(
                attack, round_budget, f"round {round_number}", time.monotonic() - start_time
            )
        self.metadata["Failures learnt from"] = len(labels)
        return seconds

    def _search_failures(self, round_number: int) -> Failures:
        """Repeat the run's search and audit on the current weights, with a seed that no comparison uses."""
        weights = self.work_directory / "rounds" / f"{round_number}.pt"
        if not weights.exists():
            self.save_weights(weights)
        seed = FIRST_SEED + (self.options.seed * 1000 + round_number) % (FIRST_SEED // 2)
        while seed in self.run.experiment.seeds:
            seed += 1
        experiment = dataclasses.replace(
            self.build_experiment(weights),
            seeds=(seed,),
            labels=None,
            audit=True,
            output=weights.with_suffix(""),
        )
        failures = load_failures(create_runner(experiment).run(), experiment, False)
        return subsample_failures(failures, MAX_ROUND_BYTES // math.prod(self.images.shape))

    def _build_attack(self, pixels: list[np.ndarray], labels: list[int], is_last_round: bool) -> BatchAttack:
        """Return an attack that mixes these failures with training images, and applies PGD to both.

        A model that learns the failures alone overfits their generator, and fails on another's images.
        """
        device, epsilon = self.images.device, self._estimate_epsilon()
        failure_pixels = torch.from_numpy(np.stack(pixels)).to(device)
        failure_labels = torch.tensor(labels, device=device)
        decay = INITIAL_PGD_FRACTION - FINAL_PGD_FRACTION if is_last_round else 0

        def attack_batch(
            model: LogitsFunction, windows: Tensor, labels: Tensor, progress: float
        ) -> tuple[Tensor, Tensor]:
            failure_count = math.ceil(FAILURE_FRACTION * len(labels))
            indices = torch.randint(len(failure_labels), (failure_count,), device=device)
            order = torch.randperm(len(labels))
            failures = self.config.augment(failure_pixels[indices] / 127.5 - 1) / 2 + 0.5
            views = self.images.crop_views(torch.cat([failures, windows[failure_count:]])[order])
            labels = torch.cat([failure_labels[indices], labels[failure_count:]])[order]
            pgd_count = math.ceil(len(labels) * (INITIAL_PGD_FRACTION - decay * progress**2))
            views[:pgd_count] = run_pgd(model, views[:pgd_count], labels[:pgd_count], epsilon, PGD_STEPS)
            return views, labels

        return attack_batch

    def _to_window(self, image: np.ndarray) -> np.ndarray:
        """Resize a generated image to the shape of the training windows."""
        resized = self.original.resize_image(image) if self.original.resize_crop else image
        channels, height, width = self.images.shape
        return convert_image(resized, channels, (height, width))

    def _estimate_epsilon(self) -> float:
        """Return the median L-infinity distance to the decision boundary of the linearized original model."""
        with use_seed(0):
            windows, labels = self.images.read_batch(
                torch.randperm(len(self.images))[: self.config.batch_size]
            )
        views = self.images.crop_views(windows).requires_grad_()
        log_odds = compute_log_odds(self.original(views), labels)
        (gradient,) = torch.autograd.grad(log_odds.sum(), views)
        distances = log_odds.detach() / gradient.flatten(1).abs().sum(1)
        return float(distances.nanmedian().nan_to_num().clamp(0, MAX_EPSILON))
