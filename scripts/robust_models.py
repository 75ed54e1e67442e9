"""The models of `benchmark_autoattack.py`. Each maps (N, C, H, W) pixels in 0..1 to logits."""

from pathlib import Path

import onnx
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from advattack.data.builtin import Mnist
from advattack.files import find_local_path, write_atomically
from advattack.repair.pixel import run_pgd

MNIST_EPSILON = 76  # in 8-bit levels: the usual 0.3, rounded down
TRAINING_STEPS, TRAINING_BATCH_SIZE, TRAINING_PGD_STEPS = 1800, 64, 7


class Normalize(nn.Module):
    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean.view(1, -1, 1, 1))
        self.register_buffer("std", std.view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


class GradientMask(nn.Module):
    """Quantizes to 32 levels and adds a small, fast oscillation, whose derivative is the only gradient left."""

    def forward(self, images: Tensor) -> Tensor:
        return (images * 31).round() / 31 + 0.002 * torch.sin(2000 * images)


def build_cnn(channel_count: int, side: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(channel_count, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def find_public_onnx_file() -> Path:
    """Return the path of alpha-beta-CROWN's adversarially trained CIFAR-10 CNN."""
    if (path := find_local_path("ADVATTACK_MODELS", "cifar10_cnn_a_adv.onnx")) is None:
        raise SystemExit("Set ADVATTACK_MODELS to a directory that holds cifar10_cnn_a_adv.onnx.")
    return path


def load_public_cnn() -> nn.Sequential:
    """Rebuild the ONNX file in torch, for its gradients."""
    nodes = [node for node in onnx.load(find_public_onnx_file()).graph.node if node.op_type == "Constant"]
    mean, std, *weights = (torch.tensor(numpy_helper.to_array(node.attribute[0].t)) for node in nodes)
    network = build_cnn(3, 32)
    network.load_state_dict(dict(zip(network.state_dict(), weights, strict=True)))
    return nn.Sequential(Normalize(mean, std), *network)


def load_masked_cnn() -> nn.Sequential:
    return nn.Sequential(GradientMask(), *load_public_cnn())


def load_mnist_cnn(cache_directory: Path) -> nn.Sequential:
    """Train the model unless `cache_directory` holds its weights."""
    path = cache_directory / "mnist_adversarial.safetensors"
    if not path.exists():
        with write_atomically(path) as temporary:
            save_file(train_mnist_cnn().state_dict(), temporary)
    network = build_cnn(1, 28)
    network.load_state_dict(load_file(path))
    return network


def train_mnist_cnn() -> nn.Sequential:
    """Train on PGD examples, with epsilon rising to MNIST_EPSILON over the first third of the steps."""
    torch.manual_seed(0)
    dataset, network = Mnist().load("train"), build_cnn(1, 28)
    pixels, labels = torch.from_numpy(dataset.pixels), torch.from_numpy(dataset.labels)
    optimizer = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=TRAINING_STEPS)
    for step in range(TRAINING_STEPS):
        indices = torch.randint(len(labels), (TRAINING_BATCH_SIZE,))
        epsilon = min(1, 3 * step / TRAINING_STEPS) * MNIST_EPSILON / 255
        images = run_pgd(network, pixels[indices] / 255, labels[indices], epsilon, TRAINING_PGD_STEPS)
        optimizer.zero_grad()
        F.cross_entropy(network(images), labels[indices]).backward()
        optimizer.step()
        schedule.step()
    return network
