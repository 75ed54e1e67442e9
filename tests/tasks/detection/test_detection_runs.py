"""Runs, evaluations, exports and comparisons of toy detectors."""

import json

import numpy as np
import pandas as pd
import pytest
import toy_detection as toy
from PIL import Image

import advattack
from advattack import AdvattackError
from advattack.data.boxes.formats import open_box_dataset
from advattack.data.image_directory import ImageDirectory
from advattack.natural.report.explorer import build_explorer
from advattack.natural.shards import read_outcomes
from advattack.validation import embeddings

pytestmark = pytest.mark.usefixtures("no_report")
SCENES = toy.draw_scenes(6)
QUICK = ("task=detection", "audit=false", "workers=1")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return toy.write_dataset(tmp_path_factory.mktemp("shapes"), SCENES)


def run_detector(
    classifier, dataset, output, *overrides, changes=("exposure", "rotate"), strength=1, **settings
):
    settings = {"survey": 0, "control": 0, "search.budget": 4} | settings
    space = {"kind": "natural", "changes": list(changes), "strength": strength}
    return advattack.run(
        *QUICK, *overrides, space=space, dataset=dataset, classifier=classifier, output=output, **settings
    )


def compute_iou(first, second):
    sides = np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])
    intersection = sides.clip(0).prod()
    return intersection / (
        sum((box[2] - box[0]) * (box[3] - box[1]) for box in (first, second)) - intersection
    )


def read_pixels(path):
    return np.array(Image.open(path)).transpose(2, 0, 1) / 255


@pytest.mark.parametrize(("seed", "strength"), [(0, 1), (1, 2.5), (2, 4)])
def test_detector_that_sees_every_shape_never_fails(tmp_path, seed, strength):
    """It also reports mirrored copies and the fragments beside an occlusion, and its discs have tight boxes."""
    dataset = toy.write_dataset(tmp_path, toy.draw_scenes(3, seed))
    result = run_detector(
        toy.detect_perfectly,
        dataset,
        tmp_path / "run",
        changes=["pose", "occlusion"],
        strength=strength,
        **{"search.budget": 8},
    )
    assert result.summary["clean_accuracy"] == 1
    assert result.summary["queries"] > 60 and result.summary["misclassified"] == 0
    margins = np.concatenate([*result.evaluations()["margins"]])
    assert np.isnan(margins).any()  # objects did leave the view


def test_planted_miss_is_found_named_and_reproduced(dataset, tmp_path):
    result = run_detector(
        toy.detect_unless_dim, dataset, tmp_path / "run", changes=["exposure", "rotate", "blur"]
    )
    disc_count = sum(scene.labels.count(1) for scene in SCENES)
    assert result.summary["kinds"] == {"exposure": disc_count}
    counts = result.summary["instances"]["breakdowns"]["class"]
    assert {name: entry["failures"] for name, entry in counts.items()} == {
        "red box": 0,
        "green disc": disc_count,
        "blue box": 0,
    }
    assert advattack.export(result, to=tmp_path / "export") == disc_count
    for row in pd.read_csv(tmp_path / "export/index.csv").itertuples():
        pixels = read_pixels(tmp_path / "export" / row.file)
        (output,) = toy.detect_unless_dim([pixels])
        assert (row.failure_type, row.label_name, row.size) == ("missed", "green disc", "small")
        assert output["scores"][output["labels"].index("green disc")] < 0.5
        reproduced = advattack.reproduce(result, row.source, **json.loads(row.changes))
        assert np.array_equal(np.array(reproduced).transpose(2, 0, 1) / 255, pixels)


def detect_with_mistakes(images):
    """In bright light it calls red boxes blue, and in dim light it sees a disc in the image's center."""
    results = toy.detect_perfectly(images)
    for image, result in zip(images, results, strict=True):
        brightness = np.median(image) * 255 / toy.GRAY
        if brightness > 1.2:
            result["labels"] = [name.replace("red", "blue") for name in result["labels"]]
        if brightness < 0.8:
            center = np.array(image.shape[:0:-1]) / 2
            result["boxes"] = np.vstack([result["boxes"], [*center - 2, *center + 1]])
            result["scores"], result["labels"] = [*result["scores"], 0.8], [*result["labels"], "green disc"]
    return results


