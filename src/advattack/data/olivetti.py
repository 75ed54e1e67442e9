"""The Olivetti faces (AT&T Laboratories Cambridge): from ADVATTACK_DATA, else downloaded by scikit-learn."""

import numpy as np

from advattack.data.images import ImageDataset, ImageSet, Split
from advattack.errors import wrap_errors
from advattack.files import find_local_path, get_cache_directory
from advattack.settings import settings

PERSON_COUNT, IMAGES_PER_PERSON, TEST_IMAGES_PER_PERSON = 40, 10, 2
LOCAL_FILE = "olivetti/olivetti.npz"
MAX_PIXEL_VALUE = 242  # of the original files; scikit-learn divides by it


@settings
class Olivetti(ImageDataset):
    """The first two images of each person are the test set."""

    kind = "olivetti"

    def load(self, split: Split) -> ImageSet:
        pixels = np.round(_read_faces() * 255).astype(np.uint8)
        labels, rank_in_class = np.divmod(np.arange(len(pixels)), IMAGES_PER_PERSON)
        is_in_split = (rank_in_class < TEST_IMAGES_PER_PERSON) == (split == "test")
        return ImageSet(pixels[is_in_split, None], labels[is_in_split], self.get_class_names())

    def is_available(self) -> bool:
        return bool(find_local_path("ADVATTACK_DATA", LOCAL_FILE)) or any(
            get_cache_directory("data").glob("olivetti*.pkz")
        )

    def get_class_names(self) -> tuple[str, ...]:
        return tuple(f"person {number}" for number in range(PERSON_COUNT))


def _read_faces() -> np.ndarray:
    """Return float32 (400, 64, 64) pixels in 0..1. Each person's ten images are consecutive."""
    layout = (
        f"{LOCAL_FILE} holds `images`: uint8 (400, 64, 64) in 0..{MAX_PIXEL_VALUE}, in scikit-learn's order."
    )
    if path := find_local_path("ADVATTACK_DATA", LOCAL_FILE):
        with wrap_errors(f"Cannot read {path}", layout), np.load(path) as file:
            faces = file["images"]
            if faces.shape != (400, 64, 64) or faces.dtype != np.uint8 or faces.max() > MAX_PIXEL_VALUE:
                raise ValueError(f"found {faces.dtype} {faces.shape} up to {faces.max()}")
        return faces.astype(np.float32) / MAX_PIXEL_VALUE
    from sklearn.datasets import fetch_olivetti_faces

    fix = f"Without a network, point ADVATTACK_DATA at a directory where {layout}"
    with wrap_errors("Cannot download the Olivetti faces", fix):
        return fetch_olivetti_faces(data_home=get_cache_directory("data"), n_retries=1).images
