"""Loads a run's classifier. The Olivetti faces CNN is not bundled, so it is trained on first use."""

import logging
from pathlib import Path

import torch
import yaml
from filelock import FileLock

from advattack.data.images import ImageDataset
from advattack.files import CONFIGS, get_cache_directory, hash_file
from advattack.models.classifier import Classifier
from advattack.models.classifier_sources import BundledClassifier, ClassifierSource, TrainedClassifier

log = logging.getLogger(__name__)
FACES_CONFIG_PATH = CONFIGS / "model" / "olivetti_victim.yaml"


def load_or_train(source: ClassifierSource, dataset: ImageDataset, device: torch.device) -> Classifier:
    """Return `source.load(...)`, after training the default Olivetti classifier if `source` selects it."""
    if isinstance(source, BundledClassifier) and (dataset.kind, source.role) == ("olivetti", "victim"):
        source = TrainedClassifier(
            path=get_faces_weights(dataset), weights=source.weights, outputs=source.outputs
        )
    return source.load(dataset.kind, device)


def get_faces_weights(dataset: ImageDataset) -> Path:
    """Return the cached weights of the faces CNN, training it if they are missing.

    Training uses one CPU thread, so that `device` and `workers` do not affect the weights.
    """
    output_directory = get_cache_directory("models") / f"olivetti-{hash_file(FACES_CONFIG_PATH)[:12]}"
    weights_path = output_directory / "victim.safetensors"
    # Of several concurrent tasks, one trains and the others wait.
    with FileLock(output_directory.with_suffix(".lock")):
        if not weights_path.exists():
            from advattack.training.classifier import ClassifierTrainingConfig
            from advattack.training.train import Training, train

            log.info("Training the faces CNN; later runs reuse it.")
            values = yaml.safe_load(FACES_CONFIG_PATH.read_bytes())
            config = ClassifierTrainingConfig(**{key: values[key] for key in values if key != "_target_"})
            train(
                Training(
                    dataset=dataset,
                    name="victim",
                    model=config,
                    output=output_directory,
                    device="cpu",
                    workers=1,
                )
            )
    return weights_path
