"""`search=auto`: APGD with two losses, then Square, with no step size to tune."""

from __future__ import annotations

from typing import TYPE_CHECKING

from advattack.pixel.attacks.base import AttackBatch, AttackResult, PixelAttack
from advattack.pixel.attacks.normed import NormedAttack
from advattack.pixel.attacks.square import Square
from advattack.settings import get_setting_names, settings

if TYPE_CHECKING:
    from advattack.pixel.surrogate import Surrogate


@settings
class Auto(NormedAttack):
    """The attack for a robust accuracy. On a model without gradients it is `Square`."""

    kind = "auto"

    def to_gradient_free(self) -> PixelAttack:
        return Square(**{name: getattr(self, name) for name in get_setting_names(Auto)})

    def perturb(self, model: Surrogate, batch: AttackBatch) -> AttackResult:
        from advattack.pixel.optimizers.ensemble import run_ensemble
        from advattack.pixel.optimizers.masking_check import THOROUGH_CHECK, check_survivors

        result = run_ensemble(self, model, batch)
        return check_survivors(self, model, batch, result, self.queries, THOROUGH_CHECK, self.prune)
