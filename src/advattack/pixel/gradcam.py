"""Grad-CAM (Selvaraju et al.): a saliency map from one layer's activations and their gradients."""

import copy
import math
import re
import threading
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advattack.errors import AdvattackError, suggest_name, wrap_errors
from advattack.models.classifier import Classifier
from advattack.models.logits import select_logits

WITHOUT_GRADCAM = "Attack without it: search.mask=none, or search.mask=gradient search.area=0.1."
MAX_EXTRA_TOKENS = 9  # a class token and registers, before the patches


@dataclass(frozen=True)
class Layout:
    """The axis order of a layer's spatial output."""

    kind: Literal["nchw", "nhwc", "tokens", "tokens first"]
    grid: tuple[int, int] = (0, 0)  # of the tokens
    extra_tokens: int = 0

    def to_maps(self, output: Tensor) -> Tensor:
        """Return `output` as (N, C, H, W) feature maps."""
        if self.kind in ("nchw", "nhwc"):
            return output if self.kind == "nchw" else output.permute(0, 3, 1, 2)
        tokens = output if self.kind == "tokens" else output.transpose(0, 1)
        return tokens[:, -math.prod(self.grid) :].mT.unflatten(2, self.grid)


@dataclass(frozen=True)
class Tap:
    """One call of a layer with a spatial output."""

    layer: str
    call: int
    layout: Layout
    is_norm: bool
    ends_convolution: bool  # it has the channels of the convolution before it


