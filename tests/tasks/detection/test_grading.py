"""Moved boxes against the rendered pixels, and the rules of a failure."""

import dataclasses

import cv2
import numpy as np
import pytest
import toy_detection as toy
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from advattack.config.experiments import build_experiment
from advattack.data.boxes.base import Objects, to_xywh
from advattack.models.detectors.base import Detections
from advattack.natural.instances.context import InstanceContext
from advattack.perturbations.opencv_renderer import SourceImage
from advattack.perturbations.render_parameters import Box
from advattack.tasks.detection.average_precision import compute_average_precision, encode_boxes
from advattack.tasks.detection.scene import Scene
from advattack.tasks.geometry import Geometry

SIZE = (100, 140)


@pytest.fixture(scope="module")
def context(tmp_path_factory):
    dataset = toy.write_dataset(tmp_path_factory.mktemp("shapes"), toy.draw_scenes(2))
    overrides = ["space=natural", "task=detection", "space.changes=[pose,occlusion]", "space.strength=2"]
    return InstanceContext(
        build_experiment(overrides, {"dataset": dataset, "classifier": toy.detect_perfectly})
    )


def build_scene(boxes, labels, is_ignored=False, shift=None):
    objects = Objects.from_boxes(boxes, labels, is_ignored)
    geometry = shift and Geometry(np.array([[1, 0, shift], [0, 1, 0], [0, 0, 1.0]]), SIZE, (0, 0, *SIZE))
    return Scene(objects, SIZE, np.flatnonzero(~objects.is_ignored), geometry)


def build_detections(*rows):
    values = np.array(rows, float).reshape(-1, 6)
    return Detections(values[:, :4], values[:, 4], values[:, 5].astype(int))


@settings(max_examples=60)
@given(st.integers(0, 10_000), st.booleans())
def test_rendered_shape_is_where_the_moved_annotation_says(context, seed, has_polygon):
    rng = np.random.default_rng(seed)
    outline = cv2.convexHull(rng.integers((25, 15), (115, 85), (6, 2)).astype(np.int32))[:, 0]
    pixels = cv2.fillPoly(np.zeros((*SIZE, 3), np.uint8), [outline], (0, 0, 255)).transpose(2, 0, 1)
    scene = build_scene([[*outline.min(0), *outline.max(0) + 1]], [2])
    if has_polygon:
        scene = dataclasses.replace(
            scene, clean_objects=dataclasses.replace(scene.clean_objects, polygons=[[outline + 0.5]])
        )
    image = SourceImage(pixels, Box(0, 0, *SIZE))
    steps = (100 * context.ranges.sample_uniform(rng, 1)[0]).round()
    parameters = context.build_query_parameters(steps, image.view, 3)
    moved, rendered = context.transform_target(scene, parameters, SIZE), image.render_view(parameters, 0)

    is_visible = (rendered[2] > 127) & ~moved.geometry.is_synthetic
    canvas = np.array([[1, 0, 300], [0, 1, 300], [0, 0, 1]]) @ moved.geometry.homography
    whole_area = (cv2.warpPerspective(pixels[2], canvas, (800, 800)) > 127).sum()
    if context.problem.is_gradable(moved, 0) and has_polygon:
        assert is_visible.sum() / whole_area > 0.85
    if moved.compute_visibility(0) == 1:
        x, y, width, height = cv2.boundingRect(is_visible.view(np.uint8))
        box, (lowest, highest) = np.array([x, y, x + width, y + height]), moved.bounds
        assert (box > lowest[0] - 2.5).all() and (box < highest[0] + 2.5).all()
        assert not has_polygon or abs(box - moved.boxes[0]).max() < 2.5


@pytest.mark.parametrize(("shift", "is_gradable"), [(23, True), (25, False), (200, False)])
def test_object_under_90_percent_in_view_cannot_fail(context, shift, is_gradable):
    scene = build_scene([[80, 10, 120, 50]], [0], shift=shift)
    assert context.problem.is_gradable(scene, 0) == is_gradable
    assert context.problem.is_gradable(scene, 1)


@pytest.mark.parametrize(
    ("rows", "expected_types"),
    [
        ([[10, 10, 50, 50, 0.5, 0]], ["", ""]),
        ([[10, 10, 50, 50, 0.49, 0]], ["missed", ""]),
        ([[10, 10, 50, 29, 0.9, 0]], ["missed", ""]),
        ([[10, 10, 50, 50, 0.9, 1]], ["misclassified", ""]),
        ([[10, 10, 50, 50, 0.9, 1], [10, 10, 50, 50, 0.6, 0]], ["", ""]),
        ([[10, 60, 30, 90, 0.5, 1]], ["missed", "spurious"]),
        ([[10, 60, 30, 90, 0.49, 1]], ["missed", ""]),
        ([[100, 60, 105, 65, 0.9, 1]], ["missed", ""]),  # in the crowd
        ([[20, 20, 25, 25, 0.9, 0]], ["missed", ""]),  # a fragment of the object
        ([[10, 60, 30, 90, 0.9, 3]], ["missed", ""]),  # a class that the dataset does not annotate
    ],
)
def test_failure_types(context, rows, expected_types):
    scene, output = (
        build_scene([[10, 10, 50, 50], [80, 40, 140, 100]], [0, 0], [False, True]),
        build_detections(*rows),
    )
    assert [
        context.problem.describe_instance(output, scene, index).failure_type for index in (0, 1)
    ] == expected_types
    assert (context.problem.compute_margins(output, scene) < 0).tolist() == [*map(bool, expected_types)]


def test_mirrored_copy_is_neither_spurious_nor_a_miss(context):
    scene = build_scene([[0, 10, 10, 30], [8, 60, 20, 80]], [0, 1], shift=30)
    merged, moved, mirrored = [17, 10, 40, 30, 0.9, 0], [38, 60, 50, 80, 0.9, 1], [10, 60, 22, 80, 0.9, 1]
    assert (context.problem.compute_margins(build_detections(merged, moved, mirrored), scene) > 0).all()
    statistics = context.problem.compute_statistics(build_detections(mirrored, merged, moved), scene)
    assert compute_average_precision([statistics])["mAP50"] == pytest.approx(1)


def test_average_precision_equals_that_of_pycocotools():
    rng, scenes, results, statistics = np.random.default_rng(0), toy.draw_scenes(12), [], []
    truth = COCO()
    truth.dataset = toy.build_coco(scenes) | {"info": {}}
    for annotation in truth.dataset["annotations"]:
        annotation.update(area=1, iscrowd=annotation["id"] % 7 == 0)
    truth.createIndex()
    for index, scene in enumerate(scenes):
        is_crowd = [annotation["iscrowd"] for annotation in truth.imgToAnns[100 - index]]
        boxes = np.tile(scene.boxes, (2, 1)) + rng.normal(0, 1.5, (2 * len(scene.boxes), 4))
        detections = Detections(
            boxes, rng.random(len(boxes)), np.r_[scene.labels, rng.permutation(scene.labels)]
        )
        statistics.append(encode_boxes(Objects.from_boxes(scene.boxes, scene.labels, is_crowd), detections))
        results += [
            {"image_id": 100 - index, "category_id": toy.COCO_IDS[label], "bbox": box, "score": score}
            for box, score, label in zip(
                to_xywh(boxes).tolist(), detections.scores, detections.labels, strict=True
            )
        ]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert 0.1 < evaluation.stats[0] < 0.9
    assert [*compute_average_precision(statistics).values()] == pytest.approx(evaluation.stats[:2])
