"""`space=generator`: a vector is a conditional generator's latent, and a case is one of its classes."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.imaging import to_bytes
from advattack.latent.spaces.base import Space
from advattack.models import checks
from advattack.models.backend import AcceleratedModel, accelerate_model
from advattack.models.generator import Generator
from advattack.validation.validators import PROBES, ValidationBatch

VALIDATION_IMAGE_COUNT = 64
MAX_BATCHES_IN_MEMORY = 16
MAX_VALUES_IN_MEMORY = 2**22  # limits the images in memory to tens of megabytes


class GeneratorSpace(Space):
    """The generator on a device, at a fixed batch size. It generates the first `cases` of the `classes`."""

    def __init__(
        self,
        generator: Generator,
        device: torch.device,
        shape: tuple[int, ...],
        cases: int,
        classes: int,
        batch_size: int,
    ) -> None:
        self.generator, self.device, self.shape = generator.to(device), device, shape
        self.dimensions, self.labels, self.classes = generator.latent_dim, np.arange(cases), classes
        self.batch_size = batch_size
        # The maximum number of images that any step holds in memory.
        self.max_images = batch_size * int(
            np.clip(MAX_VALUES_IN_MEMORY // (batch_size * np.prod(shape)), 1, MAX_BATCHES_IN_MEMORY)
        )

    def render(self, vectors: np.ndarray, cases: np.ndarray | int) -> Tensor:
        z, labels = torch.tensor(vectors).float(), torch.tensor(cases).expand(len(vectors))
        return self.accelerated(z, labels.contiguous())

    def split_batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Yield consecutive slices of `rows`, each of at most `max_images`."""
        return (rows[start : start + self.max_images] for start in range(0, len(rows), self.max_images))

    def render_batches(self, vectors: np.ndarray, label: int) -> Iterator[Tensor]:
        return (self.render(batch, label) for batch in self.split_batches(vectors))

    @cached_property
    def accelerated(self) -> AcceleratedModel:
        return accelerate_model(self.generator, self._sample_inputs(self.batch_size), self.device)

    @cached_property
    def example(self) -> Tensor:
        """One batch of unsearched images."""
        return self.accelerated(*self._sample_inputs(self.batch_size))

    @cached_property
    def validation_batch(self) -> ValidationBatch:
        z, labels = self._sample_inputs(VALIDATION_IMAGE_COUNT)
        batches = zip(z.split(PROBES), labels.split(PROBES), strict=True)
        pixels = torch.cat([torch.from_numpy(to_bytes(self.generator(*batch))) for batch in batches])
        return ValidationBatch(
            pixels.to(self.device), labels, self.classes, "the generator's unsearched samples"
        )

    def check_generator(self, thoroughly: bool) -> None:
        """Always try the last class, because a generator need not declare its class count."""
        z, labels = self._sample_inputs(PROBES)
        checks.sample_images(self.generator, z, torch.full_like(labels, self.labels[-1]))
        if thoroughly:
            checks.check_generator(self.generator, z, labels)

    def _sample_inputs(self, count: int) -> tuple[Tensor, Tensor]:
        z, labels = sample_baseline_latents(self.generator, len(self.labels), count)
        return z.to(self.device), labels.to(self.device)


def sample_probe_images(generator: Generator, device: torch.device) -> Tensor:
    """Return a few images of class 0, from which the image shape and the class count are inferred."""
    z, labels = (tensor.to(device) for tensor in sample_baseline_latents(generator, 1, PROBES))
    return checks.sample_images(generator.to(device), z, labels).nan_to_num().clamp(0, 1)


def count_cases(generator: Generator, classes: int) -> int:
    """Return how many of the classifier's `classes` the generator supports."""
    cases = generator.classes or classes
    if cases > classes or (generator.class_names and cases < classes):
        raise AdvattackError(
            f"The generator makes {cases} classes and the classifier has {classes}. "
            "Choose the dataset= or generator= that the classifier was trained for."
        )
    return cases


def sample_baseline_latents(generator: Generator, classes: int, count: int) -> tuple[Tensor, Tensor]:
    """Return fixed (count, latent_dim) latents, and (count,) labels distributed over the classes."""
    z = torch.randn(count, generator.latent_dim, generator=torch.Generator().manual_seed(0))
    return z, torch.arange(count) * max(1, classes // count) % classes
