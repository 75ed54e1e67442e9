"""Loads a latent run's adversarial examples as `Failures`."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from advattack.errors import AdvattackError
from advattack.latent.config import LatentConfig
from advattack.latent.failure_index import insert_names, read_verdicts
from advattack.latent.schema import LatentManifest, LatentSummary
from advattack.latent.shard_names import AUDIT, format_run_name, parse_step_name
from advattack.storage import ResultStore
from advattack.storage.failures import Failures, StoredPixels


def load_failures(store: ResultStore, config: LatentConfig, include_all: bool) -> Failures:
    """Return the distinct adversarial examples, or with `include_all` every misclassified image.

    The audit stores the pixels of distinct examples, so only `include_all` loads the generator.

    Raises:
        AdvattackError: `include_all` is false and the run has no complete audit with a validator.
    """
    if include_all:
        from advattack.latent.regenerated import regenerate_attacks  # only this needs torch

        return regenerate_attacks(store, config)
    rows = read_verdicts(store, distinct_only=True)
    if rows is None:
        audit = LatentSummary.from_json(store.summary).audit
        if audit and audit.unconfirmed:
            raise AdvattackError(
                f"No attack in {store.path} is confirmed. {audit.unconfirmed} --all exports every misclassified image."
            )
        raise AdvattackError(
            f"{store.path} is not audited, or not to the end, so no attack is confirmed. Run `advattack audit` "
            "on it with a validator (judges.NAME=), or export every misclassified image with --all."
        )
    shape = LatentManifest.from_json(store.manifest).image_shape
    read_image = StoredPixels(store, rows.pop("shard"), rows.pop("row"), shape)
    return Failures(insert_names(store, rows), read_image)


def reproduce_failure(store: ResultStore, config: LatentConfig, file: str) -> np.ndarray:
    """Return the image that an export names `file`. Unless the audit stored it, this loads the generator."""
    with suppress(AdvattackError):  # `read_file` reports a name that is not a failure's
        key, step = parse_step_name(Path(file))
        if (shard := store.path / AUDIT / f"{format_run_name(key)}.parquet").exists():
            flags = store.read_shard(shard, ["step", "distinct", "sample"]).to_pandas()
            is_stored = flags["distinct"].fillna(False) | flags["sample"]
            if len(rows := np.flatnonzero(is_stored & (flags["step"] == step))):
                shape = LatentManifest.from_json(store.manifest).image_shape
                return StoredPixels(store, [shard], rows.tolist(), shape)(0)
    return load_failures(store, config, include_all=True).read_file(file)
