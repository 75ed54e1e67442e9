"""Stores the explorer's images and the rating page, so that neither needs the dataset afterwards."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from advattack.natural import shards
from advattack.natural.context import ImageContext
from advattack.natural.report.explorer import prioritize_failures
from advattack.reporting.explorer import encode_pairs
from advattack.storage import ResultStore
from advattack.storage.failures import Failures
from advattack.storage.store import CUSTOM_CODE
from advattack.validation.rating_page import write_rating_page
from advattack.validation.ratings import PAGE

_STAMPED_COLUMNS = ["seed", "image", "right", "failed", "changes", "confirmed"]
_STAMP_VERSION = b"2"  # a new value renews the examples and the page of existing results


def write_examples(store: ResultStore, context: ImageContext) -> None:
    """Write the examples and rate.html, unless the stored ones are for the same failures and verdicts."""
    if (rows := shards.read_outcomes(store)).empty:
        return
    audit = json.dumps(
        [store.read_shard_metadata(shard)["method"] for shard in store.list_shards(shards.AUDIT)[:1]]
    )
    row_hashes = pd.util.hash_pandas_object(rows[_STAMPED_COLUMNS]).to_numpy()
    stamp = hashlib.sha256(_STAMP_VERSION + audit.encode() + row_hashes.tobytes()).hexdigest()[:16]
    stored_stamps = [
        store.read_shard_metadata(shard).get("stamp") for shard in store.list_shards(shards.EXAMPLES)
    ]
    if (store.path / PAGE).exists() and stamp in stored_stamps:
        return
    _write_blind_sample(store, context, rows, audit)
    # The user's modules are imported from the working directory, which a command that reproduces a failure needs.
    imports_modules = store.manifest.get(CUSTOM_CODE) or store.config["classifier"].get("factory")
    metadata = {"stamp": stamp, "import_directory": str(Path.cwd()) if imports_modules else None}
    # Written last, because its stamp also covers the page.
    store.write_shard(shards.EXAMPLES, "pairs", _render_pairs(context, rows), metadata)


def _render_pairs(context: ImageContext, rows: pd.DataFrame) -> pa.Table:
    """Return thumbnails, before and after, of as many failures as a page holds."""
    indices = prioritize_failures(rows).index.to_numpy()
    return encode_pairs(rows, indices, lambda index: context.render_example(rows.loc[index]))


def _write_blind_sample(store: ResultStore, context: ImageContext, rows: pd.DataFrame, audit: str) -> None:
    """The real images are the correctly classified ones. Each contributes one failure at most."""
    if "clean_box" in rows:  # a rater names the class of an object, so other instances cannot be rated
        rows = rows[rows["clean_box"].notna()]
    rows = rows[rows["right"]].sort_values("failed", ascending=False, kind="stable").drop_duplicates("image")
    failed = rows.assign(original=np.arange(len(rows)))[rows["failed"]]
    write_rating_page(
        store,
        audit,
        Failures(failed, lambda index: context.render_subject(failed.iloc[index])),
        rows["label"].to_numpy(),
        lambda index: context.read_clean_subject(rows.iloc[index]),
    )
