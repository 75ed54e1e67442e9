"""Our attacks beside Foolbox's, compared before rounding. `make agreement-pixel` runs this on more images."""

import os
import runpy
import warnings
from pathlib import Path

import pytest
import torch

from advattack.data.builtin import Cifar10
from advattack.data.image_collection import to_array
from advattack.data.olivetti import Olivetti
from advattack.data.parquet_images import ParquetImages, read_parquet_labels
from advattack.hardware import limit_torch_threads
from advattack.models.auto_training import get_faces_weights
from advattack.models.classifier_sources import (
    InMemoryClassifier,
    OnnxClassifier,
    PublicResnet56Classifier,
    TrainedClassifier,
)
from advattack.pixel.attacks.base import AttackBatch, quantize_pixels
from advattack.pixel.attacks.cw import CarliniWagner
from advattack.pixel.attacks.fgsm import Fgsm
from advattack.pixel.attacks.pgd import Pgd
from advattack.pixel.surrogate import Surrogate

THOROUGH = bool(os.environ.get("ADVATTACK_THOROUGH"))
CPU = torch.device("cpu")
# For each model: epsilon, and the images for FGSM and PGD and for cw.
SIZES = {"faces": (4, 40, 3), "resnet56": (1, 12, 1), "adversarial": (4, 300, 16)}
if THOROUGH:
    SIZES = {"faces": (4, 80, 20), "resnet56": (1, 120, 5), "adversarial": (4, 1000, 100)}


def rebuild_from_onnx(path):
    """The adversarially trained model as a torch module, since an ONNX file has no gradients."""
    network = runpy.run_path(str(Path(__file__).parents[2] / "scripts/robust_models.py"))["load_public_cnn"]()
    model, images = InMemoryClassifier(model=network).load("cifar10", CPU), torch.rand(8, 3, 32, 32)
    assert torch.allclose(model(images), OnnxClassifier(path=path).load("cifar10", CPU)(images), atol=1e-4)
    return model


@pytest.fixture(scope="module")
def foolbox():
    with warnings.catch_warnings(action="ignore"), limit_torch_threads(1):
        yield pytest.importorskip("foolbox")


@pytest.fixture(scope="module", params=SIZES)
def case(request, data_directory, models_directory):
    name, count = request.param, SIZES[request.param][1]
    if name == "faces":
        faces = Olivetti().load("test")
        order = torch.arange(80).view(40, 2).T.flatten()[:count]
        model = TrainedClassifier(path=get_faces_weights(Olivetti())).load("olivetti", CPU)
        return name, model, torch.from_numpy(faces.pixels)[order] / 255, torch.from_numpy(faces.labels)[order]
    files = sorted((data_directory / Cifar10.kind).glob("test*"))
    stored = ParquetImages(files)
    images = torch.stack([torch.tensor(to_array(stored.open(row))) for row in range(count)])
    if name == "resnet56":
        model = PublicResnet56Classifier().load("cifar10", CPU)
    else:
        model = rebuild_from_onnx(models_directory / "cifar10_cnn_a_adv.onnx")
    return name, model, images / 255, torch.tensor(read_parquet_labels(files)[:count])


def select_correct(model, images, labels):
    is_correct = model(images).argmax(1) == labels
    return images[is_correct], labels[is_correct], (labels[is_correct] + 1) % 10


def run_our_attack(attack, model, images, labels, targets):
    full_mask, epsilon_255 = (
        torch.ones_like(images[:, 0], dtype=bool),
        torch.full_like(labels, attack.epsilon),
    )
    batch = AttackBatch.from_clean_images(
        torch.arange(len(labels)), images, full_mask, epsilon_255, 0 * images, labels, targets
    )
    return attack.perturb(Surrogate(model, images[:4]), batch)


@pytest.mark.parametrize("kind", ["fgsm", "pgd", "targeted pgd"])
def test_success_rate_matches_foolbox(foolbox, case, kind):
    name, model, *data = case
    images, labels, targets = select_correct(model, *data)
    targeted, epsilon = kind == "targeted pgd", SIZES[name][0]
    attack, peer = Fgsm(epsilon=epsilon), foolbox.attacks.FGSM()
    if kind != "fgsm":
        attack = Pgd(epsilon=epsilon, steps=10, random_start=False, targeted=targeted)
        peer = foolbox.attacks.LinfPGD(steps=10, rel_stepsize=attack.step_size, random_start=False)
    criterion = foolbox.TargetedMisclassification(targets) if targeted else foolbox.Misclassification(labels)

    def measure_success(attacks):
        return float(criterion(attacks, model(attacks)).float().mean())

    peer_result = peer.run(
        foolbox.PyTorchModel(model, (0, 1), device="cpu"), images, criterion, epsilon=epsilon / 255
    )
    actual = run_our_attack(attack, model, images, labels, targets).unrounded
    print(
        f"\n| {name} | {kind}, {epsilon}/255 | {len(images)} "
        f"| {measure_success(actual):.1%} | {measure_success(peer_result):.1%} "
        f"| {measure_success(quantize_pixels(actual)):.1%} "
        f"| {measure_success(quantize_pixels(peer_result)):.1%} |"
    )
    assert measure_success(actual) >= measure_success(peer_result) - 0.01
    assert (actual - images).abs().max() <= epsilon / 255 + 1e-6
    if kind == "fgsm":
        assert measure_success(actual) > 0
        assert ((actual - peer_result).abs() < 1e-6).float().mean() > 0.8


def test_cw_norm_matches_foolbox(foolbox, case):
    name, model, *data = case
    images, labels, targets = (tensor[: SIZES[name][2]] for tensor in select_correct(model, *data))
    attack = CarliniWagner(epsilon=255) if THOROUGH else CarliniWagner(epsilon=255, steps=60, searches=3)
    peer = foolbox.attacks.L2CarliniWagnerAttack(attack.searches, attack.steps, initial_const=attack.constant)
    peer_result = peer.run(foolbox.PyTorchModel(model, (0, 1), device="cpu"), images, labels)
    actual = run_our_attack(attack, model, images, labels, targets)

    def is_adversarial(attacks):
        return model(attacks).argmax(1) != labels

    def compute_median_l2(attacks):
        return float(
            (attacks - images).flatten(1).norm(dim=1).where(is_adversarial(attacks), torch.inf).median()
        )

    saved = [
        float(is_adversarial(quantize_pixels(attacks)).float().mean())
        for attacks in (actual.images, peer_result)
    ]
    print(
        f"\n| {name} | cw, median L2 | {len(images)} "
        f"| {compute_median_l2(actual.unrounded):.4f} | {compute_median_l2(peer_result):.4f} "
        f"| {saved[0]:.0%}, L2 {compute_median_l2(quantize_pixels(actual.images)):.3f} | {saved[1]:.0%} |"
    )
    assert compute_median_l2(actual.unrounded) <= 1.05 * compute_median_l2(peer_result) < torch.inf
    assert is_adversarial(quantize_pixels(actual.images))[is_adversarial(actual.unrounded)].all()
