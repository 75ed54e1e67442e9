"""The settings of a latent run."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, InstanceOf, model_validator

from advattack.data.images import ImageDataset
from advattack.experiment.config import ExperimentConfig
from advattack.latent.fitness import F1, F2, AnyFitness
from advattack.latent.searches.base import SearchOptions
from advattack.models.classifier_sources import BundledClassifier, ClassifierSource
from advattack.models.generator_sources import BundledGenerator, GeneratorSource
from advattack.settings import Labels, Seeds, settings
from advattack.storage import ResultStore

MAX_BATCH_SIZE = 65_536
MAX_RUNS_PER_TASK = 512
DEFAULT_CLASS_COUNT = 10  # for sizing a cluster task when only the models know the class count


@settings
class StorageConfig:
    """Which queries have their latent stored."""

    latents: Literal["attacks", "all", "none"] = "attacks"


@settings
class LatentConfig(ExperimentConfig):
    """A search of a generator's latent space, with one run for each seed and label."""

    family = "latent"
    non_identity_settings = (
        *ExperimentConfig.non_identity_settings,
        "audit",
        "judges",
        "shipped_judges",
        "probe",
        "check",
    )
    persisted_settings = (*ExperimentConfig.persisted_settings, "probe")

    dataset: InstanceOf[ImageDataset]
    search: InstanceOf[SearchOptions]
    fitness: AnyFitness = F2()
    classifier: InstanceOf[ClassifierSource] = BundledClassifier()
    generator: InstanceOf[GeneratorSource] = BundledGenerator()
    guide: InstanceOf[ClassifierSource] | None = None  # by default the dataset's, for a search that takes one
    seeds: Seeds = tuple(range(30))
    labels: Labels | None = None
    target: int | str | None = None  # the only prediction that counts as a success, by index or name
    class_names: tuple[str, ...] | None = None
    store: StorageConfig = StorageConfig()
    chunk: Annotated[int, Field(ge=1, le=MAX_BATCH_SIZE)] | None = None  # images in a batch; by default tuned
    check: bool = True
    audit: bool = True
    judges: dict[str, InstanceOf[ClassifierSource]] = dataclasses.field(default_factory=dict)
    shipped_judges: bool = True
    probe: bool | None = None  # whether to validate on DINOv2 features; by default, for all images but digits

    @model_validator(mode="after")
    def _reject_incompatible_settings(self) -> Self:
        if self.search.shrink is not None:
            raise ValueError("only natural failures are shrunk. Add space=natural, or remove search.shrink")
        if self.guide is not None and not self.search.previews:
            raise ValueError(f"search={self.search.kind} takes no guide. Use search=guided, or remove guide=")
        labels_only = getattr(self.classifier, "outputs", None) == "labels"
        if labels_only and self.search.uses_fitness and type(self.fitness) is F1 and self.target is None:
            raise ValueError(
                f"with classifier.outputs=labels, fitness=f1 is always 0 and cannot lead search={self.search.kind}. "
                "Use fitness=f2"
            )
        return self

    def get_name_components(self) -> list[str]:
        return [*super().get_name_components(), self.fitness.kind]

    @staticmethod
    def get_finished_units(store: ResultStore, config: Mapping[str, Any]) -> set[int]:
        from advattack.latent.shards import get_finished_seeds

        return get_finished_seeds(store, config["labels"])

    def count_units_per_task(self, runs: int | None, batch: int) -> int:
        """Return the seeds per cluster task: enough (seed, label) runs to fill a batch."""
        runs = runs or min(MAX_RUNS_PER_TASK, math.ceil(batch / self.search.queries_per_ask))
        return math.ceil(
            runs / len(self.labels or self.dataset.get_class_names() or range(DEFAULT_CLASS_COUNT))
        )
