"""The oracle of a classifier, which has one margin for each image."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from advattack.cores import resolve_workers
from advattack.data.accepted_labels import is_accepted
from advattack.errors import AdvattackError, wrap_errors
from advattack.models.backend import AcceleratedModel
from advattack.natural.context import ExperimentContext
from advattack.natural.journal import Journal
from advattack.natural.oracle import EvaluationContext, Oracle, QueryResult
from advattack.natural.perturbed_images import PerturbedImages
from advattack.natural.shards import format_shard_name
from advattack.storage import EVALUATIONS, ResultStore
from advattack.tasks.base import Targets, Task

MIN_PROBABILITY = 1e-35  # below it, float32 loses precision and then underflows
MAX_SPAN_SIZE = 8  # images that one worker queries between two writes of the journal
_STORED_FIELDS = ("label", "predicted", "label_probability", "top_classes", "top_probabilities", "levels")


class ClassifierOracle(Oracle):
    """`query_clean` labels the unlabelled images. `model` returns (N, 2, classes) probabilities and logits."""

    space: PerturbedImages

    def __init__(
        self,
        context: ExperimentContext,
        dataset_indices: np.ndarray,
        shared: EvaluationContext,
        report_progress: Callable[[int], None],
        journal: Journal,
        model: AcceleratedModel,
    ) -> None:
        super().__init__(context, dataset_indices, shared, report_progress)
        self.space, self.image_indices = context.build_space(dataset_indices), np.arange(len(dataset_indices))
        self.journal, self.model = journal, model
        self._log: list[dict[str, np.ndarray]] = []
        # A function may call a paid service, so each of its responses is journaled at once.
        self.groups_batches = context.device.type == "cpu" and not context.classifier.is_function
        journal.load()

    def query(self, indices: np.ndarray, normalized_magnitudes: np.ndarray, stage: str) -> QueryResult:
        records = np.zeros(len(indices), self.journal.dtype)
        records["image"], records["levels"] = indices, self.to_steps(normalized_magnitudes)
        is_missing = np.ones(len(records), bool)
        for index, (image_index, steps) in enumerate(zip(indices.tolist(), records["levels"], strict=True)):
            if (saved := self.journal.pop_record(stage, image_index, steps)) is not None:
                records[index], is_missing[index] = saved, False
        if is_missing.any():
            records[is_missing] = self._query_model(records[is_missing], stage)

        self.space.labels[indices] = records["label"]
        columns = {name: records[name].copy() for name in _STORED_FIELDS}
        self._log.append({"image": indices, "stage": np.full(len(records), stage), **columns})
        self._add_costs(
            stage, len(records), int(records["query_count"].sum()), float(records["seconds"].sum())
        )
        return QueryResult(
            indices=indices,
            normalized_magnitudes=self.from_steps(records["levels"]),
            probabilities=records["probabilities"].copy(),
            predicted=records["predicted"].astype(np.int64),
            is_correct=records["is_correct"].copy(),
            margins=records["margin"].copy(),
            is_gradable=np.ones(len(records), bool),
        )

    def query_clean(self) -> QueryResult:
        return self.query(
            self.image_indices, np.zeros((len(self.image_indices), self.space.dimensions)), "clean"
        )

    def get_checksums(self) -> list[int]:
        return [image.checksum for image in self.space.images]

    def get_sides(self) -> list[int]:
        return self.space.sides.tolist()

    def write_queries(self, store: ResultStore, unit: int, seed: int) -> None:
        columns = {name: np.concatenate([entry[name] for entry in self._log]) for name in self._log[0]}
        columns["image"] = self.dataset_indices[columns["image"]]
        arrays = {
            name: pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            if values.ndim > 1
            else values
            for name, values in columns.items()
        }
        table = pa.table({"seed": np.full(len(columns["image"]), seed, np.int32), **arrays})
        store.write_shard(EVALUATIONS, format_shard_name(unit), table, compression="zstd")

    def _query_model(self, records: np.ndarray, stage: str) -> np.ndarray:
        """Fill in the outputs of `records`, and journal them as they are answered."""
        space, batch_size = self.space, self.context.batch_size
        image_indices, normalized_magnitudes = (
            records["image"].copy(),
            records["levels"] / self.config.resolution,
        )
        parameters = space.build_parameters(normalized_magnitudes)
        homographies = torch.from_numpy(np.linalg.inv(parameters.warp)).float().to(space.device)
        needs_opencv = stage == "clean" or any(
            parameters.magnitudes[entry.name].any() for entry in parameters.functions
        )
        renders_on_device = space.device.type == "cuda" and not needs_opencv

        def query_batch(selection: slice) -> Tensor:
            self.shared.raise_if_stopped()
            batch, indices = records[selection], np.arange(len(records))[selection]
            if not renders_on_device:
                return self._compute_scores(
                    space.render_exact(parameters, image_indices, indices.tolist()), batch
                )
            views = space.render_on_device(normalized_magnitudes[selection], image_indices[selection])
            scores = self._compute_scores(views, batch).clone()  # a CUDA graph reuses its output's memory
            self._grade_batch(batch, scores, homographies[selection])
            if (
                is_failure := batch["margin"] < 0
            ).any():  # a failure is graded on the bytes that are exported
                exported = space.render_exact(parameters, image_indices, indices[is_failure].tolist())
                scores[torch.from_numpy(is_failure)] = self._compute_scores(exported, batch)
            return scores

        def query_span(start: int) -> None:
            scores: list[Tensor] = []
            try:
                for first in range(start, min(start + span_size, len(records)), batch_size):
                    scores.append(query_batch(slice(first, first + batch_size)))
            finally:  # a stop or an error loses no answered batch
                if scores:
                    answered = slice(start, start + sum(map(len, scores)))
                    self._grade_batch(records[answered], torch.cat(scores), homographies[answered])
                    records["seconds"][start] = self.shared.stopwatch.read_lap()[0]
                    self.journal.append(stage, records[answered])

        span_size = batch_size * self._count_span_batches(len(records))
        map_spans = map if renders_on_device else self.shared.pool.map
        list(map_spans(query_span, range(0, len(records), span_size)))
        return records

    def _count_span_batches(self, record_count: int) -> int:
        """Return how many model batches share one grading, whose cost hardly depends on their number."""
        if not self.groups_batches:
            return 1
        records_per_worker = record_count // resolve_workers(self.config.workers)
        return max(1, min(MAX_SPAN_SIZE, records_per_worker // 2) // self.context.batch_size)

    def _compute_scores(self, views: Tensor, batch: np.ndarray) -> Tensor:
        """Return the model's output on the device, and add the queries, with padding, to `batch`'s count."""
        batch["query_count"][0] += len(views) + -len(views) % self.model.pads_to
        return self.model(views.to(self.space.device))

    def _grade_batch(self, batch: np.ndarray, scores: Tensor, homographies: Tensor) -> None:
        task, probabilities, logits = self.config.task, scores[:, 0].cpu().numpy(), scores[:, 1]
        assert isinstance(task, Task)
        if not np.isfinite(probabilities).all():
            raise AdvattackError(
                "The classifier returned NaN or infinity. Check its weights. Finished work is saved."
            )
        if task.normalizes_logits:
            log_probabilities = torch.from_numpy(np.log(probabilities.clip(MIN_PROBABILITY))).to(
                logits.device
            )
            logits = log_probabilities.where(scores[:, 0] > MIN_PROBABILITY, logits.log_softmax(1))
        image_indices = batch["image"]
        predicted, labels = logits.argmax(1).cpu().numpy(), self.space.labels[image_indices]
        labels = np.where(labels < 0, predicted, labels)
        classes = np.arange(logits.shape[1])
        accepted = is_accepted(classes, labels[:, None], self.space.alternatives[image_indices, None])
        targets = Targets(
            torch.from_numpy(labels).to(logits.device),
            torch.from_numpy(accepted).to(logits.device),
            self.criterion.target,
            self.config.min_confidence,
        )
        with wrap_errors(f"task={task.kind} failed", "Its methods return one value for each image."):
            targets = task.transform_targets(targets, homographies)
            batch["margin"] = task.compute_margins(logits, targets).cpu().numpy().reshape(len(batch))
            batch["is_correct"] = task.is_correct(logits, targets).cpu().numpy()
        if not np.isfinite(batch["margin"]).all():
            raise AdvattackError(
                f"task={task.kind} returned a margin of NaN or infinity. Margins must be finite."
            )

        top = torch.from_numpy(probabilities).topk(batch["top_classes"].shape[1])
        batch["label"], batch["predicted"] = labels, predicted
        batch["label_probability"] = probabilities[np.arange(len(batch)), labels]
        batch["top_classes"], batch["top_probabilities"] = top.indices.numpy(), top.values.numpy()
        if batch["probabilities"].shape[1]:
            batch["probabilities"] = probabilities
