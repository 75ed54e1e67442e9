"""A YOLO-style ONNX file, with Ultralytics' letterboxing and non-maximum suppression."""

import ast
import dataclasses
from pathlib import Path

import cv2
import numpy as np
import torch
from torchvision.ops import batched_nms

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import require_file
from advattack.models.black_box import OnnxModel
from advattack.models.classifier import Classifier
from advattack.models.classifier_loaders import apply_declared_shape
from advattack.models.detectors.base import Detections, Detector
from advattack.models.interface import Interface
from advattack.models.ultralytics import parse_class_names

DEFAULT_SIZE = (640, 640)
PADDING_VALUE = 114
MIN_SCORE, MAX_CANDIDATES, MAX_DETECTIONS = 0.001, 3_000, 300
NMS_IOU, OBJECTNESS_NMS_IOU = 0.7, 0.45  # the defaults of Ultralytics' predict, and of YOLOv5's
FINAL_ROW_LENGTH = 6  # corners, score and class


class YoloDetector(Detector):
    """Reads three layouts of the first output, for C classes and A anchors.

    - (4 + C, A), or its transpose: centers, sizes and class scores, as from YOLOv8 and YOLO11.
    - (A, 5 + C), or its transpose: the same with an objectness before the class scores, as from YOLOv5 and YOLOv7.
    - (M, 6): final corners, score and class, as from YOLOv10, YOLO26 and exports with nms=True.

    Args:
        default_class_count: C, if neither the file nor `interface` names the classes.
        nms_iou: The overlap above which a box suppresses one with a lower score. None is the layout's default.
    """

    def __init__(
        self,
        path: Path,
        interface: Interface,
        device: torch.device,
        default_class_count: int,
        nms_iou: float | None,
    ) -> None:
        network = OnnxModel(require_file(path, "classifier.path"), device)
        metadata = network.session.get_modelmeta().custom_metadata_map
        if len(network.inputs) != 1 or metadata.get("task", "detect") != "detect":
            raise AdvattackError(
                f"{path} is not a YOLO-style detector with one input and task=detect. Export one, or wrap this "
                "model in a function, and pass it as classifier=callable."
            )
        if interface.output is not None:
            network.select_output(interface.output, "logits", "classifier")
        interface = apply_declared_shape(interface, network.inputs[0].shape, path, "classifier")
        with wrap_errors(f"Cannot read imgsz and names in the metadata of {path}", "Export the model again."):
            own_names = tuple(parse_class_names(metadata["names"])) if "names" in metadata else None
            size = (
                interface.size
                or interface.resize
                or ast.literal_eval(metadata.get("imgsz", str(DEFAULT_SIZE)))
            )
            self.size = (size, size) if isinstance(size, int) else (size[0], size[1])
        self.model = Classifier(
            network, dataclasses.replace(interface, size=None, resize=None), "", "classifier"
        )
        self.class_names = self.model.class_names or own_names
        self.class_count = self.model.classes or len(own_names or ()) or default_class_count
        self.path, self.nms_iou = path, nms_iou
        self.fingerprint, self.channels = network.fingerprint, interface.channels or 3

    def detect_batch(self, images: np.ndarray) -> list[Detections]:
        gain = min(np.divide(self.size, images.shape[2:]))
        height, width = (round(side * gain) for side in images.shape[2:])
        top, left = (self.size[0] - height) // 2, (self.size[1] - width) // 2
        canvases = np.full((*images.shape[:2], *self.size), PADDING_VALUE, np.uint8)
        for canvas, image in zip(canvases, images, strict=True):
            canvas[:, top : top + height, left : left + width] = [
                cv2.resize(plane, (width, height)) for plane in image
            ]
        outputs = self.model.network(self.model.preprocess(torch.from_numpy(canvases) / 255))
        results = []
        for detections in map(self._decode_output, outputs.numpy()):
            boxes = (detections.boxes - (left, top, left, top)) / gain
            results.append(
                dataclasses.replace(detections, boxes=boxes.clip(0, np.tile(images.shape[:1:-1], 2)))
            )
        return results

    def _decode_output(self, output: np.ndarray) -> Detections:
        lengths = {4 + self.class_count, 5 + self.class_count}
        if (
            output.ndim == 2
            and output.shape[1] == FINAL_ROW_LENGTH
            and self._has_class_column(output, lengths)
        ):
            return Detections(
                output[:, :4].astype(float), output[:, 4].astype(float), output[:, 5].astype(np.int64)
            )
        if output.ndim != 2 or not lengths & set(output.shape):
            raise AdvattackError(
                f"{self.path} returns the shape {output.shape} for an image, which is no YOLO layout for "
                f"{self.class_count} classes. List the model's classes in classifier.classes, or wrap it in a "
                "function, and pass that as classifier=callable."
            )
        is_transposed = len(output) == 4 + self.class_count or output.shape[1] not in lengths
        rows = output.T if is_transposed else output
        has_objectness = rows.shape[1] == 5 + self.class_count
        class_scores = rows[:, 4:]
        if has_objectness:
            objectness, class_scores = rows[:, 4:5], rows[:, 5:]
            class_scores = class_scores * objectness
        centers, half_sides = rows[:, :2], rows[:, 2:4] / 2
        boxes = np.hstack([centers - half_sides, centers + half_sides]).astype(float)
        candidates = Detections(boxes, class_scores.max(1).astype(float), class_scores.argmax(1))
        return _suppress_overlaps(
            candidates, self.nms_iou or (OBJECTNESS_NMS_IOU if has_objectness else NMS_IOU)
        )

    def _has_class_column(self, rows: np.ndarray, lengths: set[int]) -> bool:
        """Return whether (M, 6) `rows` are final. With one or two classes, the other layouts may be that wide."""
        if FINAL_ROW_LENGTH not in lengths:
            return len(rows) not in lengths or bool((rows[:, 5] % 1 == 0).all())
        is_scored = rows[:, 4] > MIN_SCORE
        scored = rows[is_scored]
        has_corners = (scored[:, 2:4] >= scored[:, :2]).all()
        return bool(has_corners and np.isin(rows[:, 5], range(self.class_count)).all())


def _suppress_overlaps(candidates: Detections, max_iou: float) -> Detections:
    """Apply non-maximum suppression within each class."""
    order = np.argsort(-candidates.scores, kind="stable")[:MAX_CANDIDATES]
    is_scored = candidates.scores[order] > MIN_SCORE
    candidates = candidates.select(order[is_scored])
    tensors = map(torch.from_numpy, (candidates.boxes, candidates.scores, candidates.labels))
    return candidates.select(batched_nms(*tensors, max_iou)[:MAX_DETECTIONS].numpy())
