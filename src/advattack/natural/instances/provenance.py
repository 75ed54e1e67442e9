"""Checks that the model of an `InstanceTask` is the one that wrote a run, by repeating a few of its queries."""

from collections.abc import Sequence

import numpy as np

from advattack.natural import shards
from advattack.natural.instances.context import InstanceContext
from advattack.natural.instances.records import GradedQuery, Query
from advattack.natural.journal import LineJournal, list_journaled_units
from advattack.natural.provenance import ProvenanceVerifier
from advattack.settings import JsonObject
from advattack.storage import EVALUATIONS, ResultStore

REPEATED_IMAGE_COUNT = 3  # each costs a clean and a perturbed query
MARGIN_TOLERANCE = 0.02  # both absolute and relative

type StoredMargins = tuple[Query, Sequence[float | None]]


class InstanceVerifier(ProvenanceVerifier[InstanceContext]):
    def get_provenance(self, store: ResultStore | None = None) -> JsonObject:
        problems = {"classifier": self.context.problem, "reference": self.context.reference}
        models = {role: problem.fingerprint for role, problem in problems.items() if problem}
        return {"models": models, "data": self.data_digest}

    def repeat_queries(self, store: ResultStore) -> bool | None:
        # An image's last query that has a failure is its closest to the decision boundary, which retraining moves.
        stored = sorted(_read_searched_queries(store), key=lambda entry: _has_failure(entry[1]))
        last_by_image = {query.image: (query, margins) for query, margins in stored}
        selected = sorted(last_by_image.values(), key=lambda entry: not _has_failure(entry[1]))
        if not (selected := selected[:REPEATED_IMAGE_COUNT]):
            return None
        queries, expected = zip(*selected, strict=True)
        actual = self._compute_margins(queries)
        if _are_close(actual, expected):
            return True
        return False if _are_close(actual, self._compute_margins(queries)) else None

    def _compute_margins(self, queries: Sequence[Query]) -> list[Sequence[float | None]]:
        context, margins = self.context, list[Sequence[float | None]]()
        context.calibrate_model()
        for query in queries:
            ((target, graded),) = context.grade_clean([query.image])
            if any(query.steps):
                (graded,) = context.grade_queries([query], [context.read_image(query.image)], [target])
            context.extra_query_count.add(1 + any(query.steps))
            margins.append(graded.margins)
        return margins


def _read_searched_queries(store: ResultStore) -> list[StoredMargins]:
    """Return the clean, search and shrink queries of the first finished unit, or else the first journal's queries."""
    for unit in shards.get_finished_shards(store):
        rows = store.read_shard(shards.get_unit_shards(store, EVALUATIONS)[unit]).to_pylist()
        return [
            (Query(row["image"], tuple(row["levels"])), row["margins"])
            for row in rows
            if row["stage"] in ("clean", "search", "shrink")
        ]
    for unit in list_journaled_units(store):
        lines = [line for lines in LineJournal(store, unit).read_records().values() for line in lines]
        if results := [*map(GradedQuery.decode, lines)]:
            return [(graded.query, graded.margins) for graded in results]
    return []


def _has_failure(margins: Sequence[float | None]) -> bool:
    return any(margin is not None and margin < 0 for margin in margins)


def _are_close(first: Sequence[Sequence[float | None]], second: Sequence[Sequence[float | None]]) -> bool:
    left, right = (
        np.array([margin for margins in each for margin in margins], float) for each in (first, second)
    )
    return left.shape == right.shape and np.allclose(
        left, right, MARGIN_TOLERANCE, MARGIN_TOLERANCE, equal_nan=True
    )
