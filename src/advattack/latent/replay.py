"""Regenerates a finished run's images from its stored latents."""

from functools import cached_property

import numpy as np
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.hardware import resolve_device
from advattack.latent.config import LatentConfig
from advattack.latent.context import SearchContext, count_threads
from advattack.latent.schema import LatentManifest
from advattack.latent.spaces.generator import GeneratorSpace
from advattack.latent.victim import Victim
from advattack.models.identity import verify_model
from advattack.storage import ResultStore
from advattack.tasks.criterion import Criterion

MAX_CPU_BATCH_SIZE = 32


class Replay:
    """The models of a stored run.

    They come from `context` if there is one. Otherwise each is loaded on first use and verified against the manifest.
    """

    def __init__(
        self, store: ResultStore, config: LatentConfig, context: SearchContext | None = None
    ) -> None:
        if store.config["store"]["latents"] == "none":
            raise AdvattackError(
                f"{store.path} was run with store.latents=none, so its images cannot be regenerated. "
                "Run it again without that setting."
            )
        self.store, self.config = store, config
        self.manifest = LatentManifest.from_json(store.manifest)
        self.criterion = Criterion(self.manifest.target)
        self.device = resolve_device(config.device)
        self.workers = count_threads(config.workers, self.device)
        if context is not None:
            self.space, self.victim = context.space, context.victim

    @cached_property
    def space(self) -> GeneratorSpace:
        manifest = self.manifest
        generator = self.config.generator.load(self.config.dataset.kind, self.device)
        verify_model(self.store, "generator", generator, manifest.image_shape)
        batch_size = manifest.batch_size
        if self.device.type == "cpu" and manifest.device != "cpu":
            batch_size = min(batch_size, MAX_CPU_BATCH_SIZE)
        return GeneratorSpace(
            generator,
            self.device,
            manifest.image_shape,
            manifest.label_count,
            len(manifest.class_names),
            batch_size,
        )

    @cached_property
    def victim(self) -> Victim:
        victim = Victim(self.config.classifier.load(self.config.dataset.kind, self.device))
        classifier = victim.classifier
        classifier.takes_crops = False
        classifier.classes = classifier.classes or len(self.manifest.class_names)
        shape, pixels = self.manifest.image_shape, self.space.validation_batch.pixels
        verify_model(self.store, "classifier", classifier, shape, pixels)
        victim.warm_up(self.space.example)
        return victim

    @cached_property
    def is_exact(self) -> bool:
        """Whether regenerated images are bit-identical to those that the search queried."""
        now = (self.device.type, self.space.batch_size, self.space.accelerated.backend)
        return now == (self.manifest.device, self.manifest.batch_size, self.manifest.backend["generator"])

    def verify_provenance(self, names: set[str]) -> None:
        """Check that the overridden settings in `names` still describe the stored run.

        The dataset only supplies real images to the audit, so a custom dataset may be added or moved.
        """
        dataset_types = {self.config.dataset.kind, self.store.config["dataset"]["kind"]}
        if len(dataset_types) > 1 and not dataset_types <= {"images", "live"}:
            raise AdvattackError(f"{self.store.path} was made with another dataset. Leave out dataset=.")
        if "guide" in names:
            raise AdvattackError("A guide takes part in the search alone. Leave out guide=.")
        if names & {"generator", "classifier"}:
            _ = self.victim if "classifier" in names else self.space  # loading rejects a different model

    def find_victim(self) -> Victim | None:
        """Return the victim, or None if it was an in-memory object or its file is missing or modified."""
        try:
            return self.victim
        except AdvattackError:
            return None

    def verify_predictions(self, images: Tensor, predicted: np.ndarray) -> np.ndarray:
        """Return a boolean (N,) mask: the top-1 class equals `predicted`.

        Skips inference when replay is bit-exact. Otherwise one differing pixel can flip a low-margin prediction.
        """
        if self.is_exact or not len(images):
            return np.ones(len(images), bool)
        return np.asarray(self.victim.query(images, in_budget=False).argmax(1) == predicted)
