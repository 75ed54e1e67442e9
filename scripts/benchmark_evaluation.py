"""The speed of `evaluate`, beside a batched torchvision script and the model alone, and how it scales.

Times are CPU seconds of one thread, from loading the model to the last query or the report.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from benchmark_natural import MODEL, write_synthetic_images
from natural_peers import RANGES, Peer, render_perturbed

import advattack
from advattack.models.backend import accelerate_model
from advattack.natural.context import ExperimentContext
from advattack.perturbations.base import MAX_STRENGTH

GROUPS = ("pose", "light", "colour", "camera")  # torchvision has no weather
STRENGTHS, DRAW_COUNT = np.linspace(0.5, MAX_STRENGTH, 8), 10
SCALING_SCRIPT = """
import sys, time, advattack, numpy as np
weights = np.random.default_rng(0).normal(size=(3 * 8 * 8, 1000)).astype(np.float32)
classify = lambda images: images[:, :, ::28, ::28].reshape(len(images), -1) @ weights
started = time.process_time()
advattack.evaluate("audit=false", "check=false", "workers=1", "dataset=images", f"dataset.path={sys.argv[1]}",
    classifier={"model": classify, "resize": 235, "crop": 224}, output=sys.argv[2])
print(time.process_time() - started)
"""


def search_grid(peer: Peer, group: str, rng: np.random.Generator) -> np.ndarray:
    """Return each image's smallest failing strength. An image stops at its first failure."""
    is_in_group = np.array([perturbation.group == group for perturbation in RANGES.perturbations])
    min_strengths, remaining = np.zeros(len(peer.images)), peer.correct_indices
    min_strengths[remaining] = MAX_STRENGTH
    for strength in STRENGTHS.repeat(DRAW_COUNT):
        if len(remaining):
            draws = strength * is_in_group * RANGES.sample_uniform(rng, len(remaining))
            images = [
                render_perturbed(peer.images[index], draw)
                for index, draw in zip(remaining, draws, strict=True)
            ]
            failed = peer.compute_margins(images, remaining) < 0
            min_strengths[remaining[failed]] = strength
            remaining = remaining[~failed]
    return min_strengths


def measure_query_seconds(result: advattack.Result, query_count: int = 200) -> float:
    """Return the CPU seconds of one query of the model alone, on the run's backend."""
    context = ExperimentContext(result.experiment)
    batch = context.read_clean_views(context.indices[:1]) / 255
    model = accelerate_model(context.classifier, (batch,), context.device, with_logits=True)
    started = time.process_time()
    for _ in range(query_count):
        model(batch)
    return (time.process_time() - started) / query_count


def compare_with_grid(image_directory: Path, image_count: int, runs: Path) -> None:
    def run_evaluation(name: str, *overrides: str) -> tuple[advattack.Result, float]:
        started = time.process_time()
        result = advattack.evaluate(
            *(
                "dataset=images",
                f"dataset.path={image_directory}",
                "classifier=hub",
                f"classifier.name={MODEL}",
            ),
            *("audit=false", "workers=1", f"images={image_count}", *overrides),
            output=runs / name,
        )
        return result, time.process_time() - started

    # Warms up the imports, and the first export of the model.
    run_evaluation("warm-up", "groups=[blur]", "search.budget=20")
    result, seconds = run_evaluation("groups", f"groups=[{','.join(GROUPS)}]", "search.budget=9", "samples=1")
    summary = result.summary
    started = time.process_time()
    peer = Peer(MODEL, [image_directory / source for source in result.read("photos")["source"]], "cpu")
    peer_means = [search_grid(peer, group, np.random.default_rng(0)).mean() for group in GROUPS]
    rows = {
        "advattack": (
            [summary["groups"][group]["mean_min_strength"] for group in GROUPS],
            summary["queries"],
            seconds,
        ),
        "torchvision": (peer_means, peer.queries, time.process_time() - started),
    }
    print(f"| Tool | {' | '.join(GROUPS)} | Queries | CPU seconds |\n| --- |" + " ---: |" * (len(GROUPS) + 2))
    for name, (means, query_count, tool_seconds) in rows.items():
        print(
            f"| {name} | {' | '.join(f'{mean:.2f}' for mean in means)} | {query_count:,} | {tool_seconds:.0f} |",
            flush=True,
        )

    result, seconds = run_evaluation("default")
    query_count = result.summary["queries"] + result.summary["outside_budget"]
    print(
        f"\nThe default: {query_count / image_count:.1f} queries for each image, at "
        f"{query_count * measure_query_seconds(result) / seconds:.0%} of the model's rate.",
        flush=True,
    )


def measure_scaling(image_counts: list[int], runs: Path) -> None:
    print("\n| Images | CPU seconds | Peak GB |\n| ---: | ---: | ---: |")
    for image_count in sorted(image_counts):  # the peak of all children so far is then this child's
        (directory := runs / f"images{image_count}").mkdir()
        write_synthetic_images(directory, image_count)
        command = [sys.executable, "-c", SCALING_SCRIPT, directory, runs / f"scaling{image_count}"]
        seconds = float(subprocess.run(command, capture_output=True, check=True, text=True).stdout)
        print(
            f"| {image_count:,} | {seconds:.0f} | {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=Path, help="ImageNet images, in a directory for each WordNet id")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument(
        "--scaling", type=int, nargs="*", default=[50, 500], help="numbers of synthetic images"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as runs:
        if arguments.scaling:
            measure_scaling(arguments.scaling, Path(runs))
        if arguments.images:
            compare_with_grid(arguments.images, arguments.count, Path(runs))


if __name__ == "__main__":
    main()
