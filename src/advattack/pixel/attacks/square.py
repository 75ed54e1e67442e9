"""`search=square`: random search that needs only the model's scores."""

from __future__ import annotations

from typing import TYPE_CHECKING

from advattack.pixel.attacks.base import AttackBatch, AttackResult, Mask
from advattack.pixel.attacks.normed import NormedAttack
from advattack.settings import settings

if TYPE_CHECKING:
    from advattack.pixel.surrogate import Surrogate


@settings
class Square(NormedAttack):
    kind = "square"

    def get_masks(self) -> list[Mask]:
        """Return the attack's mask and its controls, of which none may need gradients unless the mask does."""
        if self.mask == "random" and self.area is not None:
            return [mask for mask in super().get_masks() if mask != "gradient"]
        return super().get_masks()

    def perturb(self, model: Surrogate, batch: AttackBatch) -> AttackResult:
        from advattack.pixel.optimizers.square import run_square
        from advattack.pixel.optimizers.state import SearchState

        state = SearchState(self, model, batch, model.compute_logits(batch.clean))
        run_square(state, self.queries, self.prune)
        return state.to_result()
