import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from advattack.validation import embeddings


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """60 images of several proportions, `dark` or `light`. The last of each class is in the wrong directory."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for index in range(60):
        light = index % 2
        grey = 128 + (1 if light != (index >= 58) else -1) * rng.uniform(8, 60)
        texture = rng.normal(0, 12, (6, 6, 3))
        image = Image.fromarray((grey + texture - texture.mean()).astype(np.uint8))
        (class_directory := root / ("light" if light else "dark")).mkdir(exist_ok=True)
        image.resize([(60, 40), (40, 52), (48, 48)][index % 3], Image.BICUBIC).save(
            class_directory / f"p {index:02d}.png"
        )
    return root


@pytest.fixture(autouse=True)
def offline(monkeypatch, request):
    def raise_unavailable(*_):
        raise embeddings.ValidatorUnavailableError("No network: run `hf download`.")

    if "hub" not in request.fixturenames:
        monkeypatch.setattr(embeddings, "load_embedder", raise_unavailable)


@pytest.fixture
def texture_embedder(monkeypatch, offline):
    """Stands in for DINOv2: images are similar where their textures correlate."""

    def embed_images(images):
        flat = torch.tensor(np.stack(images)).flatten(1).float()
        return F.normalize(flat - flat.mean(1, keepdim=True))

    monkeypatch.setattr(embeddings, "load_embedder", lambda *_: embed_images)
