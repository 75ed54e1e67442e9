"""On a CPU, runs a torch module through ONNX Runtime. The graph is derived from the module and cached."""

import contextlib
import hashlib
import io
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor, nn

from advattack.files import get_cache_directory, write_bytes
from advattack.models.batching import Model
from advattack.models.black_box import open_session
from advattack.models.identity import CallLog

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

log = logging.getLogger(__name__)
Role = Literal["generator", "classifier", "judge"]
GRAPH_VERSION = 3  # raise it when a change to the export or its rewrites moves an output's last bits
GRAPH_FORM = 2  # and this for any other change, which only outdates the cached files


def export_to_onnx_runtime(
    module: nn.Module, example: tuple[Tensor, ...], fingerprint: str, role: Role
) -> Model:
    """Return `module` as an ONNX Runtime function of any multiple of the batch size of `example`.

    Args:
        module: The model, on the CPU.
        example: One batch of inputs, used to trace and to verify the graph.
        fingerprint: The model's hash, for the cache key.
        role: Selects the graph rewrites and the tolerance. A generator's pixel may rarely differ by 1/255.

    Raises:
        ValueError: The graph's outputs differ from the module's.
    """
    with torch.no_grad(), CallLog() as calls:
        expected = module(*example)
    # Code and settings can change while the weights stay, so the key has the calls made and their result.
    key = hashlib.sha256(
        f"{GRAPH_VERSION}.{GRAPH_FORM} {role} {fingerprint} {calls.entries} {torch.__version__}".encode()
        + expected.numpy().tobytes()
    )
    path = get_cache_directory("graphs") / f"{key.hexdigest()[:32]}.onnx"
    if not path.exists():
        _export_graph(module, example, path, role)
    session = open_session(path, torch.device("cpu"))
    names = [entry.name for entry in session.get_inputs()]

    def run_session(*inputs: Tensor) -> Tensor:
        feed = {
            name: tensor.numpy().reshape(-1, len(expected), *tensor.shape[1:])
            for name, tensor in zip(names, inputs, strict=True)
        }
        return torch.from_numpy(session.run(None, feed)[0].reshape(-1, *expected.shape[1:]))

    scale = expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1)  # above 1 only for logits
    error = (run_session(*example) - expected).abs().nan_to_num() / scale
    if error.max() > (1.5 / 255 if role == "generator" else 1e-4) or error.mean() > 1e-4:
        raise ValueError("the exported graph gives other outputs")
    return run_session


def _export_graph(module: nn.Module, example: tuple[Tensor, ...], path: Path, role: Role) -> None:
    from advattack.models import convolutions  # slow to import, and seldom needed

    log.info("Preparing a model for this CPU; later runs reuse it.")
    with _silence_exporter():
        program = torch.onnx.export(module, example, dynamo=True, verbose=False)
        assert program is not None
        if role == "generator":
            convolutions.rewrite_convolutions(program.model)
        elif role == "judge":  # no search depends on its last bits
            convolutions.trim_before_pools(program.model)
    write_bytes(path, _wrap_in_scan(program.model_proto).SerializeToString())


def _wrap_in_scan(model: "ModelProto") -> "ModelProto":
    """Return `model` inside a loop over a new first axis.

    Threads that come back to Python after every batch of a small model spend much of their time waiting for the GIL.
    """
    from onnx import helper

    def add_leading_axis(value: "ValueInfoProto") -> "ValueInfoProto":
        tensor = value.type.tensor_type
        shape = ["batches", *(side.dim_value or None for side in tensor.shape.dim)]
        return helper.make_tensor_value_info(f"{value.name}.stacked", tensor.elem_type, shape)

    inputs, outputs = (
        list(map(add_leading_axis, values)) for values in (model.graph.input, model.graph.output)
    )
    input_names, output_names = ([value.name for value in values] for values in (inputs, outputs))
    loop = helper.make_node("Scan", input_names, output_names, body=model.graph, num_scan_inputs=len(inputs))
    model.graph.CopyFrom(helper.make_graph([loop], "looped", inputs, outputs))
    return model


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the exporter's logs and warnings, which concern only its internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)
