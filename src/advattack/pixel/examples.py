"""Stores the explorer's images, so that a report needs no dataset."""

import numpy as np

from advattack.data.image_collection import ImageCollection
from advattack.models.classifier import Classifier
from advattack.models.inputs import get_crop_slices
from advattack.pixel.failures import EXAMPLES
from advattack.reporting.explorer import encode_pairs, interleave_groups
from advattack.storage import ResultStore
from advattack.storage.failures import Failures


def write_examples(
    store: ResultStore, failures: Failures, images: ImageCollection, victim: Classifier
) -> None:
    """Store thumbnails, before and after, of as many of the headline `failures` as a page holds."""
    index, metadata = failures.index, {"failures": len(failures)}  # a run only ever gains failures
    if metadata in map(store.read_shard_metadata, store.list_shards(EXAMPLES)):
        return

    def read_views(row: int) -> list[np.ndarray]:
        pair = images.read(int(index["image"].iat[row])), failures.read(row)
        return [pixels[get_crop_slices(victim, pixels)] for pixels in pair]

    pairs = encode_pairs(index, interleave_groups(index["label"], index["predicted"]), read_views)
    store.write_shard(EXAMPLES, "pairs", pairs, metadata)
