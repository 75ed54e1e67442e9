"""Non-differentiable models, an ONNX file or a NumPy function, behind the interface of `nn.Module`."""

import hashlib
import importlib.util
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from advattack.errors import AdvattackError, suggest_name, wrap_errors
from advattack.files import hash_file
from advattack.models.batching import fix_batch_size
from advattack.storage.model_records import FILE_DIGITS

if TYPE_CHECKING:
    from onnx import ModelProto, NodeProto
    from onnxruntime import InferenceSession, NodeArg

_ONNX_TYPES = {"float": "float32", "double": "float64"}
_CONSTANT_OPERATORS = ("Constant", "Identity", "Cast")  # exporters pass stored scales through these
_OUTPUT_NAME_PATTERNS = {
    "logits": "logit|score",
    "probabilities": "prob|softmax|sigmoid",
    "labels": "logit|score|prob",
}


class BlackBoxModel(nn.Module, ABC):
    """A model that is evaluated on NumPy arrays, and so has no gradients."""

    @abstractmethod
    def call(self, *arrays: np.ndarray) -> np.ndarray:
        """Return the model's output for one batch."""

    def forward(self, *inputs: Tensor) -> Tensor:
        outputs = self.call(*(tensor.detach().cpu().contiguous().numpy() for tensor in inputs))
        return torch.from_numpy(np.array(outputs, np.float32)).to(inputs[0].device)


class NumpyFunction(BlackBoxModel):
    """A user's function. If it returns class names, they are mapped to their indices in `class_names`."""

    def __init__(self, function: Callable[..., object], class_names: Sequence[str] = ()) -> None:
        super().__init__()
        self.class_indices = {name: index for index, name in enumerate(class_names)}
        self.function = function
        self.call_lock = threading.Lock()  # the function need not be thread-safe
        self.max_batch_size: int | None = None

    def forward(self, *inputs: Tensor) -> Tensor:
        batch_size = self.max_batch_size or len(inputs[0])
        return fix_batch_size(super().forward, batch_size, pad=False)(*inputs)

    def call(self, *arrays: np.ndarray) -> np.ndarray:
        with self.call_lock:
            outputs = np.array(self.function(*(array.copy() for array in arrays)))
        if outputs.dtype.kind not in "UO" or not isinstance(outputs.flat[0], str):
            return outputs
        if unknown := set(outputs.flat) - self.class_indices.keys():
            raise ValueError(
                f"it returned the unknown class {str(min(unknown))!r}. "
                "List all its classes, as in classifier.classes=[cat,dog]"
            )
        return np.array([self.class_indices[name] for name in outputs.flat])


class OnnxModel(BlackBoxModel):
    """An ONNX file in an ONNX Runtime session, for any batch size."""

    def __init__(self, path: Path, device: torch.device) -> None:
        super().__init__()
        if not has_onnxruntime():
            raise AdvattackError(
                f"{path} needs onnxruntime, which is not installed, and has no build for Python 3.15. "
                "Use Python 3.14, or give the torch model itself."
            )
        import onnx

        with wrap_errors(
            f"Cannot load {path}", "It should be a whole ONNX file, beside its .data file if it has one."
        ):
            self.session = open_session(path, device)
            model = onnx.load(path, "protobuf", load_external_data=False)
            self.fingerprint = _hash_with_data(path, model)
        self.output = self.session.get_outputs()[0].name
        # A generator's latent comes before its label, in whichever order the file lists them.
        self.inputs = sorted(self.session.get_inputs(), key=lambda entry: "int" in entry.type)
        batch = self.inputs[0].shape[0]
        self.call_any_size = (
            fix_batch_size(self._run_session, batch) if isinstance(batch, int) else self._run_session
        )
        if _has_dynamic_quantization(model):
            # Its scales span the batch. A fixed batch is padded with copies of the row, which leave them alone.
            self.call_any_size = fix_batch_size(self.call_any_size, 1)

    def select_output(self, requested: str | None, kind: str, role: str) -> None:
        """Select the output that holds the class scores.

        Args:
            requested: Its name or index. None selects a float matrix whose name suggests `kind`, else the narrowest.
            kind: "logits", "probabilities" or "labels".
            role: The setting that chose the model, for messages.
        """
        outputs = [entry for entry in self.session.get_outputs() if entry.type.startswith("tensor")]
        names = [entry.name for entry in outputs]
        if requested is None:
            self.output = max(outputs, key=lambda entry: _rank_output(entry, kind)).name
        elif requested in names or (requested.isdecimal() and int(requested) < len(names)):
            self.output = requested if requested in names else names[int(requested)]
        else:
            raise AdvattackError(f"There is no {role}.output={requested}. {suggest_name(requested, names)}")

    def call(self, *arrays: np.ndarray) -> np.ndarray:
        return self.call_any_size(*map(torch.from_numpy, arrays)).numpy()

    def _run_session(self, *inputs: Tensor) -> Tensor:
        feed = {}
        for entry, tensor in zip(self.inputs, inputs, strict=True):
            name = entry.type.removeprefix("tensor(").removesuffix(")")
            array = tensor.numpy().round() if "int" in name else tensor.numpy()
            padding = (1,) * (len(entry.shape) - array.ndim)  # many generators take z as (n, d, 1, 1)
            feed[entry.name] = array.astype(_ONNX_TYPES.get(name, name), copy=False).reshape(
                array.shape + padding
            )
        return torch.from_numpy(self.session.run([self.output], feed)[0])


