"""Check the CIFAR-10 audit against an independent model, and against images that are certainly unrealistic."""

import argparse
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from torchvision.utils import save_image

import advattack
from advattack.data.builtin import Cifar10
from advattack.files import get_cache_directory
from advattack.hardware import get_fastest_dtype
from advattack.models.classifier_sources import BundledClassifier
from advattack.models.generator_sources import BundledGenerator
from advattack.reporting.statistics import compute_wilson_interval
from advattack.validation.cascade import THRESHOLD
from advattack.validation.distortions import shuffle_patches
from advattack.validation.embeddings import CPU, load_embedder
from advattack.validation.fitting import load_bundled_probe
from advattack.validation.probe import SIDE

INDEPENDENT_MODEL = "google/vit-base-patch16-224"
TEST_IMAGES = 100


def format_fraction(flags: np.ndarray) -> str:
    return f"{compute_wilson_interval(flags.sum(), len(flags)).format('.1%')} of {len(flags):,}"


def sample_attacks(directory: Path, verdict: str, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The pixels and labels of a random sample of the attacks that have `verdict`."""
    failures = advattack.load(directory).failures(everything=verdict != "distinct")
    index = failures.index
    is_eligible = ~index["confirmed"] if verdict == "rejected" else index[verdict]
    rows = np.sort(np.random.default_rng(0).permutation(np.flatnonzero(is_eligible))[:count])
    if not len(rows):
        raise SystemExit(f"{directory} has no {verdict} attack.")
    return np.stack([failures.read(row) for row in rows]), index["label"].to_numpy()[rows]


def fit_independent_classifier(training_images: int) -> Callable[[np.ndarray], np.ndarray]:
    """From uint8 images to classes."""
    from transformers import ViTModel

    network = ViTModel.from_pretrained(
        INDEPENDENT_MODEL, add_pooling_layer=False, dtype=get_fastest_dtype(CPU)
    )

    def compute_features(pixels: np.ndarray) -> np.ndarray:
        outputs = []
        for batch in torch.tensor(pixels).split(4):
            images = F.interpolate(batch / 127.5 - 1, 224, mode="bicubic").clamp(-1, 1)
            outputs.append(network(images.to(network.dtype)).last_hidden_state[:, 0].float())
        return F.normalize(torch.cat(outputs)).numpy()

    train, test = Cifar10().load("train"), Cifar10().load("test")
    rows = np.concatenate(
        [np.flatnonzero(train.labels == label)[: training_images // 10] for label in range(10)]
    )
    if not (saved := get_cache_directory("outsider") / f"{training_images}.npz").exists():
        np.savez(
            saved,
            train=compute_features(train.pixels[rows]),
            test=compute_features(test.pixels[:TEST_IMAGES]),
        )
    known = np.load(saved)
    head = LogisticRegression(C=30, max_iter=1000).fit(known["train"], train.labels[rows])
    print(
        "Real test images:",
        format_fraction(head.predict(known["test"]) == test.labels[:TEST_IMAGES]),
        flush=True,
    )
    return lambda pixels: head.predict(compute_features(pixels))


def score_attacks(arguments: argparse.Namespace) -> None:
    """The fraction of each result's attacks on which a probe on ViT-B/16 keeps the label."""
    classify = fit_independent_classifier(arguments.training_images)
    for directory in arguments.directories:
        pixels, labels = sample_attacks(directory, arguments.verdict, arguments.count)
        print(f"{directory}, {arguments.verdict}:", format_fraction(classify(pixels) == labels), flush=True)


def score_verdicts(arguments: argparse.Namespace) -> None:
    """The validators' verdicts on real images, on distorted ones, and on the distinct attacks of any results."""
    test, rng, count = Cifar10().load("test"), torch.Generator().manual_seed(0), arguments.count
    real, labels = torch.from_numpy(test.pixels[: 5 * count]), test.labels[: 5 * count]
    generator = BundledGenerator().load("cifar10", CPU)
    validator = BundledClassifier(role="judge1").load("cifar10", CPU)

    def generate_samples(latent_std: float) -> torch.Tensor:
        made = [
            generator(latent_std * torch.randn(len(batch), generator.latent_dim, generator=rng), batch)
            for batch in torch.from_numpy(labels[:count]).split(25)
        ]
        return (255 * torch.cat(made)).round().byte()

    sets = {
        "Real test images": (real, labels),
        "Shuffled patches": (shuffle_patches(real[:count].float(), rng).byte(), labels[:count]),
        "Unsearched samples": (generate_samples(1), labels[:count]),
        "Samples at four times the spread": (generate_samples(4), labels[:count]),
    } | {str(directory): sample_attacks(directory, "distinct", count) for directory in arguments.directories}
    probe = load_bundled_probe("cifar10", tuple(real.shape[1:]))
    for name, (pixels, expected) in sets.items():
        features = load_embedder(SIDE)(pixels)
        probabilities = torch.cat(
            [validator(batch / 255) for batch in torch.as_tensor(pixels).split(50)]
        ).softmax(1)
        confirmed = (probabilities.numpy()[range(len(pixels)), expected] >= THRESHOLD) & probe.is_confirmed(
            features, expected
        )
        realistic = probe.is_realistic(features)
        print(
            f"{name}: confirmed {format_fraction(confirmed)}, realistic {format_fraction(realistic)}",
            flush=True,
        )


def draw_sheet(arguments: argparse.Namespace) -> None:
    """An equal random sample of each result's attacks, ten to a row and sorted by class."""
    drawn = [
        sample_attacks(directory, arguments.verdict, arguments.count) for directory in arguments.directories
    ]
    pixels, labels = (np.concatenate(column) for column in zip(*drawn, strict=True))
    images = torch.tensor(pixels[labels.argsort(stable=True)]) / 255
    save_image(F.interpolate(images, scale_factor=2, mode="bicubic"), arguments.to, nrow=10, pad_value=1)
    print("Images of each class:", np.bincount(labels))


if __name__ == "__main__":
    jobs = {"outsider": score_attacks, "verdicts": score_verdicts, "sheet": draw_sheet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "job", choices=jobs, help=" ".join(f"{name}: {job.__doc__}" for name, job in jobs.items())
    )
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--count", type=int, default=100, help="images of each result or distortion")
    parser.add_argument("--verdict", choices=("confirmed", "distinct", "rejected"), default="confirmed")
    parser.add_argument("--training-images", type=int, default=400, help="of the outsider's probe")
    parser.add_argument("--to", type=Path, default=Path("sheet.png"))
    arguments = parser.parse_args()
    with torch.no_grad():
        jobs[arguments.job](arguments)
