"""Square Attack (Andriushchenko, Croce, Flammarion and Hein, ECCV 2020: algorithms 1 to 3).

Departures: windows are centered on the pixels of the mask in a random order, so borders are covered and no
position repeats early; and a tie is accepted, so that the search crosses the plateaus of rounded scores.
"""

import bisect
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from advattack.pixel.optimizers.balls import Ball, L2Ball, compute_norms
from advattack.pixel.optimizers.state import SearchState, is_adversarial

INITIAL_AREA = 0.8  # fraction of the image that the first windows cover
HALVING_POINTS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # fractions of the query budget
DRAWS_PER_REFILL = 128  # queries whose random values are drawn in one call to a row's generator
L2_GRID_SIZE = 5
# The forecast that stops rows that will not fail: see `forecast_failures`.
MIN_GROWTH, FORECAST_SLACK = 1.25, 1.1
FIRST_FORECAST_FRACTION, MIN_FORECAST_QUERIES = 1 / 16, 64


@dataclass
class Iterates:
    """The optimizer's state for the rows that are still running."""

    indices: Tensor
    labels: Tensor
    targets: Tensor
    delta: Tensor
    loss: Tensor
    tie_count: Tensor  # queries that left the loss exactly as it was
    previous_drop: Tensor  # how far the margin had fallen after the last power of two of queries
    centers: Tensor  # (N, H * W) flat pixel indices in random order, those of the mask first
    center_count: Tensor
    draws: Tensor  # (N, DRAWS_PER_REFILL, C + 2) uniform: a sign for each channel, and two values for L2

    def __getitem__(self, selection: Tensor) -> Self:
        return type(self)(**{name: tensor[selection] for name, tensor in vars(self).items()})


def run_square(
    state: SearchState, query_budget: int, prune: bool = True, min_drops: Mapping[int, Tensor] | None = None
) -> None:
    """Attack every row of `state` with up to `query_budget` queries, and record the best images there.

    Args:
        prune: Stop the rows that are not forecast to fail within the budget.
        min_drops: {a power of two of queries: (N,) how far each row's margin must have fallen by then to continue}.
    """
    first_forecast = max(MIN_FORECAST_QUERIES, FIRST_FORECAST_FRACTION * query_budget)
    ball, iterates = state.ball, _create_iterates(state)
    for query in range(query_budget):
        if query == 0:
            candidate = iterates.delta
        else:
            if (query - 1) % DRAWS_PER_REFILL == 0:
                iterates.draws = state.draw_uniform(
                    iterates.indices, DRAWS_PER_REFILL, ball.clean.shape[1] + 2
                )
            candidate = _propose(ball, iterates, query - 1, query_budget)
        images = ball.render(ball.project(candidate))
        logits = state.model.compute_logits(images)
        margins = state.compute_margins(logits, iterates.labels, iterates.targets)
        state.record(iterates.indices, images, margins, "square")
        state.query_counts[iterates.indices] += 1

        loss = (
            state.attack.compute_loss(logits, iterates.labels, iterates.targets)
            if state.attack.targeted
            else margins
        )
        iterates.tie_count += loss == iterates.loss
        accepted = (loss <= iterates.loss).nonzero()[:, 0]
        iterates.delta[accepted], iterates.loss[accepted] = candidate[accepted], loss[accepted]

        is_running, query_count = ~is_adversarial(margins), query + 1
        if query_count.bit_count() == 1:
            clean_margins = state.clean_margins[iterates.indices]
            drops = clean_margins - state.margins[iterates.indices]
            if min_drops and query_count in min_drops:
                is_running &= drops >= min_drops[query_count][iterates.indices]
            if prune and query_count >= first_forecast:
                is_running &= forecast_failures(iterates, drops, clean_margins, query_count, query_budget)
            iterates.previous_drop = drops
        if not len(running := is_running.nonzero()[:, 0]):
            break
        if len(running) < len(margins):
            iterates, ball = iterates[running], ball[running]


def forecast_failures(
    iterates: Iterates, drops: Tensor, clean_margins: Tensor, query_count: int, query_budget: int
) -> Tensor:
    """Return a boolean (N,) mask of the rows that may still fail within `query_budget`.

    The forecast is optimistic: each further doubling of the queries multiplies the drop in margin as the last one
    did, and at least by MIN_GROWTH. Rounded scores hide progress, so a row with mostly ties always continues.
    """
    growth = (drops / iterates.previous_drop).nan_to_num(nan=MIN_GROWTH).clamp(MIN_GROWTH, 100)
    final_drops = FORECAST_SLACK * drops * growth ** math.log2(query_budget / query_count)
    return (final_drops >= clean_margins) | (iterates.tie_count > query_count / 2)


def _create_iterates(state: SearchState) -> Iterates:
    ball, indices = state.ball, torch.arange(len(state.batch), device=state.margins.device)
    _, channel_count, height, width = ball.clean.shape
    mask = ball.get_mask().any(1).flatten(1)
    if isinstance(ball, L2Ball):
        delta = _draw_tiles(ball, _to_signs(state.draw_uniform(indices, channel_count, *[L2_GRID_SIZE] * 2)))
    else:  # vertical stripes
        delta = _to_signs(state.draw_uniform(indices, channel_count, 1, width)) * ball.radius
        delta = delta.repeat(1, 1, height, 1)
    return Iterates(
        indices=indices,
        labels=state.batch.label,
        targets=state.batch.target,
        delta=delta,
        loss=torch.full_like(state.margins, torch.inf),
        tie_count=torch.zeros_like(indices),
        previous_drop=torch.zeros_like(state.margins),
        centers=(state.draw_uniform(indices, height * width) - mask.float()).argsort(dim=1, stable=True),
        center_count=mask.sum(1).clamp(min=1),
        draws=delta.new_empty(len(indices), 0),
    )


