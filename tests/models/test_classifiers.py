"""A user's own classifier: each way to name it, and the faults that inflate an attack's success."""

import copy

import numpy as np
import pytest
import torch
import toy_models
from torch import nn
from toy_models import GENERATOR, MODELS, SMALL

import advattack
from advattack.models.classifier_sources import InMemoryClassifier

pytestmark = pytest.mark.usefixtures("no_report")
CPU = torch.device("cpu")
TINY_OVERRIDES = [*SMALL, "search=random", "seeds=1", "audit=false", "device=cpu"]


class WrappedModel(nn.Module):
    """The toy classifier between two functions."""

    def __init__(self, before=lambda x: x, after=lambda x: x):
        super().__init__()
        self.inner, self.before, self.after = toy_models.classifier(), before, after

    def forward(self, x):
        return self.after(self.inner(self.before(x)))


def probabilities(path, classifier):
    return advattack.run(*GENERATOR, *TINY_OVERRIDES, classifier=classifier, output=path).evaluations()[
        ["p0", "p1", "p2"]
    ]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("advattack.api._write_report", lambda store: None)
        return probabilities(tmp_path_factory.mktemp("plain"), toy_models.classifier())


@pytest.mark.parametrize(
    "classifier",
    [
        {"model": WrappedModel(lambda x: x / 255), "input_range": [0, 255]},
        {"model": WrappedModel(lambda x: x * 0.25 + 0.1), "mean": 0.1, "std": 0.25},
        {"model": WrappedModel(lambda x: x[..., 2]), "layout": "nhwc", "channels": 3},
        {"model": WrappedModel(after=lambda x: x.softmax(1)), "outputs": "probabilities"},
        {"model": WrappedModel(after=lambda x: {"logits": x}), "layout": "flat"},
        {"model": toy_models.classifier().double()},
        {"kind": "callable", "factory": "toy_models:function"},
        toy_models.function,
    ],
)
def test_wrapper_applies_range_normalization_layout_and_output_type(tmp_path, expected, classifier):
    assert np.allclose(probabilities(tmp_path, classifier), expected, atol=1e-5)


def test_model_with_a_branch_is_not_exported_and_still_runs(tmp_path, expected):
    model = WrappedModel(lambda x: x if x.sum() > -1 else -x)
    assert np.allclose(probabilities(tmp_path, model), expected, atol=1e-5)
    backends = advattack.load(tmp_path).manifest["backend"]
    assert backends == {"generator": "onnxruntime, graph version 3", "classifier": "torch"}


def test_onnx_file_with_a_fixed_batch(tmp_path, expected):
    torch.onnx.export(toy_models.classifier().eval(), (torch.zeros(5, 1, 8, 8),), tmp_path / "é model.onnx")
    actual = probabilities(tmp_path / "out", {"kind": "onnx", "path": tmp_path / "é model.onnx"})
    assert np.allclose(actual, expected, atol=1e-5)


def test_images_are_resized_for_the_model():
    seen = []
    model = WrappedModel(lambda x: seen.append(x.shape) or x[:, :1, ::2, ::3])
    InMemoryClassifier(model=model, size=(16, 24), channels=3).load("images", CPU)(torch.rand(2, 1, 8, 8))
    assert seen == [(2, 3, 16, 24)]


def test_train_mode_model_is_evaluated_without_mutation(tmp_path, expected):
    model = nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), toy_models.classifier()).train()
    before, threads, chance = (
        copy.deepcopy(model.state_dict()),
        torch.get_num_threads(),
        torch.get_rng_state(),
    )
    assert np.allclose(probabilities(tmp_path, model), expected, atol=1e-5)
    assert all(shard.training for shard in model.modules())
    assert all(weight.requires_grad for weight in model.parameters())
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), chance)


@pytest.mark.parametrize(
    ("classifier", "message"),
    [
        (WrappedModel(after=lambda x: x.softmax(1)), "outputs=probabilities"),
        ({"model": WrappedModel(), "outputs": "probabilities"}, "outputs=logits"),
        (WrappedModel(after=lambda x: x.roll(1, 1)), "label order"),
        (WrappedModel(lambda x: (x - 0.5) / 0.01 + 300), "preprocessing"),
        (WrappedModel(lambda x: x / 255), "input_range"),
        (WrappedModel(after=lambda x: x + torch.rand_like(x)), "different outputs for the same images"),
        (WrappedModel(after=lambda x: x - x.mean(0)), "rest of the batch"),
        (WrappedModel(after=lambda x: x * torch.nan), "NaN"),
        (WrappedModel(after=lambda x: x[:, :, None] * x[:, None]), "one score a class"),
        (nn.Conv2d(3, 3, 3), "failed on 1x8x8 images"),
    ],
)
def test_check_rejects_wrong_interface(tmp_path, classifier, message):
    with pytest.raises(advattack.AdvattackError, match=message):
        probabilities(tmp_path / "out", classifier)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("generator.output_range=[-1,1]", "generator.output_range is [-1,1]"),
        ("generator.output_range=[0,255]", "generator.output_range is [0,255]"),
        ("generator.latent_dim=13", "generator.latent_dim"),
        ("generator.classes=5", "makes 5 classes"),
        ("labels=[3]", "no label 3"),
        ("class_names=[a,b]", "3 different names"),
        ("classifier.factory=toy_models:nothing", "Cannot import"),
    ],
)
def test_wrong_model_settings_are_named(cli, tmp_path, override, message):
    code, _, printed = cli("run", *MODELS, *TINY_OVERRIDES, override, f"output={tmp_path}")
    assert code == 1
    assert message in printed
