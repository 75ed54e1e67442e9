"""Samples the images of the rating page from a latent run's audit."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from advattack.imaging import to_bytes
from advattack.latent.audit.reference import RealImages
from advattack.latent.replay import Replay
from advattack.latent.shards import get_audit_shards, get_finished_runs, read_attacks
from advattack.storage.failures import Failures
from advattack.validation import ratings
from advattack.validation.fitting import convert_to_shape
from advattack.validation.rating_page import SAMPLE_SIZES, write_rating_page


def write_blind_sample(replay: Replay, real: RealImages, audit_key: str) -> None:
    """Write the rating page: distinct attacks and rejected images, with real test images if available."""
    samples = list(_sample_images(replay))
    index = pd.DataFrame([row[:2] for row in samples], columns=["label", "confirmed"])
    failures, test, shape = Failures(index, lambda row: samples[row][2]), real.test, replay.space.shape
    if test is None:
        write_rating_page(replay.store, audit_key, failures)
    else:
        write_rating_page(
            replay.store,
            audit_key,
            failures,
            test.labels,
            lambda row: convert_to_shape(test.pixels[[row]], shape)[0].numpy(),
        )


def _sample_images(replay: Replay) -> Iterator[tuple[int, bool | None, np.ndarray]]:
    """Yield (label, confirmed, pixels), sampled uniformly from the distinct and from the rejected images.

    Only the runs that contain a sampled image are read.
    """
    store, rng = replay.store, np.random.default_rng(0)
    runs = get_finished_runs(store)
    audits = get_audit_shards(store, runs)
    counts = pd.DataFrame([metadata["counts"] for _, metadata in audits.values()])
    is_validated = counts["confirmed"].notna().all()
    counts = counts.astype(float).fillna(0).astype(int)
    pools = {
        "distinct": (counts["distinct"], SAMPLE_SIZES[ratings.CONFIRMED]),
        "rejected": (
            counts["misclassified"] - counts["confirmed"],
            SAMPLE_SIZES[ratings.REJECTED if is_validated else ratings.UNAUDITED],
        ),
    }
    sample_counts = {
        name: rng.multivariate_hypergeometric(pool.to_numpy(), min(size, pool.sum()))
        for name, (pool, size) in pools.items()
    }
    for (key, (path, _)), distinct_count, rejected_count in zip(
        audits.items(), *sample_counts.values(), strict=True
    ):
        if not distinct_count and not rejected_count:
            continue
        table = store.read_shard(path, ["confirmed", "distinct"])
        confirmed, distinct = (column.fill_null(False).to_numpy() for column in table.columns)
        rows = np.r_[
            rng.choice(np.flatnonzero(distinct), distinct_count, replace=False),
            rng.choice(np.flatnonzero(~confirmed), rejected_count, replace=False),
        ]
        latents = np.concatenate([read_attacks(store, shard)["latent"] for shard in runs[key]])
        for indices in replay.space.split_batches(rows):
            for row, pixels in zip(
                indices, to_bytes(replay.space.render(latents[indices], key[1])), strict=True
            ):
                yield key[1], bool(confirmed[row]) if is_validated else None, pixels
