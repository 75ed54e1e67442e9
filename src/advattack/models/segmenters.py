"""Semantic segmentation models, each with its own preprocessing and postprocessing."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from advattack.data.image_collection import convert_image
from advattack.data.images import Classes
from advattack.errors import AdvattackError, wrap_errors
from advattack.imaging import to_image
from advattack.models.class_names import ClassNames
from advattack.models.classifier import Classifier
from advattack.models.classifier_options import PublishedOptions, is_timm_name
from advattack.models.classifier_sources import ClassifierSource
from advattack.models.detectors.published import load_processor
from advattack.models.hub_errors import wrap_hub_errors
from advattack.models.interface import Resize
from advattack.models.loading import hash_module
from advattack.models.published import load_pretrained, read_class_names
from advattack.models.resize_crop import ResizeCrop
from advattack.models.task_metadata import read_transformers_config

_SCORE_KEYS = ("out", "logits")  # torchvision's and transformers'


class Segmenter(ABC):
    """Maps an image of any size to a class for each pixel. Threads call it concurrently.

    Attributes:
        names: The model's class names, if it has any.
        class_count: Its number of classes. It is None until the first prediction, or if it returns only labels.
        reduces_labels: Whether it was trained on masks whose value 0 is unlabelled, as ADE20K's are.
        channels: The channel count of its input, or None for the images'.
        resize: The value of `classifier.resize`.
    """

    fingerprint: str
    names: ClassNames | None = None
    class_count: int | None = None
    reduces_labels: bool = False
    channels: int | None = 3
    resize: Resize | None = None

    def get_resized_shape(self, height: int, width: int) -> tuple[int, int]:
        """Return the (height, width) at which an image is perturbed and exported."""
        if self.resize is None:
            return height, width
        return ResizeCrop(self.resize, (1, 1), "bilinear", "torchvision").get_resized_shape(height, width)

    def resize_image(self, image: np.ndarray) -> np.ndarray:
        """Return a uint8 (channels, height, width) `image` as it is perturbed and exported."""
        return convert_image(
            image, self.channels, self.get_resized_shape(*image.shape[1:]), Image.Resampling.BILINEAR
        )

    @abstractmethod
    def compute_labels(self, image: np.ndarray) -> Tensor:
        """Return (height, width) class indices for a uint8 (channels, height, width) image."""

    def segment_image(self, image: np.ndarray) -> np.ndarray:
        """As `compute_labels`, as int16, and with the model's exceptions explained."""
        fix = "Check classifier.size, classifier.channels and classifier.layout."
        with torch.no_grad(), wrap_errors(f"The classifier failed on a {image.shape} image", fix):
            return self.compute_labels(image).to("cpu", torch.int16).numpy()


class TransformersSegmenter(Segmenter):
    """Gives the classes of transformers' image-segmentation pipeline. `network` is frozen, and on the CPU."""

    def __init__(self, network: Any, processor: Any, classes: Classes | None, device: torch.device) -> None:
        self.fingerprint, self.network, self.processor = hash_module(network), network.to(device), processor
        self.names = ClassNames(classes) if isinstance(classes, tuple) else read_class_names(network)
        self.class_count = network.config.num_labels
        self.reduces_labels = bool(getattr(processor, "do_reduce_labels", False))
        # Its postprocessing stretches the prediction over the whole image, so a crop would misalign it.
        self.options = {"do_center_crop": False} if getattr(processor, "do_center_crop", False) else {}

    def compute_labels(self, image: np.ndarray) -> Tensor:
        inputs = self.processor(to_image(image), return_tensors="pt", **self.options)
        outputs = self.network(**inputs.to(self.network.device, dtype=self.network.dtype))
        return self.processor.post_process_semantic_segmentation(outputs, target_sizes=[image.shape[1:]])[0]


