"""Functions from (N, classes) logits and (N,) class indices to (N,) values."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def select_logits(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each row's logit of its class."""
    return logits.gather(1, classes[:, None])[:, 0]


def compute_log_odds(logits: Tensor, classes: Tensor) -> Tensor:
    """Return the log odds of each row's class.

    Cross-entropy is softplus(-log odds), so their gradients have opposite signs. Unlike that of cross-entropy,
    this gradient does not underflow in float32 for a confident model.
    """
    return select_logits(logits, classes) - _mask_classes(logits, classes).logsumexp(1)


def compute_margins(logits: Tensor, classes: Tensor) -> Tensor:
    """Return each row's logit of its class minus its highest other logit."""
    return select_logits(logits, classes) - _mask_classes(logits, classes).max(1).values


def _mask_classes(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(1, classes[:, None], -math.inf)
