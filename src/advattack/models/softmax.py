"""Recovers the inputs of a model's last softmax or sigmoid, past which a confident model's gradient is zero."""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from advattack.errors import AdvattackError

_SATURATING_FUNCTIONS = {"softmax", "log_softmax", "sigmoid", "special_softmax", "special_expit", "_softmax"}
_TOLERANCE = 4e-3  # bfloat16's


class SoftmaxInputs(TorchFunctionMode):
    """Records the input of each softmax or sigmoid that is called in its context."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []
        self.last_function = ""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[Tensor] = (),
        kwargs: Mapping[str, Tensor] | None = None,
    ) -> object:
        if (name := getattr(func, "__name__", "").partition(".")[0]) in _SATURATING_FUNCTIONS:
            self.inputs.append(args[0] if args else (kwargs or {})["input"])
            self.last_function = name
        return func(*args, **(kwargs or {}))

    def recover_from_probabilities(self, probabilities: Tensor, name: str) -> Tensor:
        """Return logits for (N, classes) `probabilities`: a recorded input, an ensemble's mean, or else their log.

        Raises:
            AdvattackError: No input matches, and the probabilities of the model `name` have underflowed.
        """
        row_count, classes = probabilities.shape
        widths = {classes, 1} if classes == 2 else {classes}
        flat = [x.reshape(row_count, -1).float() for x in self.inputs if x.numel() / row_count in widths]
        members = [x if x.shape[1] > 1 else torch.cat([torch.zeros_like(x), x], 1) for x in flat]
        for logits in reversed(members):
            if _matches_softmax(logits, probabilities):
                return logits
        if members:
            mean = torch.stack(members).log_softmax(2).logsumexp(0) - math.log(len(members))
            if _matches_softmax(mean, probabilities):
                return mean
        if (probabilities.topk(2).values[:, 1] < 1e-30).any():
            raise AdvattackError(
                f"The {name} is so confident that its probabilities have no gradient, and it would only seem robust. "
                "Let it return logits, or end it with torch's own softmax."
            )
        return (probabilities + 1e-30).log()

    def recover_from_scores(self, scores: Tensor) -> Tensor | None:
        """Return the last input if `scores` are the log of its softmax, or its sigmoid, else None.

        `log_softmax` does not saturate, so it needs no recovery.
        """
        if self.last_function in ("", "log_softmax") or self.inputs[-1].numel() != scores.numel():
            return None
        logits = self.inputs[-1].reshape(scores.shape).float()
        is_match = _matches_softmax(logits, scores.exp()) or torch.allclose(
            logits.sigmoid(), scores, atol=_TOLERANCE
        )
        return logits if is_match else None


def _matches_softmax(logits: Tensor, probabilities: Tensor) -> bool:
    return torch.allclose(logits.softmax(1), probabilities, atol=_TOLERANCE)
