"""The settings of a natural run."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, InstanceOf

from advattack.data.images import ImageDataset
from advattack.errors import AdvattackError
from advattack.experiment.config import ExperimentConfig, hash_values
from advattack.experiment.custom_code import hash_code
from advattack.latent.fitness import F2, AnyFitness
from advattack.latent.searches.base import SearchOptions
from advattack.models.classifier_sources import BundledClassifier, ClassifierSource
from advattack.natural import shards
from advattack.natural.schema import NaturalManifest
from advattack.natural.space import Natural
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import PERTURBATIONS
from advattack.settings import Count, Index, Labels, as_list, settings
from advattack.storage import ResultStore
from advattack.tasks.base import Task
from advattack.tasks.classification import Classification
from advattack.tasks.instances import InstanceTask

DEFAULT_BUDGET, MAX_BUDGET = 20, 10_000
DEFAULT_SHRINK_BUDGET = 60
UNITS_PER_TASK = 20  # of a SLURM array: enough to repay loading the model
EXPECTED_SEARCH_QUERIES, EXPECTED_SHRINK_FRACTION = 8, 0.5  # for each image; they pace the progress bar
CLASSIFIER_SETTINGS = ("labels", "target", "min_confidence", "judges")
INSTANCE_SETTINGS = ("reference", "predictions_only")


@settings
class StorageConfig:
    probabilities: Count | Literal["all"] = 5  # the top ones of each query. The label's is always stored


@settings
class ImageSearchConfig(ExperimentConfig):
    """The model, data and audit settings of any search over perturbations of real images."""

    unit = "block"
    added = ("target", "task", "min_confidence", "reference", "predictions_only")
    non_identity_settings = (
        # `labels` decides which images a work unit has.
        *(name for name in ExperimentConfig.non_identity_settings if name != "labels"),
        *("blocks", "chunk", "check", "audit", "judges", "shipped_judges"),
    )
    # A normalized magnitude is stored as a whole number of steps, of which 1 has `resolution`.
    resolution: ClassVar[int] = 100
    step_dtype: ClassVar[str] = "i1"

    dataset: InstanceOf[ImageDataset]
    search: InstanceOf[SearchOptions]
    classifier: InstanceOf[ClassifierSource] = BundledClassifier()
    task: InstanceOf[Task] | InstanceOf[InstanceTask] = Classification()
    labels: Labels | None = None
    images: Count | None = None  # how many test images, taken evenly from the classes; by default all
    target: int | str | None = None  # the only prediction that counts, by index or name
    min_confidence: Annotated[float, Field(gt=0, lt=1)] | None = None  # of a wrong prediction that counts
    blocks: Annotated[tuple[Index, ...], BeforeValidator(as_list)] | None = None  # by default all
    store: StorageConfig = StorageConfig()
    chunk: Count | None = None  # the most images in a request to the model; by default tuned
    check: bool = True
    audit: bool = True
    judges: dict[str, InstanceOf[ClassifierSource]] = dataclasses.field(default_factory=dict)
    shipped_judges: bool = True
    # `compare` sets these two for an InstanceTask: the model whose clean predictions stand for missing ground
    # truth, and whether the search sees only the signs of the margins.
    reference: InstanceOf[ClassifierSource] | None = None
    predictions_only: bool = False

    def check_task_settings(self) -> None:
        """Raise ValueError if a setting does not apply to the kind of task."""
        has_instances = isinstance(self.task, InstanceTask)
        for name in CLASSIFIER_SETTINGS if has_instances else INSTANCE_SETTINGS:
            if (value := getattr(self, name)) is not None and value is not False and value != {}:
                raise ValueError(f"{name}= does not apply to task={self.task.kind}. Leave it out")
        if has_instances and self.search.reads_probabilities:
            raise ValueError(
                f"search={self.search.kind} needs a classifier's probabilities. With task={self.task.kind}, use "
                "search=adaptive or search=random"
            )

    @property
    def ranges(self) -> PerturbationRanges:
        """Every perturbation that the run may apply."""
        raise NotImplementedError

    @property
    def expected_query_count(self) -> float:
        """For each image."""
        raise NotImplementedError

    @cached_property
    def units_per_seed(self) -> int:
        """Known without the model. Where it or `labels` leaves images out, a seed's last units are empty."""
        if isinstance(self.task, InstanceTask):
            image_count = self.task.count_images(self.dataset)
        else:
            image_count = len(self.dataset.open_images("test", hold_out=False))
        return max(1, shards.count_units(min(image_count, self.images or image_count)))

    def hash_custom_code(self, classes: int) -> dict[str, str]:
        return super().hash_custom_code(classes) | self.hash_perturbation_code()

    def hash_perturbation_code(self) -> dict[str, str]:
        """Return a digest of the custom perturbations, for the manifest. It is empty if there are none."""
        definitions = {
            entry.name: [entry.limit, entry.form, entry.decimals, hash_code(entry.function)]
            for entry in self.ranges.functions
            if entry.name not in PERTURBATIONS
        }
        return {"the custom perturbations": hash_values(definitions)} if definitions else {}

    def get_units(self) -> tuple[int, ...]:
        all_units = shards.get_seed_units(self.seeds, self.units_per_seed)
        if unknown := set(self.blocks or ()) - set(all_units):
            raise AdvattackError(
                f"These seeds have no block {min(unknown)}. Leave out blocks=, or add seeds."
            )
        return tuple(sorted(set(self.blocks or all_units)))

    @classmethod
    def get_stored_units(cls, store: ResultStore) -> Iterable[int]:
        return shards.get_seed_units(
            store.config["seeds"], NaturalManifest.from_json(store.manifest).units_per_seed
        )

    @staticmethod
    def get_finished_units(store: ResultStore, config: Mapping[str, Any]) -> set[int]:
        manifest = NaturalManifest.from_json(store.manifest)
        units = shards.get_seed_units(config["seeds"], manifest.units_per_seed)
        empty_units = {
            unit
            for unit in units
            if unit % manifest.units_per_seed >= shards.count_units(manifest.image_count)
        }
        return empty_units | set(shards.get_finished_shards(store))

    def count_units_per_task(self, runs: int | None, batch: int) -> int:
        """A run is one image."""
        return math.ceil(runs / shards.UNIT_SIZE) if runs else UNITS_PER_TASK


