"""The wrapper that gives every classifier one interface: pixels in 0..1 in, logits out."""

import threading
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advattack.data.image_collection import convert_image
from advattack.errors import AdvattackError
from advattack.models.batching import fix_batch_size
from advattack.models.black_box import BlackBoxModel, NumpyFunction, get_input_dtype
from advattack.models.class_names import ClassNames
from advattack.models.interface import Interface
from advattack.models.resize_crop import Box, ResizeCrop
from advattack.models.softmax import SoftmaxInputs

LOG_EPSILON = 1e-30  # keeps the log of a probability of zero finite


class AtomicCounter:
    """A thread-safe counter. Deep copies of its owner share it."""

    def __init__(self) -> None:
        self.count, self._lock = 0, threading.Lock()

    def add(self, count: int) -> None:
        with self._lock:
            self.count += count

    def take_count(self) -> int:
        """Return the count, and reset it."""
        with self._lock:
            count, self.count = self.count, 0
        return count

    def __deepcopy__(self, memo: object) -> Self:
        return self


class Classifier(nn.Module):
    """Maps float (N, channels, height, width) pixels in 0..1 to (N, classes) logits.

    It applies the resizing, normalization and layout of `interface`, and converts probabilities or labels.

    Args:
        network: The model. It is frozen in place, so it must be a copy of a user's module.
        interface: The network's input and output conventions.
        fingerprint: A hash of the weights.
        name: The setting that chose the model, for messages: classifier, guide or judges.NAME.
        names: The model's class names, unless `interface.classes` lists them.
    """

    scale: Tensor
    offset: Tensor

    def __init__(
        self,
        network: nn.Module,
        interface: Interface,
        fingerprint: str,
        name: str,
        names: ClassNames | None = None,
    ) -> None:
        super().__init__()
        self.network, self.interface, self.fingerprint = network, interface, fingerprint
        self.name = name
        declared = interface.classes
        self.names = ClassNames(declared) if isinstance(declared, tuple) else names
        self.classes = (
            declared if isinstance(declared, int) else len(self.names.names) if self.names else None
        )
        self.differentiable = not isinstance(network, BlackBoxModel)
        self.labels_only = interface.outputs == "labels"
        # Whether a softmax or a sigmoid may hide its gradients. For logits, the first gradient pass decides.
        self.may_hide_gradient = self.differentiable and not self.labels_only
        self.trained_here = False  # if true, four fifths of an unsplit dataset were its training data
        self.query_count = AtomicCounter()  # every image that the model has been given, padding included
        geometry = interface.infer_geometry()
        self.resize_crop = ResizeCrop(*geometry, interface.interpolation, "torchvision") if geometry else None
        self.common_view_size: tuple[int, int] | None = None  # see `fit_to_common_view`
        # Dynamic quantization takes its scales from the whole batch.
        self.needs_unit_batch = any(
            ".quantized.dynamic" in type(module).__module__ for module in network.modules()
        )
        self.takes_crops = True  # images of the crop's size are crops; false where they are whole images
        self.input_dtype = get_input_dtype(network)
        low, high = interface.input_range
        mean, std = torch.tensor(interface.mean), torch.tensor(interface.std)
        self.register_buffer("scale", ((high - low) / std).view(1, -1, 1, 1))
        self.register_buffer("offset", ((low - mean) / std).view(1, -1, 1, 1))
        self.eval().requires_grad_(False)

    @property
    def is_function(self) -> bool:
        """Whether the network is a Python function, whose every call may be billed."""
        return isinstance(self.network, NumpyFunction)

    @property
    def class_names(self) -> tuple[str, ...] | None:
        return self.names.names if self.names else None

    def resize_image(self, image: np.ndarray) -> np.ndarray:
        """Return a uint8 (channels, height, width) image at the size to attack and export: resized, not cropped.

        The model's preprocessing then only crops it, so a saved file reproduces the queried input exactly.
        """
        image = convert_image(image, self.interface.channels)
        if self.resize_crop:
            return self.resize_crop.resize_image(image)
        if (size := self.interface.size) is None:
            return image
        return ResizeCrop(size, size, self.interface.interpolation, "torchvision").resize_image(image)

    def get_crop_box(self, height: int, width: int) -> Box:
        """Return the (top, left, height, width) of the network's view within a resized image."""
        return self.resize_crop.get_crop_box(height, width) if self.resize_crop else (0, 0, height, width)

    def preprocess(self, pixels: Tensor) -> Tensor:
        """Return the network's input for float (N, channels, height, width) `pixels` in 0..1."""
        if self.resize_crop and not (self.takes_crops and pixels.shape[2:] == self.resize_crop.crop):
            pixels = self.resize_crop(pixels)
        x = adapt_pixels(pixels, self.interface.channels, self.interface.size)
        x = (x.flip(1) if self.interface.bgr else x) * self.scale + self.offset
        if self.interface.layout == "nhwc":
            x = x.permute(0, 2, 3, 1)
        elif self.interface.layout == "flat":
            x = x.flatten(1)
        return x.to(self.input_dtype).contiguous()  # decoded images are channels last, which breaks `view`

    def compute_raw_outputs(self, pixels: Tensor) -> Tensor:
        """Return the network's float (N, outputs) scores or labels for `pixels`, and count the queries."""
        if not torch.compiler.is_compiling():
            self.query_count.add(len(pixels))
        network = fix_batch_size(self.network, 1) if self.needs_unit_batch else self.network
        outputs = self.select_output(network(self.preprocess(pixels))).float()
        if outputs.ndim == 1:
            return outputs[:, None]
        return outputs.flatten(1) if _has_unit_spatial_axes(outputs) else outputs

    def call_network(self, pixels: Tensor) -> object:
        """Return whatever the network or the user's function returns for `pixels`, and count the queries."""
        self.query_count.add(len(pixels))
        inputs = self.preprocess(pixels)
        if isinstance(self.network, NumpyFunction):
            with self.network.call_lock:
                return self.network.function(inputs.cpu().numpy())
        outputs = self.network(inputs)
        return outputs.cpu().numpy() if isinstance(self.network, BlackBoxModel) else outputs

    def forward(self, pixels: Tensor) -> Tensor:
        needs_gradient = (
            self.may_hide_gradient and torch.is_grad_enabled() and not torch.compiler.is_compiling()
        )
        outputs = self._recover_logits(pixels) if needs_gradient else self.compute_raw_outputs(pixels)
        if self.labels_only:
            return self._encode_top_class(outputs)
        if self.interface.outputs == "probabilities" and not needs_gradient:
            return (_expand_binary_output(outputs) + LOG_EPSILON).log()
        return outputs if outputs.shape[1] > 1 else torch.cat([torch.zeros_like(outputs), outputs], 1)

    def _recover_logits(self, pixels: Tensor) -> Tensor:
        """Return the inputs of the network's last softmax or sigmoid, whose gradients do not vanish."""
        with SoftmaxInputs() as inputs:
            outputs = self.compute_raw_outputs(pixels)
        if self.interface.outputs == "probabilities":
            return inputs.recover_from_probabilities(_expand_binary_output(outputs), self.name)
        logits = inputs.recover_from_scores(outputs)
        self.may_hide_gradient = logits is not None
        return outputs if logits is None else logits

    def _encode_top_class(self, outputs: Tensor) -> Tensor:
        """Return the log of the one-hot top class, which hides any scores."""
        if outputs.shape[1] > 1:
            classes, label = outputs.shape[1], outputs.argmax(1, keepdim=True)
        else:
            classes, label = self.classes or 0, outputs
        one_hot = (label == torch.arange(classes, device=label.device)).float()
        if not self.differentiable and not one_hot.any(1).all():
            raise AdvattackError(
                f"The {self.name} returned the label {float(label[~one_hot.any(1)][0]):g}. Labels run from 0 to "
                f"{classes - 1}: check {self.name}.classes."
            )
        # A NaN among the scores, or a label that is no class, stays visible as NaN.
        return (one_hot / one_hot.sum(1, keepdim=True) + LOG_EPSILON).log() + 0 * outputs.amax(
            1, keepdim=True
        )

    def select_output(self, outputs: Tensor | Mapping[str, Tensor] | Sequence[Tensor]) -> Tensor:
        """Return the output that `interface.output` names, else "logits", else the first or only one."""
        if isinstance(outputs, Tensor):
            return outputs
        is_sequence = not isinstance(outputs, Mapping)
        outputs = outputs._asdict() if hasattr(outputs, "_asdict") else outputs
        options = outputs if isinstance(outputs, Mapping) else {str(n): x for n, x in enumerate(outputs)}
        keys, output_key = list(options), self.interface.output
        if output_key is None:
            output_key = "logits" if "logits" in options else "0" if is_sequence or len(keys) == 1 else ""
        if output_key not in options and output_key.isdecimal() and int(output_key) < len(keys):
            output_key = keys[int(output_key)]
        if output_key not in options:
            raise AdvattackError(
                f"The {self.name} has the outputs {', '.join(map(str, keys))}. Name its scores in {self.name}.output."
            )
        return options[output_key]


