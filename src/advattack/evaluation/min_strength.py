"""The search for each image's smallest failing strength within one group of perturbations.

A candidate is a *direction*, whose largest entry is 1 in absolute value, times a strength.
"""

import numpy as np

from advattack.natural.adaptive import propose_corners
from advattack.natural.margin_model import MarginModel
from advattack.perturbations.ranges import PerturbationRanges

BISECTION_COUNT = 3  # queries along a random corner, which use predictions alone
EXPLORATION_FACTOR = 0.9  # another direction is tried at this fraction of the best strength
MIN_GAIN, FINAL_MIN_GAIN = 0.12, 0.01  # the expected relative gain from which the best direction is refined
FINAL_FRACTION, MIN_FINAL_COUNT = 0.15, 2  # of the budget, with FINAL_MIN_GAIN
MAX_STEP = 0.3  # a secant step goes no lower than this fraction of the best strength
NARROW_BRACKET = 0.8  # its lower end, as a fraction of its upper end
POSITION_STD = 0.2  # of every other query's distance from the best position
MIN_STRENGTH = 1e-3


class MinStrengthSearch:
    """A `BatchSearch` whose candidates are signed strengths, one for each perturbation.

    It first bisects along a random corner. Then each query either takes a secant step along the best direction so
    far, or tries the corner that `MarginModel` rates best at a lower strength. All of a call's images advance
    together, and each call must name the same ones.

    Args:
        image_indices: (N,) ascending index of each sample's image, whose samples get the same random corner. By
            default each sample is an image.

    Attributes:
        strengths: (N,) smallest failing strengths so far, or infinity.
        random_direction_strengths: (N,) estimates from the bisection, which no change of scores can move.
    """

    def __init__(
        self,
        clean_margins: np.ndarray,
        ranges: PerturbationRanges,
        max_strength: float,
        budget: int,
        rng: np.random.Generator,
        image_indices: np.ndarray | None = None,
    ) -> None:
        self.model, self.ranges, self.max_strength, self.rng = (
            MarginModel(clean_margins, ranges),
            ranges,
            max_strength,
            rng,
        )
        self.exploration_budget = budget - max(MIN_FINAL_COUNT, int(FINAL_FRACTION * budget))
        image_indices = np.arange(len(clean_margins)) if image_indices is None else image_indices
        draws = ranges.sample_uniform(rng, int(image_indices.max(initial=-1)) + 1)[image_indices]
        self.random_directions = np.where(ranges.is_position, draws, np.copysign(1, draws))
        self.random_direction_strengths = np.full(len(draws), max_strength / 2)
        # The bracket along the best direction: it fails at `strengths`, and not at `passing_strengths`.
        self.directions = self.random_directions.copy()
        self.strengths, self.failing_margins = np.full(len(draws), np.inf), np.zeros(len(draws))
        self.passing_strengths, self.passing_margins = np.zeros(len(draws)), clean_margins.astype(float)
        self._history: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # directions, strengths and drops

    @property
    def is_bisecting(self) -> bool:
        return len(self._history) < BISECTION_COUNT

    def ask(self, sample_indices: np.ndarray) -> np.ndarray:
        if self.is_bisecting:
            self._asked = (
                self.random_directions[sample_indices],
                self.random_direction_strengths[sample_indices],
            )
        else:
            self._asked = self._propose_candidates(sample_indices)
        return self._scale_directions(*self._asked)

    def tell(
        self,
        sample_indices: np.ndarray,
        candidates: np.ndarray,
        margins: np.ndarray,
        probabilities: np.ndarray,
    ) -> None:
        """`candidates` may differ from those of `ask`, if they were constrained or are another sample's."""
        (directions, strengths), failed = self._split_candidates(candidates), margins < 0
        self._history.append((directions, strengths, self.model.clean_margins[sample_indices] - margins))
        if len(self._history) <= BISECTION_COUNT:
            step = self.max_strength / 2 ** (len(self._history) + 1)
            self.random_direction_strengths[sample_indices] += np.where(failed, -step, step)

        is_same_direction = (directions == self.directions[sample_indices]).all(1)
        is_lower = strengths < self.strengths[sample_indices]
        is_best = failed & is_lower
        best = sample_indices[is_best]
        self.directions[best], self.strengths[best], self.failing_margins[best] = (
            directions[is_best],
            strengths[is_best],
            margins[is_best],
        )
        is_stale = is_best & (~is_same_direction | (strengths <= self.passing_strengths[sample_indices]))
        reset = sample_indices[is_stale]
        self.passing_strengths[reset], self.passing_margins[reset] = 0, self.model.clean_margins[reset]
        is_tighter = (
            is_same_direction & is_lower & ~failed & (strengths > self.passing_strengths[sample_indices])
        )
        tightened = sample_indices[is_tighter]
        self.passing_strengths[tightened], self.passing_margins[tightened] = (
            strengths[is_tighter],
            margins[is_tighter],
        )

    def _split_candidates(self, candidates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the directions and strengths of (N, D) `candidates`: exactly the asked ones, where they match."""
        directions, strengths = (asked.copy() for asked in self._asked)
        sizes = abs(candidates * ~self.ranges.is_position).max(1)
        is_replaced = (candidates != self._scale_directions(directions, strengths)).any(1) & (sizes > 0)
        strengths[is_replaced] = sizes[is_replaced]
        directions[is_replaced] = self._scale_directions(
            candidates[is_replaced], 1 / sizes[is_replaced]
        ).round(6)
        return directions, strengths

    def _propose_candidates(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        best_strengths, best_directions = self.strengths[indices], self.directions[indices]
        has_failed, high = np.isfinite(best_strengths), best_strengths.clip(max=self.max_strength)
        min_gain = MIN_GAIN if len(self._history) < self.exploration_budget else FINAL_MIN_GAIN
        root_estimates = self._estimate_roots(indices, high, min_gain)
        refines = has_failed & (root_estimates < (1 - min_gain) * high)
        strengths = np.select([refines, has_failed], [root_estimates, EXPLORATION_FACTOR * high], high).clip(
            MIN_STRENGTH
        )

        corners = self.propose_points(indices, strengths)
        if self.ranges.is_position.any() and len(self._history) % 2:
            nearby = best_directions + self.rng.normal(0, POSITION_STD, corners.shape)
            moves = np.outer(has_failed, self.ranges.is_position)
            corners[moves] = nearby.clip(-1, 1)[moves]
        sizes = abs(corners * ~self.ranges.is_position).max(1)
        directions = self._scale_directions(corners, 1 / sizes.clip(1e-6)).round(6)
        # Before a first failure, a point inside the ranges may still find one between the corners.
        strengths[~has_failed] *= sizes[~has_failed]
        # A small group runs out of other corners, and its remaining queries tighten the bracket.
        is_redundant = (directions == best_directions).all(1) & (strengths <= self.passing_strengths[indices])
        refines |= has_failed & (is_redundant | (sizes == 0))
        strengths[refines] = root_estimates[refines]
        keeps_direction = refines | (sizes == 0)
        directions[keeps_direction] = best_directions[keeps_direction]
        return directions, strengths.clip(MIN_STRENGTH)

    def _estimate_roots(self, indices: np.ndarray, high: np.ndarray, min_gain: float) -> np.ndarray:
        """Return the strength at which each best direction should just fail, by a safeguarded secant step."""
        low, passing_margins = self.passing_strengths[indices], self.passing_margins[indices]
        fractions = passing_margins / (passing_margins - self.failing_margins[indices]).clip(1e-12)
        # Slightly past the root, because only a failure lowers the result.
        roots = (low + (high - low) * fractions) * (1 + min_gain / 4)
        # In a narrow bracket, quantization and curvature would stall the secant at one end.
        quarter = (high - low) / 4
        safeguarded = roots.clip(low + quarter, high - quarter)
        return np.where(low > NARROW_BRACKET * high, safeguarded, roots.clip(MAX_STEP * high, high))

    def propose_points(self, indices: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """Return (N, D) points in -1..1, mostly corners, that are likeliest to fail when scaled by (N,) `strengths`."""
        # The model is fitted to the box of that strength. A stronger query is scaled down to its surface.
        directions, queried_strengths, drops = (
            np.stack(column, 1) for column in zip(*self._history, strict=True)
        )
        ratios = queried_strengths / strengths.reshape(-1, 1)
        self.model.replace_observations(
            indices, self._scale_directions(directions, ratios.clip(max=1)), drops / ratios.clip(min=1)
        )
        return propose_corners(self.model, indices, self.rng).astype(float)

    def _scale_directions(self, directions: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        scaled = directions * np.expand_dims(strengths, -1)
        return np.where(self.ranges.is_position, directions, scaled)
