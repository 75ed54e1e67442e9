"""Generated images in three classes, and a small CNN that tells them apart."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from advattack.data.image_directory import ImageDirectory
from advattack.hardware import limit_torch_threads
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.pixel.attacks.pgd import FgsmGradcam
from advattack.pixel.config import PixelConfig
from advattack.pixel.runner import PixelRunner


def generate_images(count, seed):
    """A faint patch of the class's color on noise, with a black and a white edge to test the range."""
    random, labels = np.random.default_rng(seed), np.arange(count) % 3
    pixels = random.integers(90, 130, (count, 3, 12, 16), np.uint8)
    for image, label in zip(pixels, labels, strict=True):
        y, x = random.integers(1, 7), random.integers(0, 11)
        image[label, y : y + 5, x : x + 5] += 40
    pixels[:, :, 0], pixels[:, :, -1] = 0, 255
    return pixels, labels


@pytest.fixture(scope="session")
def test_images():
    """The last has the wrong label, so the model is wrong on it before any attack."""
    pixels, labels = generate_images(13, seed=1)
    labels[-1] = 2
    order = np.argsort(labels, kind="stable")
    return pixels[order], labels[order]


@pytest.fixture(scope="session")
def image_directory(test_images, tmp_path_factory):
    root = tmp_path_factory.mktemp("images")
    for index, (pixels, label) in enumerate(zip(*test_images, strict=True)):
        directory = root / ("=red", "<b>green", "blue")[label]
        directory.mkdir(exist_ok=True)
        Image.fromarray(pixels.transpose(1, 2, 0)).save(directory / f"{index:02d}.png")
    return root


@pytest.fixture(scope="session")
def dataset(image_directory):
    return ImageDirectory(path=image_directory, classes=("=red", "<b>green", "blue"))


@pytest.fixture(scope="session")
def cnn():
    pixels, labels = map(torch.from_numpy, generate_images(96, seed=0))
    with torch.random.fork_rng([]), limit_torch_threads(1):
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
            *(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
        )
        optimizer = torch.optim.Adam(network.parameters(), 0.02)
        for _ in range(100):
            optimizer.zero_grad()
            F.cross_entropy(network(pixels / 255), labels).backward()
            optimizer.step()
    return network.eval()


@pytest.fixture(scope="session")
def victim(cnn):
    return InMemoryClassifier(model=cnn).load("images", torch.device("cpu"))


@pytest.fixture(scope="session")
def create_config(dataset, cnn):
    def build(output, model=cnn, **overrides):
        defaults = {
            "dataset": dataset,
            "classifier": InMemoryClassifier(model=model),
            "device": "cpu",
            "workers": 1,
        }
        search = FgsmGradcam(epsilon=32, sweep=(0, 1, 2, 4, 8, 16, 64), steps=12)
        return PixelConfig(output=output, **defaults | {"search": search} | overrides)

    return build


@pytest.fixture(scope="session")
def completed_result(create_config, tmp_path_factory):
    """Two seeds of two work units each. Tests only read it."""
    return PixelRunner(create_config(tmp_path_factory.mktemp("finished"), seeds=2)).run()
