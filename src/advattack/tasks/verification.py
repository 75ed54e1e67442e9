"""`task=verification`: a pair that was decided correctly crosses the similarity threshold."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import logging
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field
from tqdm import tqdm

from advattack.data.file_scanning import scan_files
from advattack.data.identity_pairs import Gallery, Pairs, read_pairs
from advattack.data.image_collection import ImageCollection
from advattack.data.image_directory import ImageDirectory, open_image_files
from advattack.data.images import ImageDataset
from advattack.errors import AdvattackError
from advattack.imaging import to_image
from advattack.models.classifier_options import PublishedOptions
from advattack.models.classifier_sources import ClassifierSource
from advattack.settings import Index, JsonObject, settings
from advattack.spreadsheet import write_csv
from advattack.tasks.fixed_view import CHECK_BATCH_SIZE, FixedViewProblem
from advattack.tasks.instances import ExportedImage, Finding, Instance, InstanceTask

if TYPE_CHECKING:
    import torch

    from advattack.models.classifier import Classifier

log = logging.getLogger(__name__)
CLASS_NAMES = ("same identity", "different identity")
DEFAULT_IMPOSTOR_COUNT = 2
TIE_TOLERANCE = 1e-6  # of a cosine. Batches of different sizes round differently
MARGIN_SCALE = 4  # for each standard deviation of the clean pairs' similarities


@settings
class Verification(InstanceTask):
    """A pair is accepted from a threshold on the cosine similarity of its embeddings.

    Attributes:
        false_accept_rate: The fraction of the clean impostor pairs that the threshold may accept.
        threshold: A cosine similarity that replaces the calibrated threshold.
        impostors: The impostor pairs to search for each image. By default all in a file of pairs, and otherwise 2.
    """

    kind = "verification"
    noun = "pairs"
    legend = (
        "Each image is above its unperturbed reference. The score is their cosine similarity, and a pair is "
        "accepted from {threshold:.3f}."
    )
    false_accept_rate: Annotated[float, Field(ge=0, lt=1)] = 0.01
    threshold: Annotated[float, Field(gt=-1, lt=1)] | None = None
    impostors: Index | None = None

    def count_images(self, dataset: ImageDataset) -> int:
        return len(open_pairs(dataset).probes)

    def load_problem(
        self, source: ClassifierSource, dataset: ImageDataset, device: torch.device
    ) -> VerificationProblem:
        paired = open_pairs(dataset)
        if isinstance(source, PublishedOptions):
            from advattack.models.embedders import load_embedder

            return VerificationProblem(
                self, load_embedder(source, is_hub=source.kind == "hub").to(device), paired
            )
        return VerificationProblem(self, source.load(dataset.kind, device).to(device), paired)

    def compute_metrics(self, statistics: Sequence[JsonObject]) -> dict[str, float]:
        rates = {}
        for name in ("false_reject", "false_accept"):
            if pair_count := sum(entry[name][1] for entry in statistics):
                rates[f"{name}_rate"] = sum(entry[name][0] for entry in statistics) / pair_count
        return rates


@dataclasses.dataclass(frozen=True)
class PairedImages:
    """A dataset's pairs.

    Attributes:
        images: The probes and the references.
        probes: The indices of the images that are perturbed.
        get_pairs: Maps one of `probes` to its pairs.
        is_listed: Whether a file lists the pairs.
    """

    images: ImageCollection
    probes: Sequence[int]
    get_pairs: Callable[[int], Pairs]
    is_listed: bool


def open_pairs(dataset: ImageDataset) -> PairedImages:
    """Read the file of pairs in `dataset.annotations`, or pair the images by their labels."""
    if (
        isinstance(dataset, ImageDirectory)
        and isinstance(path := dataset.annotations, Path)
        and not _is_label_table(dataset)
    ):
        if not (root := dataset.path or path.parent).is_dir():
            raise AdvattackError(f"There is no directory {root}. Check dataset.path and dataset.annotations.")
        images = open_image_files(dataset, scan_files([root])[0], root)
        pairs = read_pairs(path, images.sources or ())
        return PairedImages(images, list(pairs), pairs.__getitem__, is_listed=True)
    images = dataset.open_images("test", hold_out=False)
    return PairedImages(
        images, range(len(images)), Gallery(images.labels, len(images)).get_pairs, is_listed=False
    )


def _is_label_table(dataset: ImageDirectory) -> bool:
    """A table that gives each file's identity has two columns, or a named one. A pair takes three."""
    try:
        return dataset.label is not None or len(dataset.read_label_table().header) == 2
    except AdvattackError:
        return False


