"""`search=auto` beside AutoAttack's standard version, and `search=square` beside its Square, on one core.

Prints a Markdown table. Every tool's images are rounded to 8 bits and graded here. Our time is that of a whole
`advattack.run`, result files included. Each batch's outcome is cached, so an interrupted benchmark continues;
our own entries expire when the source of `advattack.pixel` changes. Needs the `peers` extra.
"""

import argparse
import dataclasses
import hashlib
import json
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import robust_models
import torch
from torch import Tensor, nn

import advattack
import advattack.pixel
from advattack.data.builtin import Cifar10, Mnist
from advattack.files import get_cache_directory, write_text
from advattack.models.classifier_sources import OnnxClassifier

BATCH_SIZE = 250  # AutoAttack's default
SQUARE_QUERIES = 1000
PASS_COUNTS: Counter[str] = Counter()  # images through the model; global, so that copies of a model share it


@dataclasses.dataclass(frozen=True)
class Case:
    dataset: Cifar10 | Mnist
    load_model: Callable[[Path], nn.Module | OnnxClassifier]
    epsilon: float  # 8-bit levels for linf; for l2, a distance between images in 0..1
    tools: tuple[str, ...] = ("autoattack", "auto", "pgd", "pgd-unchecked")
    norm: str = "linf"

    @property
    def radius(self) -> float:
        return self.epsilon / 255 if self.norm == "linf" else self.epsilon


CASES = {
    "public": Case(Cifar10(), lambda _: robust_models.load_public_cnn(), 4),
    "mnist": Case(Mnist(), robust_models.load_mnist_cnn, robust_models.MNIST_EPSILON),
    "masked": Case(Cifar10(), lambda _: robust_models.load_masked_cnn(), 4),
    "onnx": Case(
        Cifar10(),
        lambda _: OnnxClassifier(path=robust_models.find_public_onnx_file()),
        4,
        ("autoattack-square", "square"),
    ),
    "public-l2": Case(
        Cifar10(), lambda _: robust_models.load_public_cnn(), 0.5, ("autoattack", "auto"), "l2"
    ),
}


def count_passes(_module: nn.Module, inputs: tuple[Tensor]) -> None:
    PASS_COUNTS["gradients" if inputs[0].requires_grad else "queries"] += len(inputs[0])


def to_module(model: nn.Module | OnnxClassifier) -> nn.Module:
    return model if isinstance(model, nn.Module) else model.load("cifar10", torch.device("cpu"))


