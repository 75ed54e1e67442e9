"""Whether a repair for `light` helps under real light that it never saw, beside other fine-tuning of equal time.

A small CNN learns Yale B faces under near-frontal light, and is tested from 35 to 77 degrees. The first 12 people
chose `repair`'s hyperparameters, so this script uses the other 15.
"""

import argparse
from pathlib import Path

from PIL import Image
from real_shift_models import MODEL_SPECS, load_or_train, load_splits
from repair_baselines import (
    TRANSFORMS,
    compute_accuracy,
    prepare_trainer,
    print_summary,
    record_scores,
    train_baseline,
)

import advattack
from advattack.repair.config import RepairOptions

TUNING_PEOPLE_COUNT = 12
SPEC = next(spec for spec in MODEL_SPECS if spec.name.startswith("16-batch-none"))


def load_reported_splits(root):
    return {
        split: (
            images[labels >= TUNING_PEOPLE_COUNT],
            labels[labels >= TUNING_PEOPLE_COUNT] - TUNING_PEOPLE_COUNT,
        )
        for split, (images, labels) in load_splits(root).items()
    }


def write_dataset(splits, root):
    """Save the unshifted images as a user has them, in train/ and val/."""
    for split, name in (("train", "train"), ("held_out", "val")):
        for index, (image, label) in enumerate(zip(*splits[split], strict=True)):
            (directory := root / name / f"{label:02d}").mkdir(parents=True, exist_ok=True)
            Image.fromarray((255 * image[0]).round().byte().numpy()).save(directory / f"{index}.png")


def measure_seed(arguments):
    directory, splits = arguments.to / f"seed{arguments.seed}", load_reported_splits(arguments.data)
    write_dataset(splits, directory / "images")
    model = load_or_train(SPEC, *splits["train"], directory / "original.safetensors", arguments.seed)
    evaluation = advattack.evaluate(
        *("dataset=images", f"dataset.path={directory / 'images'}", "groups=[light]", "search.budget=4"),
        *("audit=false", f"device={arguments.device}", f"workers={arguments.workers}"),
        classifier=model,
        output=directory / "evaluation",
    )
    trainer = prepare_trainer(evaluation, RepairOptions(seed=arguments.seed), directory)

    def record_model(row, classifier, seconds, step_count):
        accuracies = {
            name: compute_accuracy(
                classifier, *(tensor.to(trainer.images.device) for tensor in splits[split])
            )
            for name, split in (("real light", "shifted"), ("clean", "held_out"))
        }
        record_scores(directory, row, {**accuracies, "seconds": seconds, "steps": step_count})

    record_model("none", trainer.original, 0, 0)
    seconds = trainer.train_repaired()
    (directory / "repair.checkpoint").unlink()
    print(trainer.metadata)
    record_model("repair", trainer.classifier, seconds, trainer.step_count)
    for name in TRANSFORMS:
        tuner = train_baseline(trainer, name, seconds, is_augmentation_timed=True)
        record_model(name, tuner.classifier, tuner.seconds, tuner.steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("to", type=Path, help="a new directory, which several seeds may share")
    parser.add_argument("--seed", type=int, help="without it, print the table of the seeds so far")
    parser.add_argument("--data", type=Path, help="the yale_b directory")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", default="auto")
    arguments = parser.parse_args()
    print_summary(arguments.to) if arguments.seed is None else measure_seed(arguments)
