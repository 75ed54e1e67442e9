import json
import shutil
from unittest import mock

import pandas as pd
import pytest
import torch
import toy_images
import toy_models
from toy_models import GENERATOR, MODELS, VALIDATOR

import advattack
from advattack import AdvattackError
from advattack.evaluation.comparison.adapter import Run
from advattack.repair import pixel as repair_pixel
from advattack.repair import tuning
from advattack.repair.base import create_trainer
from advattack.repair.config import RepairOptions

pytestmark = pytest.mark.usefixtures("no_figure_encoding")
NATURAL = ["space=natural", "search.budget=8", "search.shrink=false", "audit=false"]
PIXEL = ["search=fgsm", "search.epsilon=8", "search.sweep=[]"]
SHORT_TRAINING = ["repair.epochs=2", "repair.batch=16", "workers=1"]
FULL_TRAINING = ["repair.epochs=60", "repair.batch=32", "repair.learning_rate=0.02", "workers=1"]


@pytest.fixture
def pixel_run(base_overrides, tmp_path):
    return advattack.run(*base_overrides, *PIXEL, output=tmp_path / "run")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_repair_beats_control_on_held_out_images(device, base_overrides, weights, tmp_path):
    before = weights.read_bytes()
    run = advattack.run(*base_overrides, *NATURAL, "space.strength=0.7", output=tmp_path / "run")
    comparison = advattack.repair(run, *FULL_TRAINING, device=device, to=tmp_path / "new.pt")
    assert [model.name for model in comparison.models] == ["original", "control", "repaired"]
    assert [pair.search.verdict for pair in comparison.pairs] == ["better", "better"]
    assert "The repair helped." in comparison.report.read_text()
    repaired, control = (float(comparison.training[name].split()[0]) for name in ("Repaired", "Control"))
    assert control >= repaired
    assert weights.read_bytes() == before

    # The user's own code loads the file. With so few images, batch norm keeps its statistics.
    model, original = toy_images.build(), torch.load(weights)
    model.load_state_dict(torch.load(tmp_path / "new.pt"))
    assert torch.equal(model[1].running_var, original["1.running_var"])
    assert not torch.equal(model[1].weight, original["1.weight"])


def test_an_l2_run_is_repaired_within_its_l2_bound(base_overrides, tmp_path):
    search = ["search=square", "search.norm=l2", "search.epsilon=0.5", "search.queries=10", "images=6"]
    run = advattack.run(*base_overrides, *search, output=tmp_path / "run")
    perturb, distances = repair_pixel.run_l2_pgd, []

    def record_distances(model, images, *arguments):
        perturbed = perturb(model, images, *arguments)
        distances.extend((perturbed - images).flatten(1).norm(dim=1).tolist())
        return perturbed

    with mock.patch.object(repair_pixel, "run_l2_pgd", record_distances):
        comparison = advattack.repair(run, *SHORT_TRAINING, "repair.control=false", to=tmp_path / "new.pt")
    assert [model.name for model in comparison.models] == ["original", "repaired"]
    assert 0.4 < max(distances) <= 0.5 + 1e-5


def test_ineffective_and_harmful_repairs_are_reported(base_overrides, image_directory, cli, tmp_path):
    run = advattack.run(*base_overrides, *NATURAL, "search.budget=2", "control=0", output=tmp_path / "run")
    idle = ["--to", tmp_path / "idle.safetensors", *SHORT_TRAINING, "repair.learning_rate=1e-9"]
    status, printed, _ = cli("repair", run.path, *idle)
    assert (status, "The repair did not help" in printed, "cost" in printed) == (0, True, False)
    for name, swapped in (("across", "down"), ("down", "across")):
        shutil.copytree(image_directory / "train" / name, tmp_path / "mislabelled" / swapped)
    overrides = [
        *SHORT_TRAINING,
        f"repair.path={tmp_path / 'mislabelled'}",
        "repair.learning_rate=0.1",
        "repair.control=false",
    ]
    harmed = advattack.repair(run, *overrides, to=tmp_path / "harmed.pt")
    assert (harmed.exit_status, "It cost clean accuracy" in repr(harmed)) == (3, True)
    assert "The repair helped" not in repr(harmed)
    assert cli("repair", run.path, *overrides, "--to", tmp_path / "harmed.pt")[0] == 3


