"""A repair must not cost clean accuracy, even where a perturbation changes the class."""

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torchvision.transforms.v2.functional import adjust_hue

import advattack
from advattack.evaluation.comparison.adapter import Run
from advattack.repair import guard, tuning
from advattack.repair.base import create_trainer
from advattack.repair.config import RepairOptions
from advattack.repair.hold_out import Score
from advattack.repair.natural import NaturalTrainer

pytestmark = pytest.mark.usefixtures("no_figure_encoding")
CLASS_COUNT, HUE_STEP = 4, 6  # degrees between neighbouring classes
NATURAL = ["space=natural", "search.budget=2", "search.shrink=false", "audit=false"]


def generate_swatches(count, seed):
    """Noisy orange images of varied brightness, in 0..1. Only the hue gives the class."""
    generator, labels = torch.Generator().manual_seed(seed), torch.arange(count) % CLASS_COUNT
    colors = torch.tensor([0.7, 0.45, 0.25]).view(3, 1, 1)
    hues = HUE_STEP * (labels + 0.4 * (torch.rand(count, generator=generator) - 0.5))
    images = torch.stack([adjust_hue(colors, float(hue) / 360) for hue in hues])
    brightness = 0.8 + 0.3 * torch.rand(count, 1, 1, 1, generator=generator)
    return (images * brightness + 0.02 * torch.randn(count, 3, 8, 8, generator=generator)).clamp(0, 1), labels


def build_model():
    layers = nn.Conv2d(3, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(16, CLASS_COUNT))


@pytest.fixture(scope="module")
def hue_settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("hues")
    for seed, (split, count) in enumerate({"train": 240, "val": 12}.items()):
        for index, (image, label) in enumerate(zip(*generate_swatches(count, seed), strict=True)):
            (directory := root / split / str(int(label))).mkdir(parents=True, exist_ok=True)
            pixels = (255 * image.permute(1, 2, 0)).round().byte()
            Image.fromarray(pixels.numpy()).save(directory / f"{index}.png")
    torch.manual_seed(0)
    model, (images, labels) = build_model(), generate_swatches(240, 0)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 250)
    for _ in range(250):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()
        schedule.step()
    return {"dataset": {"kind": "images", "path": root}, "classifier": model.eval(), "workers": 1}


@pytest.fixture
def hue_run(hue_settings, tmp_path):
    return advattack.run(*NATURAL, "control=0", "survey=0", **hue_settings, output=tmp_path / "run")


def compute_accuracy(weights):
    model, (images, labels) = build_model().eval(), generate_swatches(1000, 2)
    model.load_state_dict(weights)
    return float((model(images).argmax(1) == labels).double().mean())


def test_default_repair_keeps_clean_accuracy_where_hue_is_the_label(
    hue_settings, hue_run, tmp_path, monkeypatch
):
    """Only the length is not the default. The same training without the guard shows that there is a risk."""
    monkeypatch.setattr(
        NaturalTrainer, "defaults", dataclasses.replace(NaturalTrainer.defaults, min_steps=200)
    )
    original = compute_accuracy(hue_settings["classifier"].state_dict())
    comparison = advattack.repair(hue_run, "repair.control=false", "workers=1", to=tmp_path / "new.pt")
    assert compute_accuracy(torch.load(tmp_path / "new.pt")) >= original - 0.01 > 0.95
    assert "lowered from 1" in comparison.training["Trained on colour"]
    assert comparison.training["Trained on pose"] == "strength 1"

    monkeypatch.setattr(Score, "is_worse_than", lambda *arguments: False)
    trainer = create_trainer(Run(hue_run, hue_run.experiment), RepairOptions(), tmp_path)
    trainer.prepare_training()
    tuner = guard.GuardedTuner(trainer.classifier, trainer.images, trainer.config, trainer.build_mix())
    tuning.run_tuner(tuner, trainer.budget, tmp_path / "unguarded.checkpoint", "unguarded")
    assert compute_accuracy(tuner.classifier.network.state_dict()) < original - 0.05


def test_the_original_is_saved_if_no_checkpoint_beats_it(hue_settings, hue_run, tmp_path):
    overrides = ["repair.epochs=2", "repair.learning_rate=10", "repair.control=false", "workers=1"]
    comparison = advattack.repair(hue_run, *overrides, to=tmp_path / "new.pt")
    saved, original = torch.load(tmp_path / "new.pt"), hue_settings["classifier"].state_dict()
    torch.testing.assert_close(saved, dict(original), rtol=0, atol=0)
    assert comparison.exit_status == 0
    assert "The file holds the original" in repr(comparison)


def test_lowered_groups_survive_an_interruption(hue_run, tmp_path, monkeypatch):
    options = RepairOptions(epochs=6, learning_rate=0.02)
    trainer = create_trainer(Run(hue_run, hue_run.experiment), options, tmp_path)
    trainer.prepare_training()

    def train_tuner(name, last_step=math.inf):
        classifier = copy.deepcopy(trainer.original)
        tuner = guard.GuardedTuner(classifier, trainer.images, trainer.config, trainer.build_mix())
        run_steps = tuner.run_steps

        def run_until_interrupted(budget):
            if tuner.steps >= last_step:
                raise KeyboardInterrupt
            return run_steps(budget)

        tuner.run_steps = run_until_interrupted
        tuning.run_tuner(tuner, trainer.budget, tmp_path / name, name)
        return tuner

    expected = train_tuner("uninterrupted")
    monkeypatch.setattr(tuning, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train_tuner("resumed", last_step=trainer.budget.steps - 8)
    resumed = train_tuner("resumed")
    assert resumed.mix.groups == expected.mix.groups != trainer.build_mix().groups
    torch.testing.assert_close(
        resumed.classifier.state_dict(), expected.classifier.state_dict(), rtol=0, atol=0
    )


def test_held_out_images_are_stratified_and_never_trained_on(hue_run, tmp_path):
    trainer = create_trainer(Run(hue_run, hue_run.experiment), RepairOptions(), tmp_path)
    trainer.prepare_training()
    images, tuner = trainer.images, tuning.Tuner(trainer.classifier, trainer.images, trainer.config, None)
    assert images.labels[images.held_out_indices].bincount().tolist() == [9] * CLASS_COUNT
    assert set(tuner._get_indices(0, 1000).tolist()) == set(range(240)) - set(
        images.held_out_indices.tolist()
    )


def test_scores_do_not_depend_on_the_scale_of_the_logits():
    margins = torch.linspace(1, 5, 40)
    assert not Score(margins / 100).is_worse_than(Score(margins))
    assert not Score(margins).is_worse_than(Score(100 * margins))
    assert Score(torch.cat([margins[:6] / 100, margins[6:]])).is_worse_than(Score(margins))
    assert Score(torch.cat([margins[:21] / 100, margins[21:]])).is_worse_than(Score(margins))
    assert Score(margins * math.nan).is_worse_than(Score(margins))
