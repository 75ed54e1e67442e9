"""Repairs beside other ways to fine-tune a bundled CIFAR-10 CNN, each for the same time.

The rows differ only in what fills the perturbed part of each batch: all but the control are anchored to the
original's features. The torchvision rows' augmentation is not timed, as a data loader would hide it.
"""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from repair_baselines import (
    TRANSFORMS,
    compute_accuracy,
    prepare_trainer,
    print_summary,
    record_scores,
    train_baseline,
)
from torchvision.transforms import v2

import advattack
from advattack.natural.schema import NaturalSummary
from advattack.repair.config import RepairOptions

SEARCH = [
    "space=natural",
    "space.strength=0.5",
    "search.budget=60",
    "search.shrink=false",
    "control=0",
    "survey=0",
]


def build_test_sets(dataset, count, device):
    """torchvision's JPEG subsamples chroma and pixelation repeats pixels, unlike the `digital` group."""
    test = dataset.load("test")
    pixels, labels = torch.from_numpy(test.pixels), torch.from_numpy(test.labels).to(device)
    pixelated = F.interpolate(F.avg_pool2d(pixels[:count].float(), 2), scale_factor=2).round()
    sets = {"clean": pixels, "JPEG 25": v2.functional.jpeg(pixels[:count], 25), "pixelated": pixelated}
    return {name: (images.to(device) / 255, labels[: len(images)]) for name, images in sets.items()}


def measure_seed(arguments):
    directory = arguments.to / f"seed{arguments.seed}"
    overrides = ["dataset=cifar10", "classifier.role=guide", "audit=false", f"seeds=[{arguments.seed}]"]
    overrides += [f"device={arguments.device}", f"workers={arguments.workers}"]
    # It only names the model and the groups, so a few images will do.
    evaluation = advattack.evaluate(
        *overrides, "images=10", "search.budget=4", output=directory / "evaluation"
    )
    options = RepairOptions(seed=arguments.seed, groups="all", batch=64, minutes=arguments.seconds / 60)
    trainer = prepare_trainer(evaluation, options, directory)
    sets = build_test_sets(evaluation.experiment.dataset, arguments.corrupted, trainer.images.device)

    def record_model(row, classifier, step_count):
        trainer.classifier, weights = classifier, directory / f"{row}.safetensors"
        trainer.save_weights(weights)
        searched = advattack.run(
            *overrides,
            *SEARCH,
            f"images={arguments.images}",
            f"classifier.weights={weights}",
            output=directory / row,
        )
        scores = {
            "images seen": step_count * trainer.config.batch_size,
            "robust": 100 * NaturalSummary.from_json(searched.summary).attacked_accuracy,
        }
        record_scores(
            directory,
            row,
            scores | {name: compute_accuracy(classifier, *pair) for name, pair in sets.items()},
        )

    seconds = trainer.train_repaired()
    (directory / "repair.checkpoint").unlink()
    print(f"{seconds:.0f} s", trainer.metadata)
    record_model("repair", trainer.classifier, trainer.step_count)
    record_model("none", trainer.original, 0)
    for name in reversed(TRANSFORMS):
        tuner = train_baseline(trainer, name, seconds, is_augmentation_timed=False)
        record_model(name, tuner.classifier, tuner.steps)

    natural_run = advattack.run(*overrides, *SEARCH, "images=10", output=directory / "natural")
    options = RepairOptions(seed=arguments.seed, batch=64, minutes=seconds / 60)
    natural_trainer = prepare_trainer(natural_run, options, directory)
    print(f"{natural_trainer.train_repaired():.0f} s", natural_trainer.metadata)
    (directory / "repair.checkpoint").unlink()
    record_model("repair of a natural run", natural_trainer.classifier, natural_trainer.step_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("to", type=Path, help="a new directory, which several seeds may share")
    parser.add_argument("--seed", type=int, help="without it, print the table of the seeds so far")
    parser.add_argument("--seconds", type=float, default=300, help="of training, for the repair")
    parser.add_argument("--images", type=int, default=300, help="for the fresh search")
    parser.add_argument("--corrupted", type=int, default=2000, help="images for JPEG and pixelation")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", default="auto")
    arguments = parser.parse_args()
    print_summary(arguments.to) if arguments.seed is None else measure_seed(arguments)