def _propose(ball: Ball, iterates: Iterates, step: int, query_budget: int) -> Tensor:
    """Return a copy of `iterates.delta` with one window redrawn."""
    _, channel_count, height, width = iterates.delta.shape
    area = INITIAL_AREA / 2 ** bisect.bisect_left(HALVING_POINTS, step / query_budget)
    min_side = 3 if isinstance(ball, L2Ball) else 1
    side = min(max(round(math.sqrt(area * height * width)), min_side), height, width)
    draws = iterates.draws[:, step % DRAWS_PER_REFILL]
    signs = _to_signs(draws[:, :channel_count, None, None])
    window, candidate = (
        Window.from_centers(iterates, step % iterates.center_count, side),
        iterates.delta.clone(),
    )
    if isinstance(ball, L2Ball):
        source = Window.from_centers(
            iterates, (draws[:, -1] * iterates.center_count).long() % iterates.center_count, side
        )
        bumps = create_bumps(side, side, candidate.device)
        pattern = torch.where(draws[:, -2, None, None, None] < 0.5, bumps, bumps.T) * signs
        return _move_l2_mass(ball, candidate, window, source, pattern)
    patch = signs * ball.radius
    is_unchanged = (window.read(candidate) == patch).flatten(1).all(1)
    window.write(candidate, torch.where(is_unchanged.view(-1, 1, 1, 1), -patch, patch))
    return candidate


@dataclass(frozen=True)
class Window:
    """A square in each row of an (N, C, H, W) tensor."""

    rows: Tensor
    top: Tensor
    left: Tensor
    side: int

    @classmethod
    def from_centers(cls, iterates: Iterates, center_ranks: Tensor, side: int) -> Self:
        height, width = iterates.delta.shape[2:]
        centers = iterates.centers.gather(1, center_ranks[:, None])[:, 0]
        top = (centers // width - side // 2).clamp_(0, height - side)
        left = (centers % width - side // 2).clamp_(0, width - side)
        return cls(torch.arange(len(centers), device=centers.device), top, left, side)

    def read(self, values: Tensor) -> Tensor:
        return self._unfold(values)[self.rows, :, self.top, self.left]

    def write(self, values: Tensor, patch: Tensor | float) -> None:
        self._unfold(values)[self.rows, :, self.top, self.left] = patch

    def _unfold(self, values: Tensor) -> Tensor:
        return values.unfold(2, self.side, 1).unfold(3, self.side, 1)


def _move_l2_mass(ball: L2Ball, delta: Tensor, window: Window, source: Window, pattern: Tensor) -> Tensor:
    """Empty `source`, and spend its norm and any unused radius on `pattern` in `window`. Overwrites `delta`."""
    patch = window.read(delta)
    patch = pattern + patch / compute_norms(patch, (2, 3))
    patch *= window.read(ball.upper) > window.read(ball.lower)
    energy_before = compute_norms(delta, (2, 3)).square()
    unused = (ball.radius.square() - energy_before.sum(1, keepdim=True)).clamp(min=0) / delta.shape[1]
    window.write(delta, 0.0)
    source.write(delta, 0.0)
    available = (energy_before - compute_norms(delta, (2, 3)).square() + unused).clamp(min=0).sqrt()
    window.write(delta, patch / compute_norms(patch, (2, 3)) * available)
    return ball.clamp(delta)


def _draw_tiles(ball: L2Ball, signs: Tensor) -> Tensor:
    """Return the L2 starting point: a grid of bumps with the given (N, C, grid, grid) `signs`."""
    height, width = ball.clean.shape[2:]
    tile = create_bumps(math.ceil(height / L2_GRID_SIZE), math.ceil(width / L2_GRID_SIZE), signs.device)
    tiles = torch.kron(signs, tile[None, None])[:, :, :height, :width]
    return ball.scale_noise(tiles)


@functools.lru_cache(64)
def create_bumps(height: int, width: int, device: torch.device) -> Tensor:
    """Return the paper's eta, (height, width) with norm 1: a peak above a trough, each of concentric rings."""

    def create_peak(peak_height: int) -> Tensor:
        vertical, horizontal = ((torch.arange(size) - size // 2).abs() for size in (peak_height, width))
        ring_weights = 1 / torch.arange(1, max(peak_height, width) // 2 + 2).square()
        ring_heights = ring_weights.flip(0).cumsum(0).flip(0)
        return ring_heights[torch.maximum(vertical[:, None], horizontal)]

    bumps = torch.cat([create_peak(height // 2), -create_peak(height - height // 2)])
    return (bumps / bumps.norm()).to(device)


def _to_signs(uniform: Tensor) -> Tensor:
    return torch.where(uniform < 0.5, -1.0, 1.0)
