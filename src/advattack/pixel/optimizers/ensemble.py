"""Schedules APGD by successive halving: short runs towards every class, long ones where those nearly succeeded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from advattack.pixel.attacks.base import AttackBatch, AttackResult, PixelAttack
from advattack.pixel.optimizers.apgd import compute_logit_gaps, run_apgd
from advattack.pixel.optimizers.state import SearchState
from advattack.pixel.surrogate import Surrogate

MAX_DLR_TARGETS = 9


@dataclass(frozen=True)
class Stage:
    step_count: int
    # The fraction of the clean logit gap that earlier runs of the same loss must have removed.
    min_progress: float
    restart: bool = True


STAGES = (
    Stage(5, 0.0, restart=False),
    Stage(20, 0.4),
    Stage(100, 0.75),
    *[Stage(100, 0.9)] * 2,
)


def run_ensemble(attack: PixelAttack, model: Surrogate, batch: AttackBatch) -> AttackResult:
    """Run APGD on the cross-entropy, and on the DLR loss towards each of the likeliest wrong classes."""
    # From the gradient path, whose logits lie before any final softmax or sigmoid.
    clean_logits, _ = model.compute_gradient(batch.clean, attack.compute_loss, batch.label, batch.target)
    state = SearchState(attack, model, batch, clean_logits)
    dlr_targets = _rank_dlr_targets(state)
    target_gaps = [
        compute_logit_gaps(clean_logits, batch.label, dlr_target, attack.targeted)
        for dlr_target in dlr_targets
    ]
    clean_gaps = torch.stack([state.clean_margins, *target_gaps])
    min_gaps = clean_gaps.clone()
    for stage in STAGES:
        for dlr_target, clean, min_gap in zip([None, *dlr_targets], clean_gaps, min_gaps, strict=True):
            is_close = min_gap <= (1 - stage.min_progress) * clean
            if len(indices := (is_close & state.find_survivors()).nonzero()[:, 0]):
                classes = None if dlr_target is None else dlr_target[indices]
                min_gap.copy_(
                    min_gap.fmin(run_apgd(state, indices, classes, stage.step_count, stage.restart))
                )
    return state.to_result()


def _rank_dlr_targets(state: SearchState) -> list[Tensor]:
    """Return (N,) class indices for each rank: the target, or the wrong classes by descending clean logit."""
    if state.attack.targeted:
        return [state.batch.target]
    logits = state.clean_logits.scatter(1, state.batch.label.view(len(state.batch), -1), -torch.inf)
    values, classes = logits.topk(min(MAX_DLR_TARGETS, logits.shape[1] - 1))
    # An image with several acceptable labels may have fewer wrong classes than ranks.
    return list(classes.where(values > -torch.inf, classes[:, :1]).T)
