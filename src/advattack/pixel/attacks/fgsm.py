"""The fast gradient sign method: one step of size epsilon (equation 4)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from advattack.pixel.attacks.base import AttackBatch, AttackResult, GradientAttack
from advattack.settings import settings

if TYPE_CHECKING:
    from advattack.pixel.surrogate import Surrogate


@settings
class Fgsm(GradientAttack):
    kind = "fgsm"

    def perturb(self, model: Surrogate, batch: AttackBatch) -> AttackResult:
        import torch

        # The rows of an image share its gradient.
        _, inverse, counts = batch.image.unique_consecutive(return_inverse=True, return_counts=True)
        indices = counts.cumsum(0) - 1
        _, gradient = model.compute_gradient(
            batch.clean[indices], self.compute_loss, batch.label[indices], batch.target[indices]
        )
        images = (batch.clean - batch.epsilon * gradient.sign()[inverse]).clamp(batch.lower, batch.upper)
        return AttackResult.from_gradient_steps(images, images, torch.ones_like(batch.target))
