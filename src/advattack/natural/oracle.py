"""The interface through which a work unit queries a model on perturbed images.

A *sample* is what has one margin: an image or, for an `InstanceTask`, one of its instances.
"""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor
from dataclasses import dataclass, field

import numpy as np

from advattack.experiment.stopwatch import Stopwatch
from advattack.natural.context import ImageContext
from advattack.natural.perturbed_images import PerturbationSpace
from advattack.storage import ResultStore


@dataclass(frozen=True)
class QueryResult:
    """Each array has a row for each of the samples in `indices`."""

    indices: np.ndarray
    normalized_magnitudes: np.ndarray  # as they were queried and stored
    probabilities: np.ndarray  # (N, classes), or (N, 0) if the run's search does not read them
    predicted: np.ndarray
    is_correct: np.ndarray
    margins: np.ndarray
    is_gradable: np.ndarray  # false for a sample that is out of view, which then has its clean margin

    @property
    def failed(self) -> np.ndarray:
        return self.margins < 0

    def select(self, rows: np.ndarray | slice) -> "QueryResult":
        return QueryResult(**{name: values[rows] for name, values in vars(self).items()})


@dataclass(frozen=True)
class EvaluationContext:
    """What the work units of a run share."""

    pool: Executor  # renders and queries, so that a single work unit can use every core
    setup_query_counts: list[int]  # the queries before the search, which the first unit to finish pops
    stop: threading.Event = field(default_factory=threading.Event)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)

    def raise_if_stopped(self) -> None:
        if self.stop.is_set():
            raise CancelledError


class Oracle(ABC):
    """Answers and records the queries of one work unit. Call `query_clean` first: it may define the samples.

    Attributes:
        dataset_indices: The dataset's index of each image of the unit.
        image_indices: The ascending index within the unit of each sample's image.
        query_counts: By stage.
    """

    space: PerturbationSpace
    image_indices: np.ndarray

    def __init__(
        self,
        context: ImageContext,
        dataset_indices: np.ndarray,
        shared: EvaluationContext,
        report_progress: Callable[[int], None],
    ) -> None:
        self.context, self.dataset_indices, self.shared = context, dataset_indices, shared
        self.config, self.criterion, self.report_progress = context.config, context.criterion, report_progress
        self.query_counts = Counter[str]()
        self._total_query_count, self._seconds = 0, 0.0

    @abstractmethod
    def query_clean(self) -> QueryResult:
        """Query every image without a perturbation, and return a row for each sample."""

    @abstractmethod
    def query(self, indices: np.ndarray, normalized_magnitudes: np.ndarray, stage: str) -> QueryResult:
        """Take each result from the journal if it has the query, and from the model otherwise.

        Samples with the same image and the same magnitudes share one query.

        Args:
            indices: (N,) distinct samples.
            normalized_magnitudes: (N, D). They are rounded to the config's `resolution`.
            stage: The name that the queries are counted and stored under.
        """

    @abstractmethod
    def get_checksums(self) -> list[int]:
        """Return the checksum of each image of the unit."""

    @abstractmethod
    def get_sides(self) -> list[int]:
        """Return the shorter side of the model's view of each image of the unit."""

    @abstractmethod
    def write_queries(self, store: ResultStore, unit: int, seed: int) -> None:
        """Write every query, in order, to the unit's shard of `evaluations`."""

    def query_draws(self, draws: np.ndarray, stage: str, name: str) -> QueryResult:
        """Query each image under its row of (images, D) random `draws`, and return a row for each sample.

        A task with metrics of its own computes them over all the draws that have one `stage` and `name`.
        """
        return self.query(np.arange(len(self.image_indices)), draws[self.image_indices], stage)

    def constrain_candidates(self, indices: np.ndarray, normalized_magnitudes: np.ndarray) -> np.ndarray:
        """Return (N, D) `normalized_magnitudes`, reduced where they would take their sample out of view."""
        return normalized_magnitudes

    def describe_samples(self) -> dict[str, object]:
        """Return the task's further columns on each clean sample."""
        return {}

    def describe_failures(self, normalized_magnitudes: np.ndarray, failed: np.ndarray) -> dict[str, object]:
        """Return the task's further columns on the queried (N, D) magnitudes of the samples that `failed`."""
        return {}

    def select_leads(self, indices: np.ndarray, lead_counts: np.ndarray) -> np.ndarray:
        """Return one of `indices` for each of their images: the first with the lowest of all samples' `lead_counts`."""
        counts = lead_counts[indices]
        ordered = indices.take(counts.argsort(kind="stable"))
        image_indices = self.image_indices[ordered]
        _, first_positions = np.unique(image_indices, return_index=True)
        return ordered[first_positions]

    def find_leads(self, leads: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Return, for each of `indices`, the position in `leads` of its image's lead, or -1 if there is none."""
        positions = np.full(len(self.dataset_indices), -1)
        positions[self.image_indices[leads]] = np.arange(len(leads))
        return positions.take(self.image_indices[indices])

    def query_shared(
        self, leads: np.ndarray, normalized_magnitudes: np.ndarray, stage: str, indices: np.ndarray
    ) -> tuple[QueryResult, QueryResult]:
        """Query one constrained candidate for each lead, and grade the other samples of its image on it too.

        Args:
            leads: (N,) samples of distinct images.
            normalized_magnitudes: (N, D).
            stage: As for `query`.
            indices: The samples that may follow a lead.

        Returns:
            The results of `leads`, and those of the followers that are in view.
        """
        constrained, others = (
            self.constrain_candidates(leads, normalized_magnitudes),
            np.setdiff1d(indices, leads),
        )
        positions = self.find_leads(leads, others)
        has_lead = positions >= 0
        followers, lead_positions = others[has_lead], positions[has_lead]
        candidates = constrained[lead_positions]
        queried = self.query(
            np.concatenate([leads, followers]), np.concatenate([constrained, candidates]), stage
        )
        followed = queried.select(slice(len(leads), None))
        return queried.select(slice(len(leads))), followed.select(followed.is_gradable)

    def to_steps(self, normalized_magnitudes: np.ndarray) -> np.ndarray:
        """Return the integers under which normalized magnitudes are queried and stored."""
        return np.round(normalized_magnitudes * self.config.resolution).astype(self.config.step_dtype)

    def from_steps(self, steps: np.ndarray) -> np.ndarray:
        return steps / np.float32(self.config.resolution)

    def round_magnitudes(self, normalized_magnitudes: np.ndarray) -> np.ndarray:
        return self.from_steps(self.to_steps(normalized_magnitudes))

    def collect_costs(self) -> dict[str, object]:
        """Return the shard's metadata on queries and time."""
        with self.shared.stopwatch.lock:
            setup_query_count = self.shared.setup_query_counts.pop() if self.shared.setup_query_counts else 0
        budgeted_count = self.query_counts["search"] + self.query_counts["shrink"]
        return {
            "spent": self.query_counts,
            "outside_budget": setup_query_count + self._total_query_count - budgeted_count,
            "seconds": self._seconds + self.shared.stopwatch.read_lap()[0],
        }

    def _add_costs(self, stage: str, query_count: int, total_count: int, seconds: float) -> None:
        """`total_count` also has the queries that padded a batch or verified a failure."""
        self.query_counts[stage] += query_count
        self._total_query_count += total_count
        self._seconds += seconds
        self.report_progress(query_count)