def calibrate_threshold(similarities: np.ndarray, is_genuine: np.ndarray, false_accept_rate: float) -> float:
    """Return a threshold that accepts at most `false_accept_rate` of the impostor pairs, and the most pairs.

    It lies midway between the nearest rejected and accepted pairs, so that no clean pair is a tie.

    Args:
        similarities: (P,) of the clean pairs, with at least one impostor pair.
        is_genuine: Boolean (P,).
        false_accept_rate: In [0, 1).
    """
    impostors = np.sort(similarities[~is_genuine])[::-1]
    highest_rejected = float(impostors[int(false_accept_rate * len(impostors) + 1e-9)])
    accepted = similarities[similarities > highest_rejected + TIE_TOLERANCE]
    return (highest_rejected + float(accepted.min(initial=1 + 2 * TIE_TOLERANCE))) / 2


class VerificationProblem(FixedViewProblem[np.ndarray, Pairs]):
    """An output is a unit vector. A probe's instances are the first of its pairs, and the metrics use them all."""

    def __init__(self, task: Verification, classifier: Classifier, paired: PairedImages) -> None:
        super().__init__(classifier, paired.images)
        if classifier.labels_only:
            raise AdvattackError(
                "task=verification compares embeddings. Leave out classifier.outputs=labels."
            )
        self.task, self.paired, self.all_images = task, paired, self.images
        self.is_labeled = paired.is_listed or paired.images.labels is not None
        self.images = self.images.select(paired.probes).replace(class_names=CLASS_NAMES)
        self.embeddings: dict[int, np.ndarray] = {}  # of the references, by their index in `all_images`
        self._compute_checksum = functools.cache(
            lambda index: zlib.crc32(self.all_images.read(index).tobytes())
        )
        self.threshold = self.similarity_std = float("nan")
        self.clean_pairs = np.zeros(0), np.zeros(0, bool)  # their similarities, and which are genuine

    def calibrate_model(self, indices: np.ndarray) -> JsonObject:
        pairs_by_probe = {self.paired.probes[index]: self.read_target(index) for index in indices.tolist()}
        references = {
            reference for pairs in pairs_by_probe.values() for reference in pairs.references.tolist()
        }
        embeddings = self._embed_images(sorted(references | pairs_by_probe.keys()))
        self.embeddings = {reference: embeddings[reference] for reference in references}
        similarities = np.concatenate(
            [self._compute_similarities(embeddings[probe], pairs) for probe, pairs in pairs_by_probe.items()]
        )
        is_genuine = np.concatenate([pairs.is_genuine for pairs in pairs_by_probe.values()])
        self.threshold = self._choose_threshold(similarities, is_genuine)
        self.similarity_std = max(float(similarities.std()), TIE_TOLERANCE) if len(similarities) > 1 else 1
        self.clean_pairs = similarities, is_genuine
        return {
            "threshold": self.threshold,
            "genuine_pairs": int(is_genuine.sum()),
            "impostor_pairs": int((~is_genuine).sum()),
        }

    def check_model(self, indices: np.ndarray) -> None:
        super().check_model(indices)
        self.check_separation(*self.clean_pairs, "genuine from impostor pairs")

    def predict(self, views: Sequence[np.ndarray]) -> list[np.ndarray]:
        vectors = self.compute_vectors(views).astype(np.float64)
        if vectors.shape[1] < 2:
            raise AdvattackError("task=verification needs an embedding for each image, got one number.")
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        return list(vectors / norms.clip(np.finfo(np.float64).tiny))

    def read_target(self, index: int) -> Pairs:
        return self.paired.get_pairs(self.paired.probes[index])

    def infer_target(self, index: int, clean_output: np.ndarray) -> Pairs:
        return self.read_target(index)

    def encode_target(self, index: int) -> bytes:
        pairs = self.read_target(index)
        checksums = [*map(self._compute_checksum, pairs.references.tolist())]
        return np.array(checksums, np.uint32).tobytes() + pairs.is_genuine.tobytes()

    def list_instances(self, target: Pairs) -> list[Instance]:
        return [Instance(int(not is_genuine)) for is_genuine in self._select_searched(target).is_genuine]

    def compute_margins(self, output: np.ndarray, target: Pairs) -> np.ndarray:
        pairs = self._select_searched(target)
        excess = self._compute_similarities(output, pairs) - self.threshold
        margins = np.where(pairs.is_genuine, excess, -excess - 1e-30)  # a tie is accepted
        return margins * (MARGIN_SCALE / self.similarity_std)

    def describe_instance(self, output: np.ndarray, target: Pairs, instance_index: int) -> Finding:
        pairs = self._select_searched(target)
        similarity = float(self._compute_similarities(output, pairs)[instance_index])
        is_accepted = similarity >= self.threshold
        failure_type = "false_accept" if is_accepted else "false_reject"
        is_correct = is_accepted == pairs.is_genuine[instance_index]
        return Finding(int(not is_accepted), "" if is_correct else failure_type, score=similarity)

    def compute_statistics(self, output: np.ndarray, target: Pairs) -> JsonObject:
        """Return [errors, pairs] of each type. Unlabelled images may share identities, so they have no impostors."""
        is_wrong = (self._compute_similarities(output, target) >= self.threshold) != target.is_genuine
        masks = {"false_accept": ~target.is_genuine & self.is_labeled, "false_reject": target.is_genuine}
        return {name: [int(is_wrong[mask].sum()), int(mask.sum())] for name, mask in masks.items()}

    def draw_instance(
        self, view: np.ndarray, target: Pairs, instance_index: int, get_output: Callable[[], np.ndarray]
    ) -> np.ndarray:
        """Return the probe, above its reference."""
        reference = self._select_searched(target).references[instance_index]
        gap = np.full((len(view), max(1, view.shape[1] // 32), view.shape[2]), 255, np.uint8)
        return np.concatenate([view, gap, self.crop_view(self.all_images.read(int(reference)))], 1)

    def write_annotations(self, directory: Path, images: Sequence[ExportedImage[Pairs]]) -> None:
        """Write each failure's pair to pairs.csv, and its clean reference to references/."""
        import pandas as pd

        (directory / "references").mkdir(exist_ok=True)
        rows = []
        for image in images:
            pairs = self._select_searched(image.target)
            reference = int(pairs.references[image.instance_index])
            if not (path := directory / f"references/{reference:06d}.png").exists():
                to_image(self.all_images.read(reference)).save(path)
            rows.append((image.file, f"references/{path.name}", int(pairs.is_genuine[image.instance_index])))
        write_csv(pd.DataFrame(rows, columns=["probe", "reference", "same"]), directory / "pairs.csv")

    def _select_searched(self, pairs: Pairs) -> Pairs:
        impostor_count = self.task.impostors
        if impostor_count is None:
            impostor_count = len(pairs.references) if self.paired.is_listed else DEFAULT_IMPOSTOR_COUNT
        impostor_ranks = np.cumsum(~pairs.is_genuine)
        is_searched = pairs.is_genuine | (impostor_ranks <= impostor_count * self.is_labeled)
        return Pairs(pairs.references[is_searched], pairs.is_genuine[is_searched])

    def _compute_similarities(self, embedding: np.ndarray, pairs: Pairs) -> np.ndarray:
        return np.array([self.embeddings[reference] @ embedding for reference in pairs.references.tolist()])

    def _embed_images(self, indices: Sequence[int]) -> dict[int, np.ndarray]:
        embeddings: dict[int, np.ndarray] = {}
        with tqdm(desc="calibrate", total=len(indices), unit=" images", delay=2) as bar:
            for batch in itertools.batched(indices, CHECK_BATCH_SIZE):
                views = [self.crop_view(self.all_images.read(index)) for index in batch]
                embeddings.update(zip(batch, self.predict(views), strict=True))
                bar.update(len(batch))
        return embeddings

    def _choose_threshold(self, similarities: np.ndarray, is_genuine: np.ndarray) -> float:
        if self.task.threshold is not None:
            return self.task.threshold
        impostor_count, rate = int((~is_genuine).sum()), self.task.false_accept_rate
        if not impostor_count:
            raise AdvattackError(
                "There is no impostor pair to calibrate the threshold on. Add images of another identity, or set "
                "task.threshold to a cosine similarity."
            )
        if 0 < rate * impostor_count < 1:
            log.warning(
                "%d impostor pairs cannot resolve task.false_accept_rate=%g, so the threshold rejects them all.",
                impostor_count,
                rate,
            )
        return calibrate_threshold(similarities, is_genuine, rate)
