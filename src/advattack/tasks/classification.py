"""`task=classification`: the top class must be an acceptable label."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from advattack.settings import settings
from advattack.tasks.base import Targets, Task

if TYPE_CHECKING:
    from torch import Tensor

CERTAIN_MARGIN = -math.log(1e-30)  # replaces an infinite margin, which a probability of zero gives
MIN_FAILURE_MARGIN = 1e-12  # the distance from zero of a tie that `argmax` decides for a wrong class


@settings
class Classification(Task):
    kind = "classification"
    normalizes_logits = True

    def compute_margins(self, outputs: Tensor, targets: Targets) -> Tensor:
        """Return the best harmless logit minus the best adversarial one. Its sign follows `argmax`."""
        is_adversarial = ~targets.accepted
        if targets.target_class is not None:
            is_adversarial[:, : targets.target_class] = False
            is_adversarial[:, targets.target_class + 1 :] = False
        best_adversarial, best_class = outputs.masked_fill(~is_adversarial, -math.inf).max(1)
        margins = outputs.masked_fill(is_adversarial, -math.inf).amax(1) - best_adversarial
        is_failure = is_adversarial.gather(1, outputs.argmax(1, keepdim=True))[:, 0]
        margins = margins.clamp(max=-MIN_FAILURE_MARGIN).where(is_failure, margins)
        if targets.min_confidence:
            log_odds = best_adversarial - outputs.scatter(1, best_class[:, None], -math.inf).logsumexp(1)
            required_log_odds = math.log(targets.min_confidence / (1 - targets.min_confidence))
            margins = margins.maximum(required_log_odds - log_odds - MIN_FAILURE_MARGIN)
        return margins.nan_to_num(posinf=CERTAIN_MARGIN, neginf=-CERTAIN_MARGIN)

    def is_correct(self, outputs: Tensor, targets: Targets) -> Tensor:
        return targets.accepted.gather(1, outputs.argmax(1, keepdim=True))[:, 0]
