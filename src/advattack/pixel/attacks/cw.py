"""The Carlini-Wagner L2 attack (equations 2 and 3), with the norm squared as its authors have it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from advattack.pixel.attacks.base import (
    MARGIN_TOLERANCE,
    AttackBatch,
    AttackResult,
    IterativeAttack,
    Steps,
    Sweep,
)
from advattack.settings import Positive, settings

if TYPE_CHECKING:
    from torch import Tensor

    from advattack.pixel.surrogate import Surrogate

BETA1, BETA2 = 0.9, 0.999
MIN_IMPROVEMENT = 1e-3  # the fraction by which the loss must fall to reset `patience`
# Most of a minimal perturbation is under half an 8-bit level, so it is scaled up until it survives rounding.
SCALE_FACTORS = [1.03**power for power in range(24)] + [2 * 1.2**power for power in range(1, 30)]


@settings
class CarliniWagner(IterativeAttack):
    """The perturbation of minimum L2 norm within an L-infinity bound. epsilon=255 lifts that bound."""

    kind = "cw"

    sweep: Sweep = ()
    steps: Steps = 200  # for each value of c
    patience: Steps | None = 20
    searches: Annotated[int, Field(ge=1, le=30)] = 6  # binary search steps over c
    constant: Annotated[float, Field(gt=0, le=1e6)] = 0.1  # the initial c
    learning_rate: Positive = 0.01

    def compute_loss(self, logits: Tensor, label: Tensor, target: Tensor) -> Tensor:
        """Equation 3."""
        return (-self.compute_margin(logits, label, target)).clamp(
            min=-self.confidence - 2 * MARGIN_TOLERANCE
        )

    def perturb(self, model: Surrogate, batch: AttackBatch) -> AttackResult:
        import torch

        best = AttackResult.from_gradient_steps(
            batch.clean, batch.clean.clone(), torch.zeros_like(batch.target)
        )
        best_distance = torch.full_like(batch.target, torch.inf, dtype=torch.float32)
        c = torch.full_like(best_distance, self.constant)
        c_lower, c_upper = torch.zeros_like(c), torch.full_like(c, torch.inf)
        for _ in range(self.searches):
            has_succeeded = self._run_adam(model, batch, c, best, best_distance)
            c_lower, c_upper = torch.where(has_succeeded, c_lower, c), torch.where(has_succeeded, c, c_upper)
            c = torch.where(c_upper.isinf(), c * 10, (c_lower + c_upper) / 2)
        return AttackResult.from_gradient_steps(
            self._scale_perturbations(model, batch, best.unrounded), best.unrounded, best.steps
        )

    def _run_adam(
        self, model: Surrogate, batch: AttackBatch, c: Tensor, best: AttackResult, best_distance: Tensor
    ) -> Tensor:
        """Minimize equation 2, update `best` and its squared `best_distance`, and return which rows succeeded."""
        import torch

        indices = torch.arange(len(batch), device=c.device)
        has_succeeded = torch.zeros_like(c, dtype=torch.bool)
        min_loss, stalled_steps = torch.full_like(c, torch.inf), torch.zeros_like(indices)
        # x = center + radius * tanh(w) cannot leave the bounds.
        center, radius = (batch.upper + batch.lower) / 2, (batch.upper - batch.lower) / 2
        w = ((batch.clean - center) / radius.clamp(min=1e-9) * 0.999999).clamp(-0.999999, 0.999999).atanh()
        mean, variance = torch.zeros_like(w), torch.zeros_like(w)
        for step in range(1, self.steps + 1):
            tanh = w.tanh()
            x = center.addcmul(radius, tanh)
            logits, gradient = model.compute_gradient(x, self.compute_loss, batch.label, batch.target)
            delta = x - batch.clean
            distance = delta.square().sum((1, 2, 3))

            is_successful = self.is_successful(logits, batch.label, batch.target)
            has_succeeded[indices] |= is_successful
            closer = (is_successful & (distance < best_distance[indices])).nonzero()[:, 0]
            best.unrounded[indices[closer]], best_distance[indices[closer]] = x[closer], distance[closer]
            best.steps[indices] += 1

            gradient.mul_(c.view(-1, 1, 1, 1)).add_(delta, alpha=2).mul_(radius).mul_(1 - tanh.square_())
            mean.lerp_(gradient, 1 - BETA1)
            variance.lerp_(gradient.square_(), 1 - BETA2)
            denominator = (variance / (1 - BETA2**step)).sqrt_().add_(1e-8)
            w.addcdiv_(mean, denominator, value=-self.learning_rate / (1 - BETA1**step))

            loss = distance + c * (self.compute_loss(logits, batch.label, batch.target) + self.confidence)
            is_stalled = self.detect_plateau(loss, min_loss, stalled_steps, MIN_IMPROVEMENT * loss)
            active = (~is_stalled).nonzero()[:, 0]
            if not len(active):
                break
            if len(active) < len(indices):
                batch = batch[active]
                state = (indices, c, min_loss, stalled_steps, w, mean, variance, center, radius)
                indices, c, min_loss, stalled_steps, w, mean, variance, center, radius = (
                    tensor[active] for tensor in state
                )
        return has_succeeded

    def _scale_perturbations(self, model: Surrogate, batch: AttackBatch, minimal: Tensor) -> Tensor:
        """Scale each perturbation by the first of SCALE_FACTORS with which it succeeds after rounding."""
        images, delta = minimal.clone(), minimal - batch.clean
        indices = delta.flatten(1).any(1).nonzero()[:, 0]
        for factor in SCALE_FACTORS:
            if not len(indices):
                break
            pending = batch[indices]
            x = (pending.clean + factor * delta[indices]).clamp(pending.lower, pending.upper)
            is_successful = self.verify_quantized(model, x, pending.label, pending.target)
            images[indices[is_successful]] = x[is_successful]
            indices = indices[~is_successful]
        return images
