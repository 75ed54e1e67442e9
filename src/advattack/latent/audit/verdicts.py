"""The verdicts on one run's attacks. Images are rendered in batches, and only their points are retained."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from advattack.imaging import to_bytes
from advattack.latent.audit.class_references import ClassReference, FeatureClassReference
from advattack.latent.replay import Replay
from advattack.latent.shard_names import RunKey
from advattack.validation.cascade import ValidatorCascade
from advattack.validation.distances import concatenate_batches, select_distinct
from advattack.validation.failure_modes import FailureModes, format_mode_name

CONFIDENT_SAMPLES = 10
GROUP_BYTES = 2**24  # of pixels in a row group, which is what a reader holds at once


class AttackArchive:
    """One class's distinct attacks so far, and their failure modes."""

    def __init__(self, class_reference: ClassReference) -> None:
        self.radius, self.failure_modes = class_reference.radius, FailureModes(class_reference.mode_radius)
        self.points: Tensor | None = None

    def select_new(self, points: Tensor) -> np.ndarray:
        """Return a boolean (N,) mask: the point is distinct from the archive and from earlier selections."""
        return select_distinct(points, points[:0] if self.points is None else self.points, self.radius)

    def add_attacks(self, points: Tensor, predicted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Add distinct attacks. Return (N,) failure mode indices, and a mask of those that start a mode."""
        self.points = points if self.points is None else torch.cat([self.points, points])
        known_counts = [
            len(self.failure_modes.prototypes.get(predicted_class, ()))
            for predicted_class in predicted.tolist()
        ]
        numbers, is_first = self.failure_modes.assign_modes(points, predicted), np.zeros(len(points), bool)
        is_first[np.unique(np.stack([predicted, numbers]), axis=1, return_index=True)[1]] = True
        return numbers, is_first & (numbers >= known_counts)


class Verdicts:
    """The constructor audits the run alone; `merge_archive` then compares it with earlier seeds of its class.

    `rows` is the result of `read_attacks`. The search has already passed its `screened` rows through `cascade`.
    """

    def __init__(
        self,
        key: RunKey,
        rows: dict[str, np.ndarray],
        replay: Replay,
        cascade: ValidatorCascade,
        class_reference: ClassReference | None,
    ) -> None:
        self.key, self.rows, self.replay, self.class_reference = key, rows, replay, class_reference
        count = len(rows["step"])
        self.confirmed, self.distinct, self.distinct_in_run = np.zeros((3, count), bool)
        self.new_mode, self.new_mode_in_run, self.realistic = np.zeros((3, count), bool)
        self.measured: np.ndarray | None = None  # mask of the rows whose realism was measured
        self.mode_indices = np.full(count, -1, np.int32)
        if class_reference is not None:
            self.points, self.run_archive = (
                self._confirm_attacks(cascade, class_reference),
                AttackArchive(class_reference),
            )
            self._add_to_archive(self.run_archive, self.distinct_in_run, self.new_mode_in_run)

    def merge_archive(self, earlier: AttackArchive | None) -> AttackArchive | None:
        """Compare with the `earlier` seeds' archive, and return the archive that includes this run."""
        if self.class_reference is None:
            return None
        if earlier is None:
            earlier, self.distinct, self.new_mode = (
                self.run_archive,
                self.distinct_in_run,
                self.new_mode_in_run,
            )
        else:
            self._add_to_archive(earlier, self.distinct, self.new_mode)
        repeats = self.confirmed & ~self.distinct
        self.mode_indices[repeats] = earlier.failure_modes.find_modes(
            self._select_points(repeats), self.rows["predicted"][repeats]
        )
        either = self.distinct | self.distinct_in_run
        if (realistic := self.class_reference.is_realistic(self._select_points(either))) is not None:
            self.measured, self.realistic[either] = either, realistic
        return earlier

    def iter_tables(self) -> Iterator[pa.Table]:
        """Yield the run's audit shard, one row group at a time."""
        count, sample = len(self.confirmed), self._select_samples()
        unknown = np.full(count, self.class_reference is None)
        flags = {
            "confirmed": self.confirmed,
            "distinct": self.distinct,
            "distinct_in_run": self.distinct_in_run,
            "new_kind": self.new_mode,
            "new_kind_in_run": self.new_mode_in_run,
        }
        measured = np.zeros(count, bool) if self.measured is None else self.measured
        table = pa.table(
            {
                "seed": np.full(count, self.key[0], np.int32),
                "label": np.full(count, self.key[1], np.int32),
                **{name: self.rows[name] for name in ("step", "predicted", "probability")},
                **{name: pa.array(values, mask=unknown) for name, values in flags.items()},
                "realistic": pa.array(self.realistic, mask=~measured),
                "kind": pa.array(self._format_mode_names(), pa.string()),
                "sample": sample,
            }
        )
        if isinstance(
            self.class_reference, FeatureClassReference
        ):  # later seeds need the features, which are expensive to recompute
            points = dict(
                zip(np.flatnonzero(self.distinct), self._select_points(self.distinct).cpu(), strict=True)
            )
            stored = [points[row].numpy().tobytes() if row in points else None for row in range(count)]
            table = table.append_column("features", pa.array(stored, pa.binary()))
        has_pixels = self.distinct | sample
        per_group = max(1, GROUP_BYTES // int(np.prod(self.replay.space.shape)))
        starts = [0, *np.flatnonzero(has_pixels)[per_group::per_group]]
        for start, stop in zip(starts, [*starts[1:], count], strict=True):
            column: list[bytes | None] = [None] * (stop - start)
            for rows, images in self._render_batches(start + np.flatnonzero(has_pixels[start:stop])):
                for row, pixels in zip(rows, to_bytes(images), strict=True):
                    column[row - start] = pixels.tobytes()
            yield table[start:stop].append_column("pixels", pa.array(column, pa.large_binary()))

    def count_verdicts(self) -> dict[str, int | None]:
        """Return the count at each stage, or None for a stage that was not measured."""
        is_validated = self.class_reference is not None
        return {
            "misclassified": len(self.confirmed),
            "confirmed": int(self.confirmed.sum()) if is_validated else None,
            "distinct": int(self.distinct.sum()) if is_validated else None,
            "realistic": None if self.measured is None else int((self.distinct & self.realistic).sum()),
            "kinds": int(self.new_mode.sum()) if is_validated else None,
        }

    def _add_to_archive(self, archive: AttackArchive, distinct: np.ndarray, is_new_mode: np.ndarray) -> None:
        distinct[self.confirmed] = archive.select_new(self.points)
        predicted = self.rows["predicted"][distinct]
        self.mode_indices[distinct], is_new_mode[distinct] = archive.add_attacks(
            self._select_points(distinct), predicted
        )

    def _format_mode_names(self) -> np.ndarray:
        names, rows = np.full(len(self.mode_indices), None, object), np.flatnonzero(self.mode_indices >= 0)
        classes, label = self.replay.manifest.class_names, self.key[1]
        pairs = zip(self.rows["predicted"][rows].tolist(), self.mode_indices[rows].tolist(), strict=True)
        names[rows] = [format_mode_name(classes, label, *pair) for pair in pairs]
        return names

    def _select_points(self, rows: np.ndarray) -> Tensor:
        return self.points[torch.from_numpy(rows[self.confirmed])]

    def _render_batches(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, Tensor]]:
        space = self.replay.space
        for indices in space.split_batches(rows):
            yield indices, space.render(self.rows["latent"][indices], self.key[1])

    def _confirm_attacks(self, cascade: ValidatorCascade, class_reference: ClassReference) -> Tensor:
        """Set `confirmed` and return those attacks' points. A repeated latent is validated once."""
        screened, space = self.rows["screened"], self.replay.space
        candidates = np.flatnonzero(self.rows["passed"] | ~screened)
        first_indices: dict[bytes, np.integer] = {}
        latents = self.rows["latent"]
        original = np.array(
            [first_indices.setdefault(latents[row].tobytes(), row) for row in candidates], np.intp
        )
        new = candidates[original == candidates]
        points = concatenate_batches(self._validate_batches(new, cascade, class_reference), len(new))
        point_indices = self.confirmed.cumsum() - 1  # of an original's point
        self.confirmed[candidates] = self.confirmed[original]
        confirmed_originals = original.compress(self.confirmed[original])
        return points[torch.from_numpy(point_indices[confirmed_originals])].to(space.device)

    def _validate_batches(
        self, candidates: np.ndarray, cascade: ValidatorCascade, class_reference: ClassReference
    ) -> Iterator[Tensor]:
        """Set `confirmed` one batch at a time, and yield those attacks' points."""
        yield class_reference.compute_points(np.zeros((0, *self.replay.space.shape), np.uint8))
        for rows, images in self._render_batches(candidates):
            passed = self.rows["screened"][rows]
            passed[~passed] = cascade.validate_images(images[torch.from_numpy(~passed)], self.key[1])
            rows, images = rows[passed], images[torch.from_numpy(passed)]
            is_reproduced = self.replay.verify_predictions(images, self.rows["predicted"][rows])
            points = class_reference.compute_points(to_bytes(images)[is_reproduced])
            confirmed = class_reference.is_confirmed(points)
            self.confirmed[rows[is_reproduced][confirmed]] = True
            yield points[torch.from_numpy(confirmed)]

    def _select_samples(self) -> np.ndarray:
        """Mark the most confident errors, and the most confident per predicted class, for the paper's strips."""
        order = np.argsort(-self.rows["probability"], kind="stable")
        unique_indices: dict[bytes, int] = {}
        for row in order:
            unique_indices.setdefault(self.rows["latent"][row].tobytes(), row)
            if len(unique_indices) == CONFIDENT_SAMPLES:
                break
        sample = np.zeros(len(order), bool)
        sample[list(unique_indices.values())] = True
        sample[order[np.unique(self.rows["predicted"][order], return_index=True)[1]]] = True
        return sample
