"""The model and the selected images of a natural run, divided into work units."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from typing import ClassVar

import cv2
import numpy as np
import torch

from advattack.cores import resolve_workers
from advattack.data.image_collection import ImageCollection
from advattack.errors import AdvattackError
from advattack.hardware import limit_torch_threads, resolve_device, use_exact_float32
from advattack.models.auto_training import load_or_train
from advattack.models.black_box import NumpyFunction
from advattack.models.inputs import load_model_images
from advattack.natural.config import ImageSearchConfig
from advattack.natural.journal import build_record_dtype
from advattack.natural.perturbed_images import PerturbedImages
from advattack.natural.schema import OutcomeRow
from advattack.natural.shards import UNIT_SIZE, count_units
from advattack.perturbations.opencv_renderer import Parameters, SourceImage
from advattack.perturbations.render_parameters import Box, RenderParameters
from advattack.tasks.criterion import Criterion

MAX_IMAGES = 2_000_000
CHECKSUM_BATCH_SIZE = 256
CPU_BATCH_PIXELS = 8192  # larger images fill a core one at a time, and so need no padding
CACHE_BYTES = 200_000_000  # of decoded images, so that a small directory is read only once


class ImageContext(ABC):
    """The images that a run selects, for any kind of model.

    Attributes:
        indices: The dataset indices of the selected images, shuffled so that every work unit mixes the classes.
        work_units: `indices`, split into one seed's work units.
        shape: (channels, height, width) of the model's view of the first image.
        ranges: The config's perturbations that apply to these images.
    """

    cuda_batch_size: ClassVar[int] = UNIT_SIZE

    def __init__(self, config: ImageSearchConfig, device: torch.device, images: ImageCollection) -> None:
        self.config, self.device, self.images = config, device, images
        self.criterion = Criterion.from_target(config.target, self.images.class_names)
        self._cache: dict[int, SourceImage] = {}
        self.indices = np.random.RandomState(0).permutation(self._select_images())
        self.work_units = np.array_split(self.indices, count_units(len(self.indices)))
        first = self.read_image(self.indices[0])
        self.shape = first.channels, first.view.height, first.view.width
        self.ranges = config.ranges.restrict_to_channels(first.channels)
        if not self.ranges.names:
            raise AdvattackError(
                f"The perturbations {', '.join(config.ranges.names)} require 3-channel images, got {first.channels}. "
                "Add a perturbation such as blur."
            )

    @abstractmethod
    def get_view(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return the (top, left, height, width) of the part of an image that the model sees."""

    @property
    def is_labeled(self) -> bool:
        return self.images.labels is not None

    @property
    def batch_size(self) -> int:
        """The `chunk` setting, or its default for the device. No query has more images than a work unit."""
        if self.config.chunk:
            return min(self.config.chunk, UNIT_SIZE)
        if self.device.type == "cuda":
            return self.cuda_batch_size
        return max(1, CPU_BATCH_PIXELS // math.prod(self.shape[1:]))

    def read_image(self, index: int) -> SourceImage:
        """Return the image at a dataset index, resized as the model's preprocessing would."""
        if (image := self._cache.get(index)) is None:
            pixels = self.images.read(int(index))
            image = SourceImage(pixels, Box(*self.get_view(*pixels.shape[1:])))
            if len(self._cache) * pixels.nbytes < CACHE_BYTES:
                self._cache[index] = image
        return image

    def find_stored_index(self, row: OutcomeRow) -> int:
        """Return the dataset index of a stored row's image, wherever added or removed files have moved it, or -1."""
        return self._indices_by_source.get(row.source, -1) if self.images.sources else row.image

    def read_stored_image(self, row: OutcomeRow) -> SourceImage:
        """Return the image of a stored row, which must be unchanged."""
        index = self.find_stored_index(row)
        if not 0 <= index < len(self.images) or (image := self.read_image(index)).checksum != row.checksum:
            raise AdvattackError(
                f"{row.source} is missing, or is not the image that this run attacked. Failures are rendered from "
                "their source images: restore it, or give dataset.path= where the images are now."
            )
        return image

    def build_parameters(self, magnitudes: Mapping[str, float], image: SourceImage) -> Parameters:
        """Return the render parameters of one image's active perturbations."""
        expanded = self.ranges.expand_magnitudes(magnitudes)
        return RenderParameters.from_arrays(
            expanded, image.view.height, image.view.width, image.channels, self.ranges.functions
        )

    def render_failure(self, row: OutcomeRow, *, cropped: bool = False) -> np.ndarray:
        """Return a stored failure as uint8 (channels, height, width): as exported, or `cropped` to the view."""
        image = self.read_stored_image(row)
        parameters = self.build_parameters(json.loads(row.changes), image)
        return image.render_view(parameters, 0) if cropped else image.render_full(parameters, 0)

    def read_clean_subject(self, row: OutcomeRow) -> np.ndarray:
        """Return the uint8 (channels, height, width) region of a clean image that raters look at."""
        return self.read_stored_image(row).clean_view

    def render_subject(self, row: OutcomeRow) -> np.ndarray:
        """As `read_clean_subject`, in the row's failure."""
        return self.render_failure(row, cropped=True)

    def render_reference(self, row: OutcomeRow) -> np.ndarray:
        """Return the image that the audit compares `render_subject` with."""
        return self.read_clean_subject(row)

    def render_example(self, row: OutcomeRow) -> list[np.ndarray]:
        """Return a failure's clean and perturbed views, as the report shows them."""
        return [self.read_stored_image(row).clean_view, self.render_failure(row, cropped=True)]

    def compute_data_digest(self) -> str:
        """Hash the selected images and labels. Reading them all finds a damaged one before any work is done."""
        with self.create_pool() as pool:
            return self.images.compute_digest(self.indices, self._compute_checksum, pool, CHECKSUM_BATCH_SIZE)

    def _compute_checksum(self, index: int) -> np.uint32:
        return np.uint32(self.read_image(index).checksum)

    def create_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(resolve_workers(self.config.workers), initializer=_configure_worker)

    @cached_property
    def _indices_by_source(self) -> dict[str, int]:
        return {source: index for index, source in enumerate(self.images.sources or ())}

    def _select_images(self) -> np.ndarray:
        indices, labels, requested_labels = (
            np.arange(len(self.images)),
            self.images.labels,
            self.config.labels,
        )
        if requested_labels and labels is None:
            raise AdvattackError(
                "These images have no labels. Leave out labels=, or arrange them as CLASS/IMAGE.jpg."
            )
        if labels is not None:
            if absent := sorted(set(requested_labels or ()) - set(labels.tolist())):
                raise AdvattackError(
                    f"No test image has the label {absent[0]}. They run from {labels.min()} to {labels.max()}."
                )
            is_requested = np.isin(labels, requested_labels or labels)
            indices = indices[is_requested & self.criterion.applies_to(labels, self.images.alternatives)]
        if not len(indices):
            raise AdvattackError("Every selected image is of the target's own class. Choose other labels.")
        if min(len(indices), self.config.images or len(indices)) > MAX_IMAGES:
            raise AdvattackError(
                f"A run takes at most {MAX_IMAGES:,} images, got {len(indices):,}. Set images=."
            )
        return indices[self.images.select(indices).get_balanced_indices(self.config.images)]


class ExperimentContext(ImageContext):
    """Loads the classifier and opens the images, whose views all have one shape."""

    def __init__(self, config: ImageSearchConfig) -> None:
        device = resolve_device(config.device)
        self.classifier = load_or_train(config.classifier, config.dataset, device).to(device)
        if isinstance(self.classifier.network, NumpyFunction):
            self.classifier.network.max_batch_size = config.chunk
        super().__init__(config, device, load_model_images(self.classifier, config.dataset))

    def get_view(self, height: int, width: int) -> tuple[int, int, int, int]:
        return self.classifier.get_crop_box(height, width)

    @property
    def record_dtype(self) -> np.dtype:
        """Of the journal. It holds every class's probability only for a search that reads them."""
        class_count, stored_count = len(self.images.class_names), self.config.store.probabilities
        top_count = class_count if stored_count == "all" else min(class_count, stored_count)
        probability_count = class_count if self.config.search.reads_probabilities else 0
        return build_record_dtype(
            len(self.ranges.names), self.config.step_dtype, top_count, probability_count
        )

    def read_clean_views(self, indices: np.ndarray) -> torch.Tensor:
        """Return the model's uint8 (N, channels, height, width) views of the clean images, on the device."""
        return torch.from_numpy(np.stack([self.read_image(index).clean_view for index in indices])).to(
            self.device
        )

    def build_space(self, indices: np.ndarray) -> PerturbedImages:
        """Return the search space of the images at these dataset indices."""
        labels = np.full(len(indices), -1) if self.images.labels is None else self.images.labels[indices]
        with self.create_pool() as pool:
            images = list(pool.map(self.read_image, indices))
        return PerturbedImages(
            images, labels, self.ranges, self.device, self.images.get_alternatives(indices)
        )


def _configure_worker() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # for this thread. Denormals are slow on Intel, and ResNet50 makes many


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Give torch and OpenCV one thread each, so that an output's last bits do not depend on `workers`."""
    previous_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        with limit_torch_threads(1), use_exact_float32():
            yield
    finally:
        cv2.setNumThreads(previous_count)
