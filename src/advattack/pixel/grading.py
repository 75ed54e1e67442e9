"""Decides an attack's success: on the 8-bit image, with the unmodified victim, beside a noise control."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advattack.models.classifier import Classifier
from advattack.pixel.attacks.base import AttackBatch, AttackResult, Norm, quantize_pixels
from advattack.pixel.optimizers.balls import L2Ball


@dataclass(frozen=True)
class Grader:
    victim: Classifier
    batch_size: int
    norm: Norm = "linf"

    @torch.no_grad()
    def compute_probabilities(self, images: Tensor) -> Tensor:
        """Return the (N, classes) probabilities of (N, C, H, W) `images` in [0, 1]."""
        return torch.cat([self.victim(batch).softmax(1) for batch in images.split(self.batch_size)])

    def grade(
        self, batch: AttackBatch, result: AttackResult, clean_probabilities: Tensor
    ) -> dict[str, Tensor]:
        """Clip `result` to the bounds of `batch`, quantize it, and return its columns, each of length N."""
        attacked = quantize_pixels(result.images.clamp(batch.lower, batch.upper))
        unrounded = result.unrounded.clamp(batch.lower, batch.upper)
        noisy = quantize_pixels(torch.where(batch.noise > 0, batch.upper, batch.lower))  # random signs
        if self.norm == "l2":
            ball = L2Ball.from_batch(batch)
            attacked = unrounded = ball.render(ball.project((attacked * 255).round() - ball.clean))
            noisy = ball.render(ball.draw_random_signs(batch.noise))
        delta = ((attacked - batch.clean) * 255).round()
        flat_delta = delta.flatten(1).double()
        probabilities = self._update_probabilities(attacked, batch.clean, clean_probabilities)
        return {
            "pixels": (attacked * 255).round().to(torch.uint8),
            "probabilities_after": probabilities,
            "predicted": probabilities.argmax(1),
            "predicted_unrounded": self._update_probabilities(unrounded, attacked, probabilities).argmax(1),
            "predicted_noise": self._update_probabilities(noisy, batch.clean, clean_probabilities).argmax(1),
            "linf": flat_delta.abs().amax(1) / 255,
            "l2": flat_delta.norm(dim=1) / 255,
            "l2_unrounded": (unrounded - batch.clean).flatten(1).double().norm(dim=1),
            "l0": delta.any(1).sum((1, 2)),
            "steps": result.steps,
            "queries": result.queries,
            "method": result.methods,
        }

    def _update_probabilities(
        self, images: Tensor, reference: Tensor, reference_probabilities: Tensor
    ) -> Tensor:
        """Return the probabilities of `images`, running the victim only on those that differ from `reference`."""
        indices = ((images - reference).abs().flatten(1).amax(1) > 1e-6).nonzero()[:, 0]
        if not len(indices):
            return reference_probabilities
        return reference_probabilities.index_copy(0, indices, self.compute_probabilities(images[indices]))