def run_autoattack(case: Case, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    from pyautoattack import AutoAttack

    attack = AutoAttack(model, norm=case.norm.capitalize(), eps=case.radius, version="standard", seed=0)
    return attack.run_standard_evaluation(images, labels, batch_size=BATCH_SIZE)[0]


def run_autoattack_square(case: Case, model: OnnxClassifier, images: Tensor, labels: Tensor) -> Tensor:
    from pyautoattack.square import SquareAttack

    attack = SquareAttack(to_module(model), case.norm.capitalize(), SQUARE_QUERIES, case.radius, device="cpu")
    return attack.perturb(images, labels)


def run_advattack(
    search: dict[str, object], case: Case, model: nn.Module | OnnxClassifier, images: Tensor, labels: Tensor
) -> Tensor:
    search = search | {"epsilon": case.epsilon, "sweep": []} | ({"norm": "l2"} if case.norm == "l2" else {})
    with tempfile.TemporaryDirectory() as directory:
        settings = {"output": Path(directory, "run"), "device": "cpu", "workers": 1}
        result = advattack.run(dataset=(images, labels), classifier=model, search=search, **settings)
        adversarial = images.clone()
        for row in result.read("attacks").itertuples():
            pixels = np.frombuffer(row.pixels, np.uint8).reshape(images.shape[1:])
            adversarial[row.image] = torch.tensor(pixels) / 255
    return adversarial


TOOLS: dict[str, Callable[..., Tensor]] = {
    "autoattack": run_autoattack,
    "autoattack-square": run_autoattack_square,
    "auto": partial(run_advattack, {"kind": "auto"}),
    "square": partial(run_advattack, {"kind": "square", "queries": SQUARE_QUERIES}),
    "pgd": partial(run_advattack, {"kind": "pgd"}),
    "pgd-unchecked": partial(run_advattack, {"kind": "pgd", "check_queries": 0}),
}


def measure_batch(case: Case, tool: str, indices: range, cache_directory: Path) -> dict[str, list[float]]:
    """Run `tool` on the test images at `indices`. Every value is a list, to be summed over batches."""
    test_set, model = case.dataset.load("test"), case.load_model(cache_directory)
    images = torch.from_numpy(test_set.pixels[indices]) / 255
    labels = torch.from_numpy(test_set.labels[indices])
    if isinstance(model, nn.Module):
        model.eval().requires_grad_(False)
        next(layer for layer in model if isinstance(layer, nn.Conv2d)).register_forward_pre_hook(count_passes)
    if not tool.startswith("autoattack"):  # pays for our lazy imports; at epsilon 0, nothing is attacked
        TOOLS[tool](dataclasses.replace(case, epsilon=0), model, images[:50], labels[:50])
    PASS_COUNTS.clear()
    started = time.process_time()
    unrounded = TOOLS[tool](case, model, images, labels).detach()
    costs = {"seconds": time.process_time() - started, **PASS_COUNTS}

    quantized = (unrounded * 255).round() / 255
    distances = (quantized - images).flatten(1).norm(torch.inf if case.norm == "linf" else 2, dim=1)
    grader = to_module(model)
    is_correct = grader(images).argmax(1) == labels
    outcomes = {
        "clean": is_correct,
        "robust": is_correct & (grader(quantized).argmax(1) == labels),
        "robust_unrounded": is_correct & (grader(unrounded).argmax(1) == labels),
        "over_budget": distances > case.radius + 1e-5,
    }
    return {name: values.tolist() for name, values in outcomes.items()} | {k: [v] for k, v in costs.items()}


def measure_tool(case_name: str, tool: str, indices: range, cache_directory: Path) -> Counter[str]:
    """Return the sums of `measure_batch` over `indices`, from the cache where it has them."""
    sources = sorted(Path(advattack.pixel.__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
    version = tool if tool.startswith("autoattack") else f"{tool}-{digest}"
    totals: Counter[str] = Counter()
    for offset in range(0, len(indices), BATCH_SIZE):
        batch = indices[offset : offset + BATCH_SIZE]
        path = cache_directory / f"{case_name}-{version}-{batch.start}-{batch.stop}.json"
        if not path.exists():
            write_text(path, json.dumps(measure_batch(CASES[case_name], tool, batch, cache_directory)))
        totals.update({name: sum(values) for name, values in json.loads(path.read_text()).items()})
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--start", type=int, default=0, help="index of the first test image")
    parser.add_argument("--count", type=int, default=500, help="number of test images")
    parser.add_argument("--cache", type=Path, help="directory for outcomes and the MNIST model")
    options = parser.parse_args()
    cache_directory = options.cache or get_cache_directory("autoattack")
    indices = range(options.start, options.start + options.count)
    torch.set_num_threads(1)
    print(
        "| Model | Tool | Clean | Robust | Before rounding | Over budget | CPU seconds | Gradients | Queries |"
    )
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |")
    for case_name in options.cases:
        for tool in (tool for tool in CASES[case_name].tools if tool in options.tools):
            totals = measure_tool(case_name, tool, indices, cache_directory)
            cells = [f"{totals[name] / len(indices):.1%}" for name in ("clean", "robust", "robust_unrounded")]
            cells += [str(totals["over_budget"]), f"{totals['seconds']:.1f}"]
            cells += [f"{totals[name]:,}" if totals[name] else "" for name in ("gradients", "queries")]
            print(f"| {case_name} | {tool} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
