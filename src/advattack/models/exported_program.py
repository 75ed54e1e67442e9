"""Runs a .pt2 file from `torch.export.save`.

`torch.export.load` unpickles parts of the file and executes others. This reads only its raw tensors and its
JSON graph, and calls only ATen's operators and arithmetic.
"""

import json
import operator
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._export.serde import serialize

from advattack.errors import AdvattackError, wrap_errors
from advattack.models.batching import fix_batch_size

Json = dict[str, Any]
_ARITHMETIC: dict[str, Callable[..., object]] = {
    f"_operator.{name}": getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "neg", "eq", "ne", "lt", "le", "gt", "ge")
}
_FORBIDDEN_OPERATORS = {"from_file", "save"}  # ATen's operators that touch the disk
_ENUMS: dict[str, Mapping[int, object]] = {
    "as_scalar_type": serialize._SERIALIZE_TO_TORCH_DTYPE,
    "as_layout": serialize._SERIALIZE_TO_TORCH_LAYOUT,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT,
}
_POSITIONAL = 1
_FIX = "Give the model's class in `factory`, or export it to ONNX."


def read_tensors(path: Path, kind: str = "weights") -> dict[str, Tensor]:
    """Return the tensors of a .pt2 file by name. `kind` is "weights" or "constants"."""
    tensors = {}
    with zipfile.ZipFile(path) as archive:
        config = json.loads(_read_member(archive, f"data/{kind}/model_{kind}_config.json"))["config"]
        for name, entry in config.items():
            if entry["use_pickle"]:
                raise AdvattackError(
                    f"{path} holds {name} as a pickle, and loading it could run code. {_FIX}"
                )
            meta, data = entry["tensor_meta"], _read_member(archive, f"data/{kind}/{entry['path_name']}")
            dtype = serialize._SERIALIZE_TO_TORCH_DTYPE[meta["dtype"]]
            flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
            sizes, strides = ([side["as_int"] for side in meta[key]] for key in ("sizes", "strides"))
            tensors[name] = flat.as_strided(sizes, strides, meta["storage_offset"]["as_int"])
    return tensors


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    return archive.read(f"{archive.namelist()[0].partition('/')[0]}/{name}")


class ExportedModel(nn.Module):
    """Interprets the graph of a .pt2 file, for any batch size even if the file fixes one."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        with wrap_errors(f"Cannot read {path}", _FIX), zipfile.ZipFile(path) as archive:
            program = json.loads(_read_member(archive, "models/model.json"))["graph_module"]
            tensors = read_tensors(path) | read_tensors(path, "constants")
            self.inputs, self.weight_names, self.weights = [], [], nn.Module()
            for spec in program["signature"]["input_specs"]:
                ((kind, entry),) = spec.items()
                if kind == "user_input":
                    self.inputs.append(entry["arg"]["as_tensor"]["name"])
                    continue
                self.weight_names.append(name := entry["arg"]["name"])
                if kind == "parameter":
                    self.weights.register_parameter(
                        name, nn.Parameter(tensors[entry["parameter_name"]], False)
                    )
                else:
                    self.weights.register_buffer(name, tensors[entry[f"{kind}_name"]])
            graph, outputs = program["graph"], program["signature"]["output_specs"]
            self.outputs = [spec["user_output"]["arg"] for spec in outputs if "user_output" in spec]
            self.declared_shape = [
                side.get("as_int") for side in graph["tensor_values"][self.inputs[0]]["sizes"]
            ]
            self.nodes = graph["nodes"]
            _validate_nodes(self.nodes)

    def forward(self, *inputs: Tensor) -> Tensor:
        if (batch := self.declared_shape[0]) is None:
            return self._run_graph(*inputs)
        return fix_batch_size(self._run_graph, batch)(*inputs)

    def _run_graph(self, *inputs: Tensor) -> Any:
        values = {name: getattr(self.weights, name) for name in self.weight_names}
        values.update(zip(self.inputs, inputs, strict=True))
        device = inputs[0].device
        _run_nodes(self.nodes, values, device)
        outputs = tuple(_decode_argument(output, values, device) for output in self.outputs)
        return outputs[0] if len(outputs) == 1 else outputs


def _validate_nodes(nodes: list[Json]) -> None:
    """Raise ValueError if a node, in a subgraph too, calls an operator that is not allowed."""
    for node in nodes:
        if node["outputs"]:
            _resolve_operator(node["target"])
            for entry in node["inputs"]:
                if subgraph := entry["arg"].get("as_graph"):
                    _validate_nodes(subgraph["graph"]["nodes"])


def _run_nodes(nodes: list[Json], values: dict[str, object], device: torch.device) -> None:
    """Evaluate `nodes` in order, and add their outputs to `values`."""
    for node in nodes:
        if not node["outputs"]:  # it only asserts
            continue
        arguments = [(entry, _decode_argument(entry["arg"], values, device)) for entry in node["inputs"]]
        result = _resolve_operator(node["target"])(
            *(value for entry, value in arguments if entry["kind"] == _POSITIONAL),
            **{entry["name"]: value for entry, value in arguments if entry["kind"] != _POSITIONAL},
        )
        _bind_outputs(node["outputs"] if len(node["outputs"]) > 1 else node["outputs"][0], result, values)


@dataclass(frozen=True)
class _Subgraph:
    """The body of a block or of a branch, as a function of its operands."""

    graph: Json
    device: torch.device

    def __call__(self, *operands: object) -> object:
        values: dict[str, object] = {}
        _bind_outputs(self.graph["inputs"], operands, values)
        _run_nodes(self.graph["nodes"], values, self.device)
        outputs = _decode_argument(self.graph["outputs"], values, self.device)
        return outputs[0] if len(outputs) == 1 else outputs


def _run_grad_mode_block(is_enabled: bool, body: _Subgraph, *operands: object) -> object:
    """Ignore the block's grad mode: `no_grad` changes no value, and would hide the gradient from an attack."""
    return body(*operands)