def test_misclassified_and_spurious_boxes_are_told_apart_and_drawn(dataset, tmp_path):
    result = run_detector(detect_with_mistakes, dataset, tmp_path / "run", changes=["exposure"])
    index = result.failures().index
    assert set(zip(index["failure_type"], index["label_name"], index["predicted_name"], strict=True)) == {
        ("misclassified", "red box", "blue box"),
        ("spurious", "background", "green disc"),
    }
    assert result.summary["clean_accuracy"] == 1
    for case in build_explorer(result, read_outcomes(result)).cases:
        boxes = [(box.label, box.is_expected) for box in case.views[1].boxes]
        is_spurious = case.facets["Failure"] == ["spurious"]
        assert boxes == (
            [("green disc 0.80", False)] if is_spurious else [("red box", True), ("blue box 0.99", False)]
        )
    without = run_detector(
        detect_with_mistakes, dataset, tmp_path / "other", "task.spurious=false", changes=["exposure"]
    )
    assert set(without.failures().index["failure_type"]) == {"misclassified"}


def test_one_query_serves_every_object_of_its_image(dataset, tmp_path):
    fragile = toy.build_detector(lambda brightness, labels: 0.9 if abs(brightness - 1) < 0.01 else 0.1)
    result = run_detector(
        fragile, dataset, tmp_path, "search.shrink=false", "task.spurious=false", changes=["exposure"]
    )
    assert result.summary["misclassified"] == sum(len(scene.labels) for scene in SCENES)
    assert result.summary["queries"] == len(SCENES)


def detect_unless_moved(images):
    is_clean = [
        any(np.array_equal(scene.pixels, (255 * image).round().transpose(1, 2, 0)) for scene in SCENES)
        for image in images
    ]
    return [
        entry | {"scores": entry["scores"] * flag}
        for entry, flag in zip(toy.detect_perfectly(images), is_clean, strict=True)
    ]


def test_formats_give_the_same_result_and_export_their_moved_boxes(tmp_path):
    outcomes = []
    for annotation_format, name in (
        ("coco", "annotations.json"),
        ("yolo", "data.yaml"),
        ("voc", "annotations"),
    ):
        root = tmp_path / annotation_format
        dataset = toy.write_dataset(root, SCENES[:3], annotation_format)
        result = run_detector(
            detect_unless_moved, dataset, root / "run", "search.shrink=false", changes=["pose"]
        )
        index = result.failures().index
        outcomes.append((index.drop(columns=["label", "predicted"]).to_csv(), result.summary["metrics"]))
        assert advattack.export(result, to=root / "export") == 7
        exported = open_box_dataset(
            ImageDirectory(path=root / "export/images", annotations=root / "export" / name)
        )
        for row in index.itertuples():
            position = exported.images.sources.index(row.file.removeprefix("images/"))
            objects, box = exported.read_objects(position), np.array(json.loads(row.box))
            (annotated,) = objects.boxes[objects.labels == exported.images.class_names.index(row.label_name)]
            assert annotated == pytest.approx(box, abs=0.51)
            shapes, _ = toy.find_shapes(read_pixels(root / "export" / row.file))
            assert max(compute_iou(shape, box) for shape in shapes) > 0.65
    assert outcomes[0] == outcomes[1] == outcomes[2]


@pytest.mark.parametrize("convert_labels", [np.array, np.array(toy.NAMES).take])
def test_torchvision_style_dataset_needs_no_file(tmp_path, convert_labels):
    pairs = [
        (scene.pixels, {"boxes": scene.boxes, "labels": convert_labels(scene.labels)}) for scene in SCENES[:2]
    ]
    classifier = {"model": toy.detect_unless_dim, "classes": toy.NAMES}
    result = run_detector(classifier, pairs, tmp_path / "run", changes=["exposure"])
    assert result.summary["labelled"] and result.summary["instances"]["foreground"]["correct"] == 5
    assert advattack.export(result, to=tmp_path / "export") == 1
    assert len(json.loads((tmp_path / "export/annotations.json").read_bytes())["annotations"]) == 3


