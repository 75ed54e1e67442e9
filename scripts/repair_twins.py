"""How often `compare` calls an MNIST model worse than its twin, which differs only in training seed.

The last model has a planted weakness: it was trained on a twentieth of the threes.
"""

import argparse
from itertools import permutations
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from advattack.config.experiments import build_experiment
from advattack.data.builtin import Mnist
from advattack.evaluation.comparison.adapter import Run, create_adapter
from advattack.evaluation.comparison.config import CompareOptions
from advattack.evaluation.comparison.result import MeasuredModel, ModelPair
from advattack.experiment.families import create_runner

EPOCHS, BATCH_SIZE = 2, 256
SEARCHES = {
    "pixel": ["search=fgsm", "search.epsilon=8", "search.sweep=[]", "images=1000"],
    "natural": [
        "space=natural",
        "images=500",
        "search.budget=8",
        "search.shrink=false",
        "control=0",
        "audit=false",
    ],
    "latent": ["search=ea", "search.budget=500", "seeds=2"],
}


def train_network(images, labels, seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    batches = torch.cat([torch.randperm(len(labels)) for _ in range(EPOCHS)]).split(BATCH_SIZE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(batches))
    for indices in batches:
        optimizer.zero_grad()
        F.cross_entropy(model(images[indices] / 255), labels[indices]).backward()
        optimizer.step()
        schedule.step()
    return model.requires_grad_(False)


def search_network(network, name, overrides, directory):
    """A function spares the time of tracing so small a model, but a pixel attack needs its gradients."""
    classifier = network if name == "pixel" else lambda images: network(torch.from_numpy(images)).numpy()
    experiment = build_experiment(overrides, {"classifier": classifier, "output": directory})
    return Run(create_runner(experiment).run(), experiment)


def is_called_worse(models, options):
    return "worse" in ModelPair(*models, create_adapter(models[0].run.store), options).verdicts


def measure_pair(old, new, output_directory):
    outcomes = create_adapter(old.store).measure_score_free(old, [old, new], output_directory)
    return [
        MeasuredModel("", run, each, np.zeros(0, bool))
        for run, each in zip((old, new), outcomes, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("to", type=Path)
    parser.add_argument("settings", nargs="*", help="for every search, as in workers=1")
    parser.add_argument("--twins", type=int, default=6)
    arguments = parser.parse_intermixed_args()
    training = Mnist().load("train")
    images, labels = torch.from_numpy(training.pixels), torch.from_numpy(training.labels)
    is_retained = (labels != 3) | (torch.arange(len(labels)) % 20 == 0)
    networks = [train_network(images, labels, seed) for seed in range(arguments.twins)]
    networks.append(train_network(images[is_retained], labels[is_retained], arguments.twins))
    for name, overrides in SEARCHES.items():
        *twins, weak = (
            search_network(network, name, [*overrides, *arguments.settings], arguments.to / f"{name}{index}")
            for index, network in enumerate(networks)
        )
        twin_pairs = [measure_pair(*runs, arguments.to / name) for runs in permutations(twins, 2)]
        weak_pairs = [measure_pair(twin, weak, arguments.to / name) for twin in twins]
        for title, options in (
            ("default", CompareOptions()),
            ("no", CompareOptions(clean_tolerance=0, search_tolerance=0)),
        ):
            alarms = [is_called_worse(models, options) for models in twin_pairs]
            detections = [is_called_worse(models, options) for models in weak_pairs]
            print(
                f"{name}, {title} tolerance: {sum(alarms)} of {len(alarms)} twins called worse; "
                f"the weakness caught {sum(detections)} of {len(detections)} times"
            )
        print(
            "  failures per case:",
            [[round(float(model.outcomes.search.mean()), 3) for model in models] for models in weak_pairs],
            flush=True,
        )