def test_an_interrupted_repair_resumes_to_the_same_weights(pixel_run, tmp_path, monkeypatch):
    overrides = [*SHORT_TRAINING, "repair.control=false"]
    advattack.repair(pixel_run, *overrides, to=tmp_path / "uninterrupted.pt")
    run_steps, steps = tuning.Tuner.run_steps, []

    def interrupt_once(tuner, budget):
        steps.append(tuner.steps)
        if len(steps) == 8:
            raise KeyboardInterrupt
        return run_steps(tuner, budget)

    monkeypatch.setattr(tuning.Tuner, "run_steps", interrupt_once)
    monkeypatch.setattr(tuning, "CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        advattack.repair(pixel_run, *overrides, to=tmp_path / "resumed.pt")
    with pytest.raises(AdvattackError, match=r"another repair\.seed"):
        advattack.repair(pixel_run, *overrides, "repair.seed=1", to=tmp_path / "resumed.pt")
    for _ in range(2):  # the second time there is nothing left to train
        advattack.repair(pixel_run, *overrides, to=tmp_path / "resumed.pt")
    assert steps == [*range(8), *range(7, 12)]
    torch.testing.assert_close(
        *(torch.load(tmp_path / name) for name in ("uninterrupted.pt", "resumed.pt")), rtol=0, atol=0
    )
    assert not [*tmp_path.rglob("*.checkpoint")]


def test_test_images_are_excluded_from_training(base_overrides, image_directory, tmp_path):
    run = advattack.run(
        *base_overrides, *PIXEL, f"dataset.path={image_directory / 'val'}", output=tmp_path / "run"
    )
    with pytest.raises(AdvattackError, match=r"no training images.*repair\.path"):
        advattack.repair(run, to=tmp_path / "new.pt")
    with pytest.raises(AdvattackError, match="0 are not also test images"):
        advattack.repair(run, f"repair.path={image_directory / 'val'}", to=tmp_path / "new.pt")
    leaky = shutil.copytree(image_directory / "train", tmp_path / "leaky")
    shutil.copy(image_directory / "val/down/1.png", leaky / "down/copy.png")
    comparison = advattack.repair(run, f"repair.path={leaky}", *SHORT_TRAINING, to=tmp_path / "new.pt")
    assert (
        comparison.training["Training images"],
        comparison.training["Left out, as copies of test images"],
    ) == (
        96,
        1,
    )


def test_a_repeated_repair_refuses_changed_training_images(pixel_run, image_directory, tmp_path):
    training = shutil.copytree(image_directory / "train", tmp_path / "training")
    overrides = [*SHORT_TRAINING, "repair.control=false", f"repair.path={training}"]
    advattack.repair(pixel_run, *overrides, to=tmp_path / "new.pt")
    shutil.copy(training / "down/1.png", training / "down/added.png")
    with pytest.raises(AdvattackError, match="other training data"):
        advattack.repair(pixel_run, *overrides, to=tmp_path / "new.pt")


def test_no_file_is_overwritten(pixel_run, weights, tmp_path):
    (link := tmp_path / "link.pt").symlink_to(weights)
    for to in (weights, link, tmp_path):
        with pytest.raises(AdvattackError, match="overwrites nothing"):
            advattack.repair(pixel_run, to=to)


@pytest.fixture
def patterns():
    """Real images from the toy generator's distribution."""
    labels, z = (
        torch.arange(300) % 3,
        torch.randn(300, toy_models.LATENT, generator=torch.Generator().manual_seed(0)),
    )
    return toy_models.Generator()(z, labels).detach(), labels


def test_latent_repair_uses_disjoint_seeds(patterns, tmp_path):
    overrides = [*MODELS[1:], *VALIDATOR, "seeds=3", "search=random", "search.budget=300"]
    run = advattack.run(*overrides, dataset=patterns, output=tmp_path / "run")
    comparison = advattack.repair(
        run, repair={"rounds": 2, "epochs": 20, "batch": 64}, to=tmp_path / "new.pt"
    )
    rounds = [advattack.load(comparison.path / "rounds" / name) for name in "12"]
    seeds = [seed for each in (run, *rounds) for seed in each.config["seeds"]]
    assert len(set(seeds)) == 5
    assert comparison.training["Failures learnt from"] == sum(each.summary["distinct"] for each in rounds) > 0
    assert not comparison.training["Mirror images"]
    assert comparison.search.new.mean < comparison.search.old.mean
    assert json.loads((comparison.path / "comparison.json").read_text()) == comparison.summary


def test_a_latent_repair_takes_training_images_of_another_size(patterns, tmp_path):
    images, labels = patterns
    larger = torch.nn.functional.interpolate(images, scale_factor=2)
    overrides = [
        *MODELS[1:],
        *VALIDATOR,
        "seeds=1",
        "search=random",
        "search.budget=300",
        "classifier.size=[8,8]",
    ]
    run = advattack.run(*overrides, dataset=(larger, labels), output=tmp_path / "run")
    comparison = advattack.repair(
        run, *SHORT_TRAINING, "repair.rounds=1", "repair.control=false", to=tmp_path / "new.pt"
    )
    assert comparison.training["Failures learnt from"] > 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["classifier=callable", "classifier.factory=toy_models:function", *VALIDATOR], "gives no gradients"),
        ([*MODELS[len(GENERATOR) :], *VALIDATOR], "needs real training images"),
    ],
)
def test_refusals_name_the_cause_and_write_nothing(overrides, message, cli, tmp_path):
    advattack.run(*GENERATOR, *overrides, "seeds=1", "search.budget=20", output=tmp_path / "run")
    status, _, printed = cli("repair", tmp_path / "run", "--to", tmp_path / "new.pt")
    assert (status, message in printed) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_natural_repair_trains_on_perturbations_without_gradients(base_overrides, tmp_path):
    magnitudes = []

    def darken_image(image, magnitude, rng):
        magnitudes.append(magnitude)
        return (image * (1 - magnitude)).astype("uint8")

    space = {
        "changes": ["blur", "jpeg", "occlusion", advattack.Perturbation("darken", darken_image, limit=0.5)]
    }
    overrides = [*base_overrides, *NATURAL, "images=4", "control=0", "survey=0"]
    run = advattack.run(*overrides, space=space, output=tmp_path / "run")
    magnitudes.clear()
    comparison = advattack.repair(run, *SHORT_TRAINING, "repair.control=false", to=tmp_path / "new.pt")
    trained = [
        caption.removeprefix("Trained on ") for caption in comparison.training if "Trained on" in caption
    ]
    assert trained == ["camera", "occlusion", "digital", "darken"]
    assert len(magnitudes) > 300 and 0 < min(magnitudes) < max(magnitudes) <= 0.5
    with pytest.raises(AdvattackError, match="groups and conditions require an evaluation"):
        advattack.repair(run, "groups=[light]", to=tmp_path / "other.pt")


