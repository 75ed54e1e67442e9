"""How tight the minimum strength is, beside uniform random search, TPE and CMA-ES. Prints a Markdown table.

ResNet18 and all 21 fused perturbations, on ImageNet validation images. Every fifth image tuned the search and is
left out. Every tool gets the same renderer and model.
"""

import argparse
import logging
from pathlib import Path

import numpy as np
import optuna
import torch

import advattack
from advattack.config.evaluations import build_evaluations
from advattack.evaluation.min_strength import MinStrengthSearch
from advattack.models.backend import accelerate_model
from advattack.natural.context import ExperimentContext, limit_library_threads
from advattack.perturbations.base import MAX_STRENGTH
from advattack.perturbations.registry import DEFAULT_NAMES
from advattack.tasks.criterion import Criterion

BUDGET, MIN_STRENGTH = 40, 0.05
TOOLS = ("advattack-10", "advattack-40", "uniform", "tpe", "cma")


def link_images(source: Path, directory: Path, remainders: tuple[int, ...]) -> Path:
    """Link into `directory` the images whose index modulo 5 is in `remainders`."""
    for index, file in enumerate(sorted(source.glob("*/*"))):
        if index % 5 in remainders and not (link := directory / file.relative_to(source)).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
    return directory


class UniformSearch(MinStrengthSearch):
    """The same schedule of strengths, with uniform random directions."""

    def __init__(self, clean_margins, ranges, rng):
        super().__init__(clean_margins, ranges, MAX_STRENGTH, BUDGET, rng)
        draws = ranges.sample_uniform(rng, len(clean_margins))
        self.random_directions = draws / np.abs(draws).max(1, keepdims=True)
        self.directions = self.random_directions.copy()

    def propose_points(self, indices, strengths):
        return self.ranges.sample_uniform(self.rng, len(indices))


class OptunaSearch:
    """A study for each image, over a direction and a strength. It minimizes the secant's estimate of the threshold."""

    def __init__(self, clean_margins, ranges, create_sampler):
        self.clean_margins = clean_margins
        self.studies = [
            optuna.create_study(sampler=create_sampler(seed)) for seed in range(len(clean_margins))
        ]
        self.distributions = {
            name: optuna.distributions.FloatDistribution(0 if one_sided else -1, 1)
            for name, one_sided in zip(ranges.names, ranges.one_sided, strict=True)
        } | {"strength": optuna.distributions.FloatDistribution(MIN_STRENGTH, MAX_STRENGTH, log=True)}

    def ask(self, sample_indices):
        self.trials = [self.studies[index].ask(self.distributions) for index in sample_indices]
        values = np.array([[trial.params[name] for name in self.distributions] for trial in self.trials])
        directions = values[:, :-1] / np.abs(values[:, :-1]).max(1, keepdims=True)
        return directions * values[:, -1:]

    def tell(self, sample_indices, candidates, margins, probabilities):
        clean_margins = self.clean_margins[sample_indices]
        strengths = np.abs(candidates).max(1)
        thresholds = strengths * clean_margins / (clean_margins - margins).clip(1e-6)
        # An estimate from a query that did not fail is an extrapolation, so it ranks after every failure.
        objectives = np.where(
            margins < 0, np.minimum(strengths, thresholds * 1.5), MAX_STRENGTH + np.log1p(thresholds)
        )
        for index, trial, objective in zip(sample_indices, self.trials, objectives, strict=True):
            self.studies[index].tell(trial, float(objective))


def run_peer(tool: str, overrides: list[str]) -> np.ndarray:
    """Return the smallest failing strength of each correctly classified image."""
    context = ExperimentContext(*build_evaluations(overrides, {}, None))
    space = context.build_space(context.indices)
    model = accelerate_model(
        context.classifier, (context.read_clean_views(context.indices[:1]),), context.device
    )

    def compute_margins(indices, candidates):
        views = space.render_exact(space.build_parameters(candidates), indices, range(len(indices)))
        probabilities = torch.cat(list(pool.map(model, views.split(1))))
        return Criterion().compute_margins(probabilities.numpy(), space.labels[indices])

    with context.create_pool() as pool:
        clean_margins = compute_margins(
            np.arange(len(space.images)), np.zeros((len(space.images), space.dimensions))
        )
        indices = np.flatnonzero(clean_margins > 0)
        samplers = {
            "tpe": lambda seed: optuna.samplers.TPESampler(n_startup_trials=5, seed=seed),
            "cma": lambda seed: optuna.samplers.CmaEsSampler(seed=seed),
        }
        if tool == "uniform":
            search = UniformSearch(clean_margins, context.ranges, np.random.default_rng(0))
        else:
            search = OptunaSearch(clean_margins, context.ranges, samplers[tool])
        strengths = np.full(len(indices), float(MAX_STRENGTH))
        for _ in range(BUDGET):
            candidates = search.ask(indices)
            margins = compute_margins(indices, candidates)
            search.tell(indices, candidates, margins, None)
            strengths = np.where(margins < 0, np.minimum(strengths, np.abs(candidates).max(1)), strengths)
    return strengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", choices=TOOLS, default=TOOLS)
    parser.add_argument("--images", type=Path, required=True, help="a directory for each WordNet id")
    parser.add_argument("--runs", type=Path, default=Path("results/runs/min-strength"))
    parser.add_argument("--tuning", action="store_true", help="the 100 tuning images, in place of 200 others")
    parser.add_argument("--workers", default="auto")
    arguments = parser.parse_args()
    optuna.logging.set_verbosity(logging.ERROR)
    runs = arguments.runs / ("tuning" if arguments.tuning else "held-out")
    directory = link_images(arguments.images, runs / "images", (0,) if arguments.tuning else (1, 3))
    overrides = [
        *(
            "dataset=images",
            f"dataset.path={directory}",
            "classifier=hub",
            "classifier.name=resnet18.a1_in1k",
        ),
        *(
            f"groups={{all:[{','.join(DEFAULT_NAMES)}]}}",
            "samples=1",
            "audit=false",
            f"workers={arguments.workers}",
        ),
    ]
    print("| Tool | Images | Median minimum strength | Mean |\n| --- | ---: | ---: | ---: |")
    for tool in arguments.tools:
        name, _, budget = tool.partition("-")
        if name == "advattack":
            result = advattack.evaluate(*overrides, f"search.budget={budget}", output=runs / tool)
            strengths = result.read("strengths").query("right")["min_strength"].to_numpy()
        else:
            with limit_library_threads():
                strengths = run_peer(tool, overrides)
        print(
            f"| {tool} | {len(strengths)} | {np.median(strengths):.3f} | {strengths.mean():.3f} |", flush=True
        )


if __name__ == "__main__":
    main()
