"""A transformers detector, through its own image processor."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from advattack.errors import import_extra
from advattack.imaging import to_image
from advattack.models.detectors.base import Detections, Detector
from advattack.models.detectors.custom import parse_output
from advattack.models.hub_errors import wrap_hub_errors
from advattack.models.interface import Resize

FROZEN_NORM_EPSILON = 1e-5  # a constant in transformers' frozen batch norms
RESNET_LAYER_NAMES = {("conv1", "bn1"), ("conv2", "bn2"), ("conv3", "bn3"), ("convolution", "normalization")}


class TransformersDetector(Detector):
    """Gives the boxes of transformers' object-detection pipeline, at a threshold of 0.

    Args:
        network: A model in evaluation mode, on its device. It is optimized in place.
        fingerprint: A hash of its weights.
        resize: Replaces the processor's shorter side, or its height and width.
        class_names: Replace those of the model's config.
    """

    def __init__(
        self, network: Any, processor: Any, fingerprint: str, resize: Resize | None, class_names: object
    ) -> None:
        _fold_frozen_norms(network)
        self.network, self.processor = network.to(memory_format=torch.channels_last), processor
        self.options = {"size": _replace_size(processor.size, resize)} if resize else {}
        self.fingerprint, labels = fingerprint, network.config.id2label
        own_names = tuple(labels.get(index, str(index)) for index in range(max(labels) + 1))
        is_placeholder = all(name.startswith("LABEL_") for name in own_names)
        self.class_names = (
            class_names if isinstance(class_names, tuple) else None if is_placeholder else own_names
        )

    @torch.no_grad()
    def detect_batch(self, images: np.ndarray) -> list[Detections]:
        inputs = self.processor([*map(to_image, images)], return_tensors="pt", **self.options)
        outputs = self.network(**inputs.to(self.network.device, dtype=self.network.dtype))
        sizes = torch.tensor(images.shape[2:]).expand(len(images), 2)
        results = self.processor.post_process_object_detection(outputs, 0.0, sizes)
        return [*map(parse_output, results)]


def load_processor(network: Any) -> Any:
    """Return the image processor that was saved with a model that the user has loaded."""
    transformers, location = import_extra("transformers", "transformers"), network.name_or_path
    fix = "Save the model and its image processor with save_pretrained, and give classifier.name that directory."
    with wrap_hub_errors(location, "transformers", fix):
        return transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)


def _fold_frozen_norms(network: nn.Module) -> None:
    """Merge each frozen batch norm of a ResNet backbone into its convolution, which only changes the rounding."""
    for parent in [*network.modules()]:
        children: list[tuple[str, Any]] = [*parent.named_children()]
        for (convolution_name, convolution), (norm_name, norm) in pairwise(children):
            is_consecutive = (
                type(parent) is nn.Sequential or (convolution_name, norm_name) in RESNET_LAYER_NAMES
            )
            if is_consecutive and type(convolution) is nn.Conv2d and "FrozenBatchNorm" in type(norm).__name__:
                statistics = norm.running_mean, norm.running_var, FROZEN_NORM_EPSILON, norm.weight, norm.bias
                convolution.weight, convolution.bias = fuse_conv_bn_weights(
                    convolution.weight, convolution.bias, *statistics
                )
                setattr(parent, norm_name, nn.Identity())


def _replace_size(size: Any, resize: Resize) -> dict[str, int]:
    """Return a processor's `size` for `resize`. A limit on the longer side keeps its ratio to the shorter side."""
    if isinstance(resize, tuple):
        return {"height": resize[0], "width": resize[1]}
    if not (shortest_edge := size.get("shortest_edge")):
        return {"height": resize, "width": resize}
    return {"shortest_edge": resize, "longest_edge": round(resize * size.get("longest_edge") / shortest_edge)}
