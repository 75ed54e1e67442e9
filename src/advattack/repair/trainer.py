"""Fine-tunes an image classifier and its control, skipping whichever is already saved."""

import copy
import dataclasses
import json
import time
from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import numpy as np
import safetensors.torch
import torch

from advattack.cores import resolve_workers
from advattack.data.image_collection import ImageCollection
from advattack.data.image_directory import ImageDirectory
from advattack.errors import AdvattackError
from advattack.evaluation.comparison.images import ImageConfig, load_verified_classifier
from advattack.files import write_atomically, write_text
from advattack.hardware import limit_torch_threads
from advattack.models.classifier import Classifier
from advattack.models.inputs import load_model_images
from advattack.repair.base import Trainer
from advattack.repair.training_config import FamilyDefaults, TrainingBudget, TrainingConfig
from advattack.repair.training_images import PATH_HINT, TrainingImages
from advattack.repair.tuning import BatchAttack, Tuner, run_tuner

PROGRESS_FILE = "training.json"
UNSUPPORTED_SUFFIXES = (".onnx", ".pt2")
ROUNDS_MESSAGE = "This run's search is part of every step. Leave out repair.rounds, and set repair.epochs."


class ImageTrainer[ConfigT: ImageConfig](Trainer[ConfigT]):
    """A subclass's `train_repaired` trains `classifier` on `images`, through `run_phase`.

    Attributes:
        original: The run's model. `prepare_training` sets this and the attributes below.
        classifier: The copy that is being trained.
        images: The training images.
        config: The hyperparameters, which the repair and the control have in common.
        budget: The length of the repair's training.
    """

    defaults: ClassVar[FamilyDefaults] = FamilyDefaults()
    # Whether a dataset without splits has a hold-out set whatever the model was trained on.
    always_holds_out: ClassVar[bool] = False
    clock = staticmethod(time.monotonic)  # of the training budget

    @abstractmethod
    def train_repaired(self) -> float:
        """Fine-tune `classifier` on adversarial examples, and return the seconds taken, searches included."""

    @cached_property
    def workers(self) -> int:
        return resolve_workers(self.run.experiment.workers)

    def hash_training_data(self) -> str:
        model = self._load_trainable()
        collections = [self._open_images(model)[0], *self.open_unlabeled(model)]
        return "".join(images.compute_fingerprint(range(len(images)), self.workers) for images in collections)

    def open_unlabeled(self, model: Classifier) -> list[ImageCollection]:
        """Return the images of `repair.unlabeled`, resized for `model`. Any class directories are ignored."""
        if (path := self.options.unlabeled) is None:
            return []
        if not self.defaults.is_guarded:
            raise AdvattackError("repair.unlabeled requires a natural run or an evaluation. Leave it out.")
        if not path.is_dir():
            raise AdvattackError(f"There is no directory {path}. Check repair.unlabeled.")
        images = ImageDirectory(path=path).open_images("train", hold_out=False)
        return [images.replace(read=lambda index: model.resize_image(images.read(index)), labels=None)]

    def train_models(self, output_path: Path) -> tuple[ConfigT, ConfigT]:
        if output_path.suffix in UNSUPPORTED_SUFFIXES:
            raise AdvattackError(
                "A repair writes a state dict. Give --to a name that ends in .pt or .safetensors."
            )
        control_path = self.work_directory / f"control{output_path.suffix}"
        progress_path, repair_seconds = self.work_directory / PROGRESS_FILE, None
        if progress_path.exists() and output_path.exists():
            repair_seconds, self.metadata = json.loads(progress_path.read_bytes()).values()
        elif output_path.exists():
            raise AdvattackError(
                f"{output_path} exists, and a repair overwrites nothing. Give --to a new file."
            )
        if repair_seconds is None or (self.options.control and not control_path.exists()):
            with limit_torch_threads(self.workers), torch.inference_mode(False), torch.enable_grad():
                self.prepare_training()
                if repair_seconds is None:
                    repair_seconds = self.train_repaired()
                    self._finish_model(output_path, "Repaired", repair_seconds, repair_seconds)
                if self.options.control:
                    self._reset_classifier()
                    control_seconds = self.run_phase(None, TrainingBudget(seconds=repair_seconds), "control")
                    self._finish_model(control_path, "Control", control_seconds, repair_seconds)
        return self.build_experiment(output_path), self.build_experiment(control_path)

    def prepare_training(self) -> None:
        """Load the model and the training images, and choose the hyperparameters."""
        self.original = self._load_trainable()
        training, self.test_images = self._open_images(self.original)
        self.images = self.read_training_images(training)
        self.config = TrainingConfig.from_options(self.options, self.original, self.images, self.defaults)
        self.budget = TrainingBudget.from_options(
            self.options, len(self.images), self.config.batch_size, self.defaults.min_steps
        )
        self.metadata |= {
            "Training images": len(self.images),
            "Left out, as copies of test images": len(training) - len(self.images),
            "Batch": self.config.batch_size,
            "Peak learning rate": self.config.learning_rate,
            "Mirror images": self.config.augment.flip,
            "Random shift, in pixels": self.config.augment.shift,
            "Batch norm's statistics": "updated" if self.config.updates_statistics else "frozen",
        }
        if self.defaults.is_guarded:
            self.images.hold_out(self.options.seed)
            self.metadata["Held-out images"] = len(self.images.held_out_indices)
        self._reset_classifier()

    def read_training_images(self, images: ImageCollection) -> TrainingImages:
        """Return the resized `images`, without copies of the test images."""
        return TrainingImages(
            images, self.test_images, self.original, self.original.scale.device, self.workers
        )

    def get_phase_config(self) -> TrainingConfig:
        """Return `config` with a seed that no earlier phase had."""
        return dataclasses.replace(self.config, seed=self.config.seed * 2**32 + self.step_count)

    def run_phase(
        self, attack: BatchAttack | None, budget: TrainingBudget, name: str, search_seconds: float = 0
    ) -> float:
        """Train `classifier` with a checkpoint and a progress bar called `name`, and return the seconds taken."""
        tuner = Tuner(self.classifier, self.images, self.get_phase_config(), attack, self.clock)
        seconds = run_tuner(tuner, budget, self.work_directory / f"{name}.checkpoint", name, search_seconds)
        self.step_count += tuner.steps
        return seconds

    def save_weights(self, path: Path) -> None:
        """Save the state dict of `classifier`, with the original model's keys and dtypes."""
        original_state = self.original.network.state_dict()
        state = dict(self.classifier.network.state_dict())
        for name, value in state.items():
            if torch.is_tensor(value):
                state[name] = value.detach().to("cpu", original_state[name].dtype).contiguous().clone()
        with write_atomically(path) as temporary, temporary.open("wb") as file:
            if path.suffix == ".safetensors":
                file.write(safetensors.torch.save(state))
            else:
                torch.save(state, file)

    def build_experiment(self, weights: Path) -> ConfigT:
        """Return the run's experiment with other weights. Its settings have already passed the model checks."""
        # Every source that gives gradients has `weights`, but the base class does not.
        classifier = dataclasses.replace(self.run.experiment.classifier, weights=weights)  # type: ignore[call-arg]
        return dataclasses.replace(self.run.experiment, classifier=classifier, check=False, unnamed=())

    def _reset_classifier(self) -> None:
        self.classifier, self.step_count = copy.deepcopy(self.original), 0

    def _finish_model(self, path: Path, name: str, seconds: float, repair_seconds: float) -> None:
        epochs = self.step_count * self.config.batch_size / len(self.images.training_indices)
        self.metadata[name] = f"{seconds:,.1f} s, {self.step_count:,} steps, {epochs:,.1f} epochs"
        write_text(
            self.work_directory / PROGRESS_FILE,
            json.dumps({"seconds": repair_seconds, "facts": self.metadata}),
        )
        self.save_weights(path)
        for checkpoint in self.work_directory.glob("*.checkpoint"):
            checkpoint.unlink()

    def _load_trainable(self) -> Classifier:
        classifier, source = load_verified_classifier(self.run), self.run.experiment.classifier
        if not classifier.differentiable:
            raise AdvattackError(
                f"This classifier={source.kind} gives no gradients, so it cannot be repaired. Run the torch model "
                "behind it, and repair that. To train it yourself, use `advattack export --split` or "
                "advattack.NaturalSearch."
            )
        if getattr(source, "factory", "") is None:
            raise AdvattackError(
                "A .pt2 file is a frozen program, and new weights need the model's code. Run it with "
                "classifier.factory=package.module:function, and repair that."
            )
        if not any(weight.is_floating_point() for weight in classifier.parameters()):
            raise AdvattackError(
                "The classifier has no weights to train. If it is quantized, repair its float model."
            )
        classifier.labels_only = False  # `outputs=labels` hides the scores from the search, not from training
        return classifier

    def _open_images(self, model: Classifier) -> tuple[ImageCollection, ImageCollection]:
        """Return the training images, and the test images that must stay out of training."""
        dataset, path = self.run.experiment.dataset, self.options.path
        hold_out = self.always_holds_out or model.trained_here
        if not dataset.is_available() and isinstance(dataset, ImageDirectory):
            raise AdvattackError(
                "A repair needs real training images, and the run has none. Add dataset.path=DIRECTORY."
            )
        test = load_model_images(model, dataset, "test", hold_out)
        if test.labels is None:
            raise AdvattackError(
                "The run's images have no labels, so the effect of a repair cannot be measured."
            )
        if path and not path.exists():
            raise AdvattackError(f"There is no {path}. Check repair.path.")
        if path:
            # The run's `annotations` and `label` describe the test images, whose file names may recur here.
            custom_dataset = (
                dataclasses.replace(dataset, path=path, annotations=None, label=None)
                if isinstance(dataset, ImageDirectory)
                else ImageDirectory(path=path)
            )
            training = _align_labels(
                load_model_images(model, custom_dataset, "train", hold_out=False), test, path
            )
        elif dataset.is_split() or hold_out:
            training = load_model_images(model, dataset, "train")
        else:
            raise AdvattackError(
                "There are no training images: the dataset has no train and test splits, so the run was tested on "
                f"all of it. {PATH_HINT}"
            )
        if training.labels is None:
            raise AdvattackError(f"The training images have no labels. {PATH_HINT}")
        return training.select(training.get_balanced_indices(self.options.images)), test


def _align_labels(training: ImageCollection, test: ImageCollection, path: Path) -> ImageCollection:
    """Give `training` the class indices of `test`. A directory that lacks a class numbers the others differently."""
    if training.labels is None or training.class_names == test.class_names:
        return training
    index_by_name = {name: index for index, name in enumerate(test.class_names)}
    if unknown := {training.class_names[label] for label in training.labels} - index_by_name.keys():
        raise AdvattackError(
            f"{path} has the class {min(unknown)!r}, which the run lacks. Rename or remove it."
        )
    # A class that the run lacks, and the padding of `alternatives`, map to -1.
    index_map = np.array([*(index_by_name.get(name, -1) for name in training.class_names), -1])
    alternatives = None if training.alternatives is None else index_map[training.alternatives]
    return training.replace(labels=index_map[training.labels], alternatives=alternatives)