def _rank_output(output: "NodeArg", kind: str) -> tuple[bool, bool, bool, int]:
    """Return a sort key that is greatest for the output most likely to hold the class scores."""
    width = output.shape[1] if len(output.shape) > 1 and isinstance(output.shape[1], int) else 0
    is_float_matrix = "int" not in output.type and len(output.shape) == 2
    return (
        is_float_matrix,
        bool(re.search(_OUTPUT_NAME_PATTERNS[kind], output.name.lower())),
        width > 1,
        -width,
    )


def _has_dynamic_quantization(model: "ModelProto") -> bool:
    """Return whether the model computes a quantization scale from its activations."""
    function_nodes = [node for function in model.functions for node in function.node]
    nodes = list(_iterate_nodes([*model.graph.node, *function_nodes]))
    computed_names = {
        name for node in nodes if node.op_type not in _CONSTANT_OPERATORS for name in node.output
    }
    return any(
        node.op_type.startswith("DynamicQuantize")
        or (node.op_type == "QuantizeLinear" and node.input[1] in computed_names)
        for node in nodes
    )


def _iterate_nodes(nodes: Iterable["NodeProto"]) -> Iterator["NodeProto"]:
    """Yield `nodes` and the nodes of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _iterate_nodes(attribute.g.node)


def _hash_with_data(path: Path, model: "ModelProto") -> str:
    """Return a hash of `path` and of its external data files, where `torch.onnx.export` stores the weights."""
    import onnx

    tensors = onnx.external_data_helper._get_all_tensors(model)
    files = sorted(
        {entry.value for tensor in tensors for entry in tensor.external_data if entry.key == "location"}
    )
    if not files:
        return hash_file(path)
    data = hashlib.sha256(" ".join(hash_file(path.parent / file) for file in files).encode())
    return hash_file(path)[:FILE_DIGITS] + data.hexdigest()[FILE_DIGITS:]


def has_onnxruntime() -> bool:
    return importlib.util.find_spec("onnxruntime") is not None


def open_session(path: Path, device: torch.device) -> "InferenceSession":
    """Return a single-threaded session, which several threads may call concurrently."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = 4  # errors arrive as exceptions
    providers: list[str | tuple[str, dict[str, int]]] = ["CPUExecutionProvider"]
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": device.index, "use_tf32": 0}))
    return onnxruntime.InferenceSession(path, options, providers=providers)


def get_input_dtype(network: nn.Module) -> torch.dtype:
    """Return the dtype of the floating-point weights, so that a model runs in its saved precision."""
    return next(
        (weight.dtype for weight in network.parameters() if weight.is_floating_point()), torch.float32
    )