def test_repair_path_is_not_labeled_by_the_test_annotations(base_overrides, image_directory, tmp_path):
    """The annotations give the test file names, which recur in `repair.path`, the opposite class."""
    test_directory, training_directory = tmp_path / "test", image_directory / "train"
    rows = []
    for name, opposite in (("across", "down"), ("down", "across")):
        (test_directory / name).mkdir(parents=True)
        file_names = sorted(path.name for path in (training_directory / name).iterdir())
        for path, file_name in zip(
            sorted((image_directory / "val" / opposite).iterdir())[:8], file_names, strict=False
        ):
            shutil.copy(path, test_directory / name / file_name)
            rows.append({"file": f"{name}/{file_name}", "label": opposite})
    pd.DataFrame(rows).to_csv(tmp_path / "labels.csv", index=False)
    dataset = [f"dataset.path={test_directory}", f"dataset.annotations={tmp_path / 'labels.csv'}"]
    run = advattack.run(*base_overrides, *PIXEL, *dataset, output=tmp_path / "run")

    trainer = create_trainer(Run(run, run.experiment), RepairOptions(path=training_directory), tmp_path)
    trainer.prepare_training()
    images = trainer.images.collection
    assert len(images) == 96
    assert [images.class_names[label] for label in images.labels] == [
        source.partition("/")[0] for source in images.sources
    ]
