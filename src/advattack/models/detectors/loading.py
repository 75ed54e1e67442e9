"""Loads `classifier=` as an object detector."""

import torch

from advattack.errors import AdvattackError
from advattack.models.classifier_options import PublishedOptions, is_timm_name
from advattack.models.classifier_sources import ClassifierSource, HubClassifier, OnnxClassifier
from advattack.models.detectors.base import Detector
from advattack.models.detectors.custom import CustomDetector
from advattack.models.detectors.published import TransformersDetector, load_processor
from advattack.models.interface import Interface
from advattack.models.loading import hash_module
from advattack.models.published import load_pretrained


def load_detector(
    source: ClassifierSource, device: torch.device, default_class_count: int, nms_iou: float | None
) -> Detector:
    """Return the detector of `source`, on `device`. The other arguments are those of `YoloDetector`.

    Raises:
        AdvattackError: The source is no detector, or has a setting that only a classifier takes.
    """
    if not isinstance(source, Interface | PublishedOptions):
        raise AdvattackError(
            f"classifier={source.kind} is no object detector. Choose classifier=transformers, onnx, torch or callable."
        )
    if source.crop or source.outputs == "labels":
        setting = "crop" if source.crop else "outputs=labels"
        raise AdvattackError(f"classifier.{setting} does not apply to a detector. Leave it out.")
    if isinstance(source, OnnxClassifier):
        from advattack.models.detectors.yolo import YoloDetector  # torchvision is slow to import

        return YoloDetector(source.path, source, device, default_class_count, nms_iou)
    if nms_iou is not None:
        raise AdvattackError(
            "task.nms_iou is for classifier=onnx. Other detectors suppress their own overlaps."
        )
    if isinstance(source, HubClassifier) and is_timm_name(source.name):
        raise AdvattackError(
            f"{source.name} names a timm classifier, not a detector. Leave out task=detection, or name a "
            "transformers detector, such as facebook/detr-resnet-50."
        )
    if isinstance(source, PublishedOptions):
        network, processor = load_pretrained(source, "classifier", "AutoModelForObjectDetection")
        fingerprint = hash_module(network)
        return TransformersDetector(network.to(device), processor, fingerprint, source.resize, source.classes)
    model = source.load("", device).to(device)
    if type(model.network).__name__.endswith("ForObjectDetection"):
        return TransformersDetector(
            model.network, load_processor(model.network), model.fingerprint, source.resize, source.classes
        )
    return CustomDetector(model)
