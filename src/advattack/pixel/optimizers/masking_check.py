"""Attacks the survivors of a gradient attack with Square, while it lowers their margins about as far."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from advattack.pixel.attacks.base import AttackBatch, AttackResult, PixelAttack, quantize_pixels
from advattack.pixel.optimizers.square import run_square
from advattack.pixel.optimizers.state import SearchState
from advattack.pixel.surrogate import Surrogate


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """How far Square must have lowered a row's margin after `query_count` queries, to continue."""

    query_count: int  # a power of two
    gradient_fraction: float  # of the gradient attack's drop
    clean_fraction: float  # of the clean margin; waived where Square is far stronger than the gradient attack

    def compute_min_drops(self, gradient_drops: Tensor, clean_margins: Tensor) -> Tensor:
        near_failure = (self.clean_fraction * clean_margins).minimum(MASKED_RATIO * gradient_drops)
        return near_failure.maximum(self.gradient_fraction * gradient_drops)


MASKED_RATIO = 2.0
SHORT_CHECK = (
    Checkpoint(4, 0.2, 0.15),
    Checkpoint(8, 0.5, 0.35),
    Checkpoint(16, 0.6, 0.55),
    Checkpoint(32, 0.8, 0.7),
    Checkpoint(64, 0.9, 0.85),
    Checkpoint(128, 1.0, 0.9),
)
THOROUGH_CHECK = (
    Checkpoint(128, 0.3, 0.35),
    Checkpoint(256, 0.5, 0.5),
    Checkpoint(512, 0.7, 0.65),
    Checkpoint(1024, 0.85, 0.78),
    Checkpoint(2048, 0.95, 0.88),
    Checkpoint(4096, 1.0, 0.97),
)


def check_survivors(
    attack: PixelAttack,
    model: Surrogate,
    batch: AttackBatch,
    result: AttackResult,
    query_budget: int,
    checkpoints: Sequence[Checkpoint] = SHORT_CHECK,
    prune: bool = True,
) -> AttackResult:
    """Return `result`, with Square's image for each row that only Square breaks.

    Where gradients are sound, random search falls far behind them and stops within a few queries. Where they are
    masked, it does not, and gets up to `query_budget` queries. `checkpoints` sets those stops, and
    `prune=False` disables them.
    """
    logits = model.compute_logits(quantize_pixels(result.images))
    margins = -attack.compute_margin(logits, batch.label, batch.target)
    if not len(survivors := (margins >= 0).nonzero()[:, 0]):
        return result
    batch = batch[survivors]
    state = SearchState(attack, model, batch, model.compute_logits(batch.clean))
    gradient_drops = state.clean_margins - margins[survivors]
    is_unperturbed = (result.images[survivors] == batch.clean).flatten(1).all(1)
    if len(indices := is_unperturbed.nonzero()[:, 0]):
        gradient_drops[indices] = state.clean_margins[indices] - _measure_one_step(state, indices)
    min_drops = {
        point.query_count: point.compute_min_drops(gradient_drops, state.clean_margins)
        for point in checkpoints
    }
    run_square(state, query_budget, prune, min_drops if prune else None)
    is_broken = state.margins < 0
    checked = result.replace_rows(survivors[is_broken], state.to_result()[is_broken])
    query_counts = result.queries.index_copy(0, survivors, state.query_counts)
    return dataclasses.replace(checked, steps=result.steps, queries=query_counts)


def _measure_one_step(state: SearchState, indices: Tensor) -> Tensor:
    """Return the margins after one full gradient step: `cw` returns the clean image where it fails."""
    batch, ball = state.batch[indices], state.ball[indices]
    _, gradient = state.model.compute_gradient(
        batch.clean, state.attack.compute_loss, batch.label, batch.target
    )
    delta = ball.project(ball.compute_step(torch.zeros_like(gradient), -gradient))
    return state.compute_margins(state.model.compute_logits(ball.render(delta)), batch.label, batch.target)
