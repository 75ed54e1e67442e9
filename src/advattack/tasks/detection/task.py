"""The settings of `task=detection`, and its metrics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from advattack.data.boxes.formats import open_box_dataset
from advattack.data.images import ImageDataset
from advattack.models.classifier_sources import ClassifierSource
from advattack.settings import JsonObject, settings
from advattack.tasks.detection.average_precision import compute_average_precision
from advattack.tasks.detection.options import DetectionOptions
from advattack.tasks.instances import AnyProblem, InstanceTask

if TYPE_CHECKING:
    import torch


@settings
class Detection(InstanceTask, DetectionOptions):
    """An object that was found is missed or misclassified, or a box appears on nothing."""

    kind = "detection"
    noun = "objects"

    def count_images(self, dataset: ImageDataset) -> int:
        annotated = open_box_dataset(dataset)
        return len(annotated.images if annotated else dataset.open_images("test", hold_out=False))

    def load_problem(
        self, source: ClassifierSource, dataset: ImageDataset, device: torch.device
    ) -> AnyProblem:
        from advattack.tasks.detection.problem import DetectionProblem

        return DetectionProblem(self, source, dataset, device)

    def compute_metrics(self, statistics: Sequence[JsonObject]) -> dict[str, float]:
        return compute_average_precision(statistics)
