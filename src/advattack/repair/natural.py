"""`repair` for natural runs."""

from abc import abstractmethod

from advattack.errors import AdvattackError
from advattack.natural.config import ImageSearchConfig, NaturalConfig
from advattack.repair.dense import MIN_VIEW_SIDE, DenseTargets, keep_aligned_groups
from advattack.repair.guard import GuardedTuner
from advattack.repair.mix import PerturbationMix
from advattack.repair.trainer import ROUNDS_MESSAGE, ImageTrainer
from advattack.repair.training_config import FamilyDefaults
from advattack.repair.tuning import run_tuner


class PerturbationTrainer[ConfigT: ImageSearchConfig](ImageTrainer[ConfigT]):
    """Trains on a mix of natural perturbations, and holds out images to guard the clean accuracy."""

    defaults = FamilyDefaults(
        adversarial_fraction=0.75,
        anchor_weight=8,
        search_fraction=0.85,
        corner_fraction=0.75,
        min_steps=1200,
        min_batches_per_epoch=8,
        is_guarded=True,
    )

    @abstractmethod
    def build_mix(self) -> PerturbationMix:
        """Return the groups to train on, at their requested strengths."""

    def create_tuner(self) -> GuardedTuner:
        mix = self.build_mix()
        dense_targets = self._create_dense_targets(mix)
        return GuardedTuner(
            self.classifier, self.images, self.get_phase_config(), mix, dense_targets, self.clock
        )

    def train_repaired(self) -> float:
        if self.options.rounds:
            raise AdvattackError(ROUNDS_MESSAGE)
        tuner = self.create_tuner()
        seconds = run_tuner(tuner, self.budget, self.work_directory / "repair.checkpoint", "repair")
        self.step_count += tuner.steps
        self.metadata |= {f"Trained on {group.name}": group.format_strength() for group in tuner.mix.groups}
        start_time = self.clock()
        self.metadata |= tuner.select_checkpoint()
        return seconds + self.clock() - start_time

    def _create_dense_targets(self, mix: PerturbationMix) -> DenseTargets | None:
        """They need batch norm's statistics to stay, which they do with few images or a small batch."""
        unlabeled = [*map(self.read_training_images, self.open_unlabeled(self.original))]
        is_suitable = keep_aligned_groups(mix).groups and not self.config.updates_statistics
        dense_targets = DenseTargets.create(self.original, [self.images, *unlabeled]) if is_suitable else None
        if unlabeled and not dense_targets:
            raise AdvattackError(
                f"repair.unlabeled requires dense targets: a convolutional model that takes any size, inputs of at "
                f"least {MIN_VIEW_SIDE} px, frozen batch norm, and a built-in group other than pose. Leave it out."
            )
        if dense_targets:
            self.metadata["Images for dense targets"] = len(dense_targets.entries)
        return dense_targets


class NaturalTrainer(PerturbationTrainer[NaturalConfig]):
    """Each perturbed image gets all of the run's perturbations, as in the run's search."""

    def build_mix(self) -> PerturbationMix:
        return PerturbationMix.from_space(
            self.run.experiment.ranges.restrict_to_channels(self.images.shape[0])
        )
