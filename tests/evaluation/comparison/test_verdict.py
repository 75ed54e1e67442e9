"""A verdict depends on predictions alone."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from toy_models import GENERATOR, GUIDE, SIDE, VALIDATOR, Generator, Matcher

import advattack
from advattack import AdvattackError
from advattack.evaluation.comparison.config import CompareOptions

COMMON = ["check=false", "workers=1"]
NATURAL = ["space=natural", "search.budget=4", "search.shrink=false", "audit=false", "control=0", *COMMON]
OVERRIDES = {
    "natural": [*NATURAL, "space.strength=0.6"],
    "pixel": ["search=fgsm", "search.epsilon=24", "search.sweep=[]", *COMMON],
    "latent": [*GENERATOR[1:], "seeds=2", "search=ea", "search.population=100", "search.generations=1"],
}
OVERRIDES["latent"] += ["audit=false", *COMMON]


class Transformed(nn.Module):
    def __init__(self, model, transform):
        super().__init__()
        self.model, self.transform = model, transform

    def forward(self, images):
        return self.transform(self.model(images))


def round_probabilities(logits):
    """Round to one decimal, keeping the top class strictly highest."""
    quantized = (logits.softmax(1) * 10).round() + nn.functional.one_hot(logits.argmax(1), logits.shape[1])
    return quantized / quantized.sum(1, keepdim=True)


def wrap_model(model, wrapper):
    """Return classifier settings that keep every prediction of `model`."""
    transform, outputs = {
        "unchanged": (lambda logits: logits, "logits"),
        "scaled_up": (lambda logits: logits * 128, "logits"),
        "scaled_down": (lambda logits: logits / 1024, "logits"),
        "smoothed": (lambda logits: 0.7 * logits.double().softmax(1) + 0.1, "probabilities"),
        "rounded": (round_probabilities, "probabilities"),
        "labels": (lambda logits: logits, "labels"),
    }[wrapper]
    return {"model": Transformed(model, transform), "outputs": outputs}


def generate_dataset(image_count, seed):
    labels = torch.arange(image_count) % 3
    latents = 0.5 * torch.randn(image_count, 12, generator=torch.Generator().manual_seed(seed))
    return Generator()(latents, labels).detach(), labels


def compute_odds(rate):
    return rate / (1 - rate)


@pytest.mark.parametrize(
    ("family", "seed", "wrappers"),
    [
        ("natural", 0, ["scaled_up", "rounded"]),
        ("natural", 1, ["smoothed", "labels"]),
        ("latent", 2, ["scaled_up", "rounded", "labels"]),
        ("pixel", 3, ["scaled_up", "scaled_down", "smoothed"]),
    ],
)
def test_no_wrapper_improves_or_rescues_a_model(family, seed, wrappers, tmp_path):
    model, worse_model = Matcher(0.5, 10 + seed, gain=0.3), Matcher(8.0, 20 + seed, gain=0.3)
    dataset = generate_dataset(48, seed)
    run = advattack.run(*OVERRIDES[family], dataset=dataset, classifier=model, output=tmp_path / "run")

    def compare_search(candidate, wrapper):
        return advattack.compare(run, classifier=wrap_model(candidate, wrapper), to=tmp_path / "to").search

    expected = compare_search(worse_model, "unchanged")
    assert expected.verdict == "worse", expected
    assert expected.change.mean > 2 * expected.tolerated[1]
    for wrapper in wrappers:
        same, worse = compare_search(model, wrapper), compare_search(worse_model, wrapper)
        assert (same.verdict, same.change.mean) == ("no clear change", 0), wrapper
        assert worse.verdict == "worse", wrapper
        if (family, wrapper) != ("pixel", "smoothed"):  # smoothing changes the gradients
            assert worse == expected, wrapper


def test_a_guided_search_treats_hidden_and_declared_labels_alike(tmp_path):
    model, overrides = Matcher(2.0, 2, gain=0.3), [*GENERATOR, *GUIDE, *VALIDATOR, *COMMON]
    overrides += ["search=guided", "search.budget=64", "seeds=1", "labels=[0,1]"]
    run = advattack.run(*overrides, classifier=model, output=tmp_path / "run")
    comparison = advattack.compare(run, classifier=wrap_model(model, "labels"), to=tmp_path / "to")
    old, new = (each.outcomes.search for each in comparison.models)
    assert old.sum() > 0
    assert old.equals(new)


def test_a_pixel_comparison_refuses_masked_gradients(tmp_path):
    model, dataset = Matcher(1.0, 13, gain=0.3), generate_dataset(48, 3)
    overrides = [*OVERRIDES["pixel"], "search.epsilon=64"]
    run = advattack.run(*overrides, dataset=dataset, classifier=model, output=tmp_path / "run")
    reversed_gradient = Transformed(model, lambda logits: 2 * logits.detach() - logits)
    for classifier in (reversed_gradient, wrap_model(model, "rounded"), wrap_model(model, "labels")):
        with pytest.raises(AdvattackError, match="gradient"):
            advattack.compare(run, classifier=classifier, to=tmp_path / "to")


def test_without_the_old_model_a_wrapper_gains_nothing(tmp_path):
    model, worse_model = Matcher(1.0, 10, gain=0.3), Matcher(3.5, 20, gain=0.3)
    dataset = generate_dataset(48, 0)
    run = advattack.run(*OVERRIDES["natural"], dataset=dataset, classifier=model, output=tmp_path / "run")
    same, worse = (
        advattack.compare(
            run.path, dataset=dataset, classifier=wrap_model(each, "rounded"), to=tmp_path / "to"
        )
        for each in (model, worse_model)
    )
    assert "can no longer be loaded" in repr(same)
    assert (same.worse, worse.search.verdict) == (False, "worse")
    assert same.search.change.mean >= 0


class Brightness(nn.Module):
    """A binary model with a single logit, for class 1."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold = threshold

    def forward(self, images):
        return 20 * (images.mean((1, 2, 3)) - self.threshold)