def _has_unit_spatial_axes(outputs: Tensor) -> bool:
    """Return whether the shape is (N, classes, 1, 1...), as a convolutional head produces."""
    return outputs.ndim > 2 and all(side == 1 for side in outputs.shape[2:])


def _expand_binary_output(probabilities: Tensor) -> Tensor:
    """Return (N, 2) probabilities for a single output, which is the probability of class 1."""
    return probabilities if probabilities.shape[1] > 1 else torch.cat([1 - probabilities, probabilities], 1)


def adapt_pixels(pixels: Tensor, channels: int | None, size: tuple[int, ...] | None) -> Tensor:
    """Return float (N, channels, height, width) `pixels` with another channel count and size. None keeps either."""
    if channels == 1 and pixels.shape[1] == 3:
        pixels = 0.299 * pixels[:, :1] + 0.587 * pixels[:, 1:2] + 0.114 * pixels[:, 2:]
    if size is not None and tuple(pixels.shape[2:]) != tuple(size):
        shrinks = size[0] < pixels.shape[2] or size[1] < pixels.shape[3]
        pixels = F.interpolate(pixels, size, mode="bilinear", antialias=shrinks)
    return pixels.expand(-1, 3, -1, -1) if channels == 3 and pixels.shape[1] == 1 else pixels
