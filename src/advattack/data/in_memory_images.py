"""`dataset=live`: images passed from Python, as a tensor, an array, a list or a torch Dataset."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import numpy as np
from PIL import Image
from pydantic import BeforeValidator

from advattack.data.image_collection import ImageCollection
from advattack.data.image_files import normalize_image
from advattack.data.user_images import ImageSource, UserImages
from advattack.errors import AdvattackError, wrap_errors
from advattack.settings import settings

SAMPLE_COUNT = 32
_FIX = "Give a tensor, an array, a list or a torch Dataset of images, and one label for each or none."


class Data:
    """Wraps an in-memory value, so that a stored config has a placeholder instead of a long list."""

    def __init__(self, value: Any) -> None:
        self.value = value


WrappedData = Annotated[
    Any, BeforeValidator(lambda value: value if isinstance(value, Data | None) else Data(value))
]


@settings
class InMemoryImages(UserImages):
    """Images passed from Python.

    Attributes:
        images: A sequence of images or of (image, label) pairs, or the pair (images, labels).
        labels: One label for each image.
    """

    kind = "live"
    images: WrappedData
    labels: WrappedData = None

    def is_available(self) -> bool:
        return not isinstance(self.images.value, str)  # config.yaml stores a placeholder string

    def get_title(self) -> str:
        return "The dataset"

    def open_sources(self) -> dict[str, ImageSource]:
        return {"train": self._source}

    def open_with_targets(self) -> tuple[ImageCollection, Callable[[int], object] | None]:
        """Return the images without labels, and a function from an index to its label as it was passed."""
        images, labels = self._unpack_values()

        def read_target(index: int) -> object:
            with wrap_errors(f"Cannot read label {index} of the dataset"), self._read_lock:
                target = _unpack_item(images[int(index)])[1] if labels is None else labels[int(index)]
            return _to_numpy(target) if hasattr(target, "detach") else target

        collection = self.open_source(self._open_unlabeled(images))
        if labels is not None:
            with wrap_errors("Cannot read the dataset's labels", "Give one for each image."):
                labels = labels.to_numpy() if hasattr(labels, "iloc") else labels
                if len(labels) != len(images):
                    raise ValueError(f"there are {len(images):,} images and {len(labels):,} labels")
        return collection, None if read_target(0) is None else read_target

    def _unpack_values(self) -> tuple[Any, Any]:
        """Return the images, and the labels if they were passed separately."""
        if not self.is_available():
            raise AdvattackError("These images were passed from Python. Pass them again, as dataset=.")
        images, labels = self.images.value, self.labels and self.labels.value
        if labels is None and isinstance(images, tuple) and len(images) == 2 and not _are_two_images(*images):
            return images
        return images, labels

    @functools.cached_property
    def _read_lock(self) -> threading.Lock:
        return threading.Lock()  # a Dataset need not be thread-safe

    @functools.cached_property
    def _source(self) -> ImageSource:
        images, labels = self._unpack_values()
        source = self._open_unlabeled(images)
        with wrap_errors("Cannot read the dataset", _FIX):
            if labels is None and _unpack_item(images[0])[1] is not None:
                labels = [_unpack_item(images[index])[1] for index in range(source.count)]
            classes = None if labels is None else _convert_labels(labels, source.count)
        return dataclasses.replace(source, classes=classes)

    def _open_unlabeled(self, images: Any) -> ImageSource:
        with wrap_errors("Cannot read the dataset", _FIX):
            if not (count := len(images)):
                raise ValueError("it is empty")

        def open_item(index: int) -> Image.Image:
            with wrap_errors(f"Cannot read image {index} of the dataset"):
                with self._read_lock:
                    image = _unpack_item(images[int(index)])[0]
                return normalize_image(
                    image if isinstance(image, Image.Image) else _to_image(_to_numpy(image))
                )

        sample = [open_item(index) for index in range(0, count, max(1, count // SAMPLE_COUNT))]
        if open_item(0).tobytes() != sample[0].tobytes():
            raise AdvattackError(
                "The dataset gives another image at each reading. Remove its random transforms."
            )
        # Tensors of one size have been through the user's transform. Pillow images have not.
        is_pillow = isinstance(_unpack_item(images[0])[0], Image.Image)
        has_uniform_size = len({image.size for image in sample}) == 1 and not is_pillow

        def open_and_check_size(index: int) -> Image.Image:
            if (image := open_item(index)).size != sample[0].size and has_uniform_size and self.size is None:
                raise AdvattackError(
                    f"Image {index} of the dataset has another size than the rest. Set dataset.size."
                )
            return image

        names = tuple(map(str, getattr(images, "classes", ())))  # as torchvision's datasets have them
        return ImageSource(count, None, open_and_check_size, "image {}".format, names, has_uniform_size)


def _are_two_images(first: object, second: object) -> bool:
    """Distinguish a tuple of two images from (images, labels), where the labels may be vectors or masks."""
    return _is_one_item(first) and _is_one_item(second) and not np.isscalar(_unpack_item(second)[0])


def _is_one_item(value: object) -> bool:
    shape = tuple(getattr(value, "shape", ()))
    has_image_shape = len(shape) == 2 or (len(shape) == 3 and min(shape[0], shape[2]) <= 4)
    return has_image_shape or isinstance(value, Image.Image | tuple | dict)


def _unpack_item(item: object) -> tuple[object, object]:
    """Return the image and the label, or None, of a dataset item."""
    if isinstance(item, dict):  # a row of a Hugging Face dataset
        return item["image" if "image" in item else "img"], item.get("label")
    image, label, *_ = (*item, None) if isinstance(item, tuple | list) else (item, None)
    return image, label


def _to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


def _convert_labels(labels: Iterable[object], count: int) -> np.ndarray:
    """Return (count,) int64 indices or names for labels that are integers, one-hot vectors or strings."""
    values = np.array([_to_numpy(label).squeeze() for label in labels])
    if values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
        values = values.argmax(1)
    if values.shape != (count,):
        raise ValueError(f"there are {count:,} images, and the labels have shape {values.shape}")
    if values.dtype.kind == "f" and (values % 1).any():
        raise ValueError("the labels are not whole numbers")
    return values.astype(np.int64 if values.dtype.kind in "iubf" else str)


def _to_image(pixels: np.ndarray) -> Image.Image:
    if pixels.ndim == 3 and len(pixels) in (1, 3, 4) and pixels.shape[2] > 4:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or pixels.shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"its shape is {pixels.shape}. An image has a height, a width and 1 or 3 channels")
    max_value = 1 if pixels.dtype.kind in "fb" else 255
    if not -1e-3 <= pixels.min() <= pixels.max() <= max_value + 1e-3:
        raise ValueError(
            f"its values run from {pixels.min():.3g} to {pixels.max():.3g}. Give floats in 0..1 or uint8, and "
            "leave normalising to classifier.mean and classifier.std"
        )
    pixels = (pixels * np.float32(255)).round() if max_value == 1 else pixels
    return Image.fromarray((pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).astype(np.uint8))
