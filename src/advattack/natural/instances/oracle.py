"""The oracle of an `InstanceTask`. Its samples are instances, and one query grades all those of an image."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import batched, chain

import numpy as np
import pyarrow as pa

from advattack.natural.context import CACHE_BYTES
from advattack.natural.instances.context import InstanceContext
from advattack.natural.instances.records import GradedQuery, Query
from advattack.natural.journal import LineJournal
from advattack.natural.oracle import EvaluationContext, Oracle, QueryResult
from advattack.natural.perturbed_images import PerturbationSpace
from advattack.natural.shards import STATISTICS_TABLE, format_shard_name
from advattack.perturbations.render_parameters import Box
from advattack.storage import EVALUATIONS, ResultStore
from advattack.tasks.instances import Corners, Finding, Instance

# The groups that can take an instance out of view, and the factors by which they are reduced until it is back.
CONSTRAINED_GROUPS = ("pose", "occlusion")
CONSTRAINT_FACTORS = (1, 0.5, 0.25, 0.125)


@dataclass(frozen=True)
class _CleanImage:
    """What the oracle keeps of an image. Its pixels may be too large to keep."""

    size: tuple[int, int]
    channels: int
    view: Box
    checksum: int
    target: object
    instances: Sequence[Instance]
    graded: GradedQuery


class InstanceOracle(Oracle):
    """It answers a repeated query from memory, at no cost.

    A resume queries the clean images again, for their targets, but keeps their journaled margins: the search follows
    their last bits, which another CPU may change.
    """

    context: InstanceContext

    def __init__(
        self,
        context: InstanceContext,
        dataset_indices: np.ndarray,
        shared: EvaluationContext,
        report_progress: Callable[[int], None],
        journal: LineJournal,
    ) -> None:
        super().__init__(context, dataset_indices, shared, report_progress)
        self.journal = journal
        self._journaled = {graded.query: graded for graded in map(GradedQuery.decode, journal.load())}
        self._results: dict[Query, GradedQuery] = {}
        self._log: list[tuple[str, GradedQuery]] = []
        image_bytes = context.read_image(dataset_indices[0]).interleaved.nbytes
        self._read_image = lru_cache(CACHE_BYTES // image_bytes)(context.read_image)

    def query_clean(self) -> QueryResult:
        batches = batched(self.dataset_indices.tolist(), self.context.batch_size)
        images = [*chain.from_iterable(self.shared.pool.map(self._query_clean_batch, batches))]
        self._images = {image.graded.query.image: image for image in images}
        self._log_results("clean", [image.graded for image in images])
        for image in images:
            self._results[dataclasses.replace(image.graded.query, draw=None)] = image.graded
        self.image_indices = np.repeat(np.arange(len(images)), [len(image.instances) for image in images])
        self._samples = [(image, index) for image in images for index in range(len(image.instances))]
        labels = np.array([image.instances[index].label for image, index in self._samples], np.int64)
        self.space = PerturbationSpace(
            labels, self.context.ranges, np.take(self.get_sides(), self.image_indices)
        )
        return self.query(np.arange(len(labels)), np.zeros((len(labels), self.space.dimensions)), "clean")

    def query(self, indices: np.ndarray, normalized_magnitudes: np.ndarray, stage: str) -> QueryResult:
        queries = self._build_queries(self.image_indices[indices], normalized_magnitudes)
        self._answer_queries(queries, stage)
        return self._collect_results(indices, queries)

    def query_draws(self, draws: np.ndarray, stage: str, name: str) -> QueryResult:
        queries = self._build_queries(np.arange(len(draws)), draws, (stage, name))
        self._answer_queries(queries, stage)
        indices = np.arange(len(self._samples))
        return self._collect_results(indices, [queries[index] for index in self.image_indices])

    def constrain_candidates(self, indices: np.ndarray, normalized_magnitudes: np.ndarray) -> np.ndarray:
        ranges, constrained = self.space.ranges, normalized_magnitudes.copy()
        groups = np.array([perturbation.group for perturbation in ranges.perturbations])
        masks = [(groups == group) & ~ranges.is_position for group in CONSTRAINED_GROUPS]
        for sample_index, candidate, requested in zip(
            indices, constrained, normalized_magnitudes, strict=True
        ):
            candidate[np.any(masks, 0)] = 0
            for mask in masks:
                for factor in CONSTRAINT_FACTORS if requested[mask].any() else ():
                    candidate[mask] = factor * requested[mask]
                    if self._is_in_view(sample_index, candidate):
                        break
                    candidate[mask] = 0
        return constrained

    def get_checksums(self) -> list[int]:
        return [image.checksum for image in self._images.values()]

    def get_sides(self) -> list[int]:
        return [min(image.view.height, image.view.width) for image in self._images.values()]

    def describe_samples(self) -> dict[str, object]:
        instances = [image.instances[index] for image, index in self._samples]
        findings = [image.graded.findings[index] for image, index in self._samples]
        return {
            "instance": pa.array([index for _, index in self._samples], pa.int32()),
            "is_background": pa.array([instance.is_background for instance in instances], pa.bool_()),
            "attributes": _encode_json(dict(instance.attributes) for instance in instances),
            "view": _encode_json(image.view for image, _ in self._samples),
            "clean_box": _encode_json(_round_corners(instance.box) for instance in instances),
            **{f"clean_{name}": column for name, column in _encode_outputs(findings).items()},
        }

    def describe_failures(self, normalized_magnitudes: np.ndarray, failed: np.ndarray) -> dict[str, object]:
        queries = self._build_queries(self.image_indices, normalized_magnitudes)
        findings = [
            self._results[query].findings[index] if has_failed else None
            for query, (_, index), has_failed in zip(queries, self._samples, failed, strict=True)
        ]
        ranges = self.space.ranges
        strengths = ranges.strength * abs(normalized_magnitudes * ~ranges.is_position).max(1)
        return {
            "failure_type": pa.array([finding and finding.failure_type for finding in findings], pa.string()),
            "box": _encode_json(finding and _round_corners(finding.box) for finding in findings),
            "strength": pa.array(strengths, pa.float32(), mask=~failed),
            **_encode_outputs(findings),
        }

    def write_queries(self, store: ResultStore, unit: int, seed: int) -> None:
        levels_type = pa.list_(pa.from_numpy_dtype(np.dtype(self.config.step_dtype)), self.space.dimensions)
        queries = {
            "seed": np.full(len(self._log), seed, np.int32),
            "image": [graded.query.image for _, graded in self._log],
            "stage": [stage for stage, _ in self._log],
            "levels": pa.array([graded.query.steps for _, graded in self._log], levels_type),
            "margins": pa.array([graded.margins for _, graded in self._log], pa.list_(pa.float32())),
        }
        statistics = [
            {
                "image": graded.query.image,
                "stage": draw[0],
                "name": draw[1],
                "values": json.dumps(graded.statistics),
            }
            for _, graded in self._log
            if (draw := graded.query.draw)
        ]
        for table, rows in (
            (STATISTICS_TABLE, pa.Table.from_pylist(statistics)),
            (EVALUATIONS, pa.table(queries)),
        ):
            store.write_shard(table, format_shard_name(unit), rows, compression="zstd")

    def _query_clean_batch(self, indices: Sequence[int]) -> list[_CleanImage]:
        self.shared.raise_if_stopped()
        images = []
        for index, (target, fresh) in zip(indices, self.context.grade_clean(indices), strict=True):
            if (graded := self._journaled.pop(fresh.query, fresh)) is fresh:
                self.journal.append("clean", [fresh.encode()])
            with self.context.wrap_task_errors():
                if len(instances := self.context.problem.list_instances(target)) != len(graded.margins):
                    raise ValueError(
                        f"it lists {len(instances)} instances, but has {len(graded.margins)} margins"
                    )
            image = self._read_image(index)
            size = image.height, image.width
            images.append(
                _CleanImage(size, image.channels, image.view, image.checksum, target, instances, graded)
            )
        return images

    def _build_queries(
        self,
        image_indices: np.ndarray,
        normalized_magnitudes: np.ndarray,
        draw: tuple[str, str] | None = None,
    ) -> list[Query]:
        dataset_indices, steps = self.dataset_indices[image_indices], self.to_steps(normalized_magnitudes)
        return [
            Query(index, tuple(row), draw)
            for index, row in zip(dataset_indices.tolist(), steps.tolist(), strict=True)
        ]

    def _answer_queries(self, queries: Sequence[Query], stage: str) -> None:
        """Add the new ones of `queries` to the results, and journal each batch as soon as it is answered."""

        def query_batch(batch: Sequence[Query]) -> list[GradedQuery]:
            self.shared.raise_if_stopped()
            images = [self._read_image(query.image) for query in batch]
            results = self.context.grade_queries(
                batch, images, [self._images[query.image].target for query in batch]
            )
            results[0] = dataclasses.replace(results[0], seconds=self.shared.stopwatch.read_lap()[0])
            self.journal.append(stage, map(GradedQuery.encode, results))
            return results

        new_queries = [query for query in dict.fromkeys(queries) if query not in self._results]
        missing = [query for query in new_queries if query not in self._journaled]
        for results in self.shared.pool.map(query_batch, batched(missing, self.context.batch_size)):
            self._journaled |= {graded.query: graded for graded in results}
        self._log_results(stage, [self._journaled.pop(query) for query in new_queries])

    def _log_results(self, stage: str, results: Sequence[GradedQuery]) -> None:
        self._results |= {graded.query: graded for graded in results}
        self._log += [(stage, graded) for graded in results]
        total_count = len(results) + self.context.extra_query_count.take_count()
        self._add_costs(stage, len(results), total_count, sum(graded.seconds for graded in results))

    def _collect_results(self, indices: np.ndarray, queries: Sequence[Query]) -> QueryResult:
        margins, is_gradable = np.zeros(len(indices), np.float32), np.ones(len(indices), bool)
        predicted = self.space.labels[indices]
        for row, (sample_index, query) in enumerate(zip(indices, queries, strict=True)):
            (image, index), graded = self._samples[sample_index], self._results[query]
            if graded.margins[index] is None:
                graded, is_gradable[row] = image.graded, False
            margins[row] = graded.margins[index]
            if finding := graded.findings.get(index):
                predicted[row] = finding.predicted
        steps = np.array([query.steps for query in queries], self.config.step_dtype)
        return QueryResult(
            indices=indices,
            normalized_magnitudes=self.from_steps(steps.reshape(len(indices), self.space.dimensions)),
            probabilities=np.zeros((len(indices), 0), np.float32),
            predicted=predicted,
            is_correct=margins >= 0,
            margins=margins,
            is_gradable=is_gradable,
        )

    def _is_in_view(self, sample_index: int, normalized_magnitudes: np.ndarray) -> bool:
        image, index = self._samples[sample_index]
        steps = self.to_steps(normalized_magnitudes).tolist()
        parameters = self.context.build_query_parameters(steps, image.view, image.channels)
        return self.context.problem.is_gradable(
            self.context.transform_target(image.target, parameters, image.size), index
        )


def _round_corners(corners: Corners | None) -> list[float] | None:
    return None if corners is None else [round(float(value), 2) for value in corners]


def _encode_json(values: Iterable[object]) -> pa.Array:
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())


def _encode_outputs(findings: Sequence[Finding | None]) -> dict[str, pa.Array]:
    """Return the columns `score` and `predictions`."""
    predictions = (
        finding and [[_round_corners(corners), caption] for corners, caption in finding.predictions]
        for finding in findings
    )
    scores = [finding and finding.score for finding in findings]
    return {"score": pa.array(scores, pa.float32()), "predictions": _encode_json(predictions)}
