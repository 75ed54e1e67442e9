"""A result with a rating page, in which an image's gray level tells its group."""

import json

import numpy as np
import pandas as pd

from advattack.storage import ResultStore
from advattack.storage.failures import Failures
from advattack.validation import ratings
from advattack.validation.rating_page import write_rating_page

CLASS_NAMES = ["</script><script>document.title='taken'</script>", 'b & "c"', "unattacked"]
FIRST_REAL_LEVEL = 100


def make_gray_image(level):
    return np.full((1, 8, 8), level, np.uint8)


def create_rated_store(directory, labels=(0, 1, 0, 1, 0, 1, 0), real_labels=(0, 1, 2, 2), **columns):
    """Attack i has the level i, and the first four are confirmed. Real images start at `FIRST_REAL_LEVEL`."""
    identity = {"family": "latent", "models": {"classifier": directory.name}}
    store = ResultStore.create(directory, {}, identity, {"class_names": CLASS_NAMES})
    index = pd.DataFrame({"label": labels, "confirmed": np.arange(len(labels)) < 4, **columns})
    write_rating_page(
        store,
        "audit",
        Failures(index, make_gray_image),
        np.array(real_labels, int),
        lambda index: make_gray_image(FIRST_REAL_LEVEL + index),
    )
    return store


def read_groups(store):
    return json.loads((store.path / ratings.FILE).read_text())["groups"]
