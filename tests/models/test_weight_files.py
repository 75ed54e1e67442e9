"""Weights as people save them."""

import argparse
import collections
import dataclasses
import functools
import json
import pickle
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import toy_models
from omegaconf import OmegaConf
from torch import nn

from advattack import AdvattackError
from advattack.models.classifier_sources import BundledClassifier, TorchClassifier, TrainedClassifier
from advattack.models.trained import get_bundled_path

CPU = torch.device("cpu")
WEIGHT = toy_models.guide().weight.detach()


def load_classifier(path, factory="toy_models:classifier"):
    return TorchClassifier(factory=factory, weights=path).load("images", CPU)


class AttributeDict(dict):
    __module__ = "lightning.fabric.utilities.data"


@dataclasses.dataclass
class Config:
    rate: float = 0.1

    def __setstate__(self, state):
        raise AssertionError("the user's code ran")


@pytest.mark.parametrize(
    "saved",
    [
        {"epoch": 3, "state_dict": {"module.weight": WEIGHT}},
        {"model": {"_orig_mod.weight": WEIGHT}, "best": np.float64(0.9), "losses": np.arange(3.0)},
        {"state_dict": {"weight": WEIGHT}, "args": argparse.Namespace(data=Path("x")), "arch": "toy"},
        {
            "state_dict": {"loss.pos": torch.ones(3), "model_ema.weight": -WEIGHT, "model.weight": WEIGHT},
            "hyper_parameters": OmegaConf.create({"lr": 0.1, "layers": [1, 2]}),
            "history": collections.defaultdict(list, loss=[1.0]),
        },
        {
            "model": {"state_dict": {"net.weight": WEIGHT}},
            "hyper_parameters": [Config(), nn.Linear(2, 2), functools.partial(torch.optim.Adam, lr=0.1)],
            "best": torch.tensor(0.9),
            "torch": torch.__version__,
        },
    ],
    ids=["parallel", "compiled, with NumPy", "timm", "Lightning", "objects among the settings"],
)
def test_checkpoint_loads(tmp_path, saved):
    torch.save(saved, tmp_path / "last.ckpt")
    assert torch.equal(load_classifier(tmp_path / "last.ckpt").network.weight, WEIGHT)


def test_lightning_attribute_dict_loads_without_lightning(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        name = AttributeDict.__module__
        for module in ("lightning", name):
            patch.setitem(pickle.sys.modules, module, argparse.Namespace(AttributeDict=AttributeDict))
        torch.save({"state_dict": {"net.weight": WEIGHT}, "hp": AttributeDict(lr=0.1)}, tmp_path / "a.ckpt")
    assert torch.equal(load_classifier(tmp_path / "a.ckpt").network.weight, WEIGHT)


@pytest.mark.parametrize(
    ("saved", "options", "message"),
    [
        ({"weight": WEIGHT}, {"_use_new_zipfile_serialization": False}, "before version 1.6"),
        ({"weight": WEIGHT[:2]}, {}, r"its weight is \(2, 64\), and the model's is \(3, 64\)"),
        ({"fc.bias": WEIGHT}, {}, "lacks 1 of 1 tensors, such as weight, and begins with fc.bias"),
        ({"weight": WEIGHT, "bias": WEIGHT}, {}, "no parameter for 1 of its tensors, such as bias"),
        ({"mine": {"weight": WEIGHT}}, {}, "no state dict"),
        (toy_models.guide(), {}, r"toy_models\.Matcher.*could run code"),
    ],
)
def test_incompatible_weights_error_names_the_cause(tmp_path, saved, options, message):
    torch.save(saved, tmp_path / "a.pt", **options)
    with pytest.raises(AdvattackError, match=message):
        load_classifier(tmp_path / "a.pt")


def test_unreadable_weights_error_names_the_file_type(tmp_path):
    with tarfile.open(tmp_path / "old.pth", "w") as archive:  # as torchvision's first ResNets are
        archive.addfile(tarfile.TarInfo("tensors"))
    torch.save({"weight": WEIGHT}, path := tmp_path / "a.pt")
    for content, message in [
        (path.read_bytes()[:500], "truncated"),
        (b"", "it is empty"),
        (b"<!DOCTYPE html><html>", "a web page"),
        ((tmp_path / "old.pth").read_bytes(), "before version 1.6"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ]:
        path.write_bytes(content)
        with pytest.raises(AdvattackError, match=message):
            load_classifier(path)


@pytest.mark.parametrize("zipped", [True, False])
def test_pickle_that_would_run_code_is_refused(tmp_path, zipped):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"weight": WEIGHT, "x": Payload()}, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    with pytest.raises(AdvattackError, match="could run code"):
        load_classifier(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_weights_override_bundled_or_trained_model(tmp_path):
    original, images = BundledClassifier().load("mnist", CPU), torch.rand(2, 1, 28, 28)
    state = original.network.state_dict()
    state[list(state)[-1]] = state[list(state)[-1]] + torch.arange(10)
    safetensors.torch.save_file(state, path := tmp_path / "repaired.pt")
    trained = TrainedClassifier(path=get_bundled_path("mnist", "victim", "classifier"), weights=path)
    for source in (BundledClassifier(weights=path), trained):
        repaired = source.load("mnist", CPU)
        assert torch.allclose(repaired(images), original(images) + torch.arange(10), atol=1e-4)
        assert repaired.fingerprint != original.fingerprint


class VariedOperations(nn.Module):
    """Constants, buffers, sizes that follow the batch, and operators with several results."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gain = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), torch.tensor([2.0])

    def forward(self, x):
        first, second = self.norm(self.conv(x * self.gain)).chunk(2, 1)
        scores, indices = torch.cat([second, first], 1).view(x.shape[0], 4, -1).max(2)
        return (scores + torch.ones(x.shape[0], 4)).clamp(min=-torch.inf), indices


@pytest.mark.parametrize("batch", [None, ({0: torch.export.Dim.AUTO},)], ids=["fixed", "free"])
def test_pt2_file_runs_without_its_class_and_has_gradients(tmp_path, batch):
    model, images = VariedOperations().eval(), torch.rand(5, 1, 8, 8, requires_grad=True)
    program = torch.export.export(model, (torch.rand(2, 1, 8, 8),), dynamic_shapes=batch)
    torch.export.save(program, tmp_path / "m.pt2")
    classifier = load_classifier(tmp_path / "m.pt2", None)
    assert (classifier.interface.size, classifier.interface.channels) == ((8, 8), 1)
    actual, expected = classifier(images), model(images)[0]
    assert torch.allclose(actual, expected, atol=1e-5)
    assert torch.allclose(*(torch.autograd.grad(y.sum(), images)[0] for y in (actual, expected)), atol=1e-5)


def test_pt2_weights_load_into_factory_and_unsafe_operators_are_refused(tmp_path):
    torch.export.save(
        torch.export.export(toy_models.guide().eval(), (torch.rand(2, 1, 8, 8),)), tmp_path / "m.pt2"
    )
    assert torch.equal(load_classifier(tmp_path / "m.pt2").network.weight, WEIGHT)
    with zipfile.ZipFile(tmp_path / "m.pt2") as old, zipfile.ZipFile(tmp_path / "other.pt2", "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("models/model.json"):
                program = json.loads(data)
                program["graph_module"]["graph"]["nodes"][0]["target"] = "torch.save"
                data = json.dumps(program)
            new.writestr(name, data)
    with pytest.raises(AdvattackError, match="not a plain tensor operation"):
        load_classifier(tmp_path / "other.pt2", None)
