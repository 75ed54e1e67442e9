"""First failures a second on ResNet18, beside worst-of-k and Optuna's TPE. Prints a Markdown table.

Each time runs from loading the model and photos to the last answer, and advattack's includes its checks and its
report. Without --photos, made-up photos and random weights give only the queries a second, and need no download.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
from natural_peers import Peer
from PIL import Image

import advattack
from advattack.cores import resolve_workers
from advattack.models.backend import accelerate_model
from advattack.natural.context import ExperimentContext, limit_library_threads
from advattack.result import Result

MODEL, BUDGET = "resnet18.a1_in1k", 20


def write_synthetic_images(directory: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    for number in range(count):
        coarse = Image.fromarray(rng.integers(0, 256, (9, 12, 3), np.uint8))
        coarse.resize((384, 288), Image.Resampling.BICUBIC).save(directory / f"{number}.jpg")


def measure_model_rate(result: Result, seconds: float = 5) -> float:
    """Images a second through the run's own back end, on crops that are ready."""
    with limit_library_threads():
        context, batch_size = ExperimentContext(result.experiment), result.manifest["chunk"]
        batch = context.read_clean_views(context.indices[:batch_size]) / 255
        model, workers = (
            accelerate_model(context.classifier, (batch,), context.device),
            resolve_workers("auto"),
        )

        def query_until_deadline(_: int) -> int:
            images = 0
            while time.perf_counter() < started + seconds:
                images += len(model(batch).cpu())
            return images

        with context.create_pool() as pool:
            started = time.perf_counter()
            return sum(pool.map(query_until_deadline, range(workers))) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=Path, help="ImageNet photos, in a directory for each WordNet id")
    parser.add_argument("--images", type=int, default=400)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        image_directory = arguments.photos or Path(temporary)
        classifier: dict = {"kind": "hub", "name": MODEL}
        if not arguments.photos:
            write_synthetic_images(image_directory, arguments.images)
            classifier = {
                "kind": "live",
                "model": timm.create_model(MODEL).eval(),
                "resize": 235,
                "crop": 224,
            }

        def run_search(images: int) -> Result:
            return advattack.run(
                *("space=natural", "search.shrink=false", "audit=false", "control=0", f"images={images}"),
                dataset={"kind": "images", "path": image_directory},
                classifier=classifier,
                device=arguments.device,
                output=Path(temporary, f".run{images}"),
            )

        run_search(2)  # the imports, and the first export of the model
        started = time.perf_counter()
        result = run_search(arguments.images)
        seconds, summary = time.perf_counter() - started, result.summary
        queries, sources = summary["images"] + summary["queries"], result.read("photos")["source"]
        rate, alone = queries / summary["search_seconds"], measure_model_rate(result)
        print(
            f"Queries a second: {rate:,.1f}, which is {rate / alone:.0%} of the model's {alone:,.1f} alone.\n"
        )
    if arguments.photos:
        rows = [("advattack", summary["misclassified"], queries, seconds)]
        files = [image_directory / source for source in sorted(sources)]
        for name, search in (
            ("torchvision, worst of k", Peer.search_worst_of_k),
            ("Optuna's TPE", Peer.search_tpe),
        ):
            started = time.perf_counter()
            failures = search(peer := Peer(MODEL, files, arguments.device), BUDGET)
            rows.append((name, failures, peer.queries, time.perf_counter() - started))
        print(
            "| Tool | Failures | Queries | Seconds | Failures a second | Ours is |\n| --- |" + " ---: |" * 5
        )
        for name, failures, spent, taken in rows:
            ratio = rows[0][1] / seconds / (failures / taken)
            print(
                f"| {name} | {failures} | {spent:,} | {taken:.1f} | {failures / taken:.2f} | {ratio:.1f}x |"
            )


if __name__ == "__main__":
    main()
