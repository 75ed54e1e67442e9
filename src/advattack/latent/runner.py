"""`advattack run` and `advattack audit` for the latent family."""

import logging
import time
from contextlib import AbstractContextManager
from itertools import product

from tqdm import tqdm

from advattack.errors import AdvattackError
from advattack.experiment.runner import Runner
from advattack.hardware import limit_torch_threads
from advattack.latent.audit.auditor import Auditor
from advattack.latent.config import LatentConfig
from advattack.latent.context import SearchContext
from advattack.latent.replay import Replay
from advattack.latent.scheduler import BatchScheduler
from advattack.latent.shard_names import RunKey
from advattack.latent.shards import Shard, count_steps, get_contiguous_shards, list_shards
from advattack.latent.spaces.generator import GeneratorSpace
from advattack.latent.summary import write_summary
from advattack.models.identity import add_run_images
from advattack.storage import ResultStore
from advattack.validation.cascade import ValidatorCascade
from advattack.validation.validators import load_validators

log = logging.getLogger(__name__)
LONG_RUN_SECONDS = 2 * 3600
MAX_RUNS = 1_000_000


class LatentRunner(Runner[LatentConfig]):
    """Runs the unfinished (seed, label) searches, then audits the finished ones."""

    context: SearchContext
    cascade: ValidatorCascade | None = None

    def configure_libraries(self) -> AbstractContextManager[object]:
        return limit_torch_threads(1)  # the workers are the parallelism

    def open_store(self) -> ResultStore:
        config = self.config
        self.context = context = SearchContext(config)
        if len(config.seeds) * len(context.labels) > MAX_RUNS:
            raise AdvattackError(f"Seeds times labels is over the limit of {MAX_RUNS:,} runs. Choose fewer.")
        # Before the search, so that a mistake in a validator's settings shows at once.
        if config.audit and config.store.latents != "none":
            self.cascade = _build_cascade(config, context.space, context.provenance["models"])
        provenance = add_run_images(
            context.provenance, context.victim.classifier, context.space.validation_batch.pixels
        )
        self.hardware = hardware = context.warm_up()
        metadata = context.get_metadata() | {"queries_per_run": config.search.queries}
        return config.open_store(provenance, hardware | metadata)

    def run_units(self, store: ResultStore) -> None:
        if pending := _find_pending_runs(store, self.config, self.context.labels):
            cascade = self.cascade if self.cascade and self.cascade.warm_up() else None
            _run_searches(pending, self.config, self.context, store, cascade)

    def finish_run(self, store: ResultStore) -> None:
        if self.cascade:
            Auditor(Replay(store, self.config, self.context), self.cascade).run()

    def write_summary(self, store: ResultStore) -> None:
        write_summary(store)

    def audit_store(self, store: ResultStore) -> None:
        with self.configure_libraries():
            replay = Replay(store, self.config)
            cascade = _build_cascade(self.config, replay.space, store.manifest["models"])
            with self.config.claim_audit(store):
                auditor = Auditor(replay, cascade)
                try:
                    auditor.run()
                finally:
                    write_summary(store)

    def verify_provenance(self, store: ResultStore, names: set[str]) -> None:
        Replay(store, self.config).verify_provenance(names)


def _build_cascade(
    config: LatentConfig, space: GeneratorSpace, search_models: dict[str, str]
) -> ValidatorCascade:
    validators = load_validators(
        config.dataset.kind,
        config.judges,
        config.shipped_judges,
        space.validation_batch,
        search_models,
        config.check,
    )
    return ValidatorCascade(validators, space.example)


def _find_pending_runs(
    store: ResultStore, config: LatentConfig, labels: list[int]
) -> dict[RunKey, list[Shard]]:
    """Return the unfinished runs with the shards that they resume from. Deletes shards after a gap."""
    saved, pending = list_shards(store, config.seeds), {}
    for key in product(config.seeds, labels):
        chain = get_contiguous_shards(saved.get(key, []))
        if count_steps(chain) < config.search.queries:
            pending[key] = chain
            for orphan in saved.get(key, [])[len(chain) :]:
                orphan.path.unlink()  # its steps are recomputed, possibly with different shard boundaries
    return pending


def _run_searches(
    pending: dict[RunKey, list[Shard]],
    config: LatentConfig,
    context: SearchContext,
    store: ResultStore,
    cascade: ValidatorCascade | None,
) -> None:
    total = len(config.seeds) * len(context.labels) * config.search.queries
    remaining = sum(config.search.queries - count_steps(chain) for chain in pending.values())
    started, is_advised = time.monotonic(), config.shared
    with tqdm(
        desc="search",
        total=total,
        initial=total - remaining,
        unit=" queries",
        unit_scale=True,
        smoothing=0.05,
    ) as bar:

        def report_progress(query_count: int) -> None:
            nonlocal is_advised, started
            bar.update(total - remaining + query_count - bar.n)
            if not query_count:  # exclude setup time from the rate estimate
                started = time.monotonic()
            elapsed = time.monotonic() - started
            if not is_advised and elapsed > 10:
                is_advised = True
                if (seconds := elapsed * remaining / query_count) > LONG_RUN_SECONDS:
                    bar.clear()
                    log.info(
                        "This will take about %.0f hours. For a first look, add experiment=quick. "
                        "Ctrl-C keeps what is done, and the same command resumes.",
                        seconds / 3600,
                    )

        BatchScheduler(pending, config, context, store, cascade).run(report_progress)
