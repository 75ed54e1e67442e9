"""Reduces failures to the fewest perturbations, and then to the smallest magnitudes."""

import numpy as np
from scipy.special import log_ndtr

from advattack.natural.margin_model import Posterior
from advattack.natural.oracle import Oracle, QueryResult
from advattack.natural.searching import SearchResult

REQUIRED_MARGIN = -0.1  # of a shrunk failure. Other hardware moves a margin far less
SAMPLE_COUNT = 32  # draws from the posterior, each of which proposes a few of its worst perturbations
BISECTION_FRACTION = 0.2  # of the queries, reserved for reducing the magnitudes
MIN_EXPECTED_GAIN = (
    0.01  # perturbations that the best query is expected to remove, below which an image stops
)
BISECTION_STEPS = 10  # in a range


class Shrinker:
    """Improves the failures in `result` in place.

    Attributes:
        query_counts: (N,) queries spent on each sample of the work unit.
    """

    def __init__(self, result: SearchResult, oracle: Oracle, rng: np.random.Generator) -> None:
        self.result, self.oracle, self.rng = result, oracle, rng
        self.query_counts = np.zeros(len(result.failed), np.int32)

    def shrink_failures(self, budget: int) -> None:
        """Spend at most `budget` queries on each failure."""
        failed_indices = active_indices = np.flatnonzero(self.result.failed)
        removal_budget = budget - int(BISECTION_FRACTION * budget)
        while len(active_indices := active_indices[self.query_counts[active_indices] < removal_budget]):
            leads = self.oracle.select_leads(active_indices, self.query_counts)
            active_indices = np.setdiff1d(active_indices, self._remove_perturbations(leads))
        self._reduce_magnitudes(failed_indices, budget)

    def _remove_perturbations(self, indices: np.ndarray) -> np.ndarray:
        """Query once each sample that may fail with fewer perturbations, and return the others' indices."""
        posterior, best = self.result.model.get_posterior(indices), self.result.normalized_magnitudes[indices]
        # A near tie gives way to any failure with the required margin and as many perturbations.
        max_sizes = np.count_nonzero(best, axis=1) - (self.result.margins[indices] <= REQUIRED_MARGIN)
        candidates = self._propose_candidates(posterior, best, max_sizes)
        gains = max_sizes[:, None] + 1 - np.count_nonzero(candidates, axis=2)
        log_expected_gains = log_ndtr(posterior.compute_z_scores(candidates, REQUIRED_MARGIN)) + np.log(
            gains.clip(1)
        )
        log_expected_gains[(gains < 1) | ~candidates.any(2) | posterior.is_observed(candidates)] = -np.inf
        is_active = log_expected_gains.max(1) > np.log(MIN_EXPECTED_GAIN)
        if is_active.any():
            self._try_subsets(
                indices[is_active], candidates[is_active, log_expected_gains[is_active].argmax(1)]
            )
        return indices[~is_active]

    def _try_subsets(self, leads: np.ndarray, candidates: np.ndarray) -> None:
        """Query (N, D) `candidates`. Another failure of a lead's image adopts one that has fewer perturbations."""
        result = self.result
        queried, followed = self.oracle.query_shared(
            leads, candidates, "shrink", np.flatnonzero(result.failed)
        )
        self._record_queries(candidates, queried)
        result.model.tell_shared(followed.indices, followed.normalized_magnitudes, followed.margins)
        current = result.normalized_magnitudes[followed.indices]
        sizes, current_sizes = (
            np.count_nonzero(each, axis=1) for each in (followed.normalized_magnitudes, current)
        )
        result.record_failures(
            followed.select((followed.margins <= REQUIRED_MARGIN) & (sizes < current_sizes))
        )

    def _propose_candidates(
        self, posterior: Posterior, best: np.ndarray, max_sizes: np.ndarray
    ) -> np.ndarray:
        """Return (N, C, D) candidates with at most `max_sizes` (N,) perturbations, given the (N, D) `best`."""
        attributions, ends = posterior.sample_attributions(self.rng, SAMPLE_COUNT)
        # Every other draw keeps a random fraction of the allowed number.
        size_fractions = np.where(np.arange(SAMPLE_COUNT) % 2, self.rng.random((len(best), SAMPLE_COUNT)), 1)
        fractional_sizes = size_fractions[..., None] * max_sizes.reshape(-1, 1, 1)
        sizes = np.ceil(fractional_sizes)
        new_sets = np.where(_rank_descending(attributions) < sizes, ends, 0)

        best = best[:, None]
        best_attributions = np.where(ends == np.sign(best), attributions, 0)
        best_attributions = np.where(best == 0, -np.inf, best_attributions)
        subsets = np.where(_rank_descending(best_attributions) < sizes, best, 0)
        is_left_out = np.eye(best.shape[2], dtype=bool)
        leave_one_out = np.where(is_left_out, 0, best)
        return np.concatenate([new_sets, subsets, leave_one_out], 1)

    def _reduce_magnitudes(self, indices: np.ndarray, budget: int) -> None:
        """Bisect each failure's magnitudes, the widest interval first."""
        lower_bounds = np.zeros_like(self.result.normalized_magnitudes)
        while True:
            upper_bounds = abs(self.result.normalized_magnitudes[indices])
            widths = ((upper_bounds - lower_bounds[indices]) * BISECTION_STEPS).round()
            is_active = (widths.max(1) > 1) & (self.query_counts[indices] < budget)
            if not is_active.any():
                return
            indices, dimensions = indices[is_active], widths[is_active].argmax(1)
            candidates = self.result.normalized_magnitudes[indices]
            bisected = np.arange(len(indices)), dimensions
            sums = abs(candidates[bisected]) + lower_bounds[indices, dimensions]
            midpoints = (BISECTION_STEPS * sums / 2).round() / BISECTION_STEPS
            candidates[bisected] = np.copysign(midpoints, candidates[bisected])
            queried = self.oracle.query(
                indices, self.oracle.constrain_candidates(indices, candidates), "shrink"
            )
            is_rejected = ~self._record_queries(candidates, queried)
            lower_bounds[indices[is_rejected], dimensions[is_rejected]] = midpoints[is_rejected]

    def _record_queries(self, candidates: np.ndarray, queried: QueryResult) -> np.ndarray:
        """Keep the results of (N, D) `candidates` that have the required margin, and return their (N,) mask."""
        self.result.model.tell(queried.indices, self.oracle.round_magnitudes(candidates), queried.margins)
        self.query_counts[queried.indices] += 1
        is_accepted = queried.margins <= REQUIRED_MARGIN
        self.result.record_failures(queried.select(is_accepted))
        return is_accepted


def _rank_descending(values: np.ndarray) -> np.ndarray:
    """Return 0 for the largest along the last axis."""
    return (-values).argsort(-1, kind="stable").argsort(-1)
