"""The interface between `repair` and a family of experiments."""

import pkgutil
from abc import ABC, abstractmethod
from pathlib import Path

from advattack.evaluation.comparison.adapter import Run
from advattack.experiment.config import ExperimentConfig
from advattack.repair.config import RepairOptions


class Trainer[ConfigT: ExperimentConfig](ABC):
    """Trains a repaired model and its control. The module `pixel` has `PixelTrainer`, and so on.

    Attributes:
        work_directory: Receives the control and the checkpoints.
        metadata: JSON values for the report, by caption, as in {"Training images": 8000}.
    """

    def __init__(self, run: Run[ConfigT], options: RepairOptions, work_directory: Path) -> None:
        self.run, self.options, self.work_directory = run, options, work_directory
        self.metadata: dict[str, object] = {}

    @abstractmethod
    def hash_training_data(self) -> str | None:
        """Return a digest of the training data, or None if the run's manifest covers it. Writes nothing."""

    @abstractmethod
    def train_models(self, output_path: Path) -> tuple[ConfigT, ConfigT]:
        """Write the repaired model to `output_path`, atomically. A repeated call resumes.

        The caller has checked that `output_path` is new or belongs to this repair, and that `work_directory`
        was written with the same run and options.

        Returns:
            The run's experiment with the repaired model, and with the control. The control's file need not
            exist unless `options.control` is set.
        """


def create_trainer(
    run: Run[ExperimentConfig], options: RepairOptions, work_directory: Path
) -> Trainer[ExperimentConfig]:
    """Return the trainer of the run's family, importing only that family."""
    trainer_class: type[Trainer[ExperimentConfig]] = pkgutil.resolve_name(
        f"advattack.repair.{run.store.family}:{run.store.family.title()}Trainer"
    )
    return trainer_class(run, options, work_directory)
