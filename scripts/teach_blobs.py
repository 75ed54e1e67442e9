"""Fine-tune a trained CIFAR-10 guide to be uncertain on shapeless images. It takes minutes on one core."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from advattack.data.builtin import Cifar10
from advattack.data.images import ImageSet
from advattack.models.trained import load_trained, save_trained
from advattack.training.augment import Augment
from advattack.training.blobs import destroy_shapes
from advattack.training.classifier import ClassifierTrainer, ClassifierTrainingConfig
from advattack.training.loop import run_training

TRAINING_IMAGES, TEST_IMAGES = 25_000, 2000


@torch.no_grad()
def print_scores(network, test):
    torch.manual_seed(0)
    images, labels = torch.from_numpy(test.pixels[:TEST_IMAGES]) / 127.5 - 1, test.labels[:TEST_IMAGES]
    blobs, uniform_weights = destroy_shapes(images)
    for name, inputs, expected in (
        ("Test images", images, labels),
        ("Blobs", blobs[uniform_weights == 1], labels[uniform_weights == 1]),
    ):
        probabilities = torch.cat([network(batch).softmax(1) for batch in inputs.split(50)]).numpy()
        is_correct, is_confident = (
            probabilities.argmax(1) == expected,
            probabilities[range(len(expected)), expected] >= 0.9,
        )
        print(
            f"{name}: {is_correct.mean():.1%} of {len(expected):,} get their label, "
            f"{is_confident.mean():.1%} at 0.9 or more"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("guide", type=Path)
    parser.add_argument("--to", type=Path, required=True)
    arguments = parser.parse_args()
    train, test = Cifar10().load("train"), Cifar10().load("test")
    network, architecture_spec = load_trained(arguments.guide)
    print_scores(network, test)
    config = ClassifierTrainingConfig(
        architecture=architecture_spec.architecture,
        arguments=architecture_spec.arguments,
        epochs=1,
        batch=64,
        learning_rate=0.01,
        augment=Augment(shift=2, flip=True),
        blobs=0.5,
    )
    subset = ImageSet(train.pixels[:TRAINING_IMAGES], train.labels[:TRAINING_IMAGES], train.class_names)
    trainer = ClassifierTrainer(config, network.train().requires_grad_(), subset, torch.device("cpu"))
    with TemporaryDirectory() as directory:
        save_trained(
            arguments.to, run_training(trainer, Path(directory, "checkpoint"), {}, "guide"), architecture_spec
        )
    print_scores(load_trained(arguments.to)[0], test)
