"""Auto-PGD and the targeted DLR loss (Croce and Hein, ICML 2020: algorithm 1 and section 4)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from advattack.models.logits import compute_margins, select_logits
from advattack.pixel.optimizers.state import SearchState, is_adversarial

ALPHA = 0.75  # weight of the new step against the previous one
RHO = 0.75  # the step size is halved unless this fraction of the steps lowered the loss
INITIAL_STEP_SIZE = 2.0  # in units of epsilon


@dataclass
class Iterates:
    """The optimizer's state for the rows that are still running."""

    indices: Tensor
    labels: Tensor
    dlr_targets: Tensor
    targets: Tensor
    delta: Tensor
    previous_delta: Tensor
    best_delta: Tensor
    best_gradient: Tensor
    previous_loss: Tensor
    best_loss: Tensor
    step_size: Tensor
    improvement_count: Tensor  # since the last checkpoint
    checkpoint_loss: Tensor  # `best_loss` at the last checkpoint; infinite if the step size was halved there

    def __getitem__(self, selection: Tensor) -> Self:
        return type(self)(**{name: tensor[selection] for name, tensor in vars(self).items()})

    def track_loss(self, loss: Tensor, gradient: Tensor) -> None:
        self.improvement_count += loss < self.previous_loss
        self.previous_loss = loss
        best = (loss < self.best_loss).nonzero()[:, 0]
        self.best_loss[best] = loss[best]
        self.best_delta[best], self.best_gradient[best] = self.delta[best], gradient[best]

    def halve_stalled_steps(self, interval: int, gradient: Tensor) -> None:
        """Apply a checkpoint: stalled rows return to their best point, whose gradient overwrites `gradient`."""
        is_stalled = (self.improvement_count < RHO * interval) | (self.best_loss >= self.checkpoint_loss)
        stalled = is_stalled.nonzero()[:, 0]
        self.step_size[stalled] /= 2
        self.delta[stalled], gradient[stalled] = self.best_delta[stalled], self.best_gradient[stalled]
        self.checkpoint_loss = self.best_loss.masked_fill(is_stalled, torch.inf)
        self.improvement_count.zero_()


def run_apgd(
    state: SearchState, indices: Tensor, dlr_targets: Tensor | None, step_count: int, restart: bool
) -> Tensor:
    """Attack the rows of `state` at `indices`, each until it is broken, and record the best images there.

    Args:
        dlr_targets: (len(indices),) the class that the DLR loss promotes. None selects the cross-entropy.
        step_count: Gradient steps for each row.
        restart: Start at a random point instead of the clean image.

    Returns:
        (rows of `state`,) each row's lowest logit gap to its DLR target, or its lowest margin if there
        is none. It is infinite for rows outside `indices`.
    """
    attack, ball = state.attack, state.ball[indices]
    loss_function = attack.compute_loss if dlr_targets is None else DlrLoss(attack.targeted)
    delta = torch.zeros_like(ball.clean)
    if restart:
        delta = ball.scale_noise(state.draw_uniform(indices, *delta.shape[1:]) * 2 - 1)
    iterates = _create_iterates(state, indices, dlr_targets, delta)
    min_gaps, intervals = torch.full_like(state.margins, torch.inf), compute_checkpoints(step_count)
    for step in range(step_count + 1):
        images = ball.render(iterates.delta)
        logits, gradient = state.model.compute_gradient(
            images, loss_function, iterates.labels, iterates.dlr_targets
        )
        margins = state.compute_margins(logits, iterates.labels, iterates.targets)
        state.record(iterates.indices, images, margins, "apgd-ce" if dlr_targets is None else "apgd-dlr")
        state.step_counts[iterates.indices] += 1
        gaps = (
            margins
            if dlr_targets is None
            else compute_logit_gaps(logits, iterates.labels, iterates.dlr_targets, attack.targeted)
        )
        min_gaps[iterates.indices] = gaps.fmin(min_gaps[iterates.indices])
        iterates.track_loss(loss_function(logits, iterates.labels, iterates.dlr_targets), gradient)

        running = (~is_adversarial(margins)).nonzero()[:, 0]
        if step == step_count or not len(running):
            break
        if len(running) < len(margins):
            iterates, ball, gradient = iterates[running], ball[running], gradient[running]
        if step in intervals:
            iterates.halve_stalled_steps(intervals[step], gradient)
        moved = ball.project(
            iterates.delta.addcmul(ball.compute_step(iterates.delta, -gradient), iterates.step_size)
        )
        if step:
            inertial = 2 * iterates.delta - iterates.previous_delta
            moved = ball.project(inertial.lerp_(moved, ALPHA))
        iterates.previous_delta, iterates.delta = iterates.delta, moved
    return min_gaps


def _create_iterates(
    state: SearchState, indices: Tensor, dlr_targets: Tensor | None, delta: Tensor
) -> Iterates:
    infinite = torch.full_like(state.margins[indices], torch.inf)
    return Iterates(
        indices=indices,
        labels=state.batch.label[indices],
        dlr_targets=state.batch.target[indices] if dlr_targets is None else dlr_targets,
        targets=state.batch.target[indices],
        delta=delta,
        previous_delta=delta,
        best_delta=delta.clone(),
        best_gradient=torch.zeros_like(delta),
        previous_loss=-infinite,
        best_loss=infinite.clone(),
        step_size=torch.full_like(delta[:, :1, :1, :1], INITIAL_STEP_SIZE),
        improvement_count=torch.zeros_like(indices),
        checkpoint_loss=infinite,
    )


def compute_checkpoints(step_count: int) -> dict[int, int]:
    """Return {step: steps since the previous checkpoint}. Intervals shrink from 22% of the run to 6%."""
    intervals: dict[int, int] = {}
    percent, width, previous_step = 22, 22, 0
    while percent < 100:
        if (step := math.ceil(percent * step_count / 100)) > previous_step:
            intervals[step], previous_step = step - previous_step, step
        width = max(width - 3, 6)
        percent += width
    return intervals


def compute_logit_gaps(logits: Tensor, labels: Tensor, dlr_targets: Tensor, targeted: bool) -> Tensor:
    """Return how far each DLR target's logit is below the label's or, if `targeted`, the best other class's."""
    if targeted:
        return -compute_margins(logits, dlr_targets)
    return logits.gather(1, labels.view(len(labels), -1)).amax(1) - select_logits(logits, dlr_targets)


@dataclass(frozen=True)
class DlrLoss:
    """The logit gap to the target, divided by the range of the top logits so that their scale cancels."""

    targeted: bool

    def __call__(self, logits: Tensor, labels: Tensor, dlr_targets: Tensor) -> Tensor:
        gaps = compute_logit_gaps(logits, labels, dlr_targets, self.targeted)
        if logits.shape[1] < 4:  # the range needs four classes
            return gaps
        top = logits.topk(4).values
        return gaps / (top[:, 0] - top[:, 2:].mean(1) + 1e-12)