def test_rows_do_not_depend_on_the_worker_count(dataset, tmp_path):
    serial, concurrent = (
        run_detector(toy.detect_unless_dim, dataset, tmp_path / str(count), f"workers={count}", chunk=1)
        for count in (1, 3)
    )
    assert concurrent.experiment.workers == 3
    for table in ("evaluations", "photos", "statistics"):
        pd.testing.assert_frame_equal(concurrent.read(table), serial.read(table))


def test_interrupted_run_resumes_and_a_retrained_function_is_refused(dataset, tmp_path):
    state = {"remaining_calls": 10**6, "detector": toy.detect_unless_dim}

    def detect_boxes(images):
        state["remaining_calls"] -= 1
        if state["remaining_calls"] < 0:
            raise RuntimeError("the service is down")
        return state["detector"](images)

    expected = run_detector(detect_boxes, dataset, tmp_path / "whole", chunk=1)
    call_count = 10**6 - state["remaining_calls"]
    state["remaining_calls"] = int(0.8 * call_count)
    with pytest.raises(AdvattackError, match="service is down"):
        run_detector(detect_boxes, dataset, tmp_path / "resumed", chunk=1)
    with (tmp_path / "resumed/journal/block00000-search.bin").open("ab") as journal:
        journal.write(b'0badc0de {"query": ')
    state["remaining_calls"] = int(0.5 * call_count)
    resumed = run_detector(detect_boxes, dataset, tmp_path / "resumed", chunk=1)
    for table in ("evaluations", "photos", "statistics"):
        pd.testing.assert_frame_equal(resumed.read(table), expected.read(table))
    state.update(remaining_calls=10**6, detector=toy.build_dim_sensitive_detector(0.7))
    with pytest.raises(AdvattackError, match="outputs on the run's own images differ"):
        run_detector(detect_boxes, dataset, tmp_path / "resumed", chunk=1)


def test_resume_keeps_the_journal_when_the_last_bits_of_the_scores_change(dataset, tmp_path):
    calls = []

    def detect_boxes(images):
        calls.append(images)
        if len(calls) == 20:
            raise RuntimeError("the service is down")
        offset = 1e-4 * (len(calls) > 20)
        return [entry | {"scores": entry["scores"] - offset} for entry in toy.detect_perfectly(images)]

    with pytest.raises(AdvattackError, match="service is down"):
        run_detector(detect_boxes, dataset, tmp_path, "images=2", chunk=1)
    queries = run_detector(detect_boxes, dataset, tmp_path, "images=2", chunk=1).evaluations()
    clean_margins = np.concatenate([*queries.loc[queries["stage"] == "clean", "margins"]])
    assert clean_margins.min() == pytest.approx(np.log(99), abs=1e-4)


def test_evaluation_measures_the_planted_threshold_by_class_and_size(dataset, tmp_path, monkeypatch):
    monkeypatch.undo()  # with its report
    result = advattack.evaluate(
        *QUICK,
        "search.budget=16",
        dataset=dataset,
        classifier=toy.detect_unless_dim,
        groups=["exposure", "rotate"],
        conditions={"night": {"exposure": [0.5, 0.6]}},
        output=tmp_path,
    )
    summary = result.summary
    strengths = {
        name: entry["groups"]["exposure"]["mean_min_strength"] for name, entry in summary["classes"].items()
    }
    expected = np.log(0.85) / np.log(1 / 1.35)
    assert strengths == pytest.approx({"red box": 4, "green disc": expected, "blue box": 4}, rel=0.1)
    assert summary["groups"]["rotate"]["mean_min_strength"] == 4
    assert summary["background"]["groups"]["exposure"]["mean_min_strength"] == 4
    assert summary["classes"]["green disc"]["conditions"]["night"]["accuracy"] == 0
    assert summary["breakdowns"]["size"]["small"]["groups"] == {
        name: {key: entry[key] for key in summary["background"]["groups"][name]}
        for name, entry in summary["groups"].items()
    }
    assert summary["metrics"]["clean"] == {"mAP": pytest.approx(1), "mAP50": pytest.approx(1)}
    assert summary["metrics"]["groups"]["rotate"]["mAP"] > 0.9 and result.passed
    assert "Weakest group: exposure" in result.format_summary()
    assert "By size" in (tmp_path / "report.html").read_text()


