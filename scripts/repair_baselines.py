"""Other ways to fine-tune a model, in `repair`'s own training loop, for the scripts that compare them with it."""

import copy
import json
import time

import pandas as pd
import torch
from torchvision.transforms import v2

from advattack.evaluation.comparison.adapter import Run
from advattack.repair.base import create_trainer
from advattack.repair.targets import resolve_targets
from advattack.repair.training_config import TrainingBudget
from advattack.repair.tuning import Tuner

TRANSFORMS = {
    "control": None,
    "TrivialAugment": v2.TrivialAugmentWide(interpolation=2),
    "AugMix": v2.AugMix(),
}
DRAWS_PER_BATCH = 8  # torchvision makes one draw for all the images of a call


def prepare_trainer(result, options, directory):
    """Return the trainer that `repair` would use. A single CPU thread is timed in CPU time."""
    run = Run(result, result.experiment)
    if result.family == "evaluation":
        run, options = resolve_targets(run, options)
    trainer = create_trainer(run, options, directory)
    torch.set_num_threads(trainer.workers)
    trainer.prepare_training()
    if trainer.images.device.type == "cpu" and trainer.workers == 1:
        trainer.clock = time.process_time
    return trainer


def train_baseline(trainer, name, seconds, *, is_augmentation_timed):
    """Return a tuner that has trained the original for `seconds`, on the repair's images and hyperparameters.

    A transform fills the part of each batch that `repair` perturbs, and has the same anchor.
    """

    def read_clock():
        if trainer.images.device.type == "cuda":
            torch.cuda.synchronize()
        return trainer.clock()

    def transform_batch(model, windows, labels, progress):
        start_time = read_clock()
        groups = (windows * 255).round().byte().chunk(DRAWS_PER_BATCH * min(tuner.steps_per_attack, 4))
        images = torch.cat([*map(TRANSFORMS[name], groups)]) / 255
        if not is_augmentation_timed:
            tuner.seconds -= read_clock() - start_time
        return images, labels

    attack = transform_batch if TRANSFORMS[name] else None
    tuner = Tuner(copy.deepcopy(trainer.original), trainer.images, trainer.config, attack, trainer.clock)
    while tuner.seconds < seconds:
        tuner.run_steps(TrainingBudget(seconds=seconds))
    return tuner


@torch.no_grad()
def compute_accuracy(classifier, images, labels):
    predictions = torch.cat([classifier(batch).argmax(1) for batch in images.split(250)])
    return 100 * float((predictions == labels).double().mean())


def record_scores(directory, row, scores):
    """Save one row of one seed, for `print_summary`."""
    (directory / f"{row}.json").write_text(json.dumps({"row": row, **scores}))
    print(directory.name, row, scores, flush=True)


def print_summary(directory):
    """Print each row's mean and standard deviation over the seeds so far."""
    paths = sorted(directory.glob("seed*/*.json"))
    rows = pd.DataFrame(json.loads(path.read_text()) | {"seed": path.parent.name} for path in paths)
    rows.to_csv(directory / f"{directory.name}.csv", index=False)
    print(rows.drop(columns="seed").groupby("row").agg(["mean", "std"]).round(2).to_string())
