"""Writes a work unit's shards. docs/pixel.md describes the three tables."""

import functools
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from advattack.data.accepted_labels import is_accepted
from advattack.data.image_collection import ImageCollection
from advattack.models.inputs import get_crop_slices, read_crops
from advattack.pixel.attacks.base import METHODS
from advattack.pixel.failures import ATTACKS, KEY_COLUMNS, SIZE_COLUMNS
from advattack.pixel.work_unit import AttackRunner, WorkUnitResult
from advattack.storage import EVALUATIONS, ResultStore

SAMPLES = "samples"
SAMPLES_PER_UNIT = 4


class ShardWriter:
    def __init__(self, store: ResultStore, runner: AttackRunner, images: ImageCollection) -> None:
        self.store, self.images = store, images
        self.attack, self.criterion, self.victim = runner.attack, runner.criterion, runner.grader.victim
        self.get_class_example = functools.lru_cache(64)(self._read_class_example)

    def write(
        self, seed: int, indices: np.ndarray, originals: list[np.ndarray], result: WorkUnitResult
    ) -> None:
        """Write the unit's three shards. The evaluations come last, since they mark the unit as finished.

        Args:
            indices: The unit's indices into the test set.
            originals: Its uncropped uint8 (C, H, W) images.
        """
        name = f"seed{seed:05d}-image{indices[0]:08d}"
        rows = self._build_evaluations(seed, indices, result)
        options = {"compression": "zstd", "use_dictionary": ["mask"], "write_statistics": False}
        self.store.write_shard(ATTACKS, name, self._build_attacks(rows, originals, result), None, **options)
        self.store.write_shard(SAMPLES, name, self._build_samples(rows, result), None, **options)
        metadata = {"seed": seed, "images": indices.tolist(), "labels": result.labels.tolist()}
        self.store.write_shard(EVALUATIONS, name, rows, metadata)

    def _build_evaluations(self, seed: int, indices: np.ndarray, result: WorkUnitResult) -> pa.Table:
        columns, sources = result.columns, self.images.sources
        image = indices[columns["image_index"]]
        label, target, predicted = columns["label"], columns["target"], columns["predicted"]
        before, after = columns["probabilities_before"], columns["probabilities_after"]
        row_indices = np.arange(len(label))
        alternatives = self.images.get_alternatives(image)
        was_correct = is_accepted(before.argmax(1), label, alternatives)
        is_target = predicted == target
        mask_names = np.array(self.attack.get_masks())
        is_adversarial = was_correct & self.criterion.is_met(predicted, label, alternatives)
        epsilons = np.array(self.attack.get_epsilons()) / (1 if self.attack.get_norm() == "l2" else 255)
        method_names = np.array([method or self.attack.kind for method in METHODS])
        methods = method_names[columns["method"]]
        table: dict[str, object] = {
            "seed": np.full(len(label), seed),
            "image": image,
            **({"source": [sources[index] for index in image]} if sources else {}),
            "mask": mask_names[columns["mask"]],
            "epsilon": epsilons[columns["epsilon_index"]],
            "epsilon_255": columns["epsilon_255"],
            "label": label,
            **({} if alternatives is None else {"alternatives": alternatives.tolist()}),
            "target": target if self.attack.targeted else np.full(len(label), -1),
            "predicted_before": before.argmax(1),
            "predicted": predicted,
            "fooled": is_adversarial,
            "target_hit": was_correct & is_target & self.attack.targeted,
            "probability": after[row_indices, predicted],
            "p_label_before": before[row_indices, label],
            "p_label_after": after[row_indices, label],
            **{name: columns[name] for name in ("linf", "l2", "l0", "mask_area", "steps", "queries")},
            **{name: columns[name] for name in ("predicted_unrounded", "l2_unrounded", "predicted_noise")},
            "probabilities_before": pa.FixedSizeListArray.from_arrays(before.ravel(), before.shape[1]),
            "probabilities_after": pa.FixedSizeListArray.from_arrays(after.ravel(), after.shape[1]),
            "broken_by": np.where(is_adversarial, methods, ""),
        }
        return pa.table(table)

    def _build_attacks(self, rows: pa.Table, originals: list[np.ndarray], result: WorkUnitResult) -> pa.Table:
        """Return the adversarial examples, each pasted into its uncropped original."""
        is_adversarial = rows["fooled"].to_numpy()
        images = [originals[index].copy() for index in result.columns["image_index"][is_adversarial]]
        for image, crop in zip(images, result.columns["pixels"][is_adversarial], strict=True):
            image[get_crop_slices(self.victim, image)] = crop
        attacks = rows.select(KEY_COLUMNS).filter(is_adversarial).append_column("pixels", _to_binary(images))
        for axis, name in enumerate(SIZE_COLUMNS, 1):
            attacks = attacks.append_column(
                name, pa.array([image.shape[axis] for image in images], pa.int32())
            )
        return attacks

    def _build_samples(self, rows: pa.Table, result: WorkUnitResult) -> pa.Table:
        """Return the report's images at the headline setting: some rows, and some adversarial ones."""
        columns, is_adversarial = result.columns, rows["fooled"].to_numpy()
        epsilon_index = self.attack.get_epsilons().index(self.attack.epsilon)
        is_headline = (columns["mask"] == 0) & (columns["epsilon_index"] == epsilon_index)
        selected = np.union1d(_sample_evenly(is_headline), _sample_evenly(is_headline & is_adversarial))
        indices = columns["image_index"][selected]
        heat_maps = result.heat_maps
        images = {
            "original": result.originals[indices],
            "pixels": columns["pixels"][selected],
            "heat": [None] * len(indices)
            if heat_maps is None
            else (heat_maps[indices] * 255).astype(np.uint8),
            "mask_pixels": result.masks[indices],
            "mistaken_for": [
                self.get_class_example(columns["predicted"][row]) if is_adversarial[row] else None
                for row in selected
            ],
        }
        samples = rows.select([*KEY_COLUMNS, "label", "predicted_before", "predicted", "fooled"]).take(
            selected
        )
        for name, arrays in images.items():
            samples = samples.append_column(name, _to_binary(arrays))
        return samples

    def _read_class_example(self, label: int) -> np.ndarray | None:
        first = np.flatnonzero(self.images.labels == label)[:1]
        return read_crops(self.victim, self.images, first)[0] if len(first) else None


def _sample_evenly(is_eligible: np.ndarray) -> np.ndarray:
    """Return evenly spaced eligible indices, since a directory's first images are all of one class."""
    indices = np.flatnonzero(is_eligible)
    count = min(SAMPLES_PER_UNIT, len(indices))
    return indices[[rank * len(indices) // count for rank in range(count)]]


def _to_binary(arrays: Iterable[np.ndarray | None]) -> pa.Array:
    return pa.array([None if array is None else array.tobytes() for array in arrays], pa.large_binary())
