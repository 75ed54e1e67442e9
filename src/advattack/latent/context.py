"""Loads a search's generator, classifier and guide, checks them against each other, and accelerates them."""

import logging
import math

import numpy as np
import torch

from advattack.cores import resolve_workers
from advattack.errors import AdvattackError
from advattack.hardware import resolve_device
from advattack.latent.config import LatentConfig
from advattack.latent.searches.base import SearchOptions
from advattack.latent.spaces.generator import GeneratorSpace, count_cases, sample_probe_images
from advattack.latent.victim import Victim
from advattack.models import checks
from advattack.models.backend import accelerate_model
from advattack.models.batching import SMALL_IMAGE
from advattack.models.classifier import Classifier
from advattack.models.identity import compute_provenance
from advattack.models.trained import list_bundled_roles
from advattack.tasks.criterion import Criterion
from advattack.validation.distances import get_bundled_radii

log = logging.getLogger(__name__)
GPU_THREADS = 4  # one on the device, one stepping searches, two writing files


class SearchContext:
    """The models of a run. The constructor loads and checks them; call `warm_up` before the first query."""

    def __init__(self, config: LatentConfig) -> None:
        self.device = device = resolve_device(config.device)
        self.workers = count_threads(config.workers, device)
        generator = config.generator.load(config.dataset.kind, device)
        self.victim = Victim(config.classifier.load(config.dataset.kind, device).to(device))
        sample_images = sample_probe_images(generator, device)
        classifier = self.victim.classifier
        classifier.takes_crops = False
        expected_class_count = (
            len(config.class_names or config.dataset.get_class_names() or ()) or generator.classes
        )
        class_count, shape = (
            checks.count_classes(classifier, sample_images, expected_class_count),
            tuple(sample_images.shape[1:]),
        )
        value_count = shape[0] * max(math.prod(shape[1:]), math.prod(classifier.interface.size or shape[1:]))
        batch_size = config.chunk or get_default_batch_size(device, value_count, config.search)
        self.space = GeneratorSpace(
            generator, device, shape, count_cases(generator, class_count), class_count, batch_size
        )
        self.class_names = _resolve_class_names(
            config, generator.class_names, classifier.class_names, class_count
        )
        self.criterion = Criterion.from_target(config.target, self.class_names)
        self.labels = self._choose_labels(config)
        self.space.check_generator(config.check)
        if config.check:
            self.space.validation_batch.check(classifier)
        self.guide = self._load_guide(config) if config.search.previews else None
        uses_guide = self.guide is not None and getattr(config.search, "use_guide", True)
        self.guide_leads = uses_guide and classifier.labels_only and self.criterion.target is not None
        self.provenance = compute_provenance(
            {"classifier": classifier, "guide": self.guide, "generator": generator}, shape
        )
        radii = get_bundled_radii(config.dataset.kind, shape)
        self.radii = radii if radii and len(radii) == class_count else None
        # A batch of small images is so fast that scheduling overhead matters, so a job takes several.
        is_fast_batch = device.type == "cpu" and value_count <= SMALL_IMAGE and not config.search.previews
        # A search that asks for single rows would need too many concurrent runs to fill more than two.
        max_batches = 8 if config.search.queries_per_ask > 1 else 2
        self.batches_per_job = max_batches if is_fast_batch else 1

    def get_metadata(self) -> dict[str, object]:
        """Return the manifest entries that describe the classes and images."""
        return {
            "class_names": self.class_names,
            "labels_available": len(self.space.labels),
            "target": self.criterion.target,
            "guide_leads": self.guide_leads,
            "image_shape": self.space.shape,
            "latent_dim": self.space.dimensions,
        }

    def warm_up(self) -> dict[str, object]:
        """Accelerate the models. Return the manifest entries that affect floating-point rounding."""
        classify = self.victim.warm_up(self.space.example)
        self._accelerated_guide = (
            accelerate_model(self.guide, (self.space.example,), self.device) if self.guide else None
        )
        backend = {"generator": self.space.accelerated.backend, "classifier": classify.backend}
        return {"device": self.device.type, "backend": backend, "chunk": self.space.batch_size}

    def preview(self, latents: np.ndarray, label: int) -> tuple[np.ndarray, np.ndarray | None]:
        """Return (N, C, H, W) images in [0, 1], and the guide's (N, classes) probabilities or None."""
        images = self.space.render(latents, label)
        return images.cpu().numpy(), self._accelerated_guide(
            images
        ).cpu().numpy() if self._accelerated_guide else None

    def _choose_labels(self, config: LatentConfig) -> list[int]:
        """Return `config.labels`, or by default every label that the criterion applies to."""
        available = self.space.labels
        if config.labels and config.labels[-1] >= len(available):
            raise AdvattackError(
                f"There is no label {config.labels[-1]}. Give labels from 0 to {len(available) - 1}."
            )
        labels = np.array(config.labels or available)
        applies = self.criterion.applies_to(labels)
        if not applies.any() or (config.labels and not applies.all()):
            raise AdvattackError(
                f"target={config.target} is the correct class for label {self.criterion.target}, so it cannot be "
                "a misclassification there. Leave that label out, or choose another target."
            )
        return list(labels[applies].tolist())

    def _load_guide(self, config: LatentConfig) -> Classifier | None:
        dataset, validation_batch, guide = config.dataset.kind, self.space.validation_batch, None
        if config.guide is not None:
            guide = validation_batch.check_auxiliary_model(
                config.guide.load(dataset, self.device, "guide"), config.check
            )
        elif "guide" in list_bundled_roles(dataset):
            guide = validation_batch.load_bundled_model(dataset, "guide", "guide")
        if guide is None:
            log.warning(
                "There is no guide, so the search cannot check that an image still shows its class, and far fewer "
                "of its attacks will be confirmed. Name a second classifier, as in guide=onnx guide.path=FILE."
            )
        return guide


def _resolve_class_names(
    config: LatentConfig,
    generator_names: tuple[str, ...] | None,
    classifier_names: tuple[str, ...] | None,
    class_count: int,
) -> tuple[str, ...]:
    if names := config.class_names:
        if len(names) != class_count or len(set(names)) != class_count:
            raise AdvattackError(
                f"class_names needs {class_count} different names, one for each class in order."
            )
        return names
    candidates = (generator_names or config.dataset.get_class_names(), classifier_names)
    return next(
        (names for names in candidates if names and len(names) == class_count),
        tuple(map(str, range(class_count))),
    )


def count_threads(workers: int | str, device: torch.device) -> int:
    """Return the number of worker threads for the `workers` setting."""
    return GPU_THREADS if device.type == "cuda" and workers == "auto" else resolve_workers(workers)


def get_default_batch_size(device: torch.device, value_count: int, search: SearchOptions) -> int:
    """Return a batch size that keeps activations in the CPU cache, or saturates a GPU.

    It depends on `value_count`, the number of values in one image, and never on seeds or workers.
    """
    is_cpu = device.type == "cpu"
    if value_count <= SMALL_IMAGE:
        batch_size = 64 if is_cpu else 2048
    elif value_count <= 4096:
        batch_size = 16 if is_cpu else 1024
    elif is_cpu:
        batch_size = 8 if value_count <= 16_384 else 2
    else:
        batch_size = max(16, 2**22 >> value_count.bit_length())
    if search.previews or search.queries_per_ask == 1:  # few rows are queued at any time
        return min(batch_size, 32 if is_cpu else 128)
    return batch_size
