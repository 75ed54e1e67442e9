import copy

import numpy as np
import pydantic
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from advattack.hardware import use_exact_float32
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.pixel.attacks.base import MASKS, AttackResult, PixelAttack
from advattack.pixel.attacks.cw import CarliniWagner
from advattack.pixel.attacks.fgsm import Fgsm
from advattack.pixel.attacks.pgd import FgsmGradcam, Pgd
from advattack.pixel.work_unit import build_attack_runner
from advattack.settings import settings

SHORT_SETTINGS = {
    Fgsm: {},
    Pgd: {"steps": 5},
    FgsmGradcam: {"steps": 5},
    CarliniWagner: {"steps": 8, "searches": 2},
}


def run_attack(attack, victim, pixels, labels, seed=0, device="cpu"):
    runner = build_attack_runner(attack, victim, torch.from_numpy(pixels[:4]).to(device) / 255)
    return runner(seed, np.arange(len(labels)), pixels, labels)


def assert_within_bounds(result, pixels, epsilon):
    rows = result.columns
    delta = np.abs(rows["pixels"].astype(int) - pixels[rows["image_index"]])
    assert (delta.max((1, 2, 3)) <= rows["epsilon_255"]).all()  # a pixel that wrapped round would fail this
    is_attack_mask = rows["mask"] == 0
    assert not (delta[is_attack_mask] * ~result.masks[rows["image_index"][is_attack_mask], None]).any()
    assert (rows["l0"] <= rows["mask_area"] * pixels[0, 0].size + 1e-9).all()
    assert np.allclose(rows["linf"], delta.max((1, 2, 3)) / 255)
    assert np.allclose(rows["l2"], np.linalg.norm(delta.reshape(len(delta), -1), axis=1) / 255)
    untouched = rows["epsilon_255"] == 0
    assert (rows["probabilities_after"][untouched] == rows["probabilities_before"][untouched]).all()
    assert set(rows["epsilon_255"]) == {0, epsilon}


@pytest.mark.parametrize("kind", SHORT_SETTINGS)
@given(
    epsilon=st.integers(0, 255), mask=st.sampled_from(MASKS), targeted=st.booleans(), seed=st.integers(0, 99)
)
def test_attacks_respect_bounds_and_report_true_probabilities(
    victim, cnn, test_images, kind, epsilon, mask, targeted, seed
):
    pixels, labels = (array[::3].copy() for array in test_images)
    attack = kind(
        epsilon=epsilon, sweep=[0], mask=mask, targeted=targeted, controls=False, **SHORT_SETTINGS[kind]
    )
    result = run_attack(attack, victim, pixels, labels, seed)
    assert_within_bounds(result, pixels, epsilon)
    assert (pixels == test_images[0][::3]).all()
    assert (result.columns["target"] != result.columns["label"]).all()
    again = cnn(torch.from_numpy(result.columns["pixels"]) / 255).softmax(1).detach()
    assert np.allclose(again, result.columns["probabilities_after"], atol=1e-5)


def test_an_attack_that_ignores_its_bounds_is_clipped(victim, test_images):
    @settings
    class UnboundedAttack(PixelAttack):
        def perturb(self, model, batch):
            return AttackResult.from_gradient_steps(batch.clean + 9 * batch.noise, batch.clean, batch.label)

    result = run_attack(UnboundedAttack(epsilon=5, sweep=[0], mask="gradcam"), victim, *test_images)
    assert_within_bounds(result, test_images[0], 5)
    assert result.columns["linf"].max() == 5 / 255


@pytest.mark.parametrize("targeted", [False, True])
@pytest.mark.parametrize("kind", [Pgd, FgsmGradcam, CarliniWagner])
def test_large_epsilon_succeeds_after_rounding(victim, test_images, kind, targeted):
    short = {"steps": 60, "searches": 3, "constant": 1} if kind is CarliniWagner else {}
    attack = kind(epsilon=64, sweep=[], mask="none", targeted=targeted, **short)
    rows = run_attack(attack, victim, *(array[:-1] for array in test_images)).columns
    assert (rows["predicted"] != rows["label"]).all()
    if targeted and kind is not FgsmGradcam:  # the paper's loss can raise a third class above the target
        assert (rows["predicted"] == rows["target"]).all()


