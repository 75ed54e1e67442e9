"""`task=segmentation`: a class's intersection over union falls."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import BeforeValidator, Field

from advattack.data.image_collection import convert_image
from advattack.data.image_targets import get_declared_names
from advattack.data.images import ImageDataset
from advattack.data.mask_annotations import IGNORED, LabelMap, check_mask_shape, resize_label_map
from advattack.data.segmentation_sets import MaskSet, SegmentationSet, find_background, open_segmentation_set
from advattack.errors import AdvattackError
from advattack.models.classifier_sources import ClassifierSource
from advattack.settings import Index, JsonObject, Probability, as_list, settings
from advattack.tasks.instances import Corners, ExportedImage, Finding, Instance, InstanceTask, Problem

if TYPE_CHECKING:
    import torch

    from advattack.models.segmenters import Segmenter
    from advattack.tasks.geometry import Geometry

_Channel = Annotated[int, Field(ge=0, le=255)]

MARGIN_SCALE = 10  # so a shrunk failure is at least 0.01 of IoU beyond the limit
CHECKED_IMAGE_COUNT, MIN_CHECKED_IOU = 8, 0.1
# Of a class's pixels in the report: missed, spurious and found.
OVERLAY_COLORS = np.array([(255, 120, 0), (220, 40, 220), (0, 150, 255)], np.uint8)
OVERLAY_OPACITY = 0.4


@settings
class Segmentation(InstanceTask):
    """Each class that covers enough of an image is one instance.

    Attributes:
        max_iou_drop: The fall of a class's IoU, from the clean image's, that is a failure.
        iou: The IoU from which a class of the clean image is correct, and is searched.
        min_area: The fraction of an image that a class must cover to be searched. The metrics use every class.
        min_visibility: The fraction of a segment that must stay in view for it to be graded.
        ignore: The mask values that are not scored. By default 255, unless it is a class.
        reduce_labels: Whether a mask's 0 is not scored, and its 1 is the first class. By default as the model's
            image processor says.
        colors: Each class's RGB color, for masks in color.
    """

    kind = "segmentation"
    noun = "segments"
    score_name = "IoU"
    legend = (
        "The class's pixels are blue where found, orange where missed and magenta where spurious. The score is "
        "its IoU."
    )
    max_iou_drop: Annotated[float, Field(gt=0, lt=1)] = 0.25
    iou: Probability = 0.5
    min_area: Probability = 0.01
    min_visibility: Annotated[float, Field(gt=0, le=1)] = 0.9
    ignore: Annotated[tuple[Index, ...], BeforeValidator(as_list)] | None = None
    reduce_labels: bool | None = None
    colors: dict[str, tuple[_Channel, _Channel, _Channel]] | None = None

    def count_images(self, dataset: ImageDataset) -> int:
        return len(open_segmentation_set(dataset).images)

    def load_problem(
        self, source: ClassifierSource, dataset: ImageDataset, device: torch.device
    ) -> SegmentationProblem:
        from advattack.models.segmenters import load_segmenter

        data, model = open_segmentation_set(dataset), load_segmenter(source, dataset.kind, device)
        if isinstance(data, MaskSet):
            data.ignore_values, data.colors = self.ignore, self.colors or {}
            data.first_value = int(model.reduces_labels if self.reduce_labels is None else self.reduce_labels)
        return SegmentationProblem(self, model, data, get_declared_names(dataset))

    def compute_metrics(self, statistics: Sequence[JsonObject]) -> dict[str, float]:
        """Return mIoU, over the classes that are annotated or predicted, and the pixel accuracy."""
        intersections, unions = Counter[int](), Counter[int]()
        for entry in statistics:
            for label, intersection, union in entry["overlaps"]:
                intersections[label] += intersection
                unions[label] += union
        if not unions:
            return {}
        return {
            "mIoU": sum(intersections[label] / union for label, union in unions.items()) / len(unions),
            "pixel_accuracy": intersections.total() / sum(entry["pixels"] for entry in statistics),
        }


@dataclasses.dataclass(frozen=True)
class Segments:
    """The ground truth of one image. Its label maps move only when they are read.

    Attributes:
        clean_labels: The clean image's ground truth.
        classes: The class of each instance.
        clean_output: The model's prediction for the clean image.
        geometry: The perturbed image's, or None for the clean one.
    """

    clean_labels: LabelMap
    classes: np.ndarray
    clean_output: LabelMap | None = None
    geometry: Geometry | None = None

    def move_labels(self, labels: LabelMap) -> LabelMap:
        """Return a label map of the clean image in the perturbed pose. Mirrored and occluded pixels are ignored."""
        if self.geometry is None:
            return labels
        moved = self.geometry.warp_mask(labels.astype(np.int32), IGNORED).astype(np.int16)
        moved[self.geometry.is_occluded] = IGNORED
        return moved

    @functools.cached_property
    def labels(self) -> LabelMap:
        return self.move_labels(self.clean_labels)


def count_overlaps(predicted: LabelMap, labels: LabelMap, class_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each class's intersection and union in pixels, as (class_count,), where `labels` is not ignored."""
    is_scored = labels != IGNORED
    predicted, labels = predicted[is_scored], labels[is_scored]
    is_class = (predicted >= 0) & (predicted < class_count)
    intersections = np.bincount(labels[predicted == labels], minlength=class_count)
    predicted_classes = predicted[is_class]
    areas = np.bincount(labels, minlength=class_count)
    areas += np.bincount(predicted_classes, minlength=class_count)
    return intersections, areas - intersections


