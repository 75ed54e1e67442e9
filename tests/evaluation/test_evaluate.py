"""`evaluate` on toy models whose thresholds are known."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import advattack
from advattack import AdvattackError, Perturbation

pytestmark = pytest.mark.usefixtures("no_report")
DARK, LIGHT = 0, 1
IMAGE_COUNT = 40
# Flat images. The last one is dark, and labelled LIGHT.
INTENSITIES = np.r_[np.linspace(55, 110, 20), np.linspace(150, 240, 19), 100].round()
LABELS = np.repeat([DARK, LIGHT], 20)
IMAGES = np.broadcast_to(INTENSITIES[:, None, None, None], (IMAGE_COUNT, 3, 12, 12)).astype(np.uint8)
EXPOSURE_THRESHOLDS = np.abs(np.log(127.5 / INTENSITIES)) / np.log(1.35)


def classify_brightness(images):
    lightness = 30 * (images.mean((1, 2, 3)) - 0.5)
    return np.stack([-lightness, lightness], 1)


def classify_cubed(images):
    return classify_brightness(images) ** 3


def classify_fragile(images):
    """As `classify_brightness` on the clean images, but any spatial variation flips it."""
    return classify_brightness(images) * np.where(images.std((1, 2, 3)) > 0.02, -1, 1)[:, None]


def hide_scores(model):
    return {
        "kind": "live",
        "model": lambda images: model(images).argmax(1),
        "outputs": "labels",
        "classes": 2,
    }


def evaluate(output, *overrides, classifier=classify_brightness, dataset=(IMAGES, LABELS), **settings):
    return advattack.evaluate(
        "audit=false",
        "workers=1",
        *overrides,
        classifier=classifier,
        dataset=dataset,
        output=output,
        **settings,
    )


@pytest.mark.parametrize(
    "classifier",
    [classify_brightness, classify_cubed, hide_scores(classify_brightness)],
    ids=["linear", "cubic", "labels"],
)
def test_min_strength_is_within_five_percent_of_the_threshold(tmp_path, classifier):
    result = evaluate(tmp_path, "groups=[exposure]", classifier=classifier)
    rows = result.read("strengths").sort_values("image")
    assert rows["min_strength"][:-1].to_numpy() == pytest.approx(EXPOSURE_THRESHOLDS[:-1], rel=0.05)
    assert (rows["min_strength"].iat[-1], rows["failed"].all()) == (0, True)
    figures = result.summary["groups"]["exposure"]
    assert figures["mean_min_strength"] == pytest.approx(rows["min_strength"].mean())
    low, high = figures["mean_min_strength_interval"]
    assert low < figures["mean_min_strength"] < high < figures["random_direction_strength"]


def test_search_finds_the_worst_corner_of_a_group(tmp_path):
    rows = (
        evaluate(tmp_path, "groups={mixed:[exposure,gamma,rotate,hue]}")
        .read("strengths")
        .sort_values("image")
    )
    strengths, signs = np.linspace(0, 4, 4001)[:, None], np.where(LABELS == DARK, 1, -1)
    worst_intensities = (
        (INTENSITIES / 255 * 1.35 ** (signs * strengths)).clip(0, 1) ** 1.25 ** (-signs * strengths)
    )
    thresholds = strengths[(signs * (worst_intensities - 0.5) > 0).argmax(0), 0]
    assert rows["min_strength"][:-1].to_numpy() == pytest.approx(thresholds[:-1], rel=0.05)


def test_default_measures_seven_groups_within_eighty_queries(tmp_path):
    batch_sizes = []
    result = evaluate(
        tmp_path, classifier=lambda images: batch_sizes.append(len(images)) or classify_brightness(images)
    )
    summary = result.summary
    assert list(summary["groups"]) == ["pose", "light", "colour", "camera", "weather", "digital", "occlusion"]
    assert sum(batch_sizes) == summary["queries"] + summary["outside_budget"] <= 80 * IMAGE_COUNT
    assert summary["clean_accuracy"] == 39 / 40
    pose = result.read("strengths").query("group == 'pose' and right")
    assert (pose["min_strength"] == 4).all() and not pose["failed"].any()
    assert summary["classes"]["0"]["clean_accuracy"] == 1
    assert summary["classes"]["1"]["groups"]["pose"]["mean_min_strength"] == pytest.approx(4 * 19 / 20)
    assert "Weakest group: light." in result.format_summary()
    assert len(result.format_summary().splitlines()) <= 24

    assert advattack.export(result, to=tmp_path / "export") > IMAGE_COUNT
    for row in pd.read_csv(tmp_path / "export/index.csv").itertuples():
        pixels = np.array(Image.open(tmp_path / "export" / row.file))[None] / 255
        assert classify_brightness(pixels).argmax() == row.predicted != row.label


def test_condition_gives_the_failure_rate_of_its_ranges(tmp_path):
    result = evaluate(
        tmp_path, "groups=[]", "conditions={night:{exposure:[0.3,0.9]},fixed:{exposure:0.6}}", "samples=50"
    )
    light_accuracies = ((0.9 - 127.5 / INTENSITIES) / 0.6).clip(0, 1)
    night, fixed = result.summary["conditions"].values()
    assert night["accuracy"] == pytest.approx(np.where(LABELS == DARK, 1, light_accuracies).mean(), abs=0.02)
    assert night["failure_rate"] == pytest.approx(1 - night["accuracy"])
    assert fixed["accuracy"] == ((0.6 * INTENSITIES > 127.5) == LABELS).mean()
    assert result.summary["queries"] == IMAGE_COUNT * 101


def test_requirement_needs_the_lower_end_of_the_interval(tmp_path):
    result = evaluate(tmp_path, "groups=[exposure]", require={"clean_accuracy": 0.85, "exposure": 1})
    assert result.passed
    repeated = evaluate(tmp_path, "groups=[exposure]", require={"clean_accuracy": 0.95})
    assert repeated.summary["clean_accuracy"] > 0.95 and not repeated.passed
    assert "FAILED: clean_accuracy" in repeated.format_summary()


def test_min_confidence_raises_the_threshold(tmp_path):
    rows = evaluate(tmp_path, "groups=[exposure]", min_confidence=0.99).read("strengths").query("right")
    boundaries = 255 * (0.5 + np.where(rows["label"] == DARK, 1, -1) * np.log(99) / 60)
    expected = np.abs(np.log(boundaries / INTENSITIES[rows["image"]])) / np.log(1.35)
    assert rows["min_strength"].to_numpy() == pytest.approx(expected, rel=0.05)


def test_custom_perturbation_serves_as_a_group_and_a_condition(tmp_path):
    lift = Perturbation(
        "lift", lambda image, magnitude, rng: (image + magnitude).clip(0, 255).round().astype(np.uint8), 25
    )
    result = evaluate(tmp_path, groups={"mine": [lift]}, conditions={"bright": {lift: [100, 120]}})
    rows = result.read("strengths").query("label == @DARK")
    assert rows["min_strength"].to_numpy() == pytest.approx(
        (127.5 - INTENSITIES[rows["image"]]) / 25, rel=0.05
    )
    assert result.summary["conditions"]["bright"]["accuracy"] == 0.5
    assert len(result.failures()) == 20


def test_occlusion_position_is_searched(tmp_path):
    def classify_corner(images):
        difference = np.abs(images[:, :, 9:13, 19:23] - images[:, :, -1:, :1]).mean((1, 2, 3))
        return np.stack([np.full(len(images), 0.3), difference], 1)

    dataset = np.full((10, 3, 32, 32), 230, np.uint8)
    rows = evaluate(
        tmp_path, "groups=[occlusion]", "check=false", classifier=classify_corner, dataset=dataset
    ).read("strengths")
    positions = pd.DataFrame(map(json.loads, rows["changes"])).median()
    assert positions["occlusion_x"] > 0.2 and positions["occlusion_y"] < -0.2
    assert rows["min_strength"].median() < 1 < rows["random_direction_strength"].median()


def test_audit_flags_a_group_that_destroys_the_subject(tmp_path, monkeypatch):
    def embed_texture(views):
        flat = torch.tensor(np.stack(views)).flatten(1).float()
        return torch.nn.functional.normalize(flat - flat.mean(1, keepdim=True))

    monkeypatch.setattr("advattack.validation.embeddings.load_embedder", lambda *_: embed_texture)
    erase = Perturbation(
        "erase", lambda image, magnitude, rng: np.full_like(image, 255 * (image.mean() < 128))
    )
    textured = IMAGES + np.random.default_rng(0).integers(0, 12, IMAGES.shape, np.uint8)
    result = evaluate(
        tmp_path, "audit=true", "search.budget=6", dataset=(textured, LABELS), groups=[erase, "exposure"]
    )
    erased, exposed = result.summary["groups"].values()
    assert (erased["confirmed_fraction"], erased["destroys_subject"], exposed["destroys_subject"]) == (
        0,
        True,
        False,
    )
    assert exposed["confirmed_fraction"] > 0.9
    assert "rejects most failures of erase." in result.format_summary()


@pytest.mark.parametrize(
    ("group", "similarity", "expected_fraction"),
    [("[snow]", 0.5, 1), ("[snow]", 0.2, 0), ("[snow,noise]", 0.5, 0), ("[noise]", 0.5, 0)],
)
def test_audit_excuses_only_the_similarity_that_particles_cost(
    tmp_path, monkeypatch, group, similarity, expected_fraction
):
    def embed_flatness(views):
        """Any view that is not flat has the given `similarity` to a flat one."""
        cosines = torch.tensor([1.0 if np.ptp(view) == 0 else similarity for view in views])
        return torch.stack([cosines, (1 - cosines**2).sqrt()], 1)

    monkeypatch.setattr("advattack.validation.embeddings.load_embedder", lambda *_: embed_flatness)
    result = evaluate(
        tmp_path,
        *("audit=true", "search.budget=4", "images=6", f"groups={{tested:{group}}}"),
        classifier=classify_fragile,
    )
    assert result.summary["groups"]["tested"]["confirmed_fraction"] == expected_fraction


def test_interrupted_evaluation_resumes_to_the_same_rows(tmp_path):
    call_limit, calls = [10**9], []

    def classify(images):
        calls.append(len(images))
        if len(calls) > call_limit[0]:
            raise ConnectionError
        return classify_brightness(images)

    overrides = "groups=[light,weather]", "search.budget=8", "chunk=8"
    expected = evaluate(tmp_path / "uninterrupted", *overrides, classifier=classify)
    call_count, call_limit[0] = len(calls), int(1.8 * len(calls))
    with pytest.raises(AdvattackError, match="ConnectionError"):
        evaluate(tmp_path / "resumed", *overrides, classifier=classify)
    assert not advattack.load(tmp_path / "resumed").passed
    call_limit[0] = len(calls) + int(0.3 * call_count)
    pd.testing.assert_frame_equal(
        evaluate(tmp_path / "resumed", *overrides, classifier=classify).read("strengths"),
        expected.read("strengths"),
    )


def test_ranking_ties_a_model_with_its_hidden_scores_and_separates_a_weaker_one(tmp_path):
    models = [hide_scores(classify_fragile), classify_brightness, hide_scores(classify_brightness)]
    ranking = evaluate(tmp_path, "groups=[light,noise]", "search.budget=6", classifier=models)
    assert ranking.table[["Model", "Rank"]].values.tolist() == [
        ["classifier=1", 1],
        ["classifier=2", 1],
        ["classifier=0", 3],
    ]
    assert ranking.table["Score"][0] == ranking.table["Score"][1]
    assert "are tied" in str(ranking)
    assert ranking.report == tmp_path / "report.html"


def test_compare_gives_a_verdict_for_each_group(tmp_path):
    old = evaluate(tmp_path / "old", "groups=[exposure,noise]", "search.budget=4")
    comparison = advattack.compare(old, classifier=hide_scores(classify_fragile), to=tmp_path / "comparison")
    assert comparison.verdicts == {
        "clean_accuracy": "no clear change",
        "exposure": "no clear change",
        "noise": "worse",
    }
    assert (
        json.loads((tmp_path / "comparison/comparison.json").read_text())["worse"]
        and comparison.exit_status == 3
    )
    reverse = advattack.compare(tmp_path / "comparison/new", old, to=tmp_path / "reverse")
    assert (reverse.verdicts["noise"], reverse.worse) == ("better", False)

    edited = IMAGES.copy()
    edited[3] += 1
    other = evaluate(
        tmp_path / "edited", "groups=[exposure,noise]", "search.budget=4", dataset=(edited, LABELS)
    )
    with pytest.raises(AdvattackError, match="The data changed"):
        advattack.compare(old, other, to=tmp_path / "reverse")
    assert not (tmp_path / "reverse/comparison.json").exists()
    with pytest.raises(AdvattackError, match="differ in samples"):
        advattack.compare(old, "samples=3", to=tmp_path / "reverse")


def test_constant_model_is_worse_on_unlabelled_images(tmp_path):
    old = evaluate(tmp_path / "old", "groups=[exposure]", "search.budget=4", dataset=IMAGES)
    comparison = advattack.compare(
        old, classifier=lambda images: np.tile([2.0, -2.0], (len(images), 1)), to=tmp_path / "comparison"
    )
    assert comparison.verdicts["clean_accuracy"] == "worse"
    assert "better" not in comparison.verdicts["exposure"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("groups=[lihgt]", "Did you mean light?"),
        ("conditions={night:{exposur:[0.3,0.6]}}", "Did you mean exposure?"),
        ("conditions={night:{exposure:[0.6,0.3]}}", r"a range is \[low,high\]"),
        ("conditions={mist:{haze:[0,30]}}", r"must lie within \[0,1\]"),
        ("conditions={light:{exposure:0.5}}", "used twice"),
        ("require={night:0.9}", "no group or condition night"),
        ("require={clean_accuracy:90}", "must be below 1"),
        ("search.budget=2", "from 4 to"),
        ("search=adaptive", "space"),
        ("samples=1,2", "sweeps only over models"),
    ],
)
def test_invalid_setting_names_the_fix(tmp_path, override, message):
    with pytest.raises(AdvattackError, match=message):
        evaluate(tmp_path / "output", override)
    assert not (tmp_path / "output").exists()


@pytest.mark.cuda
def test_cuda_finds_the_same_thresholds(tmp_path):
    class Brightness(torch.nn.Module):
        def forward(self, images):
            lightness = 30 * (images.mean((1, 2, 3)) - 0.5)
            return torch.stack([-lightness, lightness], 1)

    result = evaluate(tmp_path, "device=cuda", "groups=[exposure,fog]", classifier=Brightness())
    rows = result.read("strengths").query("group == 'exposure'").sort_values("image")
    assert result.manifest["device"] == "cuda"
    assert rows["min_strength"][:-1].to_numpy() == pytest.approx(EXPOSURE_THRESHOLDS[:-1], rel=0.05)
