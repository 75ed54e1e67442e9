"""The interface of a task whose query has several margins, such as one for each object in the image.

An *instance* is what has one margin. It is searched, shrunk, audited and exported as a classifier's image is, and
one query serves all the instances of its image. A *target* is an image's ground truth, in the task's own type.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from advattack.data.image_collection import ImageCollection
from advattack.data.images import ImageDataset
from advattack.models.classifier_sources import ClassifierSource
from advattack.settings import JsonObject, settings

if TYPE_CHECKING:
    import torch

    from advattack.tasks.geometry import Geometry

type Corners = tuple[float, float, float, float]  # x0, y0, x1, y1, in pixels of the uncropped image
type AnyProblem = Problem[Any, Any]


@dataclass(frozen=True)
class Instance:
    """One thing that the model can get wrong in an image.

    Attributes:
        label: An index into the problem's class names. Results are broken down by it.
        box: Its region in the clean image, which the audit looks at. None is the whole view.
        attributes: Further breakdowns, such as {"size": "large"}. Each is a column of index.csv.
        is_background: Whether it stands for everything that must not be predicted. Such an instance is searched
            like any other, but has figures of its own, and does not count towards accuracy.
    """

    label: int
    box: Corners | None = None
    attributes: Mapping[str, str] = field(default_factory=dict)
    is_background: bool = False


@dataclass(frozen=True)
class Finding:
    """What the model did with one instance, in one query.

    Attributes:
        predicted: An index into the problem's class names.
        failure_type: A word such as "missed". It is empty if the instance does not fail.
        box: The instance's region in the queried image or, for a background, the wrong prediction's.
        score: The number that decided the outcome, such as a probability or an IoU.
        predictions: The model's boxes that a report draws, each with its caption.
    """

    predicted: int
    failure_type: str = ""
    box: Corners | None = None
    score: float | None = None
    predictions: Sequence[tuple[Corners, str]] = ()


@dataclass(frozen=True)
class ExportedImage[Target]:
    """A file of an export.

    Attributes:
        file: Its POSIX path within the export.
        index: The dataset index of its source image.
        instance_index: The instance that fails in it.
        target: The ground truth of the perturbed image.
        shape: (channels, height, width).
    """

    file: str
    index: int
    instance_index: int
    target: Target
    shape: tuple[int, int, int]


class Problem[Output, Target](ABC):
    """A task's loaded model and data. Threads call its methods concurrently.

    For each image, a run calls `read_target` or `infer_target`, then `list_instances` and `add_baseline`. For each
    perturbed query it calls `transform_target`, and grades the output against the result. A clean query is graded
    against the untransformed target.

    Attributes:
        images: The images at the size at which they are perturbed and exported. They may differ in size. Its
            `class_names` name every `Instance.label` and `Finding.predicted`. Its `labels` only balance a selection.
        is_labeled: Whether the dataset has ground truth.
        fingerprint: A SHA-256 of the model's weights or, for a function, of its name.
    """

    images: ImageCollection
    is_labeled: bool
    fingerprint: str

    def get_view(self, height: int, width: int) -> tuple[int, int, int, int]:
        """Return the (top, left, height, width) of the part of an image that `predict` gets. By default, all."""
        return 0, 0, height, width

    def calibrate_model(self, indices: np.ndarray) -> JsonObject:
        """Prepare to grade the images at these dataset indices, and return values for the summary.

        It is called once in each process, before anything is graded or checked, and may query the model.
        """
        return {}

    def check_model(self, indices: np.ndarray) -> None:  # noqa: B027
        """Raise AdvattackError if a few of these images show that the model is wrongly described."""

    @abstractmethod
    def predict(self, views: Sequence[np.ndarray]) -> Sequence[Output]:
        """Return an output for each uint8 (channels, height, width) view. It must not depend on the other views."""

    @abstractmethod
    def read_target(self, index: int) -> Target:
        """Return the ground truth of the image at a dataset index. It is called only if `is_labeled`."""

    @abstractmethod
    def infer_target(self, index: int, clean_output: Output) -> Target:
        """Return the ground truth that a clean output stands for. In `compare`, it is the old model's output."""

    @abstractmethod
    def encode_target(self, index: int) -> bytes:
        """Return bytes that change whenever `read_target(index)` does, for the digest of the data."""

    @abstractmethod
    def list_instances(self, target: Target) -> Sequence[Instance]:
        """Return the K instances of a clean image. They must not depend on the model, so that two can be paired."""

    def add_baseline(self, target: Target, clean_output: Output) -> Target:
        """Return `target` with whatever grading needs from this model's clean output. An export skips it."""
        return target

    def transform_target(self, target: Target, geometry: Geometry) -> Target:
        """Return the ground truth of a perturbed image. By default it does not depend on the pose."""
        return target

    def is_gradable(self, target: Target, instance_index: int) -> bool:
        """Return whether an instance of a transformed `target` is still in view. If not, it cannot fail.

        A search halves the pose and the occlusion until the instance that it aims at is gradable.
        """
        return True

    @abstractmethod
    def compute_margins(self, output: Output, target: Target) -> np.ndarray:
        """Return finite (K,) margins: negative for a failure, and otherwise smaller the closer one is.

        Their signs must depend on predictions alone, since `compare` uses only those. Shrinking keeps a failure
        only at a margin of -0.1 or less, so use a scale like that of log odds. An instance that is negative on
        the clean image is wrong, and is not searched.
        """

    @abstractmethod
    def describe_instance(self, output: Output, target: Target, instance_index: int) -> Finding:
        """Return the outcome of one instance. It is called for each clean instance, and for each failure."""

    def compute_statistics(self, output: Output, target: Target) -> JsonObject:
        """Return the plain values that `InstanceTask.compute_metrics` needs from one clean or sampled query."""
        return {}

    def draw_instance(
        self, view: np.ndarray, target: Target, instance_index: int, get_output: Callable[[], Output]
    ) -> np.ndarray:
        """Return a uint8 (channels, height, width) `view` as the report shows it. Boxes are overlaid separately.

        `get_output` queries the model on `view`.
        """
        return view

    def write_annotations(self, directory: Path, images: Sequence[ExportedImage[Target]]) -> None:  # noqa: B027
        """Add the ground truth of an export's images, which are in `directory`/images, in the dataset's format.

        `images` transforms a target each time that it is indexed, so iterate over it once.
        """


