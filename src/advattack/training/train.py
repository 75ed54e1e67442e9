"""`advattack train`: trains one model, and saves it with its scores."""

import json
from pathlib import Path

import torch
from pydantic import InstanceOf
from torch import nn

from advattack.cores import resolve_workers
from advattack.data.images import ImageDataset, ImageSet
from advattack.data.user_images import UserImages
from advattack.errors import AdvattackError, wrap_errors
from advattack.files import write_atomically, write_text
from advattack.hardware import limit_torch_threads, resolve_device
from advattack.models.architectures.resnet import ResNet
from advattack.models.trained import ArchitectureSpec, load_trained, save_trained
from advattack.settings import Device, Index, UserPath, Workers, describe, settings
from advattack.training.classifier import ClassifierTrainer, ClassifierTrainingConfig
from advattack.training.generator import GeneratorTrainer, GeneratorTrainingConfig
from advattack.training.loop import Trainer, run_training

ModelTrainingConfig = ClassifierTrainingConfig | GeneratorTrainingConfig


@settings
class Training:
    """The settings of `advattack train`. `teacher` is trained first, if the generator needs one."""

    dataset: InstanceOf[ImageDataset]
    name: str  # of the file, without its suffix
    model: InstanceOf[ClassifierTrainingConfig] | InstanceOf[GeneratorTrainingConfig]
    teacher: InstanceOf[ClassifierTrainingConfig] | None = None
    seed: Index = 0
    output: UserPath = Path("results/models")
    device: Device = "auto"
    workers: Workers = "auto"


def train(training: Training) -> dict[str, str | float]:
    """Train or resume, and save `output/name.safetensors`.

    Returns:
        The path under "weights", and a classifier's "test_accuracy" or the path of a generator's "samples".
    """
    images = training.dataset.load("train")
    device = resolve_device(training.device)
    with (
        limit_torch_threads(resolve_workers(training.workers)),
        torch.random.fork_rng([device] if device.type == "cuda" else []),
    ):
        teacher = None
        if isinstance(training.model, GeneratorTrainingConfig) and training.model.needs_teacher:
            if training.teacher is None or training.teacher.architecture != "resnet":
                raise AdvattackError(
                    "model.drifting and model.agreement need a teacher, and it must be a resnet."
                )
            name = f"{training.dataset.kind}_teacher"
            teacher, _ = load_trained(_train_model(training, name, training.teacher, images, device, None))
        assert teacher is None or isinstance(teacher, ResNet)
        path = _train_model(training, training.name, training.model, images, device, teacher)
        network, architecture_spec = load_trained(path)
        report: dict[str, str | float] = {"weights": str(path)}
        if isinstance(training.model, GeneratorTrainingConfig):
            report["samples"] = str(_save_samples(network, architecture_spec, path.with_suffix(".png")))
        else:
            report["test_accuracy"] = _compute_accuracy(
                network.to(device), training.dataset.load("test"), device
            )
    write_text(path.with_suffix(".json"), json.dumps(report | {"config": describe(training)}, indent=2))
    return report


def _train_model(
    training: Training,
    name: str,
    training_config: ModelTrainingConfig,
    images: ImageSet,
    device: torch.device,
    teacher: ResNet | None,
) -> Path:
    torch.manual_seed(training.seed)
    config = {
        "dataset": describe(training.dataset),
        "model": describe(training_config),
        "seed": training.seed,
        "device": device.type,
    }
    if isinstance(training.dataset, UserImages):  # the same path may hold other images by now
        config["set of images"] = images.compute_fingerprint()
    # These two are applied after training, so they are free to change.
    truncation = config["model"].pop("truncation", 1.0)
    config["model"].pop("emphasis", None)
    architecture_spec = ArchitectureSpec(
        training_config.architecture,
        training_config.arguments,
        list(images.pixels.shape[1:]),
        list(images.class_names),
        truncation,
    )
    with wrap_errors(f"Cannot build the {training_config.architecture} network", "Check model.arguments."):
        network = architecture_spec.build()
    trainer: Trainer
    if isinstance(training_config, GeneratorTrainingConfig):
        trainer = GeneratorTrainer(training_config, network, images, device, teacher)
    else:
        trainer = ClassifierTrainer(training_config, network, images, device)
    path = training.output / f"{name}.safetensors"
    save_trained(
        path, run_training(trainer, path.with_suffix(".checkpoint"), config, name).cpu(), architecture_spec
    )
    return path


@torch.no_grad()
def _compute_accuracy(network: nn.Module, images: ImageSet, device: torch.device) -> float:
    batches = torch.from_numpy(images.pixels).split(250)
    predicted = torch.cat([network(batch.to(device) / 127.5 - 1).argmax(1).cpu() for batch in batches])
    return float((predicted.numpy() == images.labels).mean())


@torch.no_grad()
def _save_samples(
    network: nn.Module, architecture_spec: ArchitectureSpec, path: Path, columns: int = 16
) -> Path:
    """Save a grid of uncurated samples, with one row for each of the first 20 classes."""
    from torchvision.utils import save_image

    labels = torch.arange(min(20, len(architecture_spec.class_names))).repeat_interleave(columns)
    z = torch.randn(
        len(labels), architecture_spec.arguments["latent_dim"], generator=torch.Generator().manual_seed(0)
    )
    with write_atomically(path) as temporary:
        save_image(
            network(z * architecture_spec.truncation, labels) / 2 + 0.5, temporary, "png", nrow=columns
        )
    return path
