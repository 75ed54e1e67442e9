"""A tabular experiment: a table, a search, and optionally the user's own fitted models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from pydantic import InstanceOf

from advattack.data.tables import TableDataset
from advattack.errors import AdvattackError, wrap_errors
from advattack.experiment.config import ExperimentConfig
from advattack.files import hash_file, require_file
from advattack.settings import UserPath, settings
from advattack.storage import ResultStore
from advattack.tabular.criterion import TabularCriterion
from advattack.tabular.layout import get_finished_seeds
from advattack.tabular.searches import CtganSmote, TabularSearch

if TYPE_CHECKING:
    from advattack.data.table import Table
    from advattack.tabular.model_classes import FittedModel
    from advattack.tabular.row_schema import RowSchema
    from advattack.tabular.sample import Sample
    from advattack.tabular.seed_context import SeedContext
    from advattack.tabular.threat_model import ThreatModel
    from advattack.tabular.training_rows import TrainingRows
    from advattack.tabular.victims import CustomVictims


@settings
class Refit:
    """The training rows that copies of the models are fitted to."""

    path: UserPath  # training rows with their label, such as `repair` writes


@settings
class TabularConfig(ExperimentConfig):
    """The settings of a tabular run, and the objects that are lazily built from them."""

    family = "tabular"
    uses_gpu = has_images = False
    added = ("target", "refit")

    dataset: InstanceOf[TableDataset]
    search: InstanceOf[TabularSearch]
    classifier: Any = None  # one fitted model: in memory, or from a factory
    models: dict[str, Any] = field(default_factory=dict)  # several fitted models, by name
    target: Any = None  # the only incorrect class that counts
    refit: Refit | None = None  # attack copies of the models that are fitted to these rows

    @cached_property
    def custom_models(self) -> dict[str, FittedModel]:
        if self.classifier is not None and self.models:
            raise AdvattackError("Give either classifier, for one model, or models, for several.")
        return self.models if self.classifier is None else {"classifier": self._load_classifier()}

    @cached_property
    def table(self) -> Table:
        from advattack.data.table import load_table

        if not self.custom_models:
            return load_table(self.dataset, self.target)
        from advattack.tabular.model_classes import get_model_classes
        from advattack.tabular.victims import filter_known_rows

        known_classes = self.dataset.model_classes or get_model_classes(
            next(iter(self.custom_models.values()))
        )
        return filter_known_rows(self.custom_models, load_table(self.dataset, self.target, known_classes))

    @cached_property
    def schema(self) -> RowSchema:
        from advattack.tabular.row_schema import infer_schema

        return infer_schema(self.table)

    @cached_property
    def threat_model(self) -> ThreatModel:
        from advattack.tabular.threat_model import ThreatModel

        return ThreatModel(self.schema, self.table.mutable)

    @cached_property
    def criterion(self) -> TabularCriterion:
        labels = self.table.labels
        if len(labels.classes) > 2 and self.search.threshold != TabularCriterion.threshold:
            raise AdvattackError(
                f"search.threshold is for two classes, and {labels.column} has {len(labels.classes)}. Remove it."
            )
        return TabularCriterion(self.search.threshold, labels.positive, labels.target)

    @cached_property
    def custom_victims(self) -> CustomVictims | None:
        if not self.custom_models:
            return None
        from advattack.tabular.victims import CustomVictims

        victims = CustomVictims.from_models(
            self.custom_models, self.table, self.schema, self.dataset.model_classes
        )
        if self.training_rows is None:
            return victims
        return victims.refit(self.training_rows.rows, self.training_rows.labels)

    @cached_property
    def training_rows(self) -> TrainingRows | None:
        if self.refit is None:
            return None
        from advattack.tabular.training_rows import TrainingRows

        return TrainingRows.read(self.refit.path, "refit.path", self.dataset, self.table)

    @cached_property
    def provenance(self) -> dict[str, object]:
        """The hashes and inferred columns that a resumed run must match."""
        mutable_names = {column.name for column in self.threat_model.modifiable_columns}
        return {
            "table_sha256": self.table.sha256,
            "model_sha256": self.custom_victims.compute_fingerprints(self.table.features)
            if self.custom_victims
            else {},
            "refit_sha256": hash_file(require_file(self.refit.path, "refit.path")) if self.refit else None,
            "ctgan": self._uses_ctgan(),
            "columns": [
                {
                    "name": column.name,
                    "type": column.type,
                    "valid": column.describe(),
                    "mutable": column.name in mutable_names,
                }
                for column in self.schema.columns
            ],
            "ties": [dependency.names for dependency in self.schema.dependencies] or None,
        }

    def draw_sample(self, seed: int) -> Sample:
        """Return the rows of `seed`. Only the default models get a training split."""
        import numpy as np

        from advattack.tabular.sample import draw_split_sample, draw_unsplit_sample

        draw_rows = draw_unsplit_sample if self.custom_models else draw_split_sample
        sample = draw_rows(self.table, self.dataset.per_class, np.random.default_rng([seed, 0]))
        if self.custom_models or self.training_rows is None:
            return sample
        return self.training_rows.replace_training_rows(sample, seed)

    def build_seed_context(self, seed: int) -> SeedContext:
        """Draw the sample of `seed`, fit its models and score its test rows."""
        from advattack.cores import resolve_workers
        from advattack.tabular.seed import build_seed_context

        threads = resolve_workers(self.workers)
        return build_seed_context(
            seed, self.schema, self.draw_sample(seed), self.custom_victims, self.criterion, threads
        )

    @staticmethod
    def get_finished_units(store: ResultStore, config: Mapping[str, object]) -> set[int]:
        return get_finished_seeds(store)

    def get_name_components(self) -> list[str]:
        return [*super().get_name_components(), *(["diabetes"] if self.dataset.uses_fallback_data() else [])]

    def get_output_directory(self) -> Path:
        directory = super().get_output_directory()
        if self.output:
            return directory
        without_ctgan = isinstance(self.search, CtganSmote) and not self._uses_ctgan()
        return directory.with_name(f"{directory.name}-no-ctgan") if without_ctgan else directory

    def _uses_ctgan(self) -> bool:
        return isinstance(self.search, CtganSmote) and self.search.uses_ctgan

    def _load_classifier(self) -> FittedModel:
        kind = getattr(self.classifier, "kind", None)
        if kind == "live":
            return cast("FittedModel", self.classifier.model)
        if kind != "callable":
            raise AdvattackError(
                "A table's model needs predict_proba. Pass a fitted one from Python, or set "
                "classifier=callable classifier.factory=pkg.mod:fn, where fn() returns one."
            )
        from advattack.models.loading import import_factory

        with wrap_errors(
            f"{self.classifier.factory} failed", "It takes no arguments and returns a fitted model."
        ):
            return cast("FittedModel", import_factory(self.classifier.factory, "classifier.factory")())
