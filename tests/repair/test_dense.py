"""Dense targets, at a quarter of their real size."""

import shutil

import pytest
import torch
import toy_images
from PIL import Image
from torch import nn

import advattack
from advattack import AdvattackError
from advattack.evaluation.comparison.adapter import Run
from advattack.perturbations.ranges import PerturbationRanges
from advattack.repair import dense
from advattack.repair.base import create_trainer
from advattack.repair.config import RepairOptions
from advattack.repair.mix import PerturbationMix
from advattack.repair.training_config import TrainingBudget

NATURAL = ["space=natural", "search.budget=1", "search.shrink=false", "audit=false", "control=0", "survey=0"]


@pytest.fixture(autouse=True)
def shrink_crops(monkeypatch):
    for name, value in {
        "CROP_SIDE": 24,
        "MIN_VIEW_SIDE": 40,
        "MAX_MAP_SIDE": 12,
        "CROPS_PER_IMAGE": 1,
    }.items():
        monkeypatch.setattr(dense, name, value)


def build_backbone(head=None):
    """On a crop, its convolutions read maps of 24, 12, 6 and 3 pixels."""
    torch.manual_seed(0)
    layers = [layer for width in (3, 8, 8, 8) for layer in (nn.Conv2d(width, 8, 3, 2, 1), nn.ReLU())]
    return nn.Sequential(*layers, *(head or (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2))))


def prepare_trainer(model, image_directory, output_directory, **options):
    classifier = {"kind": "live", "model": model, "resize": 50, "crop": 48}
    dataset = {"kind": "images", "path": image_directory}
    overrides = [*NATURAL, "images=2", "check=false", "workers=1"]
    run = advattack.run(*overrides, classifier=classifier, dataset=dataset, output=output_directory / "run")
    trainer = create_trainer(Run(run, run.experiment), RepairOptions(images=12, **options), output_directory)
    trainer.prepare_training()
    return trainer


def test_targets_are_the_original_maps_and_are_computed_once(image_directory, tmp_path):
    model = build_backbone()
    trainer = prepare_trainer(model, image_directory, tmp_path)
    dense_targets = trainer.create_tuner().dense_targets
    crops, targets = dense_targets.sample_batch(200, flip=True)
    torch.testing.assert_close(targets, model[:4](crops), rtol=0.01, atol=1e-3)
    assert len(crops.unique(dim=0)) == len(trainer.images.training_indices) == 10

    query_count = trainer.original.query_count.count
    dense_targets.sample_batch(20, flip=True)
    assert trainer.original.query_count.count == query_count


def test_dense_phase_makes_the_maps_invariant_and_leaves_later_layers(image_directory, tmp_path):
    trainer = prepare_trainer(build_backbone(), image_directory, tmp_path, learning_rate=0.003)
    tuner, mix = trainer.create_tuner(), dense.keep_aligned_groups(trainer.build_mix())
    crops, targets = tuner.dense_targets.sample_batch(64, flip=False)
    perturbed = mix.render(crops, mix.sample_strengths(*mix.sample_bounds(64), corner_fraction=1), side=48)
    while tuner.steps < 42:
        tuner.run_steps(TrainingBudget(steps=60))
    before, after = (
        tuner.dense_targets.compute_loss(model, perturbed, targets)
        for model in (trainer.original, tuner.classifier)
    )
    assert after < 0.7 * before
    original_head, head = (model.network[-1].weight for model in (trainer.original, tuner.classifier))
    assert torch.equal(head, original_head)
    tuner.run_steps(TrainingBudget(steps=60))
    assert not torch.equal(head, original_head)


def test_unlabeled_images_add_crops_unless_they_are_test_images(image_directory, tmp_path):
    (unlabeled := tmp_path / "unlabeled").mkdir()
    shutil.copy(image_directory / "val/down/1.png", unlabeled)
    for index, image in enumerate(toy_images.generate_stripes(3, 5, width=30)[0]):
        Image.fromarray((255 * image[0]).byte().numpy()).save(unlabeled / f"new{index}.png")
    trainer = prepare_trainer(build_backbone(), image_directory, tmp_path, unlabeled=unlabeled)
    crops, _ = trainer.create_tuner().dense_targets.sample_batch(200, flip=False)
    assert len(crops.unique(dim=0)) == trainer.metadata["Images for dense targets"] == 10 + 3
    digest = trainer.hash_training_data()
    (unlabeled / "new0.png").unlink()
    assert trainer.hash_training_data() != digest


def test_a_model_of_fixed_size_trains_on_labels_alone(image_directory, tmp_path):
    model = build_backbone(head=(nn.Flatten(), nn.Linear(8 * 3 * 3, 2)))
    assert prepare_trainer(model, image_directory, tmp_path).create_tuner().dense_targets is None
    with pytest.raises(AdvattackError, match=r"repair\.unlabeled requires dense targets"):
        prepare_trainer(model, image_directory, tmp_path, unlabeled=image_directory).create_tuner()


def test_perturbations_that_may_move_pixels_get_no_dense_targets():
    mirror = advattack.Perturbation("mirror", lambda image, magnitude, rng: image[:, ::-1])
    mix = PerturbationMix.from_space(PerturbationRanges.from_references(["rotate", "blur", "jpeg", mirror]))
    assert [[*group.bounds] for group in dense.keep_aligned_groups(mix).groups] == [["blur"], ["jpeg"]]
