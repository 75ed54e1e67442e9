"""`repair` for pixel runs: adversarial training with PGD."""

import torch
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.models.logits import compute_log_odds
from advattack.pixel.config import PixelConfig
from advattack.pixel.optimizers.balls import L2Ball
from advattack.repair.mix import LogitsFunction
from advattack.repair.trainer import ROUNDS_MESSAGE, ImageTrainer

PGD_STEPS = 3  # with one step, a model learns gradient masking instead of robustness


class PixelTrainer(ImageTrainer[PixelConfig]):
    """Attacks the whole image at the run's epsilon, which covers whatever a mask would allow."""

    def train_repaired(self) -> float:
        if self.options.rounds:
            raise AdvattackError(ROUNDS_MESSAGE)
        return self.run_phase(self.attack_batch, self.budget, "repair")

    def attack_batch(
        self, model: LogitsFunction, windows: Tensor, labels: Tensor, progress: float
    ) -> tuple[Tensor, Tensor]:
        attack, views = self.run.experiment.search, self.images.crop_views(windows)
        if attack.get_norm() == "l2":
            return run_l2_pgd(model, views, labels, attack.epsilon, PGD_STEPS), labels
        return run_pgd(model, views, labels, attack.epsilon / 255, PGD_STEPS), labels


def run_pgd(model: LogitsFunction, images: Tensor, labels: Tensor, epsilon: float, steps: int) -> Tensor:
    """Return `images`, (N, C, H, W) in 0..1, after L-infinity PGD from a random start."""
    lower, upper = (images - epsilon).clamp(min=0), (images + epsilon).clamp(max=1)
    perturbed = lower.lerp(upper, torch.rand_like(images))
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(
            compute_log_odds(model(perturbed.requires_grad_()), labels).sum(), perturbed
        )
        perturbed = (perturbed.detach() - 2 * epsilon / steps * gradient.sign()).clamp(lower, upper)
    return perturbed


def run_l2_pgd(model: LogitsFunction, images: Tensor, labels: Tensor, epsilon: float, steps: int) -> Tensor:
    """Return `images`, (N, C, H, W) in 0..1, after PGD within the L2 distance `epsilon`."""
    pixels = images * 255
    ball = L2Ball(pixels, -pixels, 255 - pixels, torch.full_like(images[:, :1, :1, :1], epsilon * 255))
    delta = torch.zeros_like(images)
    for _ in range(steps):
        perturbed = (images + delta / 255).requires_grad_()
        (gradient,) = torch.autograd.grad(compute_log_odds(model(perturbed), labels).sum(), perturbed)
        delta = ball.project(delta + 2 / steps * ball.compute_step(delta, -gradient))
    return images + delta / 255