@settings
class NaturalConfig(ImageSearchConfig):
    family = "natural"

    space: InstanceOf[Natural] | None = None
    fitness: AnyFitness = F2()
    control: Index | Literal["auto"] = "auto"  # images that uniform random search gets too
    survey: Index | Literal["auto"] = "auto"  # images of the sensitivity analysis

    def __post_init__(self) -> None:
        search = self.search
        if self.space is None:
            raise ValueError(f"search={search.kind} perturbs real images. Add space=natural")
        if search.kind == "guided":
            raise ValueError("search=guided needs a generator. With space=natural, use search=adaptive")
        self.check_task_settings()
        if search.budget is None and search.generations == SearchOptions().generations:
            object.__setattr__(self, "search", dataclasses.replace(search, budget=DEFAULT_BUDGET))
        if max(self.search.queries, self.shrink_budget) > MAX_BUDGET:
            raise ValueError(
                f"an image gets at most {MAX_BUDGET:,} queries. Lower search.budget or search.shrink"
            )

    @property
    def ranges(self) -> PerturbationRanges:
        assert self.space is not None
        return self.space.ranges

    @property
    def shrink_budget(self) -> int:
        shrink = self.search.shrink
        return DEFAULT_SHRINK_BUDGET if shrink is None or shrink is True else int(shrink)

    @property
    def expected_query_count(self) -> float:
        return EXPECTED_SEARCH_QUERIES + EXPECTED_SHRINK_FRACTION * self.shrink_budget

    def get_name_components(self) -> list[str]:
        return [self.dataset.kind, "natural", self.search.kind]
