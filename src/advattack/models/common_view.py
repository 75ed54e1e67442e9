"""Gives a dataset one input shape for a model whose input shape follows each image's aspect ratio."""

import logging
from collections import Counter

import numpy as np
from PIL import ImageOps

from advattack.data.image_collection import ImageCollection, convert_image, to_array
from advattack.errors import wrap_errors
from advattack.imaging import to_image
from advattack.models.classifier import Classifier

log = logging.getLogger(__name__)


def read_resized(
    images: ImageCollection, index: int, classifier: Classifier, channels: int | None = None
) -> np.ndarray:
    """Return the image at `index`, converted to `channels` and resized for `classifier`."""
    image = convert_image(images.read(index), channels)
    with wrap_errors(
        f"Cannot resize {images.get_source(index)} for the {classifier.name}", "Crop or remove it."
    ):
        return classifier.resize_image(image)


def fit_to_common_view(images: ImageCollection, classifier: Classifier) -> ImageCollection:
    """Return `images`, resized for `classifier` so that the network's input has one shape.

    That shape is the most common in a sample. An image with another is center-cropped to it, so the model's
    preprocessing still turns each returned image into exactly the queried input.
    """

    def get_view_size(image: np.ndarray) -> tuple[int, int]:
        return classifier.get_crop_box(*image.shape[1:])[2:]

    def read_image(index: int) -> np.ndarray:
        if get_view_size(resized := read_resized(images, index, classifier)) == (height, width):
            return resized
        original = to_image(convert_image(images.read(index), classifier.interface.channels))
        return to_array(ImageOps.fit(original, (width, height)))

    if classifier.common_view_size is None:  # training images then get the size of the test images
        size_counts = Counter(
            get_view_size(read_resized(images, int(index), classifier))
            for index in images.get_sample_indices()
        )
        classifier.common_view_size = size_counts.most_common(1)[0][0]
        if len(size_counts) > 1:
            log.warning(
                "The %s's input shape follows each image's aspect ratio, and a run has one shape: images with "
                "another ratio are center-cropped to height %d and width %d.",
                classifier.name,
                *classifier.common_view_size,
            )
    height, width = classifier.common_view_size
    return images.replace(read=read_image)
