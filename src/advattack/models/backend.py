"""Selects the fastest inference back end that preserves a model's outputs."""

import logging
import threading
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from advattack.errors import wrap_errors
from advattack.hardware import use_exact_float32
from advattack.models.batching import Model, fix_batch_size, pad_batches
from advattack.models.black_box import NumpyFunction, has_onnxruntime
from advattack.models.classifier import AtomicCounter, Classifier
from advattack.models.cuda_backend import capture_cuda_graph
from advattack.models.generator import Generator
from advattack.models.onnx_backend import GRAPH_VERSION, Role, export_to_onnx_runtime

log = logging.getLogger(__name__)
_CUDA_FLAGS = threading.Lock()  # they are global


@dataclass(frozen=True)
class AcceleratedModel:
    """A thread-safe inference function for any batch size.

    Attributes:
        model: The function. It takes float inputs.
        backend: The back end's description, which manifests store.
        name: The setting that chose the model, for messages.
        pads_to: The model receives a multiple of this many rows.
    """

    model: Model
    backend: str
    name: str
    pads_to: int

    def __call__(self, *inputs: Tensor) -> Tensor:
        with torch.no_grad(), wrap_errors(f"The {self.name} failed", "Finished work is saved."):
            return self.model(*map(_to_unit_range, inputs))


class _Probabilities(nn.Module):
    def __init__(self, classifier: Classifier, with_logits: bool) -> None:
        super().__init__()
        self.classifier, self.with_logits = classifier, with_logits

    def forward(self, pixels: Tensor) -> Tensor:
        logits = self.classifier(pixels)
        return torch.stack([logits.softmax(1), logits], 1) if self.with_logits else logits.softmax(1)


def is_traceable(model: Classifier | Generator, device: torch.device) -> bool:
    """Return whether `accelerate_model` tries to capture `model` as a graph on `device`."""
    return model.differentiable and (device.type == "cuda" or has_onnxruntime())


def accelerate_model(
    model: Classifier | Generator,
    example: tuple[Tensor, ...],
    device: torch.device,
    is_validator: bool = False,
    with_logits: bool = False,
) -> AcceleratedModel:
    """Return `model` as a CUDA graph or an ONNX Runtime session, or in eager mode if it cannot be traced.

    Args:
        model: It is moved to `device`. A classifier takes images as floats in 0..1 or as uint8.
        example: One batch of realistic inputs, which fixes the batch size.
        device: The device of the outputs.
        is_validator: Whether graph rewrites may change the last bits of a classifier's outputs.
        with_logits: Whether a classifier returns (N, 2, classes), the probabilities and then the logits,
            instead of (N, classes) probabilities.
    """
    is_generator = isinstance(model, Generator)
    module = model if isinstance(model, Generator) else _Probabilities(model, with_logits)
    module.to(device).eval()
    example = tuple(_to_unit_range(tensor).to(device) for tensor in example)
    run: Model = partial(_run_eagerly, module, device)
    backend = "torch" if model.differentiable else "as given"
    splits_batches = False
    if is_traceable(model, device):
        try:
            if device.type == "cuda":
                run, backend = capture_cuda_graph(module, example, half=is_generator)
            else:
                role: Role = "generator" if is_generator else "judge" if is_validator else "classifier"
                run = export_to_onnx_runtime(module, example, model.fingerprint, role)
                backend, splits_batches = f"onnxruntime, graph version {GRAPH_VERSION}", True
            run = _count_queries(run, model.query_count) if isinstance(model, Classifier) else run
        except Exception as error:  # tracers raise many types, and eager mode works regardless
            reason = str(error).strip().partition("\n")[0][:120]
            log.warning(
                "The %s runs in plain torch, which is slower, as it cannot be traced: %s", model.name, reason
            )
    if isinstance(model, Classifier) and model.resize_crop and not model.takes_crops:
        # Release 0.1 stretched the images, so its results must not be extended.
        backend += ", resized and cropped"
    batch_size = len(example[0])
    # A function may be billed per image, and a fixed batch size would not make it bit-exact anyway.
    pad = not isinstance(model.network, NumpyFunction)
    run = pad_batches(run, batch_size) if splits_batches else fix_batch_size(run, batch_size, pad)
    return AcceleratedModel(run, backend, model.name, batch_size if pad else 1)


def _to_unit_range(tensor: Tensor) -> Tensor:
    return tensor / 255 if tensor.dtype == torch.uint8 else tensor


def _count_queries(graph: Model, query_count: AtomicCounter) -> Model:
    def run_and_count(pixels: Tensor) -> Tensor:
        query_count.add(len(pixels))
        return graph(pixels)

    return run_and_count


def _run_eagerly(module: nn.Module, device: torch.device, *inputs: Tensor) -> Tensor:
    if device.type == "cpu":
        return module(*inputs)
    with _CUDA_FLAGS, use_exact_float32():
        return module(*(tensor.to(device) for tensor in inputs))