def test_fgsm_is_equation_4(victim, cnn, test_images):
    pixels, labels = (array[:-1] for array in test_images)
    x = (torch.from_numpy(pixels) / 255).double().requires_grad_()
    loss = F.cross_entropy(copy.deepcopy(cnn).double()(x), torch.from_numpy(labels))
    expected = (pixels + 8 * torch.autograd.grad(loss, x)[0].sign().numpy()).clip(0, 255)
    actual = run_attack(Fgsm(sweep=[]), victim, pixels, labels).columns["pixels"]
    assert (actual == expected).mean() > 0.999
    one_step = FgsmGradcam(sweep=[], steps=1, mask="none", targeted=False)
    assert (run_attack(one_step, victim, pixels, labels).columns["pixels"] == actual).all()


def test_the_papers_loss_is_the_difference_of_cross_entropies():
    logits = torch.randn(6, 5, generator=torch.Generator().manual_seed(0))
    label, target = torch.arange(6) % 5, (torch.arange(6) + 2) % 5
    losses = [F.cross_entropy(logits, classes, reduction="none") for classes in (target, label)]
    assert torch.allclose(FgsmGradcam().compute_loss(logits, label, target), losses[0] - losses[1], atol=1e-6)


def test_attack_succeeds_when_cross_entropy_underflows(cnn, test_images):
    confident = copy.deepcopy(cnn)
    confident[-1].weight.data *= 500
    confident[-1].bias.data *= 500
    victim = InMemoryClassifier(model=confident).load("images", None)
    rows = run_attack(Pgd(epsilon=64, sweep=[], random_start=False), victim, *test_images).columns
    assert (rows["predicted"] != rows["label"]).all()


def test_cw_finds_the_known_distance_to_a_linear_boundary():
    random = np.random.default_rng(0)
    pixels, weight = random.integers(80, 170, (6, 1, 8, 8), np.uint8), random.normal(size=64)
    linear = nn.Linear(64, 2)
    linear.weight.data = torch.tensor(np.stack([weight, 0 * weight])).float()
    linear.bias.data = torch.tensor([-weight.sum() / 2, 0]).float()
    gap = (pixels.reshape(6, 64) / 255 - 0.5) @ weight
    victim = InMemoryClassifier(model=linear, layout="flat").load("images", None)
    rows = run_attack(CarliniWagner(epsilon=255), victim, pixels, (gap < 0).astype(int)).columns
    assert np.allclose(rows["l2_unrounded"], np.abs(gap) / np.linalg.norm(weight), rtol=0.03, atol=1e-3)
    assert (rows["predicted"] != rows["label"]).all()


def test_stopping_settings_determine_the_step_count(victim, test_images):
    def get_columns(**overrides):
        attack = Pgd(**{"epsilon": 64, "sweep": [], "steps": 30} | overrides)
        return run_attack(attack, victim, *(array[:-1] for array in test_images)).columns

    assert get_columns()["steps"].max() < 30
    assert (get_columns(early_stop=False)["steps"] == 30).all()
    assert (get_columns(epsilon=1)["steps"] == 30).all()
    assert get_columns(epsilon=1, patience=3)["steps"].max() < 30
    confident = get_columns(confidence=3)
    p = confident["probabilities_after"]
    assert (np.log(p.max(1) / p[np.arange(len(p)), confident["label"]]) > 3).all()


@pytest.mark.parametrize(
    ("value", "epsilon_255"), [(8, 8), ("8/255", 8), (8 / 255, 8), (0.3, 76), (1 / 255, 1), (0, 0)]
)
def test_epsilon_accepts_integers_and_fractions(value, epsilon_255):
    assert Pgd(epsilon=value).epsilon == epsilon_255


@pytest.mark.parametrize("value", [-1, 256, 2.5, 0.001, float("nan"), True, "8/256", None, [8]])
def test_other_epsilons_are_refused(value):
    with pytest.raises(pydantic.ValidationError, match="8-bit levels"):
        Pgd(epsilon=value)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", SHORT_SETTINGS)
def test_cuda_keeps_the_bounds_and_agrees_with_the_cpu(victim, cnn, test_images, kind):
    attack = kind(epsilon=32, sweep=[0], mask="gradcam", **SHORT_SETTINGS[kind])
    with use_exact_float32():
        result = run_attack(attack, copy.deepcopy(victim).cuda(), *test_images, device="cuda")
    assert_within_bounds(result, test_images[0], 32)
    on_cpu = cnn(torch.from_numpy(result.columns["pixels"]) / 255).softmax(1).detach()
    assert np.allclose(on_cpu, result.columns["probabilities_after"], atol=1e-4)
    assert (
        result.columns["predicted"] == run_attack(attack, victim, *test_images).columns["predicted"]
    ).mean() > 0.9