class SegmentationProblem(Problem[LabelMap, Segments]):
    """An output is a label map, so that no margin depends on scores."""

    def __init__(
        self, task: Segmentation, model: Segmenter, data: SegmentationSet, declared_names: tuple[str, ...]
    ) -> None:
        self.task, self.model, self.data = task, model, data
        self.fingerprint, self.is_labeled = model.fingerprint, data.is_labeled
        self.images = data.images.replace(read=lambda index: model.resize_image(data.images.read(index)))
        names = declared_names or (model.names.names if model.names else ())
        if names and model.class_count not in (None, len(names)):
            raise AdvattackError(
                f"The model has {model.class_count} classes, and {len(names)} are named. Name each."
            )
        model.class_count = len(names) or model.class_count
        if model.class_count is None:
            self.predict([self.images.read(0)])
        names = data.bind_classes(names, model.class_count)
        self.images, self.class_count = self.images.replace(class_names=names), len(names)
        self.background = find_background(names)

    def check_model(self, indices: np.ndarray) -> None:
        ious: list[float] = []
        for index in indices[:CHECKED_IMAGE_COUNT].tolist() if self.is_labeled else ():
            target = self.read_target(index)
            ious += self._compute_ious(self.predict([self.images.read(index)])[0], target).tolist()
            if len(ious) >= 2 and np.mean(ious) >= self.task.iou:
                return
        if ious and np.mean(ious) < MIN_CHECKED_IOU:
            raise AdvattackError(
                f"The model's segments have a mean IoU of only {np.mean(ious):.2f} on clean images. Check its "
                "preprocessing, the order of classifier.classes and task.reduce_labels. To go on regardless, set "
                "check=false."
            )

    def predict(self, views: Sequence[np.ndarray]) -> list[LabelMap]:
        return [*map(self.model.segment_image, views)]

    def read_target(self, index: int) -> Segments:
        labels, shape = self.data.read_labels(index), self.data.images.read(index).shape[1:]
        check_mask_shape(labels, shape, f"of {self.images.get_source(index)}")
        return self._create_target(resize_label_map(labels, self.model.get_resized_shape(*shape)))

    def infer_target(self, index: int, clean_output: LabelMap) -> Segments:
        is_class = (clean_output >= 0) & (clean_output < self.class_count)
        labels = np.where(is_class, clean_output, np.int16(IGNORED))
        return self._create_target(resize_label_map(labels, self.images.read(index).shape[1:]))

    def encode_target(self, index: int) -> bytes:
        return hashlib.sha256(self.read_target(index).clean_labels.tobytes()).digest()

    def list_instances(self, target: Segments) -> list[Instance]:
        return [Instance(label, _find_box(target.labels == label)) for label in target.classes.tolist()]

    def add_baseline(self, target: Segments, clean_output: LabelMap) -> Segments:
        return dataclasses.replace(target, clean_output=clean_output)

    def transform_target(self, target: Segments, geometry: Geometry) -> Segments:
        return dataclasses.replace(target, geometry=geometry)

    def is_gradable(self, target: Segments, instance_index: int) -> bool:
        if target.geometry is None:
            return True
        is_in_segment = target.clean_labels == target.classes[instance_index]
        is_hidden = target.geometry.is_hidden[is_in_segment]
        return bool(1 - is_hidden.mean() >= self.task.min_visibility)

    def compute_margins(self, output: LabelMap, target: Segments) -> np.ndarray:
        """The baseline is the clean IoU or, if lower, that of the clean prediction moved like the ground truth."""
        assert target.clean_output is not None
        clean_target = dataclasses.replace(target, geometry=None)
        clean_ious = self._compute_ious(target.clean_output, clean_target)
        moved_ious = self._compute_ious(target.move_labels(target.clean_output), target)
        lowest_allowed = np.minimum(clean_ious, moved_ious) - self.task.max_iou_drop
        limits = np.where(clean_ious >= self.task.iou, lowest_allowed, self.task.iou)
        return MARGIN_SCALE * (self._compute_ious(output, target) - limits)

    def describe_instance(self, output: LabelMap, target: Segments, instance_index: int) -> Finding:
        """A failing segment is `missed` if it loses more pixels than it gains. `predicted` is the class they go to."""
        label = int(target.classes[instance_index])
        is_true, is_predicted = target.labels == label, (output == label) & (target.labels != IGNORED)
        box, iou = _find_box(is_true), float(self._compute_ious(output, target)[instance_index])
        if self.compute_margins(output, target)[instance_index] >= 0:
            return Finding(label, "", box, iou)
        lost = output[is_true & ~is_predicted]
        if len(lost) < (is_predicted & ~is_true).sum():
            return Finding(label, "spurious", box, iou)
        replacements = lost[(lost >= 0) & (lost < self.class_count)]
        return Finding(
            int(np.bincount(replacements).argmax()) if len(replacements) else label, "missed", box, iou
        )

    def compute_statistics(self, output: LabelMap, target: Segments) -> JsonObject:
        intersections, unions = count_overlaps(output, target.labels, self.class_count)
        overlaps = np.column_stack([np.arange(self.class_count), intersections, unions])[unions > 0]
        return {"overlaps": overlaps.tolist(), "pixels": int((target.labels != IGNORED).sum())}

    def draw_instance(
        self, view: np.ndarray, target: Segments, instance_index: int, get_output: Callable[[], LabelMap]
    ) -> np.ndarray:
        """Tint the class's missed, spurious and found pixels."""
        label = target.classes[instance_index]
        is_predicted = (get_output() == label) & (target.labels != IGNORED)
        outcomes = (target.labels == label) + 2 * is_predicted
        pixels = convert_image(view, channels=3).transpose(1, 2, 0).copy()
        for outcome, color in enumerate(OVERLAY_COLORS, 1):
            mask = outcomes == outcome
            pixels[mask] = (1 - OVERLAY_OPACITY) * pixels[mask] + OVERLAY_OPACITY * color
        return pixels.transpose(2, 0, 1)

    def write_annotations(self, directory: Path, images: Sequence[ExportedImage[Segments]]) -> None:
        self.data.write_labels(directory, ((image.file, image.target.labels) for image in images))

    def _create_target(self, labels: LabelMap) -> Segments:
        """The background is an instance only of an image that has no other."""
        areas = np.bincount(labels[labels != IGNORED])
        classes = np.flatnonzero(areas >= max(1, self.task.min_area * labels.size))
        foreground = classes[classes != self.background]
        return Segments(labels, foreground if len(foreground) else classes)

    def _compute_ious(self, predicted: LabelMap, target: Segments) -> np.ndarray:
        """Return the (K,) IoU of each instance."""
        intersections, unions = count_overlaps(predicted, target.labels, self.class_count)
        return (intersections / unions.clip(1))[target.classes]


def _find_box(mask: np.ndarray) -> Corners | None:
    rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
    return (int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1) if len(rows) else None
