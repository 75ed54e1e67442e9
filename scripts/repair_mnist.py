"""Whether a repair on one MNIST generator helps anywhere else: on another generator, and on digits that people read.

It needs mnist_cdcgan.onnx in ADVATTACK_MODELS, and rated/mnist_rated.npz in ADVATTACK_DATA.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
from repair_baselines import print_summary, record_scores

import advattack
from advattack.evaluation.comparison.adapter import create_adapter

OTHER_GENERATOR = ["generator=onnx", "generator.output_range=[-1,1]"]


def load_rated_digits():
    """Return the images that both raters read as the intended digit, and their labels."""
    rated = np.load(Path(os.environ["ADVATTACK_DATA"], "rated/mnist_rated.npz"))
    is_valid = (rated["raters"] == np.reshape(rated["intended"], (-1, 1))).all(1)
    return torch.from_numpy(rated["images"][is_valid, None]) / 255, torch.from_numpy(
        rated["raters"][is_valid, 0]
    )


def measure_seed(arguments):
    directory, (digits, labels) = arguments.to / f"seed{arguments.seed}", load_rated_digits()
    hardware = [f"device={arguments.device}", f"workers={arguments.workers}"]
    overrides = ["search=guided", f"search.budget={arguments.budget}", f"seeds=[{arguments.seed}]", *hardware]
    other = [*OTHER_GENERATOR, f"generator.path={Path(os.environ['ADVATTACK_MODELS'], 'mnist_cdcgan.onnx')}"]
    result = advattack.run(*overrides, output=directory / "original")
    comparison = advattack.repair(
        result, *hardware, *arguments.settings, f"repair.seed={arguments.seed}", to=directory / "repaired.pt"
    )
    print(comparison, comparison.training, sep="\n", flush=True)
    for model in reversed(comparison.models):
        source = model.run.experiment.classifier
        with torch.no_grad():
            predictions = source.load("mnist", torch.device("cpu"))(digits).argmax(1)
        scores = {
            "attacks": int(create_adapter(model.run.store).read_outcomes(model.run).search.sum()),
            "test": 100 * float(1 - model.outcomes.clean.mean()),
            "rated": 100 * float((predictions == labels).double().mean()),
        }
        if model.name != "original":
            transfer_result = advattack.run(
                *overrides, *other, classifier=source, output=directory / f"cdcgan-{model.name}"
            )
            scores["attacks on cdcgan"] = transfer_result.summary["realistic"]
        record_scores(directory, model.name, scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("to", type=Path, help="a new directory, which several seeds may share")
    parser.add_argument("settings", nargs="*", help="for the repair, as in repair.rounds=5")
    parser.add_argument("--seed", type=int, help="without it, print the table of the seeds so far")
    parser.add_argument("--budget", type=int, default=2000, help="queries for each digit, in every search")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", default="auto")
    arguments = parser.parse_intermixed_args()
    print_summary(arguments.to) if arguments.seed is None else measure_seed(arguments)
