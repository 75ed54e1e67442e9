"""Resolves the `device` setting, and configures torch's threads and precision."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from advattack.errors import AdvattackError


def resolve_device(name: str) -> torch.device:
    """Return the device for `auto`, `cpu`, `cuda` or `cuda:N`.

    Raises:
        AdvattackError: The requested CUDA device does not exist.
    """
    if name == "cpu":
        return torch.device("cpu")
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda:0" if device_count else "cpu")
    index = torch.device(name).index or 0
    if index >= device_count:
        raise AdvattackError(f"device={name}, but torch finds {device_count} CUDA devices. Use device=cpu.")
    return torch.device("cuda", index)


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively. Emulated, it is several times slower than float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        has_bfloat16 = torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else torch.float32


@contextmanager
def limit_torch_threads(count: int) -> Iterator[None]:
    """Set torch's intra-op thread count for the duration of the context."""
    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)


@contextmanager
def use_exact_float32() -> Iterator[None]:
    """Disable TF32, which CUDA convolutions use by default, and select deterministic CUDA kernels.

    An operation that has no deterministic kernel still runs, and torch emits a warning that names it.
    """
    cudnn: Any = torch.backends.cudnn
    overrides: list[tuple[object, str, object]] = [
        (owner, "fp32_precision", "ieee") for owner in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    ]
    overrides += [(cudnn, "benchmark", False), (cudnn, "deterministic", True)]
    with ExitStack() as restore:
        if torch.cuda.is_available() and not torch.are_deterministic_algorithms_enabled():
            # The cuDNN flags do not cover kernels that accumulate atomically, such as index_add.
            restore.callback(torch.set_deterministic_debug_mode, "default")
            torch.set_deterministic_debug_mode("warn")
            overrides.append((torch.utils.deterministic, "fill_uninitialized_memory", False))
        for owner, flag, _ in overrides:
            restore.callback(setattr, owner, flag, getattr(owner, flag))
        # torch.export still reads this older flag, and raises unless it agrees with the current ones.
        restore.callback(setattr, cudnn, "allow_tf32", cudnn.conv.fp32_precision == "tf32")
        cudnn.allow_tf32 = False
        for owner, flag, value in overrides:
            setattr(owner, flag, value)
        yield
