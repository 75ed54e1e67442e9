"""The state of one (seed, label) run in progress: its search, its unsaved rows and its checkpoint."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from advattack.errors import AdvattackError, wrap_errors
from advattack.latent.config import LatentConfig
from advattack.latent.context import SearchContext
from advattack.latent.schema import LatentManifest
from advattack.latent.searches.base import SearchProblem
from advattack.latent.shard_names import RunKey, format_step_name
from advattack.latent.shards import (
    Shard,
    build_latent_column,
    count_steps,
    decode_state,
    encode_bits,
    encode_state,
)
from advattack.storage import EVALUATIONS, ResultStore

SAVE_SECONDS = 180
VERSION_HINT = "If another version of it began this run, choose another output."
PREVIEW_BYTES = 2**24  # limit of the cache that avoids rendering previewed images twice


class Recorder:
    """Buffers one run's queries, and writes them as shards.

    The call order is `ask`, `record_results` until every row has a result, `tell`, then `save` or `ask`.
    """

    def __init__(
        self,
        key: RunKey,
        saved: Sequence[Shard],
        config: LatentConfig,
        context: SearchContext,
        store: ResultStore,
        capacity: int,
    ) -> None:
        self.key, self.label, self.config, self.store = key, key[1], config, store
        self.criterion, self.rng = context.criterion, np.random.default_rng(key)
        latent_dim = context.space.dimensions
        labels_only = context.victim.classifier.labels_only
        radius = context.radii[self.label] if context.radii else None
        self.preview_cache: dict[bytes, np.ndarray] = {}
        # Not a bound method: a reference cycle would keep the search and recorder alive after the run.
        preview = partial(_preview_and_cache, context, self.label, self.preview_cache)
        # From the manifest, so that a directory continues with the method that began it.
        guide_leads = LatentManifest.from_json(store.manifest).guide_leads
        self.search = config.search.start(
            SearchProblem(
                self.label, latent_dim, self.rng, preview, radius, context.criterion, labels_only, guide_leads
            )
        )
        if saved:
            checkpoint = store.read_shard_metadata(saved[-1].path)
            self.rng.bit_generator.state = checkpoint["rng"]
            with wrap_errors(f"The search cannot continue from {saved[-1].path}", VERSION_HINT):
                self.search.set_state(decode_state(checkpoint["search"]))
        self.start_step = count_steps(saved)  # the step in the buffers' first row
        self.remaining_queries = config.search.queries - self.start_step
        self.capacity = min(capacity, self.remaining_queries)
        self.latents = np.empty((self.capacity, latent_dim), np.float16)
        self.probabilities = np.empty((self.capacity, len(context.class_names)), np.float32)
        self.fitness = np.empty(self.capacity, np.float32)
        self.passed = np.empty(self.capacity, bool)  # every validator accepted the image
        self.told_count = self.asked_count = 0  # rows of the buffers
        self.pending_count = 0
        self.save_deadline = time.monotonic() + SAVE_SECONDS

    def ask(self) -> None:
        """Append the search's next latents to the buffer, truncated to the remaining budget."""
        self.preview_cache.clear()
        latents = self.search.ask()[: self.remaining_queries]
        self.pending_count = count = len(latents)
        if not count or np.shape(latents)[1:] != self.latents.shape[1:] or not np.isfinite(latents).all():
            raise AdvattackError(
                f"search={self.config.search.kind} asked for latents of shape {np.shape(latents)}. Its `ask` "
                f"must return one or more rows of {self.latents.shape[1]} finite numbers."
            )
        self.asked_count = self.told_count + count
        if self.asked_count > len(self.fitness):
            for name in ("latents", "probabilities", "fitness", "passed"):
                buffer = getattr(self, name)
                setattr(self, name, np.resize(buffer, (self.asked_count, *buffer.shape[1:])))
        self.latents[self.told_count : self.asked_count] = latents

    def get_cached_images(self, rows: slice) -> list[np.ndarray] | None:
        """Return the images of buffer `rows` if the search has just previewed all of them, else None."""
        try:
            return [self.preview_cache[latent.astype(np.float32).tobytes()] for latent in self.latents[rows]]
        except KeyError:
            return None

    def record_results(
        self, rows: slice, fitness: np.ndarray, probabilities: np.ndarray, passed: np.ndarray
    ) -> bool:
        """Store the results of buffer `rows`. Return whether every asked row now has one."""
        self.fitness[rows], self.probabilities[rows], self.passed[rows] = fitness, probabilities, passed
        self.pending_count -= len(fitness)
        return not self.pending_count

    def tell(self) -> None:
        """Pass the results of the last `ask` to the search, unless the budget is exhausted."""
        self.remaining_queries -= self.asked_count - self.told_count
        if self.remaining_queries:
            self.search.tell(
                self.fitness[self.told_count : self.asked_count],
                self.probabilities[self.told_count : self.asked_count],
            )
        self.told_count = self.asked_count

    def is_save_due(self, now: float) -> bool:
        return not self.remaining_queries or self.told_count >= self.capacity or now > self.save_deadline

    def save(self, read_costs: Callable[[], Mapping[str, object]], cascade_key: str | None) -> None:
        """Write the buffered rows and the checkpoint that follows them to one shard.

        Args:
            read_costs: Returns the time and the unbudgeted queries to attribute to this shard.
            cascade_key: Identifies the validators that filled `passed`, or None if there were none.
        """
        count, (seed, label) = self.told_count, self.key
        if not count:
            return
        latents, probabilities = self.latents[:count], self.probabilities[:count]
        steps = np.arange(self.start_step, self.start_step + count, dtype=np.int32)
        predicted = probabilities.argmax(1).astype(np.int32)
        is_adversarial = self.criterion.is_met(predicted, label)
        is_stored = (
            is_adversarial
            if self.config.store.latents == "attacks"
            else np.full(count, self.config.store.latents == "all")
        )
        float32_latents = latents.astype(np.float32)
        columns = {
            "seed": np.full(count, seed, np.int32),
            "label": np.full(count, label, np.int32),
            "step": steps,
            "generation": self.config.search.get_generations(steps).astype(np.int32),
            "fitness": self.fitness[:count],
            "predicted": predicted,
            **{f"p{index}": column for index, column in enumerate(np.ascontiguousarray(probabilities.T))},
            "latent_norm": np.sqrt(np.einsum("ij,ij->i", float32_latents, float32_latents)),
            "latent": build_latent_column(latents, is_stored),
        }
        metadata = {
            "stop": self.start_step + count,
            "misclassified": int(is_adversarial.sum()),
            **read_costs(),
        }
        if cascade_key:
            metadata |= {"funnel": cascade_key, "passed": encode_bits(self.passed[:count][is_adversarial])}
        if self.remaining_queries:
            metadata |= {"rng": self.rng.bit_generator.state, "search": encode_state(self.search.get_state())}
        self.store.write_shard(
            EVALUATIONS,
            format_step_name(self.key, self.start_step),
            pa.table(columns),
            metadata,
            use_dictionary=["seed", "label", "generation", "predicted"],
            write_statistics=["seed", "label", "step", "generation"],
            compression="zstd",
            compression_level=1,
        )
        self.start_step, self.told_count, self.asked_count = self.start_step + count, 0, 0
        self.save_deadline = time.monotonic() + SAVE_SECONDS


def _preview_and_cache(
    context: SearchContext, label: int, preview_cache: dict[bytes, np.ndarray], latents: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    images, guide_probabilities = context.preview(latents, label)
    free_slots = PREVIEW_BYTES // images[0].nbytes - len(preview_cache)
    for latent, image in zip(latents[:free_slots], images, strict=False):
        # A copy, so that a search cannot modify the classifier's input.
        preview_cache[latent.tobytes()] = image.copy()
    return images, guide_probabilities
