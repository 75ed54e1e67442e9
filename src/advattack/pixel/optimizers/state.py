"""The best image so far for each row of a batch, shared by the optimizers that attack it in turn."""

import zlib

import numpy as np
import torch
from torch import Tensor

from advattack.pixel.attacks.base import MARGIN_TOLERANCE, METHODS, AttackBatch, AttackResult, PixelAttack
from advattack.pixel.optimizers.balls import Ball, L2Ball, LinfBall
from advattack.pixel.surrogate import Surrogate


class SearchState:
    """A margin is in logits, and negative once the attack has succeeded."""

    def __init__(
        self, attack: PixelAttack, model: Surrogate, batch: AttackBatch, clean_logits: Tensor
    ) -> None:
        self.attack, self.model, self.batch = attack, model, batch
        self.ball: Ball = (L2Ball if attack.get_norm() == "l2" else LinfBall).from_batch(batch)
        self.clean_logits = clean_logits
        self.clean_margins = self.compute_margins(clean_logits, batch.label, batch.target)
        self.margins, self.images = self.clean_margins.clone(), batch.clean.clone()
        self.methods, self.step_counts, self.query_counts = (torch.zeros_like(batch.target) for _ in range(3))
        # A row's noise is a function of the seed and the image, so its generator is too.
        self.generators = [
            np.random.default_rng(zlib.crc32(row.tobytes())) for row in batch.noise.cpu().numpy()
        ]

    def compute_margins(self, logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
        return -self.attack.compute_margin(logits, labels, targets)

    def find_survivors(self) -> Tensor:
        """Return a boolean (N,) mask of the rows that are not adversarial yet."""
        return ~is_adversarial(self.margins)

    def record(self, indices: Tensor, images: Tensor, margins: Tensor, method: str) -> None:
        """Keep those of `images` that improve on the best of their rows. `indices` has no duplicates."""
        if len(better := (margins < self.margins[indices]).nonzero()[:, 0]):
            improved = indices[better]
            self.images[improved], self.margins[improved] = images[better], margins[better]
            self.methods[improved] = METHODS.index(method)

    def draw_uniform(self, indices: Tensor, *shape: int) -> Tensor:
        """Return (len(indices), *shape) values in [0, 1), each row from its own generator."""
        draws = [self.generators[index].random(shape, np.float32) for index in indices.tolist()]
        return torch.from_numpy(np.stack(draws)).to(indices.device)

    def to_result(self) -> AttackResult:
        return AttackResult(self.images, self.images, self.step_counts, self.query_counts, self.methods)


def is_adversarial(margins: Tensor) -> Tensor:
    return margins < -MARGIN_TOLERANCE
