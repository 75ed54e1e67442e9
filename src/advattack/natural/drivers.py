"""Connects a runner to a classifier, or to the model of an `InstanceTask`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from advattack.models.backend import accelerate_model
from advattack.models.inputs import check_on_images
from advattack.natural.classifier_oracle import ClassifierOracle
from advattack.natural.config import ImageSearchConfig
from advattack.natural.context import ExperimentContext, ImageContext
from advattack.natural.instances.context import InstanceContext
from advattack.natural.instances.oracle import InstanceOracle
from advattack.natural.instances.provenance import InstanceVerifier
from advattack.natural.journal import Journal, LineJournal
from advattack.natural.oracle import EvaluationContext, Oracle
from advattack.natural.provenance import ClassifierVerifier, ProvenanceVerifier
from advattack.natural.schema import TaskManifest
from advattack.storage import ResultStore
from advattack.tasks.classification import Classification
from advattack.tasks.instances import InstanceTask


class ModelDriver(ABC):
    """The steps of a run that depend on the kind of model. Creating one loads the model.

    Attributes:
        pads_batches: Whether `chunk` affects the outputs' last bits, so that a resume must keep it.
    """

    context: ImageContext
    pads_batches = False

    @cached_property
    @abstractmethod
    def verifier(self) -> ProvenanceVerifier[Any]:
        """Its first use reads every selected image."""

    @abstractmethod
    def check_model(self) -> None:
        """Refuse a model that is wrongly described, unless `check` is off."""

    @abstractmethod
    def start_model(self) -> str:
        """Prepare for `create_oracle`, and return the name of the model's backend."""

    @abstractmethod
    def count_setup_queries(self) -> int:
        """Return the queries that were made outside any oracle."""

    @abstractmethod
    def create_oracle(
        self,
        store: ResultStore,
        unit: int,
        dataset_indices: np.ndarray,
        shared: EvaluationContext,
        report_progress: Callable[[int], None],
    ) -> Oracle:
        """Return the oracle of one work unit, which resumes from the unit's journal in `store`."""

    def describe_task(self) -> TaskManifest | None:
        return None


class ClassifierDriver(ModelDriver):
    context: ExperimentContext

    def __init__(self, config: ImageSearchConfig) -> None:
        self.context = ExperimentContext(config)
        self.pads_batches = not self.context.classifier.is_function

    @cached_property
    def verifier(self) -> ClassifierVerifier:
        return ClassifierVerifier(self.context)

    def check_model(self) -> None:
        context = self.context
        if isinstance(context.config.task, Classification):  # the check assumes one top class
            check_on_images(context.classifier, context.images, context.config.check)

    def start_model(self) -> str:
        context = self.context
        example = context.read_clean_views(context.indices.take(range(context.batch_size), mode="wrap"))
        self.model = accelerate_model(context.classifier, (example,), context.device, with_logits=True)
        return self.model.backend

    def count_setup_queries(self) -> int:
        return self.context.classifier.query_count.count

    def create_oracle(
        self,
        store: ResultStore,
        unit: int,
        dataset_indices: np.ndarray,
        shared: EvaluationContext,
        report_progress: Callable[[int], None],
    ) -> Oracle:
        journal = Journal(store, unit, self.context.record_dtype)
        return ClassifierOracle(self.context, dataset_indices, shared, report_progress, journal, self.model)


class InstanceDriver(ModelDriver):
    context: InstanceContext

    def __init__(self, config: ImageSearchConfig) -> None:
        self.context = InstanceContext(config)

    @cached_property
    def verifier(self) -> InstanceVerifier:
        return InstanceVerifier(self.context)

    def check_model(self) -> None:
        if self.context.config.check:
            self.context.calibrate_model()
            self.context.problem.check_model(self.context.indices)

    def start_model(self) -> str:
        self.context.calibrate_model()
        return self.context.task.kind

    def count_setup_queries(self) -> int:
        return self.context.extra_query_count.take_count()

    def create_oracle(
        self,
        store: ResultStore,
        unit: int,
        dataset_indices: np.ndarray,
        shared: EvaluationContext,
        report_progress: Callable[[int], None],
    ) -> Oracle:
        return InstanceOracle(
            self.context, dataset_indices, shared, report_progress, LineJournal(store, unit)
        )

    def describe_task(self) -> TaskManifest:
        task = self.context.task
        calibration = self.context.calibrate_model()
        return TaskManifest(
            kind=task.kind,
            noun=task.noun,
            calibration=calibration,
            legend=task.legend.format(**calibration),
            score_name=task.score_name,
        )


def create_driver(config: ImageSearchConfig) -> ModelDriver:
    return InstanceDriver(config) if isinstance(config.task, InstanceTask) else ClassifierDriver(config)
