"""The settings of a pixel run."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import InstanceOf

from advattack.data.images import ImageDataset
from advattack.experiment.config import ExperimentConfig
from advattack.models.classifier_sources import BundledClassifier, ClassifierSource
from advattack.pixel.attacks.base import GradientAttack, PixelAttack
from advattack.pixel.schema import PixelManifest
from advattack.settings import Count, Labels, settings
from advattack.storage import EVALUATIONS, ResultStore

DEFAULT_VICTIM = BundledClassifier()
DEFAULT_CHECK_QUERIES = 1000


@settings
class PixelConfig(ExperimentConfig):
    family: ClassVar[str] = "pixel"
    non_identity_settings: ClassVar[tuple[str, ...]] = (*ExperimentConfig.non_identity_settings, "check")

    dataset: InstanceOf[ImageDataset]
    search: InstanceOf[PixelAttack]
    classifier: InstanceOf[ClassifierSource] = DEFAULT_VICTIM
    images: Count | None = None  # the number of test images, balanced over the classes; by default all
    labels: Labels | None = None  # of those images, only these classes
    target: int | str | None = None  # only this predicted class counts as a success
    check: bool = True

    def __post_init__(self) -> None:
        if self.target is not None:
            object.__setattr__(self, "search", dataclasses.replace(self.search, targeted=True))
        # MNIST's default victim has no convolution, so Grad-CAM gets a bundled CNN unless a model was chosen.
        if self.classifier is DEFAULT_VICTIM and self.dataset.kind == "mnist" and self.search.needs_gradcam():
            object.__setattr__(self, "classifier", BundledClassifier(role="judge1"))

    def get_check_queries(self) -> int:
        """Return the budget of the check for masked gradients. The paper's faces experiment has none by default."""
        if not isinstance(self.search, GradientAttack):
            return 0
        if self.search.check_queries is not None:
            return self.search.check_queries
        is_paper_attack = self.dataset.kind == "olivetti" and self.search.kind == "fgsm_gradcam"
        return 0 if is_paper_attack and self.classifier == DEFAULT_VICTIM else DEFAULT_CHECK_QUERIES

    @staticmethod
    def get_finished_units(store: ResultStore, config: Mapping[str, Any]) -> set[int]:
        counts = PixelManifest.from_json(store.manifest).class_counts
        requested_labels = set(config["labels"] or range(len(counts)))
        expected_count = sum(count for label, count in enumerate(counts) if label in requested_labels)
        return {
            seed
            for seed, images in get_finished_images(store).items()
            if sum(label in requested_labels for label in images.values()) == expected_count
        }


def get_finished_images(store: ResultStore) -> dict[int, dict[int, int]]:
    """Return {seed: {image index: label}} for the stored images."""
    finished: dict[int, dict[int, int]] = defaultdict(dict)
    for metadata in map(store.read_shard_metadata, store.list_shards(EVALUATIONS)):
        finished[metadata["seed"]].update(zip(metadata["images"], metadata["labels"], strict=True))
    return finished
