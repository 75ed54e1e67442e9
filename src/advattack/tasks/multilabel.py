"""`task=multilabel`: a label that was correct crosses the threshold."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from advattack.data.file_scanning import format_names, warn_once
from advattack.data.image_targets import TaggedImages, get_declared_names, open_tagged_images
from advattack.data.images import ImageDataset, get_default_class_names
from advattack.errors import AdvattackError, suggest_name
from advattack.models.class_names import ClassNames
from advattack.models.classifier_sources import ClassifierSource
from advattack.settings import JsonObject, settings
from advattack.spreadsheet import write_csv
from advattack.tasks.fixed_view import CHECK_BATCH_SIZE, FixedViewProblem
from advattack.tasks.instances import ExportedImage, Finding, Instance, InstanceTask

if TYPE_CHECKING:
    import torch

    from advattack.models.classifier import Classifier
    from advattack.tasks.geometry import Geometry

NO_LABEL = "nothing"
# Each costs a query budget. With only one, a single wrong label in the clean image would exempt all the others.
MAX_BACKGROUNDS = 4
MAX_LOG_ODDS = 16.0  # float32 cannot tell a higher probability from 1
TIE_MARGIN = 1e-30  # an absent label that is exactly at the threshold is predicted, so it fails
BLANKED_BORDER = 2  # pixels around a hidden region, which interpolation blends with it
CHECKED_IMAGE_COUNT = 24


@settings
class Multilabel(InstanceTask):
    """A label is predicted from the probability `threshold`."""

    kind = "multilabel"
    noun = "labels"
    legend = (
        "The score is the label's probability. For a spurious label, it starts at the likeliest absent one's."
    )
    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5

    def count_images(self, dataset: ImageDataset) -> int:
        return len(open_tagged_images(dataset).images)

    def load_problem(
        self, source: ClassifierSource, dataset: ImageDataset, device: torch.device
    ) -> TaggingProblem:
        tagged = open_tagged_images(dataset)
        classifier = source.load(dataset.kind, device).to(device)
        return TaggingProblem(self.threshold, classifier, tagged, get_declared_names(dataset))

    def compute_metrics(self, statistics: Sequence[JsonObject]) -> dict[str, float]:
        """Return micro and macro F1. The latter averages over the labels that are present or predicted."""
        hits, misses, extras = (
            Counter(label for entry in statistics for label in entry[key])
            for key in ("found", "missed", "spurious")
        )
        if not (errors := misses + extras) and not hits:
            return {}
        scores = [2 * hits[label] / (2 * hits[label] + errors[label]) for label in hits + errors]
        return {
            "micro_f1": 2 * hits.total() / (2 * hits.total() + errors.total()),
            "macro_f1": math.fsum(scores) / len(scores),
        }


@dataclass(frozen=True)
class Tags:
    """The ground truth of one image.

    Attributes:
        index: The image's dataset index.
        present: The sorted class indices of its labels.
        clean_output: The model's output for the clean image.
        get_control_output: For a perturbed image, the cached `TaggingProblem._query_control`.
    """

    index: int
    present: np.ndarray
    clean_output: np.ndarray | None = None
    get_control_output: Callable[[], np.ndarray | None] | None = None


class TaggingProblem(FixedViewProblem[np.ndarray, Tags]):
    """An output is each label's log odds minus the threshold's, so a label is predicted from 0.

    An image's instances are its labels, and then a few backgrounds that share out the absent labels.
    """

    def __init__(
        self, threshold: float, classifier: Classifier, tagged: TaggedImages, declared_names: tuple[str, ...]
    ) -> None:
        super().__init__(classifier, tagged.images)
        self.threshold, self.has_flag_columns = threshold, bool(tagged.flag_columns)
        self.is_labeled = tagged.tags is not None
        self.names = self._resolve_class_names(tagged, declared_names)
        self.tags, self.is_scored = _match_tags(tagged.tags or (), self.names)
        self.images = self.images.replace(class_names=(*self.names.names, NO_LABEL))

    def check_model(self, indices: np.ndarray) -> None:
        super().check_model(indices)
        indices = indices[:CHECKED_IMAGE_COUNT]
        batches = itertools.batched(indices.tolist(), CHECK_BATCH_SIZE)
        values = np.concatenate([self.compute_vectors(self.read_views(batch)) for batch in batches])
        actual = "probabilities" if values.min() >= 0 and values.max() <= 1 else "logits"
        if self.classifier.interface.outputs not in (actual, "labels"):
            raise AdvattackError(
                f"The classifier's outputs run from {values.min():.3g} to {values.max():.3g}, so they look like "
                f"{actual}. Set classifier.outputs={actual}."
            )
        if self.is_labeled and not self.classifier.labels_only:
            is_present = np.stack([self._to_flags(self.tags[index]) for index in indices])
            self.check_separation(
                values[:, self.is_scored].ravel(),
                is_present[:, self.is_scored].ravel(),
                "present from absent labels",
                "List its labels in order in classifier.classes. ",
            )

    def predict(self, views: Sequence[np.ndarray]) -> list[np.ndarray]:
        from scipy.special import logit

        values, kind = self.compute_vectors(views).astype(np.float64), self.classifier.interface.outputs
        if values.shape[1] != len(self.names.names):
            raise AdvattackError(
                f"The classifier has {values.shape[1]} outputs, and {len(self.names.names)} classes are named. "
                "List one for each output in classifier.classes."
            )
        is_flag = np.isin(values, (0, 1)).all(1, keepdims=True) & (kind == "labels")
        log_odds = (
            logit(values.clip(0, 1)).clip(-MAX_LOG_ODDS, MAX_LOG_ODDS) if kind == "probabilities" else values
        )
        outputs = np.where(is_flag, values - 0.5, log_odds - logit(self.threshold))
        return list(np.where(outputs >= 0, 1.0, -1.0) if kind == "labels" else outputs)

    def read_target(self, index: int) -> Tags:
        return Tags(index, self.tags[index])

    def infer_target(self, index: int, clean_output: np.ndarray) -> Tags:
        return Tags(index, np.flatnonzero(clean_output >= 0))

    def encode_target(self, index: int) -> bytes:
        return self.tags[index].tobytes() + b"\n"

    def list_instances(self, target: Tags) -> list[Instance]:
        background = Instance(len(self.names.names), is_background=True)
        return [*map(Instance, target.present.tolist()), *[background] * len(self._split_absent(target))]

    def add_baseline(self, target: Tags, clean_output: np.ndarray) -> Tags:
        return dataclasses.replace(target, clean_output=clean_output)

    def transform_target(self, target: Tags, geometry: Geometry) -> Tags:
        query_control = functools.partial(self._query_control, target.index, geometry)
        return dataclasses.replace(target, get_control_output=functools.cache(query_control))

    def compute_margins(self, output: np.ndarray, target: Tags) -> np.ndarray:
        absent_margins = [-output[labels].max() - TIE_MARGIN for labels in self._split_absent(target)]
        return np.append(self._restore_hidden(output, target)[target.present], absent_margins)

    def describe_instance(self, output: np.ndarray, target: Tags, instance_index: int) -> Finding:
        from scipy.special import expit, logit

        nothing = len(self.names.names)
        if is_present := instance_index < len(target.present):
            label = int(target.present[instance_index])
        else:
            absent = self._split_absent(target)[instance_index - len(target.present)]
            label = int(absent[output[absent].argmax()])
        score = None if self.classifier.labels_only else float(expit(output[label] + logit(self.threshold)))
        if output[label] >= 0:
            return Finding(label, "" if is_present else "spurious", score=score)
        return Finding(nothing, "missed" if is_present else "", score=score)

    def compute_statistics(self, output: np.ndarray, target: Tags) -> JsonObject:
        is_present, is_predicted = self._to_flags(target.present), (output >= 0) & self.is_scored
        is_lost = self._restore_hidden(output, target) < 0
        masks = {
            "found": is_present & is_predicted,
            "missed": is_present & is_lost,
            "spurious": ~is_present & is_predicted,
        }
        return {key: np.flatnonzero(mask).tolist() for key, mask in masks.items()}

    def write_annotations(self, directory: Path, images: Sequence[ExportedImage[Tags]]) -> None:
        import pandas as pd

        names, rows = self.names.names, []
        for image in images:
            if self.has_flag_columns:
                flags = self._to_flags(image.target.present).astype(int)
                cells = {names[label]: flags[label] for label in np.flatnonzero(self.is_scored)}
            else:
                cells = {"labels": ";".join(names[label] for label in image.target.present)}
            rows.append({"file": image.file, **cells})
        write_csv(pd.DataFrame(rows, columns=None if rows else ["file", "labels"]), directory / "labels.csv")

    def _to_flags(self, labels: np.ndarray) -> np.ndarray:
        return np.isin(np.arange(len(self.names.names)), labels)

    def _split_absent(self, target: Tags) -> list[np.ndarray]:
        """Return the absent labels of each background instance."""
        absent = np.flatnonzero(~self._to_flags(target.present) & self.is_scored)
        return np.array_split(absent, min(MAX_BACKGROUNDS, len(absent))) if len(absent) else []

    def _restore_hidden(self, output: np.ndarray, target: Tags) -> np.ndarray:
        """Return `output`, with the clean values of the lost labels whose evidence may be out of view.

        A tag has no position. So the clean image is queried with the regions blanked that the perturbation moves
        out of the frame or occludes, and a label that is lost there too is not counted as lost.
        """
        assert target.clean_output is not None
        is_lost = self._to_flags(target.present) & (target.clean_output >= 0) & (output < 0)
        if (
            not (is_lost.any() and target.get_control_output)
            or (control := target.get_control_output()) is None
        ):
            return output
        return np.where(is_lost & (control < 0), target.clean_output, output)

    def _query_control(self, index: int, geometry: Geometry) -> np.ndarray | None:
        """Return the output for the clean image with its hidden regions blanked, or None if it has none."""
        from scipy.ndimage import binary_dilation

        if not (is_hidden := self.crop_view(geometry.is_hidden[None])[0]).any():
            return None
        blanked = self.read_views([index])[0].copy()
        blanked[:, binary_dilation(is_hidden, iterations=BLANKED_BORDER)] = np.median(blanked, (1, 2))[
            :, None
        ]
        return self.predict([blanked])[0]

    def _resolve_class_names(self, tagged: TaggedImages, declared_names: tuple[str, ...]) -> ClassNames:
        """Without names from the user or the model, take the columns' order, or sort the tags as scikit-learn does."""
        if declared_names and not (self.classifier.names and declared_names[0] == "0"):
            return ClassNames(declared_names)
        if self.classifier.names:
            return self.classifier.names
        class_count = self.classifier.classes or self.compute_vectors(self.read_views([0])).shape[1]
        names = tagged.flag_columns or tuple(sorted({tag for tags in tagged.tags or () for tag in tags}))
        if all(map(str.isdecimal, names)):
            return ClassNames(get_default_class_names(class_count))
        if len(names) != class_count:
            raise AdvattackError(
                f"The classifier has {class_count} outputs, and the dataset has {len(names)} labels: "
                f"{format_names(names)}. List the model's labels in order in classifier.classes."
            )
        return ClassNames(names)