class DescribedSegmenter(Segmenter):
    """A module, an ONNX file or a function, whose input the `classifier.*` settings describe."""

    def __init__(self, classifier: Classifier) -> None:
        if type(classifier.network).__module__.startswith("torchvision.models.segmentation"):
            classifier = _apply_torchvision_defaults(classifier)
        classifier.resize_crop = None  # `resize` applies before the perturbation, and nothing is cropped
        self.classifier, self.fingerprint = classifier, classifier.fingerprint
        self.names, self.class_count = classifier.names, classifier.classes
        self.channels = classifier.interface.channels

    def compute_labels(self, image: np.ndarray) -> Tensor:
        pixels = torch.tensor(image, device=self.classifier.scale.device)[None] / 255
        outputs = self.classifier.call_network(pixels)
        if isinstance(outputs, Mapping) and self.classifier.interface.output is None:
            outputs = next((outputs[key] for key in _SCORE_KEYS if key in outputs), outputs)
        if isinstance(outputs, Mapping | tuple):
            outputs = self.classifier.select_output(outputs)
        elif isinstance(outputs, list):
            outputs = np.stack(outputs)
        scores = torch.as_tensor(outputs)
        if scores.ndim not in (3, 4) or len(scores) != 1:
            raise AdvattackError(
                f"The classifier returned shape {tuple(scores.shape)} for 1 image. task=segmentation needs scores as "
                "(images, classes, height, width), or class indices as (images, height, width)."
            )
        if not scores.isfinite().all():
            raise AdvattackError(
                "The classifier returned NaN or infinity. Check its weights and classifier.std."
            )
        if scores.ndim == 3:
            scores = scores[:, None]
        elif self._is_channels_last(scores):
            scores = scores.permute(0, 3, 1, 2)
        return self._decode_scores(scores, image.shape[1:])

    def _is_channels_last(self, scores: Tensor) -> bool:
        """The output has the input's layout, unless only its other end can be the classes."""
        is_first, is_last = (scores.shape[axis] in (1, self.class_count) for axis in (1, 3))
        return is_last if is_first != is_last else self.classifier.interface.layout == "nhwc"

    def _are_labels(self, values: Tensor) -> bool:
        """An ONNX file's integers arrive as floats, so whole numbers are labels too, unless there are two classes."""
        if not values.is_floating_point():
            return True
        are_indices = bool(values.min() >= 0) and not (values % 1).any()
        if self.classifier.labels_only and not are_indices:
            raise AdvattackError("The classifier's outputs are scores. Leave out classifier.outputs=labels.")
        return self.classifier.labels_only or (are_indices and self.class_count != 2)

    def _decode_scores(self, scores: Tensor, size: tuple[int, ...]) -> Tensor:
        """Return the labels at `size` of (1, channels, height, width) scores. One channel is class 1's, or labels."""
        kind, channel_count = self.classifier.interface.outputs, scores.shape[1]
        if channel_count == 1 and self._are_labels(scores):
            return F.interpolate(scores.float(), size, mode="nearest-exact")[0, 0]
        if self.class_count not in (None, max(2, channel_count)):
            raise AdvattackError(
                f"The classifier returned {channel_count} channels, and {self.class_count} classes are named. List "
                "one for each channel in classifier.classes, with the background. If it returns class indices, set "
                "classifier.outputs=labels."
            )
        self.class_count = max(2, channel_count)
        resized = (
            scores.float()
            if scores.shape[2:] == size
            else F.interpolate(scores.float(), size, mode="bilinear")
        )
        if channel_count > 1:
            return resized[0].max(0).indices  # several times faster than argmax along this axis
        is_probability = kind == "probabilities" or bool(scores.min() >= 0 and scores.max() <= 1)
        return resized[0, 0] > (0.5 if is_probability else 0)


def _apply_torchvision_defaults(classifier: Classifier) -> Classifier:
    """Complete the settings with the normalization that all of torchvision's segmentation weights share."""
    from torchvision.models.segmentation import FCN_ResNet50_Weights

    interface, transform = classifier.interface, FCN_ResNet50_Weights.DEFAULT.transforms()
    if (interface.mean, interface.std, interface.input_range) == ((0,), (1,), (0, 1)):
        interface = dataclasses.replace(interface, channels=3, mean=transform.mean, std=transform.std)
    completed = Classifier(
        classifier.network, interface, classifier.fingerprint, classifier.name, classifier.names
    )
    return completed.to(classifier.scale.device)


def load_segmenter(source: ClassifierSource, dataset: str, device: torch.device) -> Segmenter:
    """Load `classifier=` for task=segmentation. `dataset` is the dataset's kind."""
    if getattr(source, "crop", None):
        raise AdvattackError(
            "A segmenter sees the whole image. Replace classifier.crop by classifier.size, to stretch images to the "
            "model's input, or by classifier.resize, to scale their shorter side."
        )
    segmenter: Segmenter
    if isinstance(source, PublishedOptions):
        segmenter = TransformersSegmenter(
            *_load_published(source, source.kind == "hub"), source.classes, device
        )
    else:
        model = source.load(dataset, device)
        if getattr(
            model.network, "name_or_path", None
        ):  # transformers loaded it, and saved a processor with it
            processor = load_processor(model.network)
            segmenter = TransformersSegmenter(model.network, processor, model.interface.classes, device)
        else:
            segmenter = DescribedSegmenter(model.to(device))
    segmenter.resize = getattr(source, "resize", None)
    return segmenter


def _load_published(source: PublishedOptions, is_hub: bool) -> tuple[object, object]:
    """Return a transformers segmenter and its image processor."""
    if is_hub and is_timm_name(source.name):
        raise AdvattackError(
            f"timm's {source.name} has no segmentation head. Name a transformers model, or pass your module as "
            "classifier=torch."
        )
    with wrap_hub_errors(source.name, "transformers", "Check classifier.name."):
        architectures = read_transformers_config(source.name).get("architectures") or ()
    is_semantic = any(name.endswith("ForSemanticSegmentation") for name in architectures)
    auto_class = "AutoModelForSemanticSegmentation" if is_semantic else "AutoModelForUniversalSegmentation"
    return load_pretrained(source, "classifier", auto_class)
