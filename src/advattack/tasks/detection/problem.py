"""Grades a detector's boxes. An image's instances are its tested objects, and then its background."""

import dataclasses
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from scipy.special import logit

from advattack.data.boxes.base import AnnotatedFile, Objects, clip_boxes, compute_areas
from advattack.data.boxes.coco import write_coco
from advattack.data.boxes.formats import open_box_dataset
from advattack.data.boxes.in_memory import InMemoryBoxes
from advattack.data.image_collection import convert_image
from advattack.data.images import ImageDataset
from advattack.errors import AdvattackError, wrap_errors
from advattack.models.classifier_sources import ClassifierSource
from advattack.models.detectors.base import Detections
from advattack.models.detectors.loading import load_detector
from advattack.settings import JsonObject
from advattack.tasks.detection.average_precision import encode_boxes
from advattack.tasks.detection.categories import CLASSES_HINT, NUMBERED_CLASSES, Categories
from advattack.tasks.detection.options import DetectionOptions
from advattack.tasks.detection.scene import Scene, compute_intersections
from advattack.tasks.geometry import Geometry
from advattack.tasks.instances import Corners, ExportedImage, Finding, Instance, Problem

MISSED, MISCLASSIFIED, SPURIOUS = "missed", "misclassified", "spurious"
MAX_AREAS = {"small": 32**2, "medium": 96**2, "large": np.inf}  # COCO's sizes, here of the box
IOU_SCALE = 40  # converts a difference in IoU to the scale of log odds
# Margins are clipped, so that a box that vanishes altogether is no outlier for the search's model.
MIN_MARGIN, MAX_MARGIN = -3.0, 10.0
# A box is on nothing if it stays below all three.
MAX_BACKGROUND_IOU = 0.1  # with any annotated object
MAX_CONTAINED_FRACTION = 0.5  # of its area, within an ignored region or an object of its own class
MAX_SYNTHETIC_FRACTION = 0.2  # of its area, mirrored at the border or occluded
MIN_EXPORTED_VISIBILITY = 0.25  # below it, an export marks an object as ignored
MAX_DRAWN_BOXES = 3
DECODED_IMAGE_COUNT = 16  # that are cached, since reading a target needs its image's size
MAX_CHECKED_IMAGES, MIN_CHECKED_OBJECTS = 16, 3
MIN_CLASS_AGREEMENT = 0.3  # among the objects that the model locates


