"""Runs many searches concurrently, so that their queries share full batches.

Requested latents wait in a queue. Each worker thread dequeues a batch of rows, queries the models, and enqueues the
next request of every run whose rows are complete. Models release the GIL, so the threads use every core, or keep a
GPU busy while the searches step.
"""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from advattack.experiment.stopwatch import Stopwatch
from advattack.latent.config import LatentConfig
from advattack.latent.context import SearchContext
from advattack.latent.recorder import Recorder
from advattack.latent.schema import LatentManifest
from advattack.latent.shard_names import RunKey
from advattack.latent.shards import Shard
from advattack.storage import ResultStore
from advattack.validation.cascade import ValidatorCascade

log = logging.getLogger(__name__)
BUFFER_BYTES = 256 * 2**20  # for the unsaved rows of all runs together
RowRange = tuple[Recorder, slice]


def count_concurrent_runs(runs: int, rows_needed: int, rows_per_ask: int) -> int:
    """Return the minimum number of concurrent runs that fills the batches, balanced across waves."""
    waves = max(1, runs // math.ceil(rows_needed / rows_per_ask))
    return math.ceil(runs / waves)


class BatchScheduler:
    """Executes the `pending` runs, each resuming from its shards. `cascade` validates attacks as they occur."""

    def __init__(
        self,
        pending: dict[RunKey, list[Shard]],
        config: LatentConfig,
        context: SearchContext,
        store: ResultStore,
        cascade: ValidatorCascade | None,
    ) -> None:
        self.config, self.context, self.store = config, context, store
        self.cascade = cascade  # validates attacks while their images are in memory
        if context.guide_leads and not LatentManifest.from_json(store.manifest).guide_leads:
            log.warning(
                "%s continues with the search method that began it, which does not use the guide's score for "
                "the target. A new output finds more failures.",
                store.path,
            )
        self.pending = deque(pending.items())
        per_ask = config.search.queries_per_ask
        # A job is a whole number of batches, and leaves enough rows for the other workers.
        rows_per_worker = len(pending) * per_ask // context.workers - per_ask + 1
        self.job_size = context.space.batch_size * max(
            1, min(context.batches_per_job, rows_per_worker // context.space.batch_size)
        )
        self.free_slots = count_concurrent_runs(
            len(pending), context.workers * (self.job_size + per_ask - 1), per_ask
        )
        row_bytes = 2 * context.space.dimensions + 4 * len(context.class_names) + 4
        self.capacity = max(1, BUFFER_BYTES // (self.free_slots * row_bytes))
        self.queue: deque[RowRange] = deque()
        self.queued_rows = self.busy_workers = self.query_count = 0
        self.stopping = self.failed = False
        self.condition = threading.Condition()
        # Fast searches step one thread at a time, because GIL contention costs more than it gains.
        self.step_lock = nullcontext() if config.search.previews else threading.Lock()
        self.stopwatch = Stopwatch(context.workers)

    def run(self, report_progress: Callable[[int], None]) -> None:
        """Finish every pending run, passing the query count to `report_progress` periodically.

        On Ctrl-C, outstanding queries are completed and saved. A second Ctrl-C exits at once.
        """
        with ThreadPoolExecutor(self.context.workers) as pool:
            workers = [pool.submit(self._run_worker) for _ in range(self.context.workers)]
            try:
                try:
                    while wait(workers, 0.25, FIRST_EXCEPTION).not_done and not self.failed:
                        report_progress(self.query_count)
                except KeyboardInterrupt:
                    self.stopping = True
                    wait(workers)
                    raise
            finally:
                self._abort_workers()
        report_progress(self.query_count)
        for worker in workers:
            worker.result()

    def _abort_workers(self) -> None:
        with self.condition:
            self.failed = True
            self.condition.notify_all()

    def _run_worker(self) -> None:
        try:
            while job := self._take_job():
                self._requeue_runs(
                    self._query_rows(job) if isinstance(job, list) else [self._start_run(*job)]
                )
        except BaseException:
            self._abort_workers()
            raise

    def _take_job(self) -> list[RowRange] | tuple[RunKey, list[Shard]] | None:
        """Wait for a run to start or a batch of rows. Return None when no work remains."""
        # A partial batch is free on an idle core, but would occupy a GPU while more rows are about to arrive.
        is_cpu = self.context.device.type == "cpu"
        with self.condition:
            while not self.failed:
                if self.free_slots and self.pending and not self.stopping:
                    self.free_slots, self.busy_workers = self.free_slots - 1, self.busy_workers + 1
                    return self.pending.popleft()
                if self.queued_rows >= self.context.space.batch_size or (
                    self.queue and (is_cpu or not self.busy_workers)
                ):
                    self.busy_workers += 1
                    return self._dequeue_rows()
                if not self.busy_workers:
                    break
                self.condition.wait()
        return None

    def _dequeue_rows(self) -> list[RowRange]:
        full_batch_rows = self.queued_rows - self.queued_rows % self.context.space.batch_size
        row_ranges, remaining = [], min(self.job_size, full_batch_rows or self.queued_rows)
        self.queued_rows -= remaining
        while remaining:
            run, rows = self.queue.popleft()
            if rows.stop - rows.start > remaining:
                self.queue.appendleft((run, slice(rows.start + remaining, rows.stop)))
                rows = slice(rows.start, rows.start + remaining)
            row_ranges.append((run, rows))
            remaining -= rows.stop - rows.start
        return row_ranges

    def _start_run(self, key: RunKey, saved: list[Shard]) -> Recorder:
        with self.step_lock:
            run = Recorder(key, saved, self.config, self.context, self.store, self.capacity)
            run.ask()
        return run

    def _query_rows(self, row_ranges: Sequence[RowRange]) -> list[Recorder]:
        """Query `row_ranges`. Return the runs whose request completed, each with a new one unless it ended."""
        sizes = [rows.stop - rows.start for _, rows in row_ranges]
        labels = np.repeat([run.label for run, _ in row_ranges], sizes)
        images = self._render_images(row_ranges, labels)
        probabilities = self.context.victim.query(images)
        fitness = self.config.fitness.score(probabilities, labels, self.context.criterion)
        passed = self._validate_images(images, probabilities, labels)
        complete, start = [], 0
        with self.condition:
            for (run, rows), size in zip(row_ranges, sizes, strict=True):
                batch_slice = slice(start, start + size)
                if run.record_results(
                    rows, fitness[batch_slice], probabilities[batch_slice], passed[batch_slice]
                ):
                    complete.append(run)
                start += size
            self.query_count += start
        to_save: list[Recorder] = []
        now = time.monotonic()
        with self.step_lock:
            for run in complete:
                run.tell()
                if self.stopping or run.is_save_due(now):
                    to_save.append(run)
                else:
                    run.ask()
        for run in to_save:
            run.save(self._read_costs, self.cascade.key if self.cascade else None)
            if run.remaining_queries and not self.stopping:
                run.ask()
        return complete

    def _validate_images(self, images: Tensor, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return an (N,) mask of attacks that pass the validators. It is for the audit; no search sees it."""
        passed = np.zeros(len(labels), bool)
        if (
            self.cascade
            and (is_adversarial := self.context.criterion.is_met(probabilities.argmax(1), labels)).any()
        ):
            with self.stopwatch.measure_secondary():
                passed[is_adversarial] = self.cascade.validate_images(
                    images[torch.from_numpy(is_adversarial)], labels[is_adversarial]
                )
        return passed

    def _read_costs(self) -> dict[str, float]:
        """Return the time and the unbudgeted queries of all runs since the previous shard was written."""
        seconds, validation_seconds = self.stopwatch.read_lap()
        return {
            "seconds": seconds,
            "judging_seconds": validation_seconds,
            "outside_budget": self.context.victim.take_unbudgeted_count(),
        }

    def _render_images(self, row_ranges: Sequence[RowRange], labels: np.ndarray) -> Tensor:
        if self.config.search.previews:
            cached = [images for run, rows in row_ranges if (images := run.get_cached_images(rows))]
            if len(cached) == len(row_ranges):
                return torch.from_numpy(np.concatenate(cached)).to(self.context.device)
        return self.context.space.render(
            np.concatenate([run.latents[rows] for run, rows in row_ranges]), labels
        )

    def _requeue_runs(self, runs: Sequence[Recorder]) -> None:
        with self.condition:
            for run in runs:
                if run.pending_count:
                    self.queue.append((run, slice(run.told_count, run.asked_count)))
                    self.queued_rows += run.pending_count
                else:
                    self.free_slots += 1
            self.busy_workers -= 1
            self.condition.notify_all()
