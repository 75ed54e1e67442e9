"""Captures a module as a CUDA graph, so that a batch needs one kernel launch."""

import copy
import threading

import torch
from torch import Tensor, nn

from advattack.hardware import use_exact_float32
from advattack.models.batching import Model

HALF_TOLERANCE = 0.5 / 255  # mean pixel error
WARM_UP_ITERATIONS = 3
MIN_COMPILED_WEIGHT_COUNT = 5_000_000  # for a smaller generator, compiling takes longer than it saves


def capture_cuda_graph(module: nn.Module, example: tuple[Tensor, ...], half: bool) -> tuple[Model, str]:
    """Return a thread-safe function that replays `module`, and the back end's name.

    Args:
        module: The model, on a GPU.
        example: Inputs that fix the shapes.
        half: Whether to use float16 if the mean pixel error stays below `HALF_TOLERANCE`.
    """
    with torch.no_grad(), use_exact_float32():
        if half:
            half_module = copy.deepcopy(module).to(torch.float16).to(memory_format=torch.channels_last)
            half_module.input_dtype = torch.float16  # type: ignore[assignment]
            probe_inputs = tuple(tensor[:64] for tensor in example)
            try:
                if (half_module(*probe_inputs) - module(*probe_inputs)).abs().mean() < HALF_TOLERANCE:
                    if sum(weight.numel() for weight in module.parameters()) < MIN_COMPILED_WEIGHT_COUNT:
                        return _record_graph(half_module, example), "cuda graph, float16"
                    compiled = torch.compile(half_module, dynamic=False, options={"deterministic": True})
                    return _record_graph(compiled, example), "cuda graph, float16, compiled"
            except RuntimeError:  # it makes float32 tensors of its own
                pass
        return _record_graph(module, example), "cuda graph"


def _warm_up(module: Model, inputs: list[Tensor], stream: torch.cuda.Stream) -> Tensor:
    """Run `module` on `stream`, so that lazy initialization precedes the capture, and return its output.

    PyTorch requires a side stream for this. cuBLAS allocates one workspace per stream.
    """
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_ITERATIONS):
            output = module(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    return output


def _record_graph(module: Model, example: tuple[Tensor, ...]) -> Model:
    device = example[0].device
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in example]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        capture_stream = torch.cuda.Stream()
        expected = _warm_up(module, inputs, capture_stream)
        with torch.cuda.graph(graph, stream=capture_stream, capture_error_mode="thread_local"):
            output = module(*inputs)
        graph.replay()
    if not torch.allclose(output, expected, atol=1e-2, equal_nan=True):
        raise ValueError("the recorded graph gives other outputs")
    replay_lock = threading.Lock()

    def replay_graph(*arguments: Tensor) -> Tensor:
        # From pinned memory, a copy is queued behind the running batch instead of waiting for it.
        arguments = tuple(tensor if tensor.is_cuda else tensor.pin_memory() for tensor in arguments)
        with replay_lock, torch.cuda.device(device):
            for static, tensor in zip(inputs, arguments, strict=True):
                static.copy_(tensor, non_blocking=True)
            graph.replay()
            return output.clone()

    replay_graph.module = module  # type: ignore[attr-defined]  # the graph points into its weights
    return replay_graph