@settings
class InstanceTask(ABC):
    """The `task.*` settings of a `Problem`. A subclass's module imports torch only inside functions.

    Attributes:
        kind: The name of its file in configs/task.
        noun: The plural of an instance in reports, such as "objects".
        legend: Explains the report's images and scores. It is formatted with the values of `Problem.calibrate_model`.
        score_name: Names `Finding.score`, if it is a quality in 0..1 that depends on predictions alone. `compare`
            then tests its clean values, as it must where each model's margins are relative to its own.
    """

    kind: ClassVar[str]
    noun: ClassVar[str]
    legend: ClassVar[str] = ""
    score_name: ClassVar[str] = ""

    @abstractmethod
    def count_images(self, dataset: ImageDataset) -> int:
        """Return the number of the problem's images, or an upper bound, without loading a model."""

    @abstractmethod
    def load_problem(
        self, source: ClassifierSource, dataset: ImageDataset, device: torch.device
    ) -> AnyProblem:
        """Load the model and open the data, with as few queries as possible: an export calls it too.

        Raises:
            AdvattackError: The model or an annotation is invalid.
        """

    def compute_metrics(self, statistics: Sequence[JsonObject]) -> dict[str, float]:
        """Return the task's usual metrics in 0..1, from `Problem.compute_statistics` of a set of queries.

        Omit a metric that these queries leave undefined.
        """
        return {}