def test_audit_compares_the_object_and_not_the_scene(dataset, tmp_path, monkeypatch):
    def embed_mean_colors(images):
        import torch

        colors = torch.tensor(np.array([image.mean((1, 2)) for image in images]))
        return torch.nn.functional.normalize(colors - colors.mean(1, keepdim=True) + 1e-6).float()

    def erase_red(image, magnitude, rng):
        return np.where(image[..., :1] > 150, np.uint8(toy.GRAY), image)

    monkeypatch.setattr(embeddings, "load_embedder", lambda *_: embed_mean_colors)
    changes = ["exposure", advattack.Perturbation("erase", erase_red)]
    result = run_detector(toy.detect_unless_dim, dataset, tmp_path / "run", changes=changes, audit=True)
    verdicts = result.failures(everything=True).index.groupby("label_name")["confirmed"].mean()
    assert verdicts.to_dict() == {"green disc": 1, "red box": 0}
    moved = run_detector(
        detect_unless_moved, dataset, tmp_path / "moved", "images=1", changes=["rotate"], audit=True
    )
    assert moved.failures().index["similarity"].tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize("is_labeled", [True, False])
def test_compare_sees_a_regression_and_ignores_rescaled_scores(tmp_path, is_labeled):
    dataset = toy.write_dataset(tmp_path, toy.draw_scenes(16))
    dataset = dataset if is_labeled else {"kind": "images", "path": dataset["path"]}
    old, rescaled, fragile = (
        {"model": model, "classes": toy.NAMES}
        for model in (
            toy.detect_unless_dim,
            toy.build_dim_sensitive_detector(slope=2),
            toy.build_detector(lambda brightness, labels: 0.9 if abs(brightness - 1) < 0.1 else 0.1),
        )
    )
    result = run_detector(
        old, dataset, tmp_path / "run", "search.shrink=false", changes=["exposure"], **{"search.budget": 2}
    )
    same = advattack.compare(result, classifier=rescaled, to=tmp_path / "same")
    assert same.search.change.mean == 0 and same.models[1].still_failing.all()
    comparison = advattack.compare(result, classifier=fragile, to=tmp_path / "worse")
    assert comparison.worse and "Old failures that reproduce" in comparison.report.read_text()


def test_unlabeled_sweep_takes_the_first_models_boxes_for_ground_truth(dataset, tmp_path):
    blind_to_discs = toy.build_detector(lambda brightness, labels: np.where(labels == 1, 0.1, 0.9))
    models = [{"model": model, "classes": toy.NAMES} for model in (toy.detect_perfectly, blind_to_discs)]
    images = {"kind": "images", "path": dataset["path"]}
    ranking = advattack.evaluate(
        *QUICK, dataset=images, classifier=models, groups=[], output=tmp_path / "sweep"
    )
    first, second = ranking.results.values()
    assert (
        first.summary["clean_accuracy"] == 1
        and second.summary["classes"]["green disc"]["clean_accuracy"] == 0
    )
    assert "stands for its ground truth" in first.format_summary()
    comparison = advattack.compare(first, classifier=models[1], to=tmp_path / "comparison")
    assert comparison.summary["measures"]["clean_accuracy"]["new"] == pytest.approx(
        second.summary["clean_accuracy"]
    )
    alone = advattack.evaluate(
        *QUICK, dataset=images, classifier=models[1], groups=[], output=tmp_path / "alone"
    )
    with pytest.raises(AdvattackError, match="cannot be paired"):
        advattack.compare(first, alone, to=tmp_path / "unpaired")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search=ea", "use search=adaptive or search=random"),
        ("target=0", "target= does not apply to task=detection"),
        ("task.classes=[red_box,grean_disc]", "Did you mean green disc"),
        ("task.min_size=500", "no objects to test"),
        ("dataset.size=32", "would not resize the boxes"),
    ],
)
def test_unsuitable_setting_names_the_fix(dataset, tmp_path, override, message):
    with pytest.raises(AdvattackError, match=message):
        run_detector(toy.detect_perfectly, dataset, tmp_path, override)


def test_class_directory_export_is_refused(dataset, tmp_path):
    result = run_detector(toy.detect_unless_dim, dataset, tmp_path / "run", "images=2")
    with pytest.raises(AdvattackError, match="task=detection"):
        advattack.export(result, to=tmp_path / "export", split=0.2)
