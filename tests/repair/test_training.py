"""What the training loop adds to the labels: the anchor on features, and the learning rates by depth."""

import copy
import dataclasses

import pytest
import torch
import toy_images
from torch import nn

import advattack
from advattack.evaluation.comparison.adapter import Run
from advattack.perturbations.ranges import PerturbationRanges
from advattack.repair.base import create_trainer
from advattack.repair.config import RepairOptions
from advattack.repair.features import forward_with_features
from advattack.repair.mix import PerturbationMix
from advattack.repair.training_config import TrainingBudget
from advattack.repair.tuning import Tuner


def build_convolutional_head():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


class HeadFirst(nn.Module):
    """Its layers are called in another order than they are declared."""

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(8, 2), toy_images.build()[:-1]

    def forward(self, images):
        return self.head(self.body(images))


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 2))

    def forward(self, images):
        return images.mean((2, 3)) @ self.weight


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (toy_images.build, lambda model, images: model[:-1](images)),
        (build_convolutional_head, lambda model, images: model[:2](images).mean((2, 3))),
        (HeadFirst, lambda model, images: model.body(images)),
        (Functional, lambda model, images: model(images)),
    ],
)
def test_features_are_the_input_of_the_last_layer(build, expected):
    model, (images, _) = build().eval(), toy_images.generate_stripes(5, 0)
    logits, features = forward_with_features(model, model, images)
    torch.testing.assert_close((logits, features), (model(images), expected(model, images)))
    assert features.requires_grad
    assert not any(layer._forward_pre_hooks for layer in model.modules())


@pytest.fixture
def trainer(base_overrides, tmp_path):
    overrides = [
        "space=natural",
        "search.budget=1",
        "search.shrink=false",
        "audit=false",
        "control=0",
        "workers=1",
    ]
    run = advattack.run(*base_overrides, *overrides, output=tmp_path / "run")
    options = RepairOptions(batch=16, learning_rate=0.003)
    trainer = create_trainer(Run(run, run.experiment), options, tmp_path)
    trainer.prepare_training()
    return trainer


def train_copy(trainer, attack, steps, **overrides):
    config = dataclasses.replace(trainer.config, **overrides)
    tuner = Tuner(copy.deepcopy(trainer.original), trainer.images, config, attack)
    while tuner.steps < steps:
        tuner.run_steps(TrainingBudget(steps))
    return tuner.classifier


def test_anchor_limits_feature_drift(trainer):
    images, _ = toy_images.generate_stripes(32, 1)
    attack = trainer.create_tuner().attack
    models = (
        trainer.original,
        train_copy(trainer, attack, 40),
        train_copy(trainer, attack, 40, anchor_weight=0),
    )
    original, *others = (forward_with_features(model, model, images)[1].detach() for model in models)
    anchored, unanchored = (1 - torch.cosine_similarity(original, other).mean() for other in others)
    assert anchored < unanchored / 2


def test_frozen_batch_norm_gives_early_layers_the_smallest_updates(trainer):
    model = train_copy(trainer, None, 1)
    first, *_, last = (
        (new - old).detach().abs().max()
        for new, old in zip(model.parameters(), trainer.original.parameters(), strict=True)
    )
    assert last > 5 * first > 0


def test_the_strongest_tilt_beside_a_blur_renders_finite_pixels():
    """The blur pads every image of the batch, and the padding reaches the horizon of the tilted one."""
    mix = PerturbationMix.from_space(PerturbationRanges.from_references(["tilt_x", "tilt_y", "blur"]))
    strengths = torch.tensor([[4.0, 4, 0], [0, 0, 4]])
    assert mix.render(torch.full((2, 3, 32, 32), 0.5), strengths).isfinite().all()
