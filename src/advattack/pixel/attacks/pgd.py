"""Projected gradient descent, and the paper's targeted attack inside a Grad-CAM mask (section 3.3)."""

from __future__ import annotations

from typing import TYPE_CHECKING

from advattack.models.logits import select_logits
from advattack.pixel.attacks.base import (
    AttackBatch,
    AttackResult,
    Fraction,
    IterativeAttack,
    Mask,
    Steps,
    merge_labels,
)
from advattack.settings import settings

if TYPE_CHECKING:
    from torch import Tensor

    from advattack.pixel.surrogate import Surrogate

MIN_IMPROVEMENT = 0.05  # the logits by which the loss must fall to reset `patience`


@settings
class Pgd(IterativeAttack):
    """L-infinity PGD with a fixed step size (Madry et al.)."""

    kind = "pgd"

    steps: Steps = 40
    step_size: Fraction = 0.25  # of epsilon; raised to 1 / steps, so that the steps can reach the bound
    random_start: bool = True
    early_stop: bool = True  # stop a row once it succeeds, also when rounded to 8 bits

    def perturb(self, model: Surrogate, batch: AttackBatch) -> AttackResult:
        import torch

        images, step_counts = torch.empty_like(batch.clean), torch.full_like(batch.target, self.steps)
        indices = torch.arange(len(batch), device=step_counts.device)
        min_loss, stalled_steps = (
            torch.full_like(indices, torch.inf, dtype=torch.float32),
            torch.zeros_like(indices),
        )
        step_size = max(self.step_size, 1 / self.steps)

        x = (batch.clean + self.random_start * batch.epsilon * batch.noise).clamp(batch.lower, batch.upper)
        for step in range(self.steps):
            logits, gradient = model.compute_gradient(x, self.compute_loss, batch.label, batch.target)
            is_done = self._find_successes(model, x, logits, batch)
            if self.patience:
                loss = self.compute_loss(logits, batch.label, batch.target)
                is_done |= self.detect_plateau(loss, min_loss, stalled_steps, MIN_IMPROVEMENT)
            if len(finished := is_done.nonzero()[:, 0]):
                images[indices[finished]], step_counts[indices[finished]] = x[finished], step
                active = (~is_done).nonzero()[:, 0]
                batch, x, gradient = batch[active], x[active], gradient[active]
                indices, min_loss, stalled_steps = indices[active], min_loss[active], stalled_steps[active]
                if not len(active):
                    break
            x.addcmul_(gradient.sign_(), batch.epsilon, value=-step_size).clamp_(batch.lower, batch.upper)
        images[indices] = x
        return AttackResult.from_gradient_steps(images, images, step_counts)

    def _find_successes(self, model: Surrogate, x: Tensor, logits: Tensor, batch: AttackBatch) -> Tensor:
        """Return a boolean (N,) mask of the rows that `early_stop` ends."""
        is_done = self.is_successful(logits, batch.label, batch.target) & self.early_stop
        if len(indices := is_done.nonzero()[:, 0]):
            is_done[indices] = self.verify_quantized(
                model, x[indices], batch.label[indices], batch.target[indices]
            )
        return is_done


@settings
class FgsmGradcam(Pgd):
    """Iterated targeted FGSM inside the Grad-CAM mask."""

    kind = "fgsm_gradcam"

    targeted: bool = True
    mask: Mask = "gradcam"
    steps: Steps = 500
    step_size: Fraction = 0.1
    random_start: bool = False
    patience: Steps | None = 20

    def compute_loss(self, logits: Tensor, label: Tensor, target: Tensor) -> Tensor:
        """Cross-entropy to the target minus cross-entropy to the label, in which the softmax cancels."""
        if not self.targeted:
            return super().compute_loss(logits, label, target)
        return select_logits(*merge_labels(logits, label)) - select_logits(logits, target)
