"""The model and the selected images of a run whose task has instances."""

import json
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache

import numpy as np

from advattack.data.image_collection import to_array
from advattack.errors import AdvattackError, wrap_errors
from advattack.hardware import resolve_device
from advattack.imaging import to_image
from advattack.models.classifier import AtomicCounter
from advattack.natural.config import ImageSearchConfig
from advattack.natural.context import ImageContext
from advattack.natural.instances.records import GradedQuery, Query
from advattack.natural.schema import OutcomeRow
from advattack.perturbations.opencv_renderer import Parameters, SourceImage
from advattack.perturbations.render_parameters import Box, RenderParameters
from advattack.settings import JsonObject
from advattack.tasks.geometry import Geometry
from advattack.tasks.instances import InstanceTask, Problem

SUBJECT_PADDING = 0.1  # of a box's sides: the surroundings that the audit and raters see
MIN_SUBJECT_PADDING = 4  # pixels
MAX_SUBJECT_SIDE = 448  # pixels. The audit holds all the subjects of a work unit
HIDDEN_MARGIN = 5.0  # the size of every margin under `predictions_only`
OCCLUSION_NAMES = ("occlusion", "occlusion_x", "occlusion_y")


class InstanceContext(ImageContext):
    """Loads the task's problem, and renders and grades its queries. Targets and outputs are opaque to it.

    Attributes:
        extra_query_count: The queries that no oracle asked for: those of checks, and the problem's own.
    """

    cuda_batch_size = 8  # such models are large, and the CPU renders their images

    def __init__(self, config: ImageSearchConfig) -> None:
        assert isinstance(config.task, InstanceTask)
        self.task, device = config.task, resolve_device(config.device)
        self.problem = self.task.load_problem(config.classifier, config.dataset, device)
        self.extra_query_count = AtomicCounter()
        self._predict = self.problem.predict
        self.problem.predict = self._predict_and_count  # type: ignore[method-assign]
        self.reference = None
        if config.reference and not self.problem.is_labeled:
            self.reference = self.task.load_problem(config.reference, config.dataset, device)
            if self.reference.images.class_names != self.problem.images.class_names:
                raise AdvattackError(
                    "Without ground truth, both models must have the same classes in the same order. Give "
                    "dataset.annotations, and run the first model again."
                )
        self._calibration: JsonObject | None = None
        super().__init__(config, device, self.problem.images)

    @property
    def is_labeled(self) -> bool:
        return self.problem.is_labeled

    def get_view(self, height: int, width: int) -> tuple[int, int, int, int]:
        return self.problem.get_view(height, width)

    def calibrate_model(self) -> JsonObject:
        """Calibrate the problem, unless that is done. The first call must precede any thread's queries."""
        if self._calibration is None:
            self._calibration = self.problem.calibrate_model(self.indices)
            if self.reference:
                self.reference.calibrate_model(self.indices)
        return self._calibration

    def predict(self, views: Sequence[np.ndarray]) -> Sequence[object]:
        with wrap_errors("The classifier failed", "Finished work is saved."):
            return self._predict(views)

    def _predict_and_count(self, views: Sequence[np.ndarray]) -> Sequence[object]:
        self.extra_query_count.add(len(views))
        return self.predict(views)

    def read_target(self, index: int, clean_output: object = None) -> object:
        """Return an image's ground truth. Without annotations that takes a query, unless `clean_output` is given."""
        if self.is_labeled:
            return self.problem.read_target(index)
        self.calibrate_model()
        if self.reference:
            pixels = self.reference.images.read(index)
            view = SourceImage(pixels, Box(*self.reference.get_view(*pixels.shape[1:]))).clean_view
            (clean_output,) = self.reference.predict([view])
        elif clean_output is None:
            (clean_output,) = self.predict([self.read_image(index).clean_view])
        return self.problem.infer_target(index, clean_output)

    def build_query_parameters(self, steps: Sequence[int], view: Box, channels: int) -> Parameters:
        """Return the render parameters of one query's quantized normalized magnitudes."""
        normalized_magnitudes = np.array([steps]) / self.config.resolution
        magnitudes = self.ranges.compute_magnitudes(normalized_magnitudes, min(view.height, view.width))
        return RenderParameters.from_arrays(
            magnitudes, view.height, view.width, channels, self.ranges.functions
        )

    def transform_target(self, target: object, parameters: Parameters, size: tuple[int, int]) -> object:
        """Return the ground truth of an image of (height, width) `size` under the first entry of `parameters`."""
        top, left, height, width = view = self.get_view(*size)
        from_center = np.array([[1, 0, left + width / 2], [0, 1, top + height / 2], [0, 0, 1]])
        to_source = from_center @ parameters.warp[0]
        homography = from_center @ np.linalg.inv(to_source)
        magnitude, x, y = (float(parameters.magnitudes.get(name, [0])[0]) for name in OCCLUSION_NAMES)
        geometry = Geometry(homography, size, view, (magnitude, x, y) if magnitude else None)
        with self.wrap_task_errors():
            return self.problem.transform_target(target, geometry)

    def transform_stored_target(self, row: OutcomeRow, target: object) -> object:
        """Return the ground truth of a stored failure, given that of its clean image."""
        image = self.read_stored_image(row)
        parameters = self.build_parameters(json.loads(row.changes), image)
        return self.transform_target(target, parameters, (image.height, image.width))

    def grade_clean(self, indices: Sequence[int]) -> list[tuple[object, GradedQuery]]:
        """Query clean images in one batch, and return each one's target, with its baseline, and its result."""
        outputs, results = self.predict([self.read_image(index).clean_view for index in indices]), []
        for index, output in zip(indices, outputs, strict=True):
            with self.wrap_task_errors():
                target = self.problem.add_baseline(self.read_target(index, output), output)
            query = Query(index, (0,) * len(self.ranges.names), ("clean", ""))
            results.append((target, self._grade_output(query, output, target, is_clean=True)))
        return results

    def grade_queries(
        self, queries: Sequence[Query], images: Sequence[SourceImage], targets: Sequence[object]
    ) -> list[GradedQuery]:
        """Render and query one batch. `images` and `targets`, from `grade_clean`, are those of each query."""
        parameters = [
            self.build_query_parameters(query.steps, image.view, image.channels)
            for query, image in zip(queries, images, strict=True)
        ]
        return self._grade_perturbed(queries, images, targets, parameters)

    def replay_failures(self, rows: Sequence[OutcomeRow]) -> list[bool]:
        """Return whether this model fails too under each of another run's stored failures, all of one image."""
        index = self.find_stored_index(rows[0])
        image, ((target, _),), verdicts = self.read_image(index), self.grade_clean([index]), []
        for row in rows:
            parameters = self.build_parameters(json.loads(row.changes), image)
            (graded,) = self._grade_perturbed([Query(index, ())], [image], [target], [parameters])
            verdicts.append(row.instance in graded.findings)
        return verdicts

    def read_clean_subject(self, row: OutcomeRow) -> np.ndarray:
        image = self.read_stored_image(row)
        has_box = isinstance(row.clean_box, str)
        return _limit_size(_crop_box(image.pixels, row.clean_box) if has_box else image.clean_view)

    def render_subject(self, row: OutcomeRow) -> np.ndarray:
        has_box = isinstance(row.clean_box, str) and isinstance(row.box, str)
        pixels = self.render_failure(row, cropped=not has_box)
        return _limit_size(_crop_box(pixels, row.box) if has_box else pixels)

    def render_reference(self, row: OutcomeRow) -> np.ndarray:
        """An object gets the failure's pose, which keeps it in view, but changes what else its box holds."""
        if not (isinstance(row.clean_box, str) and isinstance(row.box, str)):
            return self.read_clean_subject(row)
        pose_names = {entry.name for entry in self.ranges.perturbations if entry.group == "pose"}
        pose = {name: magnitude for name, magnitude in json.loads(row.changes).items() if name in pose_names}
        image = self.read_stored_image(row)
        return _limit_size(_crop_box(image.render_full(self.build_parameters(pose, image), 0), row.box))

    def render_example(self, row: OutcomeRow) -> list[np.ndarray]:
        clean_view, view = super().render_example(row)
        if type(self.problem).draw_instance is Problem.draw_instance:  # reading the target may cost a query
            return [clean_view, view]
        self.calibrate_model()
        get_clean_output = cache(lambda: self.predict([clean_view])[0])
        target = self.read_target(
            self.find_stored_index(row), None if self.is_labeled else get_clean_output()
        )
        moved_target = self.transform_stored_target(row, target)
        with self.wrap_task_errors():
            return [
                self.problem.draw_instance(clean_view, target, row.instance, get_clean_output),
                self.problem.draw_instance(view, moved_target, row.instance, lambda: self.predict([view])[0]),
            ]

    def wrap_task_errors(self) -> AbstractContextManager[None]:
        return wrap_errors(f"task={self.task.kind} failed", "Finished work is saved.")

    def _compute_checksum(self, index: int) -> np.uint32:
        annotation = self.problem.encode_target(index) if self.is_labeled else b""
        return np.uint32(zlib.crc32(annotation, self.read_image(index).checksum))

    def _grade_perturbed(
        self,
        queries: Sequence[Query],
        images: Sequence[SourceImage],
        targets: Sequence[object],
        parameters: Sequence[Parameters],
    ) -> list[GradedQuery]:
        outputs = self.predict(
            [image.render_view(entry, 0) for image, entry in zip(images, parameters, strict=True)]
        )
        results = []
        for query, image, target, entry, output in zip(
            queries, images, targets, parameters, outputs, strict=True
        ):
            moved_target = self.transform_target(target, entry, (image.height, image.width))
            results.append(self._grade_output(query, output, moved_target, is_clean=False))
        return results

    def _grade_output(self, query: Query, output: object, target: object, is_clean: bool) -> GradedQuery:
        problem = self.problem
        with self.wrap_task_errors():
            margins = np.asarray(problem.compute_margins(output, target), np.float32)
            if margins.ndim != 1 or not np.isfinite(margins).all():
                raise ValueError(f"expected a finite margin for each instance, got {margins}")
            if self.config.predictions_only:
                margins = np.where(margins < 0, -HIDDEN_MARGIN, HIDDEN_MARGIN)
            graded_margins = [
                margin if is_clean or problem.is_gradable(target, index) else None
                for index, margin in enumerate(margins.tolist())
            ]
            findings = {
                index: problem.describe_instance(output, target, index)
                for index, margin in enumerate(graded_margins)
                if is_clean or (margin is not None and margin < 0)
            }
            statistics = problem.compute_statistics(output, target) if query.draw else None
            # A fresh result then equals the one that a resume reads from the journal.
            return GradedQuery.decode(GradedQuery(query, graded_margins, findings, statistics).encode())


def _limit_size(pixels: np.ndarray) -> np.ndarray:
    """Return a copy of (channels, height, width) `pixels` with no side over MAX_SUBJECT_SIDE."""
    (image := to_image(pixels)).thumbnail((MAX_SUBJECT_SIDE, MAX_SUBJECT_SIDE))
    return to_array(image)


def _crop_box(pixels: np.ndarray, box: str | None) -> np.ndarray:
    """Return the (channels, height, width) `pixels` in and around a stored `box`."""
    start, end = np.reshape(json.loads(str(box)), (2, 2))
    padding = (SUBJECT_PADDING * (end - start)).clip(MIN_SUBJECT_PADDING)
    left, top = (start - padding).clip(0).astype(int)
    right, bottom = np.ceil(end + padding).astype(int)
    return pixels[:, top:bottom, left:right]
