"""Scores conditional generators with a classifier that took no part in training them.

Agreement is the fraction of samples given their class. Frechet distance and recall (Kynkaanniemi et al.,
"Improved Precision and Recall Metric for Assessing Generative Models", k = 3) compare the samples with test
images, in the input of the classifier's last layer. Training images show what a perfect generator would get.
"""

import argparse
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import torch
from scipy.spatial.distance import cdist

from advattack.config.experiments import build_experiment
from advattack.cores import resolve_workers
from advattack.hardware import limit_torch_threads
from advattack.imaging import to_bytes
from advattack.latent.spaces.generator import sample_baseline_latents
from advattack.models.batching import fix_batch_size
from advattack.models.black_box import open_session

CPU = torch.device("cpu")
# The scorer's file, how it takes 8-bit NCHW pixels, and a public generator to compare with.
PUBLIC = {
    "mnist": ("mnist_lenet.onnx", lambda pixels: pixels / 255, "mnist_cdcgan.onnx"),
    "cifar10": (
        "cifar10_densenet40.onnx",
        lambda pixels: pixels.transpose(0, 2, 3, 1),
        "cifar10_sncgan.onnx",
    ),
}


def open_feature_session(path: Path):
    model = onnx.load(path)
    last_layer = [node for node in model.graph.node if node.op_type in ("Gemm", "MatMul")][-1]
    model.graph.output.append(onnx.ValueInfoProto(name=last_layer.input[0]))
    with tempfile.TemporaryDirectory() as directory:
        onnx.save(model, f"{directory}/scorer.onnx")
        return open_session(Path(directory, "scorer.onnx"), CPU)


def compute_frechet_distance(first: np.ndarray, second: np.ndarray) -> float:
    one, other = np.cov(first.T), np.cov(second.T)
    shared = np.sqrt(np.linalg.eigvals(one @ other).real.clip(0)).sum()
    return np.square(first.mean(0) - second.mean(0)).sum() + one.trace() + other.trace() - 2 * shared


def compute_recall(real: np.ndarray, generated: np.ndarray) -> float:
    reach = np.partition(cdist(generated, generated), 3)[:, 3]
    return (cdist(real, generated) <= reach).any(1).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=PUBLIC)
    parser.add_argument("models", type=Path, help="the directory of the public ONNX files")
    parser.add_argument("overrides", nargs="*", help="another generator than the bundled one")
    parser.add_argument("--samples", type=int, default=5000)
    arguments = parser.parse_args()
    scorer, prepare, rival = PUBLIC[arguments.dataset]
    session, count = open_feature_session(arguments.models / scorer), arguments.samples

    def score_images(pixels: np.ndarray) -> list[np.ndarray]:
        def run_batch(batch: np.ndarray) -> list[np.ndarray]:
            return session.run(None, {session.get_inputs()[0].name: prepare(batch).astype(np.float32)})

        with limit_torch_threads(1), ThreadPoolExecutor(resolve_workers("auto")) as pool:
            batches = pool.map(run_batch, np.array_split(pixels, len(pixels) // 8))
            return [np.concatenate(column) for column in zip(*batches, strict=True)]

    def generate_images(*overrides: str) -> tuple[np.ndarray, np.ndarray]:
        generator = build_experiment([f"dataset={arguments.dataset}", *overrides]).generator.load(
            arguments.dataset, CPU
        )
        z, labels = sample_baseline_latents(generator, 10, count)
        return to_bytes(fix_batch_size(generator, 50)(z, labels)), labels.numpy()

    dataset = build_experiment([f"dataset={arguments.dataset}"]).dataset
    train, real = dataset.load("train"), score_images(dataset.load("test").pixels[:count])[1]
    sources = {
        "Training images": (train.pixels[:count], train.labels[:count]),
        "Ours": generate_images(*arguments.overrides),
        rival: generate_images(
            "generator=onnx", f"generator.path={arguments.models / rival}", "generator.output_range=[-1,1]"
        ),
    }
    print(
        "| Images | Agreement | Lowest class | Frechet distance | Recall |\n| --- | ---: | ---: | ---: | ---: |"
    )
    for name, (pixels, labels) in sources.items():
        outputs, features = score_images(pixels)
        agrees = outputs.argmax(1) == labels
        lowest = min(agrees[labels == label].mean() for label in range(10))
        distance, covered = compute_frechet_distance(real, features), compute_recall(real, features)
        print(f"| {name} | {agrees.mean():.1%} | {lowest:.1%} | {distance:.2f} | {covered:.1%} |")


if __name__ == "__main__":
    main()