def _run_autocast_block(
    device_type: str,
    dtype: torch.dtype,
    enabled: bool,
    cache_enabled: bool,
    body: _Subgraph,
    *operands: object,
) -> object:
    with torch.autocast(device_type, dtype, enabled, cache_enabled):
        return body(*operands)


def _run_branch(
    condition: object, if_true: _Subgraph, if_false: _Subgraph, operands: Sequence[object]
) -> object:
    return (if_true if condition else if_false)(*operands)


_CONTROL_FLOW: dict[str, Callable[..., object]] = {
    "wrap_with_set_grad_enabled": _run_grad_mode_block,
    "wrap_with_autocast": _run_autocast_block,
    "cond": _run_branch,
}


def _resolve_operator(target: str) -> Callable[..., object]:
    """Return the function for a node's `target`. Raise ValueError unless it is on the allowlist."""
    match target.split("."):
        case ["torch", "ops", "higher_order", name] if name in _CONTROL_FLOW:
            return _CONTROL_FLOW[name]
        case ["torch", "ops", "aten", name, overload] if name not in _FORBIDDEN_OPERATORS:
            function = getattr(getattr(torch.ops.aten, name), overload)
            if isinstance(function, torch._ops.OpOverload):
                return function
    if target not in _ARITHMETIC:
        raise ValueError(f"it calls {target}, which is not a plain tensor operation")
    return _ARITHMETIC[target]


def _decode_argument(tagged: object, values: dict[str, object], device: torch.device) -> Any:
    """Return the Python value of a serialized argument, looking up tensor names in `values`."""
    if isinstance(tagged, list):
        return [_decode_argument(item, values, device) for item in tagged]
    if not isinstance(tagged, dict):
        return tagged
    ((tag, value),) = tagged.items()
    match tag:
        case "name" | "as_name":
            return values[value]
        case "as_graph":
            return _Subgraph(value["graph"], device)
        case "as_none":
            return None
        case "as_device":
            return device
        case "as_float":  # infinities are text
            return float(value)
    return _ENUMS[tag][value] if tag in _ENUMS else _decode_argument(value, values, device)


def _bind_outputs(tagged: object, result: Any, values: dict[str, object]) -> None:
    """Store each element of `result` in `values`, under its name in the serialized output `tagged`."""
    if isinstance(tagged, list):
        for item, element in zip(tagged, result, strict=True):
            _bind_outputs(item, element, values)
    elif isinstance(tagged, dict):
        _bind_outputs(next(iter(tagged.values())), result, values)
    elif isinstance(tagged, str):
        values[tagged] = result
