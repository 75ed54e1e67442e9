"""`task=FUNCTION`: the user's `function(outputs, targets)` returns the margin."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from advattack.data.image_targets import open_image_targets
from advattack.data.images import ImageDataset
from advattack.errors import AdvattackError, wrap_errors
from advattack.models.classifier_sources import ClassifierSource
from advattack.settings import is_in_memory, settings
from advattack.spreadsheet import write_csv
from advattack.tasks.fixed_view import CHECK_BATCH_SIZE, INPUT_FIX, FixedViewProblem
from advattack.tasks.instances import ExportedImage, Finding, Instance, InstanceTask

if TYPE_CHECKING:
    import torch

    from advattack.models.classifier import Classifier

type MarginFunction = Callable[[Any, Any], Any]

CLASS_NAMES = ("correct", "incorrect")
MISSING_FUNCTION_MESSAGE = "The task was a Python function. Pass it again from Python, as task=."
_FIX = "It is called as function(outputs, targets) on a batch, and returns a margin for each image."


@settings
class FunctionTask(InstanceTask):
    """`function` is a callable, or names one as package.module:function."""

    kind = "function"
    noun = "outputs"
    legend = "The score is the margin that the function returned."
    function: object

    def resolve_function(self) -> MarginFunction:
        """Return the callable. A stored result has only a placeholder for one that was passed from Python."""
        if callable(self.function):
            return self.function
        if is_in_memory(self.function):
            raise AdvattackError(MISSING_FUNCTION_MESSAGE)
        from advattack.models.loading import import_factory

        return import_factory(str(self.function), "task")

    def count_images(self, dataset: ImageDataset) -> int:
        return len(open_image_targets(dataset)[0])

    def load_problem(
        self, source: ClassifierSource, dataset: ImageDataset, device: torch.device
    ) -> FunctionProblem:
        return FunctionProblem(self, source.load(dataset.kind, device).to(device), dataset)


@dataclass(frozen=True)
class FunctionTarget:
    """The ground truth of one image.

    Attributes:
        batch: The `targets` argument: a batch of one label, or the clean outputs.
        scale: Raises a clean margin below 1 to 1, since shrinking needs margins of that order.
    """

    batch: object
    scale: float = 1.0


class FunctionProblem(FixedViewProblem[object, FunctionTarget]):
    """An output is the model's own return value, sliced to a batch of one image."""

    def __init__(self, task: FunctionTask, classifier: Classifier, dataset: ImageDataset) -> None:
        images, self.read_label = open_image_targets(dataset)
        super().__init__(classifier, images)
        self.task, self.is_labeled = task, self.read_label is not None
        self.label_names = images.class_names if images.labels is not None else ()
        self.images = self.images.replace(class_names=CLASS_NAMES)

    def check_model(self, indices: np.ndarray) -> None:
        views = self.read_views(indices[:CHECK_BATCH_SIZE])
        for index, output, repeated in zip(
            indices.tolist(), self.predict(views), self.predict(views), strict=False
        ):
            target = self.read_target(index) if self.is_labeled else self.infer_target(index, output)
            if not np.isclose(
                self._call_function(output, target), self._call_function(repeated, target), atol=1e-5
            ):
                raise AdvattackError(
                    "The task gives different margins for the same image. Switch off the model's dropout or noise."
                )

    def predict(self, views: Sequence[np.ndarray]) -> list[object]:
        import torch

        with torch.no_grad(), wrap_errors(f"The classifier failed on {views[0].shape} images", INPUT_FIX):
            outputs = self.classifier.call_network(self.stack_views(views))
        with wrap_errors(
            "Cannot split the classifier's outputs", "Return an entry for each image of the batch."
        ):
            return [_slice_batch(outputs, index, len(views)) for index in range(len(views))]

    def read_target(self, index: int) -> FunctionTarget:
        import torch

        assert self.read_label is not None
        label = self.read_label(index)
        if (array := _to_numeric_array(label)) is None:
            return FunctionTarget([label])
        if not self.classifier.differentiable:
            return FunctionTarget(array[None])
        tensor = torch.tensor(array[None])
        return FunctionTarget(tensor.float() if tensor.is_floating_point() else tensor)

    def infer_target(self, index: int, clean_output: object) -> FunctionTarget:
        return FunctionTarget(clean_output)

    def encode_target(self, index: int) -> bytes:
        assert self.read_label is not None
        return _format_label(self.read_label(index)).encode(errors="replace") + b"\n"

    def list_instances(self, target: FunctionTarget) -> list[Instance]:
        return [Instance(0)]

    def add_baseline(self, target: FunctionTarget, clean_output: object) -> FunctionTarget:
        margin = self._call_function(clean_output, target)
        return replace(target, scale=1 / margin if 1e-12 < margin < 1 else 1.0)

    def compute_margins(self, output: object, target: FunctionTarget) -> np.ndarray:
        return np.array([target.scale * self._call_function(output, target)])

    def describe_instance(self, output: object, target: FunctionTarget, instance_index: int) -> Finding:
        margin = self._call_function(output, target)
        return Finding(int(margin < 0), "negative_margin" if margin < 0 else "", score=margin)

    def write_annotations(self, directory: Path, images: Sequence[ExportedImage[FunctionTarget]]) -> None:
        """Write labels.csv, with each class's name, each text, or each other label as JSON."""
        import pandas as pd

        if self.read_label is not None:
            rows = []
            for image in images:
                label: Any = self.read_label(image.index)
                rows.append(
                    (image.file, self.label_names[label] if self.label_names else _format_label(label))
                )
            write_csv(pd.DataFrame(rows, columns=["file", "label"]), directory / "labels.csv")

    def _call_function(self, output: object, target: FunctionTarget) -> float:
        """The function gets copies, because the clean outputs and the targets are reused."""
        function = self.task.resolve_function()
        with wrap_errors("The task's function failed", _FIX):
            margins = np.array(_to_builtin(function(copy.deepcopy(output), copy.deepcopy(target.batch))))
        if margins.size != 1 or margins.dtype.kind not in "iuf" or not np.isfinite(margins).all():
            raise AdvattackError(
                f"The task's function returned {margins!s:.60} for a batch of one image. It must return one finite "
                "number for each image, which is negative for a failure."
            )
        return float(margins.item())


def _slice_batch(outputs: Any, index: int, count: int) -> object:
    """Return entry `index` of `count`, as a batch of one on the CPU. A dict or a tuple holds several batches."""
    if isinstance(outputs, Mapping):
        values = {key: _slice_batch(value, index, count) for key, value in outputs.items()}
        return values if isinstance(outputs, dict) and type(outputs) is dict else type(outputs)(**values)
    if isinstance(outputs, tuple):
        entries = [_slice_batch(value, index, count) for value in outputs]
        return outputs._make(entries) if hasattr(outputs, "_make") else tuple(entries)
    if len(outputs) != count:
        raise ValueError(f"got {len(outputs)} entries for {count} images")
    entry = outputs[index : index + 1]
    return entry.to("cpu", copy=True) if hasattr(entry, "detach") else copy.deepcopy(entry)


def _to_builtin(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def _to_numeric_array(label: object) -> np.ndarray | None:
    try:
        array = np.array(label)
    except ValueError:  # it is ragged
        return None
    return array if array.dtype.kind in "biuf" else None


def _format_label(label: object) -> str:
    if isinstance(label, str):
        return label
    return json.dumps(
        label, default=lambda value: _to_builtin(value) if hasattr(value, "tolist") else vars(value)
    )