def write_images(directory, is_labeled):
    rng = np.random.default_rng(0)
    for index in range(30):
        path = directory / (str(index % 2) if is_labeled else "") / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(-10, 10, (SIDE, SIDE, 3)) + (120, 136)[index % 2]
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return ["dataset=images", f"dataset.path={directory}"]


def test_unlabeled_images_take_the_old_predictions_as_labels(tmp_path):
    overrides = [*NATURAL, *write_images(tmp_path / "images", is_labeled=False), "check=true"]
    run = advattack.run(*overrides, classifier=Brightness(0.5), output=tmp_path / "run")
    constant = advattack.compare(run, classifier=lambda x: np.tile([1.0, 0], (len(x), 1)), to=tmp_path / "to")
    assert (constant.exit_status, constant.clean.new.mean, constant.search.new.mean) == (3, 0.5, 0.5)
    tolerance = CompareOptions().clean_tolerance
    assert compute_odds(constant.clean.tolerated[1]) == pytest.approx(tolerance)
    assert "significantly worse" in repr(constant)


@pytest.mark.parametrize("family", ["natural", "pixel"])
def test_edited_images_are_refused_and_leave_no_stale_verdict(family, tmp_path):
    overrides = [*OVERRIDES[family], *write_images(tmp_path / "images", is_labeled=True)]
    run = advattack.run(*overrides, classifier=Brightness(0.5), output=tmp_path / "run")
    resized, to = {"model": Brightness(0.5), "size": [2 * SIDE, 2 * SIDE]}, tmp_path / "to"
    assert advattack.compare(run, classifier=resized, to=to).clean.change.mean == 0
    assert json.loads((to / "comparison.json").read_text())["models"]["new"]["source"] == "live Brightness"

    Image.new("RGB", (SIDE, SIDE)).save(tmp_path / "images/1/1.png")
    with pytest.raises(AdvattackError, match="The data changed"):
        advattack.compare(run, classifier=resized, to=to)
    assert [path.name for path in to.iterdir()] == ["runs"]


def test_a_mistyped_setting_leaves_no_stale_verdict(tmp_path):
    (tmp_path / "comparison.json").write_text("{}")
    with pytest.raises(AdvattackError):
        advattack.compare(tmp_path / "missing", "classifer=typo", to=tmp_path)
    assert not (tmp_path / "comparison.json").exists()


@pytest.mark.parametrize("family", ["natural", "pixel"])
def test_an_alternative_label_is_no_failure(family, tmp_path):
    model, (images, labels) = Matcher(0.5, 10, gain=0.3), generate_dataset(12, 0)
    lines = ["file,label"]
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Image.fromarray(np.uint8(image[0] * 255)).save(tmp_path / f"{index}.png")
        lines += [f"{index}.png,{each}" for each in (("a", "b"), ("b", "a"), ("c",))[label]]
    (tmp_path / "labels.csv").write_text("\n".join(lines))
    dataset = ["dataset=images", f"dataset.path={tmp_path}", f"dataset.annotations={tmp_path / 'labels.csv'}"]
    output_directory = tmp_path / ".results"
    run = advattack.run(*OVERRIDES[family], *dataset, classifier=model, output=output_directory / "run")
    swapped = Transformed(model, lambda logits: logits[:, [1, 0, 2]])
    comparison = advattack.compare(run, classifier=swapped, to=output_directory / "to")
    assert (comparison.clean.new.mean, comparison.search.change.mean) == (0, 0)
    assert comparison.models[1].still_failing.all()


@pytest.mark.parametrize("search", ["adaptive", "random"])
def test_verdict_ignores_min_confidence_for_both_models(search, tmp_path):
    model, dataset = Matcher(3.5, 20, gain=0.3), generate_dataset(24, 0)
    overrides = [*OVERRIDES["natural"], f"search={search}", "survey=0", "space.strength=1", "search.budget=8"]
    plain, thresholded = (
        advattack.run(*overrides, *extra, dataset=dataset, classifier=model, output=tmp_path / name)
        for name, extra in {"plain": [], "thresholded": ["min_confidence=0.999"]}.items()
    )
    assert thresholded.summary["misclassified"] < plain.summary["misclassified"]
    expected = advattack.compare(plain, classifier=model, to=tmp_path / "expected")
    overconfident = wrap_model(model, "scaled_up")
    actual = advattack.compare(thresholded, classifier=overconfident, to=tmp_path / "actual")
    assert actual.search.old == actual.search.new == expected.search.old
    assert "counts every wrong prediction" in repr(actual)
    assert "min_confidence" not in repr(expected)

    other_model = Matcher(1.0, 10, gain=0.3)
    with pytest.raises(AdvattackError, match=r"can no longer be loaded.*min_confidence=0\.999"):
        advattack.compare(thresholded.path, dataset=dataset, classifier=other_model, to=tmp_path / "actual")
