"""Averaged weights, wrapper prefixes, and blocks in .pt2 files."""

import logging
import zipfile

import pytest
import timm
import torch
from torch import nn

from advattack import AdvattackError
from advattack.models.classifier_sources import HubClassifier, InMemoryClassifier, TorchClassifier

CPU = torch.device("cpu")
PLAIN, AVERAGED = torch.zeros(3, 4), torch.ones(3, 4)


def load_weight(checkpoint, directory, **settings):
    torch.save(checkpoint, directory / "last.pt")
    source = InMemoryClassifier(model=nn.Linear(4, 3, bias=False), weights=directory / "last.pt", **settings)
    return source.load("images", CPU).network.weight


@pytest.mark.parametrize("key", ["state_dict_ema", "model_ema"])
def test_timm_checkpoint_follows_timm_and_logs_it(tmp_path, caplog, key):
    plain, averaged = (timm.create_model("test_resnet", num_classes=3).state_dict() for _ in range(2))
    torch.save({"state_dict": plain, key: averaged}, path := tmp_path / "best.pth")
    reference = timm.create_model("test_resnet", num_classes=3, checkpoint_path=path)
    with caplog.at_level(logging.INFO, "advattack"):
        default, overridden = (
            HubClassifier(name="test_resnet", weights=path, ema=ema).load("images", CPU)
            for ema in (None, False)
        )
    assert torch.equal(default.network.fc.weight, reference.fc.weight)
    assert torch.equal(overridden.network.fc.weight, plain["fc.weight"])
    assert "classifier.ema=false" in caplog.text


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"model": {"weight": PLAIN}, "model_ema": {"module.weight": AVERAGED, "n_averaged": torch.tensor(1)}},
        {"state_dict": {"weight": PLAIN}, "ema_state_dict": {"weight": AVERAGED}, "ema_decay": 0.99},
        {"state_dict": {"model.weight": PLAIN, "ema.weight": AVERAGED}},
        {"online_model.weight": PLAIN, "ema_model.weight": AVERAGED, "step": torch.tensor(1)},
    ],
)
def test_ema_setting_selects_the_copy(tmp_path, checkpoint):
    assert torch.equal(load_weight(checkpoint, tmp_path, ema=False), PLAIN)
    assert torch.equal(load_weight(checkpoint, tmp_path, ema=True), AVERAGED)


@pytest.mark.parametrize(
    "checkpoint",
    [
        {"ema": {"weight": AVERAGED}},
        {"state_dict": {"ema.module.weight": AVERAGED}},
        {"_fsdp_wrapped_module._checkpoint_wrapped_module.weight": AVERAGED},
        {"weight": AVERAGED, "total_ops": torch.zeros(1)},
    ],
)
def test_only_copy_is_loaded(tmp_path, checkpoint):
    assert torch.equal(load_weight(checkpoint, tmp_path), AVERAGED)


def test_averaged_model_state_dict_loads(tmp_path):
    averaged = torch.optim.swa_utils.AveragedModel(nn.Linear(4, 3, bias=False))
    assert torch.equal(load_weight(averaged.state_dict(), tmp_path), averaged.module.weight)


class FrozenBackbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 2)

    def forward(self, images):
        with torch.no_grad():
            features = self.backbone(images).mean((2, 3))
        with torch.autocast("cpu", torch.bfloat16):
            logits = self.head(features)
        return logits.float()


def test_pt2_blocks_run_and_pass_gradients(tmp_path):
    model, images = FrozenBackbone().eval(), torch.rand(2, 3, 8, 8, requires_grad=True)
    torch.export.save(torch.export.export(model, (images.detach(),)), tmp_path / "model.pt2")
    logits = TorchClassifier(weights=tmp_path / "model.pt2").load("images", CPU)(images)
    torch.testing.assert_close(logits, model(images))
    assert torch.autograd.grad(logits[0, 0], images)[0].any()


class Branching(nn.Module):
    def forward(self, images):
        return torch.cond(images.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (images.flatten(1),))


def test_pt2_branches_run_and_their_operators_are_validated(tmp_path):
    images = torch.rand(2, 1, 2, 2)
    torch.export.save(torch.export.export(Branching(), (images,)), path := tmp_path / "model.pt2")
    network = TorchClassifier(weights=path).load("images", CPU).network
    torch.testing.assert_close(network(images), images.flatten(1).sin())
    torch.testing.assert_close(network(-images), images.flatten(1).cos())
    with zipfile.ZipFile(path) as original, zipfile.ZipFile(tmp_path / "edited.pt2", "w") as edited:
        for name in original.namelist():
            edited.writestr(name, original.read(name).replace(b"torch.ops.aten.cos.default", b"torch.save"))
    with pytest.raises(AdvattackError, match="not a plain tensor operation"):
        TorchClassifier(weights=tmp_path / "edited.pt2").load("images", CPU)
