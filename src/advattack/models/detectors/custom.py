"""A user's detector as a function or a torch module, such as one of torchvision's."""

import dataclasses
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from advattack.data.image_collection import convert_image
from advattack.errors import AdvattackError, wrap_errors
from advattack.models.classifier import Classifier
from advattack.models.detectors.base import Detections, Detector

OUTPUT_HINT = (
    "For each image, a detector returns a dict of `boxes` (M, 4) as x0, y0, x1, y1 in pixels, `scores` (M,) in "
    "0..1, and `labels` (M,) as class numbers or names."
)
# The class counts, with the background, of torchvision's R-CNNs, of RetinaNet and FCOS, and of SSD.
TORCHVISION_HEADS = (
    "roi_heads.box_predictor.cls_score.out_features",
    "head.classification_head.num_classes",
    "head.classification_head.num_columns",
)


class CustomDetector(Detector):
    """Applies the settings of `Interface` to the input. `resize` keeps the whole image, without a crop.

    Args:
        model: The loaded source, of which the network, the preprocessing and the fingerprint are used.
    """

    def __init__(self, model: Classifier) -> None:
        self.interface, self.fingerprint, self.channels = (
            model.interface,
            model.fingerprint,
            model.interface.channels or 3,
        )
        model.resize_crop, model.interface = None, dataclasses.replace(model.interface, size=None)
        self.model, self.class_names = model, _complete_class_names(model.network, model.class_names)

    @torch.no_grad()
    def detect_batch(self, images: np.ndarray) -> list[Detections]:
        size = self._get_input_size(*images.shape[2:])
        resampling = Image.Resampling[self.interface.interpolation.upper()]
        resized = np.stack([convert_image(image, None, size, resampling) for image in images])
        outputs = self.model.call_network(torch.from_numpy(resized).to(self.model.scale.device) / 255)
        scales = np.tile(np.divide(images.shape[2:], size)[::-1], 2)
        with wrap_errors("Cannot read the classifier's output", OUTPUT_HINT):
            parsed = [*map(parse_output, _split_batch(outputs, len(images)))]
        return [dataclasses.replace(detections, boxes=detections.boxes * scales) for detections in parsed]

    def _get_input_size(self, height: int, width: int) -> tuple[int, int]:
        resize = self.interface.size or self.interface.resize or (height, width)
        if isinstance(resize, tuple):
            return resize
        scale = resize / min(height, width)
        return round(height * scale), round(width * scale)


def _split_batch(outputs: Any, image_count: int) -> Sequence[object]:
    if isinstance(outputs, Mapping):  # of batched arrays
        return [{key: values[index] for key, values in outputs.items()} for index in range(image_count)]
    if len(outputs) != image_count:
        raise ValueError(f"expected an entry for each of {image_count} images, got {len(outputs)}")
    return list(outputs)


def parse_output(output: Any) -> Detections:
    """Read one image's dict of arrays, tuple of them, supervision Detections, or (M, 6) rows.

    Raises:
        ValueError: A shape or a value is invalid.
    """
    if isinstance(output, Mapping):
        fields = output["boxes"], output.get("scores", np.ones(len(output["boxes"]))), output["labels"]
    elif hasattr(output, "xyxy"):
        fields = output.xyxy, output.confidence, output.class_id
    elif isinstance(output, tuple):
        fields = output
    else:
        rows = _to_numpy(output).reshape(len(output), 6)
        fields = rows[:, :4], rows[:, 4], rows[:, 5]
    boxes, scores, labels = map(_to_numpy, fields)
    boxes, scores = boxes.astype(float).reshape(len(labels), 4), scores.astype(float).reshape(len(labels))
    if not (np.isfinite(boxes).all() and ((scores >= 0) & (scores <= 1)).all()):
        raise ValueError("a box is not finite, or a score is not in 0..1")
    if labels.dtype.kind == "f" and (labels % 1).any():
        raise ValueError("a label is not a whole number")
    return Detections(boxes, scores, labels.astype(str if labels.dtype.kind in "UO" else np.int64))


def _to_numpy(values: object) -> np.ndarray:
    return values.cpu().double().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)


def _complete_class_names(network: nn.Module, names: tuple[str, ...] | None) -> tuple[str, ...] | None:
    """A torchvision detector's class 0 is its background, and its published heads have COCO's 91 IDs."""
    if (class_count := _count_torchvision_classes(network)) is None:
        return names
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights

    coco_names = tuple(FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"])
    if names is None:
        return coco_names if class_count == len(coco_names) else None
    if len(names) not in (class_count, class_count - 1):
        raise AdvattackError(
            f"classifier.classes has {len(names)} names, but the model has {class_count - 1} classes and a background."
        )
    return names if len(names) == class_count else (coco_names[0], *names)


def _count_torchvision_classes(network: nn.Module) -> int | None:
    for path in TORCHVISION_HEADS:
        try:
            return int(attrgetter(path)(network))
        except AttributeError:
            continue
    return None
