"""A copy of the victim, rewritten for fast input gradients. Success is never decided on it."""

import contextlib
import copy
import threading
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.optimization import fuse

from advattack.errors import AdvattackError, wrap_errors
from advattack.models.classifier import Classifier

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]  # of logits, label and target; returns (N,)
# By device type: the bytes that a batch may save for the backward pass, and the maximum batch size.
BATCH_LIMITS = {"cpu": (24 * 2**20, 64), "cuda": (2 * 2**30, 2048)}
MAX_SCORE_BATCH_VALUES = {"cpu": 2**20, "cuda": 2**25}  # pixel values in a batch, without gradients
NEEDS_GRADIENTS = (
    "This attack needs gradients: use search=square, or pass a torch module, as in classifier=torch"
)


class Surrogate:
    """Evaluates the victim in batches that fit the cache. It is thread-safe.

    Args:
        example: A few real (N, C, H, W) images in [0, 1], on the classifier's device.
        use_gradients: If false, the classifier runs as it is, and only `compute_logits` may be called.

    Attributes:
        stop: Once set, the next forward pass raises KeyboardInterrupt.
        rewrites: The names of the rewrites that preserved the logits and gradients.

    Raises:
        AdvattackError: `use_gradients` is set, and the classifier gives no gradient or only zeros.
    """

    def __init__(self, classifier: Classifier, example: Tensor, use_gradients: bool = True) -> None:
        # Once glibc has freed a block this large, it keeps freed activations instead of returning them to the
        # kernel at every step (mallopt(3), dynamic mmap threshold). That saves up to a third of the time.
        torch.empty(31 * 2**20, dtype=torch.uint8)
        self.stop = threading.Event()
        self.module: Classifier = classifier
        self.rewrites: list[str] = []
        max_bytes, max_batch_size = BATCH_LIMITS[example.device.type]
        if not use_gradients:
            max_values = MAX_SCORE_BATCH_VALUES[example.device.type]
            self.batch_size = max(1, min(max_batch_size, max_values // example[0].numel()))
            return
        expected, saved_bytes = _probe_gradient(classifier, example)
        self.batch_size = max(1, min(max_batch_size, max_bytes * len(example) // max(1, saved_bytes)))
        for name, rewrite in (("batch norm folded", _fold_batch_norm), ("channels last", _to_channels_last)):
            # A model that cannot be traced, or that needs contiguous maps, runs as it is.
            with contextlib.suppress(Exception):
                candidate = rewrite(copy.deepcopy(self.module))
                if _is_equivalent(expected, _probe_gradient(candidate, example)[0]):
                    self.module = candidate
                    self.rewrites.append(name)

    @torch.no_grad()
    def compute_logits(self, images: Tensor) -> Tensor:
        """Return the (N, classes) logits of (N, C, H, W) `images` in [0, 1]."""
        return torch.cat([self._forward(batch) for batch in images.split(self.batch_size)])

    @torch.enable_grad()
    def compute_gradient(
        self, images: Tensor, loss: Loss, label: Tensor, target: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the (N, classes) logits, and the (N, C, H, W) gradient of each row's `loss`."""
        all_logits, gradient = [], torch.empty_like(images)
        for start in range(0, len(images), self.batch_size):
            indices = slice(start, start + self.batch_size)
            x = images[indices].detach().requires_grad_()
            logits = self._forward(x)
            gradient[indices] = torch.autograd.grad(loss(logits, label[indices], target[indices]).sum(), x)[0]
            all_logits.append(logits.detach())
        return torch.cat(all_logits), gradient.nan_to_num_()

    def _forward(self, images: Tensor) -> Tensor:
        if self.stop.is_set():
            raise KeyboardInterrupt
        return self.module(images)


@torch.enable_grad()
def _probe_gradient(classifier: Classifier, images: Tensor) -> tuple[tuple[Tensor, Tensor], int]:
    """Return the logits and an input gradient, and the bytes of activations saved for the backward pass."""
    if not classifier.differentiable:
        raise AdvattackError(f"An ONNX file or a NumPy function has no gradients. {NEEDS_GRADIENTS}.")
    weights = {tensor.data_ptr() for tensor in (*classifier.parameters(), *classifier.buffers())}
    saved: dict[int, int] = {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.data_ptr() not in weights:
            saved[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    x = images.clone().requires_grad_()
    with wrap_errors(
        "The classifier gives no gradient", f"{NEEDS_GRADIENTS}, with no no_grad or detach inside."
    ):
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            logits = classifier(x)
        (gradient,) = torch.autograd.grad((logits[:, 0] - logits[:, 1:].mean(1)).sum(), x)
    if not gradient.nan_to_num().any():
        raise AdvattackError(
            "The classifier's gradient is zero or NaN everywhere, so it would only seem robust. Remove any "
            "rounding or thresholding from it and let it return logits, or use search=auto."
        )
    return (logits.detach(), gradient), sum(saved.values())


def _is_equivalent(expected: tuple[Tensor, Tensor], actual: tuple[Tensor, Tensor]) -> bool:
    """Gradients get a wider tolerance: a rounding error can switch a ReLU or the maximum of a pool."""
    errors = [(new - old).norm() / old.norm() for old, new in zip(expected, actual, strict=True)]
    return bool(errors[0] < 1e-5 and errors[1] < 0.05)


def _fold_batch_norm(classifier: Classifier) -> Classifier:
    classifier.network = _move_pooling_before_relu(
        cast(fx.GraphModule, fuse(classifier.network, inplace=True))
    )
    return classifier.requires_grad_(False)


def _move_pooling_before_relu(network: fx.GraphModule) -> fx.GraphModule:
    """ReLU and max pooling commute exactly, and after the pooling there are fewer values."""

    def is_call_to(node: fx.Node, layer: type[nn.Module]) -> bool:
        return node.op == "call_module" and type(network.get_submodule(str(node.target))) is layer

    for node in network.graph.nodes:
        if is_call_to(node, nn.MaxPool2d):
            previous = node.args[0]
            if is_call_to(previous, nn.ReLU) and len(previous.users) == 1:
                node.target, previous.target = previous.target, node.target
    network.recompile()
    return network


def _to_channels_last(classifier: Classifier) -> Classifier:
    return classifier.to(memory_format=torch.channels_last)
