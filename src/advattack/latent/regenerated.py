"""Regenerates every misclassified image of a latent run from its stored latent."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd

from advattack.hardware import limit_torch_threads
from advattack.imaging import to_bytes
from advattack.latent.config import LatentConfig
from advattack.latent.failure_index import KEY_COLUMNS, QUERY_COLUMNS, insert_names, read_verdicts
from advattack.latent.replay import Replay
from advattack.latent.shards import Shard, list_shards, read_attacks
from advattack.storage import ResultStore
from advattack.storage.failures import Failures

log = logging.getLogger(__name__)


def regenerate_attacks(store: ResultStore, config: LatentConfig) -> Failures:
    """Return every misclassified image, each rendered when it is read.

    Images whose prediction changes on this device are omitted, with a warning.
    """
    replay = Replay(store, config)
    shards = [(key, shard) for key, chain in list_shards(store).items() for shard in chain]
    frames = []
    with limit_torch_threads(1):
        replay.space.accelerated  # noqa: B018  # rejects a wrong generator now, not at the first image
        for shard_index, ((seed, label), shard) in enumerate(shards):
            rows = read_attacks(store, shard, latents=not replay.is_exact)
            frame = pd.DataFrame(
                {"seed": seed, "label": label} | {name: rows[name] for name in QUERY_COLUMNS[2:]}
            )
            reproduced = _verify_attacks(replay, rows, label)
            frames.append(frame.assign(row=frame.index, reproduced=reproduced, shard=shard_index))
    index = (
        pd.concat(frames) if frames else pd.DataFrame(columns=[*QUERY_COLUMNS, "row", "reproduced", "shard"])
    )
    is_reproduced = index.pop("reproduced").to_numpy(bool)
    if omitted_count := np.count_nonzero(~is_reproduced):
        log.warning("Omitted %d low-margin images whose prediction differs on this device.", omitted_count)
    index = index[is_reproduced]
    labeled_shards = [(shard, label) for (_, label), shard in shards]
    reader = _RegeneratingReader(
        replay, labeled_shards, index.pop("shard").to_numpy(), index.pop("row").to_numpy()
    )
    if (verdicts := read_verdicts(store, distinct_only=False)) is not None:
        verdicts = verdicts.drop(columns=["predicted", "probability", "shard", "row"])
        index = index.merge(verdicts, how="left", on=KEY_COLUMNS)
    return Failures(insert_names(store, index), reader)


class _RegeneratingReader:
    """An `ImageReader` that caches one shard's latents and one batch of their images."""

    def __init__(
        self,
        replay: Replay,
        shards: Sequence[tuple[Shard, int]],
        shard_indices: np.ndarray,
        row_indices: np.ndarray,
    ) -> None:
        self.replay, self.shards = replay, shards
        self.shard_indices, self.row_indices = shard_indices, row_indices
        self._latents: tuple[int, np.ndarray] | None = None
        self._pixels: tuple[tuple[int, int], np.ndarray] | None = None

    def __call__(self, image: int) -> np.ndarray:
        space, shard_index = self.replay.space, int(self.shard_indices[image])
        shard, label = self.shards[shard_index]
        batch_index, row = divmod(int(self.row_indices[image]), space.batch_size)
        latents, pixels = self._latents, self._pixels  # read once: other threads may replace them
        if pixels is None or pixels[0] != (shard_index, batch_index):
            if latents is None or latents[0] != shard_index:
                latents = self._latents = shard_index, read_attacks(self.replay.store, shard)["latent"]
            with limit_torch_threads(1):
                images = space.render(latents[1][batch_index * space.batch_size :][: space.batch_size], label)
            pixels = self._pixels = (shard_index, batch_index), to_bytes(images)
        return pixels[1][row]


def _verify_attacks(replay: Replay, rows: dict[str, np.ndarray], label: int) -> np.ndarray:
    """Return a boolean (N,) mask: the regenerated image still gets its stored prediction."""
    is_reproduced = np.ones(len(rows["step"]), bool)
    if not replay.is_exact:
        for indices in replay.space.split_batches(np.arange(len(is_reproduced))):
            images = replay.space.render(rows["latent"][indices], label)
            is_reproduced[indices] = replay.verify_predictions(images, rows["predicted"][indices])
    return is_reproduced