class DetectionProblem(Problem[Detections, Scene]):
    """An output's `labels` are indices into `images.class_names`.

    An object's margin is the best, over the boxes of its class, of the smaller of the score's log odds against the
    threshold's and the scaled IoU above `iou`. It is therefore negative exactly if no such box passes both.
    """

    def __init__(
        self, options: DetectionOptions, source: ClassifierSource, dataset: ImageDataset, device: torch.device
    ) -> None:
        self.options, self.annotated = options, open_box_dataset(dataset)
        images = self.annotated.images if self.annotated else dataset.open_images("test", hold_out=False)
        self.detector = load_detector(source, device, len(images.class_names), options.nms_iou)
        if isinstance(self.annotated, InMemoryBoxes) and not images.class_names:
            self.annotated.set_class_names(self.detector.class_names or NUMBERED_CLASSES)
        self.categories = Categories(self.annotated, self.detector.class_names, options.classes)
        read_image = lru_cache(DECODED_IMAGE_COUNT)(images.read)
        if self.annotated:
            self.annotated.images = self.annotated.images.replace(read=read_image)
        self.images = images.replace(
            read=lambda index: convert_image(read_image(index), self.detector.channels),
            labels=None,
            alternatives=None,
            class_names=self.categories.names,
        )
        self.is_labeled, self.fingerprint = self.annotated is not None, self.detector.fingerprint

    def predict(self, views: Sequence[np.ndarray]) -> list[Detections]:
        return [
            dataclasses.replace(detections, labels=self.categories.convert_labels(detections.labels))
            for detections in self.detector.detect_objects(views)
        ]

    def check_model(self, indices: np.ndarray) -> None:
        """Refuse a model that finds nothing, or that names the objects that it locates wrongly."""
        object_count = located_count = found_count = 0
        for index in indices[:MAX_CHECKED_IMAGES].tolist():
            with wrap_errors("The classifier failed"):
                (output,) = self.predict([self.images.read(index)])
            scene = self.read_target(index) if self.is_labeled else self.infer_target(index, output)
            confident = output.select(output.scores >= self.options.threshold)
            is_located = scene.compute_ious(confident.boxes)[scene.tested] >= self.options.iou
            object_count += len(scene.tested)
            located_count += int(is_located.any(1).sum())
            found_count += int((self._compute_object_margins(output, scene) >= 0).sum())
            if found_count >= max(MIN_CHECKED_OBJECTS, 2 * MIN_CLASS_AGREEMENT * located_count):
                return
        if located_count >= MIN_CHECKED_OBJECTS and found_count < MIN_CLASS_AGREEMENT * located_count:
            raise AdvattackError(
                f"The classifier locates {located_count} objects, but gives only {found_count} of them their annotated "
                f"class. {CLASSES_HINT} To test it as it is, set check=false."
            )
        if not found_count and (object_count >= MIN_CHECKED_OBJECTS or not self.is_labeled):
            raise AdvattackError(
                f"The classifier finds no object in {len(indices[:MAX_CHECKED_IMAGES])} clean images, at "
                f"task.threshold={self.options.threshold:g}. Check its preprocessing, and that its boxes are x0, y0, "
                "x1, y1 in pixels. To test it as it is, set check=false."
            )

    def read_target(self, index: int) -> Scene:
        assert self.annotated is not None
        return self._build_scene(index, self.annotated.read_objects(index))

    def infer_target(self, index: int, clean_output: Detections) -> Scene:
        """A box with half the threshold's score may be a real object, so it is an ignored region."""
        _, height, width = self.images.read(index).shape
        boxes, scores = clip_boxes(clean_output.boxes, (height, width)), clean_output.scores
        objects = Objects.from_boxes(boxes, clean_output.labels, scores < self.options.threshold)
        return self._build_scene(
            index, objects.select((scores >= self.options.threshold / 2) & (compute_areas(boxes) > 0))
        )

    def encode_target(self, index: int) -> bytes:
        assert self.annotated is not None
        objects = self.annotated.read_objects(index)
        names = "\n".join(self.categories.names[label] for label in objects.labels)
        arrays = [objects.boxes, objects.is_ignored, *(part for parts in objects.polygons for part in parts)]
        return names.encode(errors="replace") + b"".join(array.tobytes() for array in arrays)

    def list_instances(self, target: Scene) -> list[Instance]:
        objects, instances = target.clean_objects, []
        for box, label in zip(
            objects.boxes[target.tested], objects.labels[target.tested].tolist(), strict=True
        ):
            size = next(name for name, max_area in MAX_AREAS.items() if compute_areas(box) < max_area)
            instances.append(Instance(label, _to_corners(box), {"size": size}))
        background = Instance(self.categories.background, is_background=True)
        return [*instances, background] if self.options.spurious else instances

    def transform_target(self, target: Scene, geometry: Geometry) -> Scene:
        return dataclasses.replace(target, geometry=geometry)

    def is_gradable(self, target: Scene, instance_index: int) -> bool:
        is_background = instance_index == len(target.tested)
        return (
            is_background
            or target.compute_visibility(target.tested[instance_index]) >= self.options.min_visibility
        )

    def compute_margins(self, output: Detections, target: Scene) -> np.ndarray:
        margins = self._compute_object_margins(output, target)
        if not self.options.spurious:
            return margins
        stray = self._select_stray_boxes(output, target)
        # A score at the threshold counts, so its margin must be below zero.
        margin = -self._compute_score_margins(stray.scores).max(initial=-MAX_MARGIN) - 1e-9
        return np.append(margins, max(margin, MIN_MARGIN))

    def describe_instance(self, output: Detections, target: Scene, instance_index: int) -> Finding:
        if instance_index == len(target.tested):
            return self._describe_background(output, target)
        object_index, options = target.tested[instance_index], self.options
        ious, labels = target.compute_ious(output.boxes), target.clean_objects.labels
        label, box = int(labels[object_index]), _to_corners(target.boxes[object_index])
        is_confident, is_located = output.scores >= options.threshold, ious[object_index] >= options.iou
        score = float(output.scores[is_located & (output.labels == label)].max(initial=0))
        # A box that finds another object, such as a rider's bicycle, is not a name for this one.
        is_correct = (ious >= options.iou) & (labels[:, None] == output.labels)
        is_unclaimed = is_confident & (is_correct[object_index] | ~is_correct.any(0))
        is_nearby = is_unclaimed & (ious[object_index] >= MAX_BACKGROUND_IOU)
        order = np.argsort(-ious[object_index], kind="stable")
        captions = self._caption_boxes(output.select(order[is_nearby[order]]))
        if score >= options.threshold:
            return Finding(label, "", box, score, captions[:1])
        if len((renamed := output.select(is_unclaimed & is_located)).labels):
            return Finding(int(renamed.labels[renamed.scores.argmax()]), MISCLASSIFIED, box, score, captions)
        return Finding(self.categories.background, MISSED, box, score, captions)

    def compute_statistics(self, output: Detections, target: Scene) -> JsonObject:
        objects = target.get_objects(self.options.min_visibility, target.fit_boxes(output, self.options.iou))
        is_tested = self.categories.is_tested
        is_synthetic = target.compute_synthetic_fractions(output.boxes) >= MAX_SYNTHETIC_FRACTION
        is_on_object = (target.compute_ious(output.boxes) >= self.options.iou).any(0)
        detections = output.select(is_tested[output.labels] & (is_on_object | ~is_synthetic))
        return encode_boxes(objects.select(is_tested[objects.labels]), detections)

    def write_annotations(self, directory: Path, images: Sequence[ExportedImage[Scene]]) -> None:
        min_visibility = min(MIN_EXPORTED_VISIBILITY, self.options.min_visibility)
        files = (
            AnnotatedFile(image.file, image.shape, image.target.get_objects(min_visibility))
            for image in images
        )
        if self.annotated:
            self.annotated.write_annotations(directory, files)
        else:
            names = self.categories.dataset_names
            write_coco(directory, files, names, range(len(names)))

    def _build_scene(self, index: int, objects: Objects) -> Scene:
        _, height, width = self.images.read(index).shape
        starts, ends = np.split(objects.boxes, 2, -1)
        sides = ends - starts
        is_tested = self.categories.is_tested[objects.labels] & ~objects.is_ignored
        return Scene(
            objects, (height, width), np.flatnonzero(is_tested & (sides >= self.options.min_size).all(1))
        )

    def _compute_score_margins(self, scores: np.ndarray) -> np.ndarray:
        return (logit(scores) - logit(self.options.threshold)).clip(-MAX_MARGIN, MAX_MARGIN)

    def _compute_object_margins(self, output: Detections, scene: Scene) -> np.ndarray:
        iou_margins = IOU_SCALE * (scene.compute_ious(output.boxes)[scene.tested] - self.options.iou)
        margins = np.minimum(iou_margins, self._compute_score_margins(output.scores))
        has_label = scene.clean_objects.labels[scene.tested, None] == output.labels
        return margins.max(1, where=has_label, initial=MIN_MARGIN)

    def _select_stray_boxes(self, output: Detections, scene: Scene) -> Detections:
        """Return the boxes of tested classes that lie on nothing, at any score."""
        boxes, objects = clip_boxes(output.boxes, scene.size), scene.clean_objects
        areas, (lowest, highest) = compute_areas(boxes), scene.bounds
        outer_boxes = np.hstack([lowest[:, :2], highest[:, 2:]])
        is_contained = compute_intersections(outer_boxes[:, None], boxes) >= MAX_CONTAINED_FRACTION * areas
        may_contain = objects.is_ignored[:, None] | (objects.labels[:, None] == output.labels)
        is_on_object = (is_contained & may_contain) | (scene.compute_ious(boxes) >= MAX_BACKGROUND_IOU)
        is_real = scene.compute_synthetic_fractions(boxes) < MAX_SYNTHETIC_FRACTION
        return output.select(
            self.categories.is_tested[output.labels] & (areas > 0) & is_real & ~is_on_object.any(0)
        )

    def _describe_background(self, output: Detections, scene: Scene) -> Finding:
        stray = self._select_stray_boxes(output, scene)
        if (score := float(stray.scores.max(initial=0))) < self.options.threshold:
            return Finding(self.categories.background, score=score)
        best = stray.select(stray.scores.argmax(keepdims=True))
        box = _to_corners(clip_boxes(best.boxes[0], scene.size))
        return Finding(int(best.labels[0]), SPURIOUS, box, score, self._caption_boxes(best))

    def _caption_boxes(self, detections: Detections) -> list[tuple[Corners, str]]:
        rows = zip(detections.boxes[:MAX_DRAWN_BOXES], detections.labels, detections.scores, strict=False)
        return [
            (_to_corners(box), f"{self.categories.names[label]} {score:.2f}") for box, label, score in rows
        ]


def _to_corners(box: np.ndarray) -> Corners:
    x0, y0, x1, y1 = box.tolist()
    return x0, y0, x1, y1
