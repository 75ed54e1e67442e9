"""Fine-tuning hyperparameters, with defaults that are inferred from the model and its training images."""

import dataclasses
import math
import statistics
from typing import Self

import torch

from advattack.models.classifier import Classifier
from advattack.repair.config import RepairOptions
from advattack.repair.training_images import TrainingImages, use_seed
from advattack.training.augment import Augment

DEFAULT_MINUTES = 5
DEFAULT_IMAGE_COUNT, MAX_DEFAULT_EPOCHS = 1_000_000, 20
BATCH_VALUE_COUNT, MIN_BATCH_SIZE, MAX_BATCH_SIZE = 2**21, 16, 256
RELATIVE_LEARNING_RATE = 0.025  # of the median weight, for each step on the largest batch
# On few images, a smaller model takes larger steps, where held-out images guard it.
LARGE_PARAMETER_COUNT, MAX_SMALL_MODEL_FACTOR = 10_000_000, 4
SHIFT_FRACTION = 0.08  # of the side
# With less, batch norm's new statistics would be noisier than those that the model came with.
MIN_IMAGES_FOR_STATISTICS, MIN_BATCH_FOR_STATISTICS = 2000, 32
# Of the learning rate, from the first layers to the last. While batch norm keeps its statistics, nothing
# rescales what an early layer's step does to all the later ones.
DEPTH_FACTORS = (0.3, 0.7, 1.5, 3.0)
INVARIANCE_VALUE_COUNT, MIN_INVARIANCE_IMAGES = 2**21, 64


@dataclasses.dataclass(frozen=True)
class TrainingBudget:
    """Training ends at whichever limit it reaches first."""

    steps: float = math.inf
    seconds: float = math.inf

    @classmethod
    def from_options(
        cls, options: RepairOptions, image_count: int, batch_size: int, min_steps: int = 0
    ) -> Self:
        if options.epochs is None and options.minutes is None:
            default_steps = math.ceil(min(DEFAULT_IMAGE_COUNT, MAX_DEFAULT_EPOCHS * image_count) / batch_size)
            return cls(max(min_steps, default_steps), 60 * DEFAULT_MINUTES)
        steps = math.ceil(options.epochs * image_count / batch_size) if options.epochs else math.inf
        return cls(steps, 60 * (options.minutes or math.inf))

    def compute_progress(self, steps: float, seconds: float) -> float:
        """Return the fraction of the budget that is used, from 0 to 1."""
        return min(1, max(steps / self.steps, seconds / self.seconds))


@dataclasses.dataclass(frozen=True)
class FamilyDefaults:
    """The hyperparameters that depend on the family of the run."""

    adversarial_fraction: float = 0.5  # of each batch
    anchor_weight: float = 0  # see `Tuner.compute_loss`; it needs an attack that keeps the batch's order
    learning_rate_factor: float = 1
    augment: Augment | None = None  # by default a shift, if the model tolerates one
    search_fraction: float = 1  # of the perturbed images. The others are random draws
    corner_fraction: float = 0  # of the random draws
    min_steps: int = 0  # of the default budget, unless its time ends first
    min_batches_per_epoch: int = 1
    is_guarded: bool = False  # whether images are held out


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """The hyperparameters of both a repair and its control."""

    batch_size: int
    learning_rate: float
    adversarial_fraction: float
    search_fraction: float
    corner_fraction: float
    anchor_weight: float
    augment: Augment
    updates_statistics: bool
    seed: int

    @property
    def depth_factors(self) -> tuple[float, ...]:
        return (1.0,) if self.updates_statistics else DEPTH_FACTORS

    @classmethod
    def from_options(
        cls, options: RepairOptions, classifier: Classifier, images: TrainingImages, defaults: FamilyDefaults
    ) -> Self:
        """Return `options`, with every missing value inferred."""
        power_of_two = 2 ** round(math.log2(BATCH_VALUE_COUNT / math.prod(images.shape)))
        preferred_size = min(MAX_BATCH_SIZE, power_of_two, len(images) // defaults.min_batches_per_epoch)
        batch_size = options.batch or max(2, min(len(images), max(MIN_BATCH_SIZE, preferred_size)))
        relative_rate = (
            defaults.learning_rate_factor * RELATIVE_LEARNING_RATE * math.sqrt(batch_size / MAX_BATCH_SIZE)
        )
        has_many_images = len(images) >= MIN_IMAGES_FOR_STATISTICS
        updates_statistics = has_many_images and batch_size >= MIN_BATCH_FOR_STATISTICS
        if defaults.is_guarded and not has_many_images:
            parameter_count = sum(weight.numel() for weight in classifier.parameters())
            relative_rate *= min(
                MAX_SMALL_MODEL_FACTOR, max(1, (LARGE_PARAMETER_COUNT / parameter_count) ** 0.25)
            )
        augment = defaults.augment or Augment(shift=round(SHIFT_FRACTION * min(images.shape[1:])))
        allows_flip, allows_shift = _find_invariances(classifier, images, augment.shift)
        if not (allows_shift or defaults.augment):
            augment = Augment()
        return cls(
            batch_size=batch_size,
            learning_rate=options.learning_rate or relative_rate * compute_median_weight(classifier),
            adversarial_fraction=options.share or defaults.adversarial_fraction,
            search_fraction=defaults.search_fraction,
            corner_fraction=defaults.corner_fraction,
            anchor_weight=defaults.anchor_weight,
            augment=dataclasses.replace(
                augment, flip=allows_flip if options.flip == "auto" else options.flip
            ),
            updates_statistics=updates_statistics,
            seed=options.seed,
        )


def compute_median_weight(classifier: Classifier) -> float:
    """Return the median RMS of the layers. It varies tenfold between models, while Adam's step size does not."""
    layers = [weight for weight in classifier.parameters() if weight.ndim > 1] or [*classifier.parameters()]
    return statistics.median_low(map(compute_rms, layers))


def compute_rms(weight: torch.Tensor) -> float:
    return float(weight.detach().float().square().mean().sqrt())


@torch.no_grad()
def _find_invariances(classifier: Classifier, images: TrainingImages, shift: int) -> tuple[bool, bool]:
    """Return whether a horizontal flip, and whether a random `shift`, preserves the accuracy of every class.

    Digits change with a flip, and a model of aligned faces relies on their positions.
    """
    count = max(MIN_INVARIANCE_IMAGES, INVARIANCE_VALUE_COUNT // math.prod(images.shape))
    indices = torch.from_numpy(images.collection.get_balanced_indices(count))
    is_correct = []
    with use_seed(0):
        for windows, labels in map(images.read_batch, indices.split(32)):
            views, shifted = images.crop_views(windows), Augment(shift=shift)(windows.cpu()).to(images.device)
            variants = views, views.flip(3), images.crop_views(shifted)
            is_correct.append(torch.stack([classifier(each).argmax(1) == labels for each in variants]))
    labels = images.labels[indices.to(images.device)]
    original, *others = (torch.bincount(labels, mask.double()) for mask in torch.cat(is_correct, 1))
    allows_flip, allows_shift = (
        bool(counts.sum() >= 0.95 * original.sum() and (counts >= 0.75 * original - 1).all())
        for counts in others
    )
    return allows_flip, allows_shift