class GradCam:
    """Computes heat maps. It is thread-safe, and registers its hooks on a copy of the classifier.

    Args:
        layer: A module name, or None for the last block.
        example: A few real (N, C, H, W) images in [0, 1], on the classifier's device.

    Raises:
        AdvattackError: `layer` is unknown, or the classifier has no layer with a spatial output.
    """

    def __init__(self, classifier: Classifier, layer: str | None, example: Tensor) -> None:
        self.classifier, self.thread_state = copy.deepcopy(classifier), threading.local()
        with wrap_errors("Grad-CAM cannot trace the classifier", WITHOUT_GRADCAM):
            outputs, call_counts, logits = _trace_outputs(self.classifier, example[:2])
        self.tap = (
            _find_named_tap(layer, list(outputs), call_counts)
            if layer and outputs
            else _find_last_tap(outputs, logits)
        )
        self.layer, self.taps = self.tap.layer, [self.tap]
        self.uses_class_token = self.tap.is_norm and self.tap.layout.extra_tokens > 0
        if self.uses_class_token and not layer:
            role = re.sub(r"\d+\.", "", self.layer)
            block_taps = [
                tap
                for tap in outputs
                if (re.sub(r"\d+\.", "", tap.layer), tap.layout) == (role, self.tap.layout)
            ]
            self.taps = block_taps[-max(2, len(block_taps) // 2) :]
        for name in {tap.layer for tap in self.taps}:
            self.classifier.network.get_submodule(name).register_forward_hook(
                partial(self._capture_output, name)
            )
        with wrap_errors(f"Grad-CAM cannot use the layer {self.layer}", "Name another with search.layer."):
            self(example[:1], example.new_zeros(1, dtype=torch.int64))

    @torch.enable_grad()
    def __call__(self, images: Tensor, classes: Tensor) -> Tensor:
        """Return (N, H, W) heat maps for the (N,) `classes`, each scaled to a maximum of 1, or all zero."""
        self.thread_state.calls, self.thread_state.outputs = Counter(), []
        logits, outputs = self.classifier(images), self.thread_state.outputs
        output_gradients = torch.autograd.grad(select_logits(logits, classes).sum(), outputs)
        maps, gradients = (
            torch.cat([self.tap.layout.to_maps(tensor.detach()) for tensor in tensors], 1).float()
            for tensors in (outputs, output_gradients)
        )
        if self.uses_class_token:
            # A class token weighs each patch on its own. Under one mean weight the background would score high,
            # as a ViT stores global features there. A channel's sign means nothing after a norm.
            heat = _blur_heat_maps((gradients * maps).abs().sum(1, keepdim=True))
            heat = heat - heat.amin((2, 3), keepdim=True)
        else:
            heat = (gradients.mean((2, 3), keepdim=True) * maps).sum(1, keepdim=True).relu()
        heat = F.interpolate(heat.nan_to_num(), images.shape[2:], mode="bilinear")[:, 0]
        return heat / heat.amax((1, 2), keepdim=True).clamp(min=1e-30)

    def _capture_output(self, name: str, module: nn.Module, inputs: object, output: Tensor) -> Tensor:
        self.thread_state.calls[name] += 1
        if not any((tap.layer, tap.call) == (name, self.thread_state.calls[name]) for tap in self.taps):
            return output
        self.thread_state.outputs.append(
            output if self.thread_state.outputs else output.detach().requires_grad_()
        )
        return self.thread_state.outputs[-1].clone()  # the next layer may work in place


def _blur_heat_maps(heat: Tensor) -> Tensor:
    """Apply a 3x3 binomial blur. Attention peaks on single patches, which would leave the rest of an object out."""
    return F.avg_pool2d(F.avg_pool2d(F.pad(heat, (1, 1, 1, 1), "replicate"), 2, 1), 2, 1)


def _find_named_tap(layer: str, taps: list[Tap], call_counts: Counter[str]) -> Tap:
    if named := [tap for tap in taps if tap.layer == layer]:
        return named[-1]
    problem = (
        "does not return a feature map" if layer in call_counts else "is not a layer that the model runs"
    )
    suggestion = suggest_name(layer, list(dict.fromkeys(tap.layer for tap in taps))[-20:])
    raise AdvattackError(f"search.layer={layer} {problem}. {suggestion}")


@torch.enable_grad()
def _find_last_tap(outputs: dict[Tap, Tensor], logits: Tensor) -> Tap:
    """Return the end of the last convolutional block, or of a transformer that comes after it."""
    taps = list(outputs)
    last_convolution = max((index for index, tap in enumerate(taps) if tap.ends_convolution), default=-1)
    after = [tap for tap in taps[last_convolution + 1 :] if tap.layout.kind != "nchw"]
    if norms := [tap for tap in after if tap.is_norm]:
        # A head that pools the patches reads the last of them. One that reads a class token leaves those with
        # no gradient, and the last patches that count are the ones normalized for the last attention.
        last = [tap for tap in after if outputs[tap].shape == outputs[norms[-1]].shape][-1]
        candidates = [last, *reversed(norms)]
        gradients = torch.autograd.grad(
            logits[:, 0].sum(), [outputs[tap] for tap in candidates], materialize_grads=True
        )
        for tap, gradient in zip(candidates, gradients, strict=True):
            if tap.layout.to_maps(gradient).any():
                return tap
    if last_convolution < 0:
        raise AdvattackError(
            f"Grad-CAM needs a convolution or a transformer block, and the classifier has none. {WITHOUT_GRADCAM}"
        )
    return taps[last_convolution]


@torch.enable_grad()
def _trace_outputs(classifier: Classifier, example: Tensor) -> tuple[dict[Tap, Tensor], Counter[str], Tensor]:
    """Return each spatial output in call order, each layer's call count, and the logits."""
    height, width = classifier.interface.size or example.shape[2:]
    outputs: dict[Tap, Tensor] = {}
    call_counts: Counter[str] = Counter()
    channels, channels_last = None, False

    def record_output(name: str, module: nn.Module, inputs: object, output: object) -> None:
        nonlocal channels, channels_last
        call_counts[name] += 1
        if not isinstance(output, Tensor) or not output.requires_grad:
            return
        if isinstance(module, nn.Conv2d):
            channels, channels_last = output.shape[1], False
        elif type(module) in (nn.LayerNorm, nn.Linear):
            channels_last = True
        if layout := _infer_layout(output.shape, len(example), height / width, channels, channels_last):
            ends_convolution = layout.kind == "nchw" and output.shape[1] == channels
            outputs[
                Tap(name, call_counts[name], layout, "Norm" in type(module).__name__, ends_convolution)
            ] = output

    hooks = [
        module.register_forward_hook(partial(record_output, name))
        for name, module in classifier.network.named_modules()
    ]
    logits = classifier(example.clone().requires_grad_())
    for hook in hooks:
        hook.remove()
    return outputs, call_counts, logits


def _infer_layout(
    shape: torch.Size, batch_size: int, aspect: float, channels: int | None, channels_last: bool
) -> Layout | None:
    """Return the layout of an output of `shape`, or None if it is not spatial.

    Args:
        aspect: The input's height divided by its width.
        channels: The last convolution's channel count.
        channels_last: Decides where both NCHW and NHWC fit.
    """

    def has_input_aspect(height: int, width: int) -> bool:
        return height * width > 1 and abs(height - width * aspect) <= max(1, aspect)

    if len(shape) == 4 and shape[0] == batch_size:
        fits_nchw, fits_nhwc = has_input_aspect(*shape[2:]), has_input_aspect(*shape[1:3])
        if fits_nhwc and (channels_last if fits_nchw else shape[1] != channels or channels_last):
            return Layout("nhwc")
        return Layout("nchw") if shape[2] * shape[3] > 1 else None
    if len(shape) == 3 and batch_size in shape[:2]:
        tokens = shape[1] if shape[0] == batch_size else shape[0]
        for patches in range(tokens, max(1, tokens - MAX_EXTRA_TOKENS - 1), -1):
            rows = max(1, round(math.sqrt(patches * aspect)))
            if patches % rows == 0 and abs(rows - patches // rows * aspect) < 1:
                return Layout(
                    "tokens" if shape[0] == batch_size else "tokens first",
                    (rows, patches // rows),
                    tokens - patches,
                )
    return None
