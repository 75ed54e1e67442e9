"""Runs a model at a fixed batch size, so that a row's output depends on that row alone.

Outputs vary in their last bits with the batch size, and one flipped comparison makes a search diverge.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

Model = Callable[..., Tensor]
SMALL_IMAGE = 1024  # values per image, up to which the call overhead exceeds the inference time


def fix_batch_size(model: Model, size: int, pad: bool = True) -> Model:
    """Return `model` as a function of any positive number of rows.

    Args:
        model: Maps tensors with `size` rows to a tensor, or a nested structure of tensors, with as many.
        size: The batch size of every call of `model`.
        pad: Whether to fill the last batch with copies of its last row. Otherwise it may be smaller.
    """

    def run_batches(*inputs: Tensor) -> Tensor:
        row_count = len(inputs[0])
        if row_count == size:
            return model(*inputs)
        batches = zip(*(tensor.split(size) for tensor in inputs), strict=True)
        outputs = [model(*(_pad_rows(x, size) if pad else x for x in batch)) for batch in batches]
        return tree_map(lambda *tensors: torch.cat(tensors)[:row_count], *outputs)

    return run_batches


def pad_batches(model: Model, size: int) -> Model:
    """Like `fix_batch_size`, for a `model` that splits any multiple of `size` rows into batches itself."""
    return lambda *inputs: model(*(_pad_rows(x, size) for x in inputs))[: len(inputs[0])]


def _pad_rows(rows: Tensor, size: int) -> Tensor:
    padding_count = -len(rows) % size
    return torch.cat([rows, rows[-1:].expand(padding_count, *rows.shape[1:])]) if padding_count else rows
