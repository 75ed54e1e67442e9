"""The lifecycle steps of runs that perturb real images."""

from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, suppress
from functools import cached_property

from tqdm import tqdm

from advattack.cores import resolve_workers
from advattack.experiment.runner import Runner
from advattack.natural import shards
from advattack.natural.audit import Auditor
from advattack.natural.config import ImageSearchConfig, NaturalConfig
from advattack.natural.context import ImageContext, limit_library_threads
from advattack.natural.drivers import ModelDriver, create_driver
from advattack.natural.examples import write_examples
from advattack.natural.journal import JournalFiles
from advattack.natural.oracle import EvaluationContext, Oracle
from advattack.natural.schema import NaturalManifest
from advattack.natural.summary import write_summary
from advattack.natural.work_unit import run_work_unit
from advattack.storage import ResultStore
from advattack.storage.store import JOURNAL
from advattack.validation.embeddings import ValidatorUnavailableError

MAX_CONCURRENT_UNITS = 8  # each holds its images, and the workers share out their queries anyway
PROGRESS_FORMAT = "{l_bar}{bar}| {n:,.0f}/{total:,} images [{elapsed}<{remaining}]"


class ImageSearchRunner[Config: ImageSearchConfig](Runner[Config]):
    """Runs work units concurrently, each with a journal from which it resumes."""

    auditor: Auditor | None = None
    unaudited_reason: str | None = None

    @abstractmethod
    def run_unit(self, unit: int, oracle: Oracle, store: ResultStore) -> None:
        """Query `oracle`, and write the shards of one work unit."""

    @cached_property
    def driver(self) -> ModelDriver:
        return create_driver(self.config)

    @property
    def context(self) -> ImageContext:
        return self.driver.context

    def configure_libraries(self) -> AbstractContextManager[object]:
        return limit_library_threads()

    def open_store(self) -> ResultStore:
        config, driver, verifier = self.config, self.driver, self.driver.verifier
        existing = verifier.find_store()
        if not (existing and existing.config["check"]):
            driver.check_model()
        provenance = verifier.get_provenance(existing)
        if config.audit:  # before the search, so that a mistake in a validator's settings shows at once
            self.auditor = Auditor(self.context, provenance["models"], existing)
        hardware: dict[str, object] = {}
        if existing is None or self.get_pending_units(existing):
            backend = driver.start_model()
            hardware = {
                "device": self.context.device.type,
                "backend": backend,
                "chunk": self.context.batch_size,
            }
        store = config.open_store(
            provenance, hardware | self.build_manifest().to_json(), verifier.verify_queries
        )
        if not driver.pads_batches:
            hardware.pop("chunk", None)  # their size varies anyway
        self.hardware = hardware
        return store

    def build_manifest(self) -> NaturalManifest:
        return NaturalManifest(
            image_count=len(self.context.indices),
            units_per_seed=self.config.units_per_seed,
            is_labeled=self.context.is_labeled,
            class_names=self.context.images.class_names,
            target=self.context.criterion.target,
            shape=self.context.shape,
            perturbation_names=self.context.ranges.names,
            queries_per_image=self.config.search.queries,
            task=self.driver.describe_task(),
        )

    def run_units(self, store: ResultStore) -> None:
        config, context, units = self.config, self.context, self.get_pending_units(store)
        if not store.has_work() and self.driver.verifier.reproduces_queries(store) is False:
            for unit in units:  # another model stopped here before its first search query
                JournalFiles(store, unit).delete_files()
        if not self.hardware:  # no work was pending, so the model was not started
            return
        unit_images = {unit: context.work_units[unit % config.units_per_seed] for unit in units}
        image_count = sum(map(len, unit_images.values()))

        def run_with_journal(unit: int) -> None:
            report_progress = _track_progress(bar, len(unit_images[unit]), config.expected_query_count)
            oracle = self.driver.create_oracle(store, unit, unit_images[unit], shared, report_progress)
            self.run_unit(unit, oracle, store)
            JournalFiles(store, unit).delete_files()
            report_progress(None)

        with (
            tqdm(
                desc="search",
                total=image_count,
                bar_format=PROGRESS_FORMAT,
                delay=2,
                mininterval=1,
                smoothing=0.05,
            ) as bar,
            context.create_pool() as pool,  # leaving it waits until the requests in flight are in the journal
            ThreadPoolExecutor(min(MAX_CONCURRENT_UNITS, resolve_workers(config.workers) + 1)) as unit_pool,
        ):
            shared = EvaluationContext(pool, [self.driver.count_setup_queries()])
            try:
                futures = [unit_pool.submit(run_with_journal, unit) for unit in units]
                for future in wait(futures, return_when=FIRST_EXCEPTION).done:
                    future.result()
            finally:
                shared.stop.set()
                unit_pool.shutdown(cancel_futures=True)

    def finish_run(self, store: ResultStore) -> None:
        with suppress(OSError):  # it is absent, or holds the journals of other seeds
            (store.path / JOURNAL).rmdir()
        try:
            if self.auditor:
                self.auditor.audit_units(store)
        except ValidatorUnavailableError as error:
            self.unaudited_reason = str(error)
            if store.list_shards(shards.AUDIT):  # those verdicts would pass for the requested ones
                raise
        write_examples(store, self.context)

    def audit_store(self, store: ResultStore) -> None:
        self.verify_provenance(store, set())
        with limit_library_threads(), self.config.claim_audit(store):
            Auditor(self.context, store.manifest["models"], store).audit_units(store)
            self.write_summary(store)
            write_examples(store, self.context)

    def verify_provenance(self, store: ResultStore, names: set[str]) -> None:
        with limit_library_threads():
            self.driver.verifier.verify_store(store)


class NaturalRunner(ImageSearchRunner[NaturalConfig]):
    def run_unit(self, unit: int, oracle: Oracle, store: ResultStore) -> None:
        run_work_unit(self.config, unit, oracle, store)

    def write_summary(self, store: ResultStore) -> None:
        write_summary(store, self.config.task, self.unaudited_reason)


def _track_progress(bar: tqdm, image_count: int, expected_query_count: float) -> Callable[[int | None], None]:
    """Return a function that advances `bar` by a number of queries, or with None to the end of the unit."""
    remaining = float(image_count)

    def report_progress(query_count: int | None) -> None:
        nonlocal remaining
        # Multiples of 1/1024 add up exactly. Otherwise tqdm warns.
        step = (
            remaining
            if query_count is None
            else int(1024 * min(query_count / expected_query_count, remaining / 10)) / 1024
        )
        remaining -= step
        bar.update(step)

    return report_progress
