"""Fixtures for compare and repair: a two-class image directory, and a small CNN trained on such images."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from toy_images import SIDE, build, generate_stripes

from advattack.repair import profile


@pytest.fixture(autouse=True)
def skip_tracing_and_reports(monkeypatch):
    """Tracing each new model, and drawing each search's own report, would take far longer than the rest."""

    def refuse_export(*arguments):
        raise RuntimeError("not traced in these tests")

    monkeypatch.setattr("advattack.models.backend.export_to_onnx_runtime", refuse_export)
    monkeypatch.setattr("advattack.evaluation.comparison.runner.write_report", lambda directory: None)
    monkeypatch.setattr("advattack.api._write_report", lambda directory: None)
    monkeypatch.setattr(profile, "write_report", lambda directory: None)


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for seed, (split, count) in enumerate({"train": 96, "val": 60}.items()):
        images, labels = generate_stripes(count, seed, width=SIDE + 6)
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            (directory := root / split / ("across", "down")[label]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.uint8(image.permute(1, 2, 0) * 255)).save(directory / f"{index}.png")
    return root


@pytest.fixture(scope="session")
def weights(tmp_path_factory):
    """Color also predicts the class of its training images: a shortcut that a search can break."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model, (images, labels) = build(), generate_stripes(96, 0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
    torch.save(model.state_dict(), path := tmp_path_factory.mktemp("weights") / "original.pt")
    return path


@pytest.fixture(scope="session")
def base_overrides(image_directory, weights):
    """The settings of that model and directory."""
    model = ["classifier=torch", "classifier.factory=toy_images:build", f"classifier.weights={weights}"]
    preprocessing = [f"classifier.resize={SIDE}", f"classifier.crop={SIDE - 2}"]
    return ["dataset=images", f"dataset.path={image_directory}", *model, *preprocessing]