def _match_tags(tag_lists: Sequence[Sequence[str]], names: ClassNames) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each image's sorted class indices, and a boolean mask of the classes that are scored.

    A tag that the model lacks may be its other name for a class that no tag matches, so those are not scored then.
    """

    def match_tag(tag: str) -> list[int]:
        if len(matches := names.match_name(tag)) == 1:
            return matches
        if tag.isdecimal() and int(tag) < len(names.names):
            return [int(tag)]
        word_matches = [*map(match_tag, tag.split())] if " " in tag else []  # tags separated by spaces
        return [*itertools.chain(*word_matches)] if all(word_matches) else []

    labels_by_tag = {tag: match_tag(tag) for tag in {*itertools.chain(*tag_lists)}}
    is_scored = np.ones(len(names.names), bool)
    if unknown := sorted(tag for tag, labels in labels_by_tag.items() if not labels):
        if len(unknown) == len(labels_by_tag):
            raise AdvattackError(
                f"The classifier has none of the dataset's labels, such as {unknown[0]!r}. "
                f"{suggest_name(unknown[0], names.names)} Or list its labels in order in classifier.classes."
            )
        is_scored = np.isin(np.arange(len(names.names)), [*itertools.chain(*labels_by_tag.values())])
        warn_once(
            f"The classifier lacks {len(unknown):,} of the dataset's labels: {format_names(unknown)}. Only the "
            f"{is_scored.sum():,} labels that both have are scored."
        )
    labels = [sorted({label for tag in tags for label in labels_by_tag[tag]}) for tags in tag_lists]
    return [np.array(row, np.int64) for row in labels], is_scored
