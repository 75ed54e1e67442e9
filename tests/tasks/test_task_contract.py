"""What every task beside classification and detection does, through the public commands."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import toy_scenes as scenes

import advattack

pytestmark = pytest.mark.usefixtures("no_figure_encoding")
IMAGE_COUNT = 12
QUICK = ("audit=false", "workers=1")
NATURAL = ("space=natural", "control=0", "survey=0", *QUICK)


@dataclass(frozen=True)
class Scenario:
    settings: dict
    classes: dict
    oracle: Callable
    weak_model: Callable
    failure_type: str
    export_annotations: str

    def get_settings(self, model, **overrides):
        return self.settings | {"classifier": {"model": model, **self.classes}} | overrides


def create_multilabel(directory):
    masks = scenes.generate_masks(IMAGE_COUNT)
    scenes.save_images(directory, scenes.COLORS[masks])
    tags = [";".join(scenes.CLASSES[label] for label in np.unique(mask)[1:]) for mask in masks]
    table = pd.DataFrame({"file": [f"{index}.png" for index in range(IMAGE_COUNT)], "labels": tags})
    table.to_csv(directory / "tags.csv", index=False)
    settings = {"task": "multilabel", "dataset": {"annotations": directory / "tags.csv"}}
    weak_model = scenes.add_noise_weakness(scenes.tag_images, -3)
    return Scenario(
        settings, {"classes": scenes.CLASSES[1:]}, scenes.tag_images, weak_model, "missed", "labels.csv"
    )


def create_segmentation(directory):
    masks = [*scenes.generate_masks(IMAGE_COUNT // 2), *scenes.generate_masks(IMAGE_COUNT // 2, 44, 60)]
    dataset = {
        "path": scenes.save_images(directory / "images", [scenes.COLORS[mask] for mask in masks]),
        "annotations": scenes.save_images(directory / "masks", masks),
    }
    weak_model = scenes.add_noise_weakness(scenes.segment_images, 0)
    settings = {"task": "segmentation", "dataset": dataset}
    return Scenario(
        settings, {"classes": scenes.CLASSES}, scenes.segment_images, weak_model, "missed", "masks"
    )


def create_verification(directory):
    images, identities = scenes.generate_identities(IMAGE_COUNT)
    scenes.save_images(
        directory, images, [f"person{who}/{index}.png" for index, who in enumerate(identities)]
    )
    settings = {
        "task": {"kind": "verification", "threshold": 0.5, "impostors": 0},
        "dataset": {"kind": "images", "path": directory},
    }
    weak_model = scenes.add_noise_weakness(scenes.embed_images, 1)
    return Scenario(settings, {}, scenes.embed_images, weak_model, "false_reject", "pairs.csv")


def measure_hue(images):
    return scenes.embed_images(images).argmax(1).astype(float)


def compute_hue_margins(outputs, targets):
    return 0.01 - abs(outputs - targets)


def create_function(directory):
    images, identities = scenes.generate_identities(IMAGE_COUNT)
    scenes.save_images(directory, images)
    table = pd.DataFrame({"file": [f"{index}.png" for index in range(IMAGE_COUNT)], "hue": identities})
    table.to_csv(directory / "hues.csv", index=False)
    settings = {"task": compute_hue_margins, "dataset": {"annotations": directory / "hues.csv"}}
    weak_model = scenes.add_noise_weakness(measure_hue, 2.5)
    return Scenario(settings, {}, measure_hue, weak_model, "negative_margin", "labels.csv")


@pytest.fixture(params=[create_multilabel, create_segmentation, create_verification, create_function])
def scenario(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param(tmp_path / "data")


@pytest.mark.usefixtures("no_report")
def test_oracle_never_fails_under_pose_or_occlusion(scenario):
    space = {"kind": "natural", "changes": ["pose", "occlusion"], "strength": 3}
    result = advattack.run(
        *NATURAL[1:], "search.budget=8", **scenario.get_settings(scenario.oracle, space=space)
    )
    assert result.summary["clean_accuracy"] == 1
    assert result.summary["queries"] >= 8 * IMAGE_COUNT
    assert len(result.failures(everything=True)) == 0


def test_planted_weakness_is_named_and_its_export_fails_again(scenario, tmp_path):
    result = advattack.run(*NATURAL, "search.shrink=30", **scenario.get_settings(scenario.weak_model))
    assert "noise" in (result.path / "report.html").read_text()
    count = advattack.export(result, to=tmp_path / "export")
    index = pd.read_csv(tmp_path / "export/index.csv")
    assert count == len(index) >= IMAGE_COUNT
    assert set(index["kind"]) == {"noise"}
    assert set(index["failure_type"]) == {scenario.failure_type}
    assert all(json.loads(text)["noise"] > 0 for text in index["changes"])

    dataset = {"path": tmp_path / "export", "annotations": tmp_path / "export" / scenario.export_annotations}
    accuracies = [
        advattack.evaluate(
            *QUICK, "check=false", groups=[], **scenario.get_settings(model, dataset=dataset)
        ).summary["clean_accuracy"]
        for model in (scenario.weak_model, scenario.oracle)
    ]
    assert accuracies == [0, 1]


@pytest.mark.usefixtures("no_report")
def test_evaluation_ranks_the_weak_group_and_compare_reports_the_regression(scenario):
    options = {"groups": ["noise", "shift_x"], "search": {"budget": 5}, "samples": 1}
    old = advattack.evaluate(*QUICK, **options, **scenario.get_settings(scenario.oracle))
    new = advattack.evaluate(*QUICK, **options, **scenario.get_settings(scenario.weak_model))
    strengths = {name: group["mean_min_strength"] for name, group in new.summary["groups"].items()}
    assert strengths["noise"] < 1
    assert strengths["shift_x"] == 4
    assert advattack.compare(old, new).worse
    assert not advattack.compare(new, old).worse


@pytest.mark.usefixtures("no_report")
def test_compare_replays_a_run_on_a_new_model(scenario):
    arguments = (*NATURAL, "space.changes=[noise,shift_x]", "search.budget=6", "search.shrink=false")
    result = advattack.run(*arguments, **scenario.get_settings(scenario.oracle))
    assert advattack.compare(result, classifier={"model": scenario.weak_model, **scenario.classes}).worse


@pytest.mark.usefixtures("no_report")
def test_clean_predictions_stand_for_missing_ground_truth(scenario, tmp_path):
    is_scene = bool(scenario.classes)
    images = scenes.COLORS[scenes.generate_masks(6)] if is_scene else scenes.generate_identities(6)[0]
    settings = scenario.get_settings(scenario.weak_model, dataset=images)
    result = advattack.run(*NATURAL, "space.changes=[noise]", "search.shrink=false", **settings)
    assert result.summary["clean_accuracy"] == 1
    assert advattack.export(result, to=tmp_path / "export") >= len(images)
