"""The figures of docs/natural.md, from ImageNet photos in a directory for each WordNet id, and from CIFAR-10.

Every fifth photo tuned the search and the audit, and is left out. So did CIFAR-10's last 1,000 test images.
ViT-B/16 took no part in either. Finished runs are not repeated.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

import advattack
from advattack.hardware import get_fastest_dtype
from advattack.latent.searches.base import Search, SearchOptions, SearchProblem
from advattack.perturbations.ranges import PerturbationRanges
from advattack.result import Result
from advattack.settings import settings

INDEPENDENT_MODEL = "google/vit-base-patch16-224"
SEARCH_ONLY = ("search.shrink=false", "audit=false")
SHRUNK_IMAGE_COUNTS = {
    "resnet18": 400,
    "resnet50": 100,
}  # photos; shrinking takes seven times the search's queries


@settings
class Corners(SearchOptions):
    """The stronger control: random corners of the ranges, where blur and its like are off or full."""

    kind = "corners"

    def start(self, task: SearchProblem) -> Search:
        return CornerSearch(task)


class CornerSearch(Search):
    def __init__(self, task: SearchProblem) -> None:
        self.rng, self.low = task.rng, np.where(PerturbationRanges().one_sided, 0, -8.0)

    def ask(self) -> np.ndarray:
        return np.where(self.rng.random((1, len(self.low))) < 0.5, self.low, 8).astype(np.float32)


def format_success_rate(result: Result) -> str:
    failed, searched = result.summary["misclassified"], result.summary["searched"]
    return f"{failed} of {searched} ({failed / searched:.1%})"


def link_held_out_images(image_directory: Path, link_directory: Path) -> Path:
    for index, file in enumerate(sorted(image_directory.glob("*/*"))):
        if index % 5 and not (link := link_directory / file.relative_to(image_directory)).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.absolute())
    return link_directory


@torch.no_grad()
def measure_label_retention(result: Result, image_directory: Path) -> str:
    """On the exported images, through the outsider's own preprocessing."""
    processor = transformers.AutoImageProcessor.from_pretrained(INDEPENDENT_MODEL)
    model = transformers.AutoModelForImageClassification.from_pretrained(
        INDEPENDENT_MODEL, dtype=get_fastest_dtype(torch.device("cpu"))
    )

    def predict_class(image: Image.Image) -> int:
        return int(model(processor(image, return_tensors="pt").pixel_values.to(model.dtype)).logits.argmax())

    failures, keeps_label = result.failures(), []
    for row in failures.index.itertuples():
        if predict_class(Image.open(image_directory / row.source).convert("RGB")) == row.label:
            keeps_label.append(
                predict_class(Image.fromarray(failures.read(row.Index).transpose(1, 2, 0))) == row.label
            )
    return f"{sum(keeps_label)} of {len(keeps_label)} ({np.mean(keeps_label):.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=["resnet18", "resnet50", "cifar10", "cifar10-guide"])
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--runs", type=Path, default=Path("results/runs/natural"))
    parser.add_argument("--workers", default="auto")
    arguments = parser.parse_args()
    image_directory = link_held_out_images(arguments.photos, arguments.runs / "held-out")
    for case in arguments.cases:
        overrides = ["space=natural", f"workers={arguments.workers}"]
        if case.startswith("cifar10"):
            overrides += ["classifier.role=guide"] * case.endswith("guide")
            overrides += ["dataset=cifar10", "images=500", "space.strength=0.5", "control=0", *SEARCH_ONLY]
            for search in (
                {"kind": "adaptive", "budget": 60},
                {"kind": "random", "budget": 60},
                Corners(budget=60),
            ):
                kind = search["kind"] if isinstance(search, dict) else search.kind
                result = advattack.run(*overrides, search=search, output=arguments.runs / f"{case}-{kind}")
                print(f"{case}, {kind}: {format_success_rate(result)} fail", flush=True)
            continue
        overrides += [
            "dataset=images",
            f"dataset.path={image_directory}",
            "classifier=hub",
            f"classifier.name={case}.a1_in1k",
        ]
        result = advattack.run(
            *overrides, *SEARCH_ONLY, "control=150", output=arguments.runs / f"{case}-search"
        )
        print(
            f"{case}: {format_success_rate(result)} fail. Control: {result.summary['random_control']}",
            flush=True,
        )
        overrides += [f"images={SHRUNK_IMAGE_COUNTS[case]}", "control=0", "survey=0"]
        result = advattack.run(*overrides, output=arguments.runs / f"{case}-shrunk")
        summary, sizes = result.summary, result.read("photos")["changes"].dropna().str.count(":")
        print(
            f"{case}: the median of {len(sizes)} shrunk failures has {sizes.median():g} changes, after "
            f"{summary['shrink_queries'] / len(sizes):.0f} queries on average. "
            f"Confirmed: {summary['confirmed']}. {summary['audit']}",
            flush=True,
        )
        print(
            f"{case}: ViT-B/16 keeps the label on {measure_label_retention(result, image_directory)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
