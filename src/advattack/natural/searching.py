"""Runs a search on the samples of a work unit together, each until its first failure."""

from dataclasses import dataclass
from functools import singledispatch

import numpy as np

from advattack.latent.fitness import Fitness
from advattack.latent.searches.base import SearchOptions
from advattack.latent.searches.batch import BatchSearch
from advattack.natural.adaptive import Adaptive, AdaptiveSearch
from advattack.natural.margin_model import MarginModel
from advattack.natural.oracle import Oracle, QueryResult
from advattack.natural.per_image_search import BatchProblem, PerImageSearch


@singledispatch
def start_batch_search(options: SearchOptions, problem: BatchProblem) -> BatchSearch:
    """Return the search that `options` describe. A search with a batch form registers it here."""
    return PerImageSearch(options, problem)


start_batch_search.register(Adaptive, lambda _, problem: AdaptiveSearch(problem.model, problem.rng))


@dataclass(frozen=True)
class SearchResult:
    """Each array has a row for each sample of the work unit. Where `failed`, the others describe the failure."""

    model: MarginModel
    failed: np.ndarray
    query_counts: np.ndarray
    normalized_magnitudes: np.ndarray
    margins: np.ndarray
    predicted: np.ndarray

    def record_failures(self, queried: QueryResult) -> None:
        """Make each row of `queried` its sample's failure."""
        self.failed[queried.indices] = True
        self.normalized_magnitudes[queried.indices] = queried.normalized_magnitudes
        self.margins[queried.indices] = queried.margins
        self.predicted[queried.indices] = queried.predicted


@dataclass(frozen=True)
class Searcher:
    options: SearchOptions
    fitness: Fitness
    oracle: Oracle
    clean_margins: np.ndarray

    def find_failures(
        self, indices: np.ndarray, rng: np.random.Generator, stage: str, range_fraction: float = 1
    ) -> SearchResult:
        """Search each sample until it fails or its budget ends. The samples of an image take turns, and share queries.

        Args:
            indices: The samples to search, within the work unit.
            rng: The search's only source of randomness.
            stage: The name that the queries are stored under.
            range_fraction: Restricts the search to this fraction of every range.
        """
        space, image_count = self.oracle.space, len(self.clean_margins)
        result = SearchResult(
            model=MarginModel(self.clean_margins, space.ranges),
            failed=np.zeros(image_count, bool),
            query_counts=np.zeros(image_count, np.int32),
            normalized_magnitudes=np.zeros((image_count, space.dimensions), np.float32),
            margins=self.clean_margins.copy(),
            predicted=np.full(image_count, -1, np.int32),
        )
        problem = BatchProblem(space, indices, result.model, self.fitness, self.oracle.criterion, rng)
        search = start_batch_search(self.options, problem)
        # The most robust sample of an image goes first, since its queries may break the others too.
        negated_margins = -self.clean_margins[indices]
        turn_order = indices.take(negated_margins.argsort(kind="stable"))
        while (is_pending := ~result.failed & (result.query_counts < self.options.queries))[indices].any():
            leads = self.oracle.select_leads(turn_order[is_pending[turn_order]], result.query_counts)
            candidates = search.ask(leads)
            queried, followed = self.oracle.query_shared(leads, range_fraction * candidates, stage, indices)
            # A search learns the margin of what it asked for, even if the oracle constrained that.
            candidates = self.oracle.round_magnitudes(candidates) if range_fraction == 1 else candidates
            search.tell(leads, candidates, queried.margins, queried.probabilities)
            result.model.tell_shared(
                followed.indices, followed.normalized_magnitudes / range_fraction, followed.margins
            )
            result.query_counts[leads] += 1
            for outcomes in (queried, followed):
                result.record_failures(outcomes.select(outcomes.failed & ~result.failed[outcomes.indices]))
        return result
