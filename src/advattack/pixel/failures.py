"""The stored adversarial examples of a pixel run. Reading them needs no model."""

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.pixel.config import PixelConfig
from advattack.pixel.schema import PixelManifest, StoredAttack
from advattack.storage import EVALUATIONS, ResultStore
from advattack.storage.failures import Failures, StoredPixels

ATTACKS, EXAMPLES = "attacks", "examples"
KEY_COLUMNS = ["seed", "image", "mask", "epsilon_255"]
SIZE_COLUMNS = ["height", "width"]
INDEX_COLUMNS = [
    *("file", "seed", "label", "step", "predicted", "probability"),
    *("image", "source", "target", "mask", "epsilon_255", "linf", "l2", "broken_by"),
]


def load_failures(store: ResultStore, config: PixelConfig, include_all: bool) -> Failures:
    """Return the adversarial examples at the headline mask and epsilon, or with `include_all` at every one."""
    manifest, attack = PixelManifest.from_json(store.manifest), StoredAttack.from_json(store.config["search"])
    channel_count, height, width = manifest.shape
    frames = []
    for shard in store.list_shards(EVALUATIONS):
        pixel_shard = store.path / ATTACKS / shard.name
        if not pixel_shard.exists():
            raise AdvattackError(f"{pixel_shard} is missing. Delete {shard} and repeat the run command.")
        keys = store.read_shard(pixel_shard, KEY_COLUMNS + SIZE_COLUMNS).to_pandas().reset_index(names="row")
        rows = keys.merge(
            store.read_shard(shard, [*INDEX_COLUMNS, "steps", "epsilon"]).to_pandas(), on=KEY_COLUMNS
        )
        if not include_all:
            rows = rows[(rows["mask"] == manifest.masks[0]) & (rows[attack.epsilon_column] == attack.epsilon)]
        if len(rows):  # the oldest results have no size columns
            frames.append(
                rows.assign(
                    shard=pixel_shard, height=rows.get("height", height), width=rows.get("width", width)
                )
            )
    columns = [*INDEX_COLUMNS, *SIZE_COLUMNS, "steps", "shard", "row"]
    rows = pd.concat(frames) if frames else pd.DataFrame(columns=columns)
    sizes = rows[SIZE_COLUMNS].to_numpy(np.int64)
    shapes = np.column_stack([np.full(len(rows), channel_count), sizes])
    index = rows.assign(file=format_file_names(rows), step=rows["steps"]).filter(INDEX_COLUMNS)
    return Failures(index, StoredPixels(store, rows["shard"].tolist(), rows["row"].tolist(), shapes))


def format_file_names(rows: pd.DataFrame) -> list[str]:
    """Return the name in an export of each of `rows`, which have `KEY_COLUMNS`."""
    return [
        "seed{}-image{:05d}-{}-eps{:.10g}.png".format(*key)
        for key in rows[KEY_COLUMNS].itertuples(index=False)
    ]
