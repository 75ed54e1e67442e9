"""The perturbations that an attack may make: a norm ball, clipped to the pixel range and the mask."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from advattack.pixel.attacks.base import AttackBatch

TOLERANCE = 1e-3  # in levels; covers float32 error in bounds that are integers
FRACTION_BINS = 256
TINY = 1e-20


@dataclass(frozen=True)
class Ball(ABC):
    """All fields, and every `delta`, are float (N, C, H, W) in 8-bit levels."""

    clean: Tensor
    lower: Tensor  # integer bounds on delta; both are 0 outside the mask
    upper: Tensor
    radius: Tensor  # (N, 1, 1, 1)

    @classmethod
    def from_batch(cls, batch: AttackBatch) -> Self:
        """Return the feasible set of each row of `batch`, whose `epsilon` is the radius."""
        radius = batch.epsilon * 255
        return cls(
            clean=(batch.clean * 255).round(),
            lower=((batch.lower - batch.clean) * 255 - TOLERANCE).ceil(),
            upper=((batch.upper - batch.clean) * 255 + TOLERANCE).floor(),
            radius=radius.round() if cls is LinfBall else radius,
        )

    def __getitem__(self, indices: Tensor) -> Self:
        return type(self)(**{name: tensor[indices] for name, tensor in vars(self).items()})

    def get_mask(self) -> Tensor:
        """Return bool (N, C, H, W): the values that may be perturbed."""
        return self.upper > self.lower

    def clamp(self, delta: Tensor) -> Tensor:
        return delta.maximum(self.lower).clamp_max_(self.upper)

    def render(self, delta: Tensor) -> Tensor:
        """Return 8-bit images, as floats in 0..1, for a `delta` that `project` returned."""
        return self.quantize(delta).add_(self.clean).div_(255)

    @abstractmethod
    def project(self, delta: Tensor) -> Tensor:
        """Return a feasible perturbation near `delta`."""

    @abstractmethod
    def quantize(self, delta: Tensor) -> Tensor:
        """Return a feasible perturbation in integer levels near the feasible `delta`."""

    @abstractmethod
    def compute_step(self, delta: Tensor, gradient: Tensor) -> Tensor:
        """Return the steepest ascent step from `delta` whose norm is `radius`."""

    @abstractmethod
    def scale_noise(self, noise: Tensor) -> Tensor:
        """Return a feasible random perturbation, given `noise` that is uniform in -1..1."""


class LinfBall(Ball):
    def project(self, delta: Tensor) -> Tensor:
        return self.clamp(delta)

    def quantize(self, delta: Tensor) -> Tensor:
        return delta.round()

    def compute_step(self, delta: Tensor, gradient: Tensor) -> Tensor:
        return gradient.sign().mul_(self.radius)

    def scale_noise(self, noise: Tensor) -> Tensor:
        return self.clamp(noise * self.radius)


class L2Ball(Ball):
    def project(self, delta: Tensor) -> Tensor:
        # Clamping first spends the whole radius on values that can move.
        delta = self.clamp(delta)
        return delta.mul_((self.radius / compute_norms(delta)).clamp_(max=1))

    def quantize(self, delta: Tensor) -> Tensor:
        """Round magnitudes down, then round up those with the largest fractions while the radius allows.

        Rounding to nearest would leave the ball, or erase a perturbation that is mostly under half a level.
        """
        magnitudes = delta.abs().flatten(1)
        integer_parts = magnitudes.floor()
        bins = ((magnitudes - integer_parts) * FRACTION_BINS).ceil_().long()
        bin_costs = integer_parts.new_zeros((len(delta), FRACTION_BINS + 1), dtype=torch.float64)
        bin_costs.scatter_add_(1, bins, (2 * integer_parts + 1).double())
        unused = self.radius.view(-1, 1).double().square() - integer_parts.square().sum(
            1, True, dtype=torch.float64
        )
        # Bin 0 holds integers, which may be at their bound.
        affordable_count = (bin_costs[:, 1:].flip(1).cumsum(1) <= unused).sum(1, keepdim=True)
        return integer_parts.add_(bins > FRACTION_BINS - affordable_count).view_as(delta).mul_(delta.sign())

    def compute_step(self, delta: Tensor, gradient: Tensor) -> Tensor:
        is_blocked = ((gradient > 0) & (delta >= self.upper)) | ((gradient < 0) & (delta <= self.lower))
        return self.normalize(gradient.masked_fill(is_blocked, 0))

    def scale_noise(self, noise: Tensor) -> Tensor:
        return self.project(self.normalize(noise * self.get_mask()))

    def normalize(self, delta: Tensor) -> Tensor:
        return delta * (self.radius / compute_norms(delta))

    def draw_random_signs(self, noise: Tensor) -> Tensor:
        """Return the control: random signs, and magnitudes as equal as integer levels allow."""
        equal_magnitudes = self.normalize(self.get_mask().float()).floor()
        return self.clamp(noise.sign() * equal_magnitudes + noise)


def compute_norms(values: Tensor, dimensions: tuple[int, ...] = (1, 2, 3)) -> Tensor:
    """Return L2 norms over `dimensions`, which are kept. The result is positive, so it is a safe divisor."""
    return torch.linalg.vector_norm(values, dim=dimensions, keepdim=True).clamp_(min=TINY)
