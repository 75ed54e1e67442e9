"""Checks that a classifier is the one that wrote a natural run, by repeating a few of the run's own queries."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import chain, zip_longest
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from advattack.errors import wrap_errors
from advattack.models.black_box import OnnxModel
from advattack.models.identity import compute_provenance
from advattack.natural import shards
from advattack.natural.context import ExperimentContext, ImageContext
from advattack.natural.journal import Journal, list_journaled_units
from advattack.natural.schema import NaturalManifest
from advattack.settings import JsonObject
from advattack.storage import EVALUATIONS, ResultStore, model_records
from advattack.storage.store import ExperimentMismatchError

SCORE_QUERY_COUNT, LABEL_QUERY_COUNT = 4, 12
# Relative, of a probability. A module's weights and operations are compared too, and its backend may differ.
FUNCTION_TOLERANCE, MODULE_TOLERANCE = 0.01, 0.3
NEGLIGIBLE_PROBABILITY = 1e-6
_FIELDS = ["image", "levels", "label", "predicted", "top_classes", "top_probabilities"]


@dataclass(frozen=True)
class StoredQueries:
    """Queries of one unit. Each column has a row for each, and `image` is the index within the unit."""

    unit: int
    stages: np.ndarray
    columns: dict[str, np.ndarray]


class ProvenanceVerifier[Context: ImageContext](ABC):
    """Compares `context` with result directories, and queries the model at most once for each."""

    def __init__(self, context: Context) -> None:
        self.context, self.data_digest = context, context.compute_data_digest()
        self._outcomes: dict[Path, bool | None] = {}

    @abstractmethod
    def get_provenance(self, store: ResultStore | None = None) -> JsonObject:
        """Return the manifest's entries for the model and the data.

        Args:
            store: The result of `find_store`. Its records may be reused, which saves the synthetic probes.
        """

    @abstractmethod
    def repeat_queries(self, store: ResultStore) -> bool | None:
        """Compute `reproduces_queries`."""

    def find_store(self) -> ResultStore | None:
        """Return the directory that holds this experiment's work."""
        return self._match_store(self.get_provenance())

    def verify_store(self, store: ResultStore) -> None:
        """Raise ExperimentMismatchError unless this model and data wrote `store`."""
        store.verify_manifest(self.get_provenance())
        self.verify_queries(store)

    def verify_queries(self, store: ResultStore) -> None:
        """Raise ExperimentMismatchError if the model's outputs differ from those in `store`."""
        if self.reproduces_queries(store) is False:
            raise ExperimentMismatchError(
                store.path, ["the classifier's outputs on the run's own images differ"]
            )

    def reproduces_queries(self, store: ResultStore) -> bool | None:
        """Return whether the stored outputs recur. None if there are none, or the model is not repeatable."""
        if store.path not in self._outcomes:
            self._outcomes[store.path] = self.repeat_queries(store)
        return self._outcomes[store.path]

    def _match_store(self, expected: JsonObject) -> ResultStore | None:
        class_count = len(self.context.images.class_names)
        return self.context.config.find_matching_store(expected, class_count, self.verify_queries)


class ClassifierVerifier(ProvenanceVerifier[ExperimentContext]):
    def find_store(self) -> ResultStore | None:
        """Return the directory that holds this experiment's work, unless that takes the synthetic probes."""
        store = self._match_store(
            {"data": self.data_digest} if self.context.classifier.is_function else self.get_provenance()
        )
        return (
            store
            if store and (not self.context.classifier.is_function or self._is_original_function(store))
            else None
        )

    def get_provenance(self, store: ResultStore | None = None) -> JsonObject:
        if store:
            models = {key: store.manifest[key] for key in model_records.KEYS}
        else:
            models = compute_provenance({"classifier": self.context.classifier}, self.context.shape)
        return models | {"data": self.data_digest}

    def verify_store(self, store: ResultStore) -> None:
        store.verify_manifest({"data": self.data_digest})
        if not self._is_original_function(store):
            store.verify_manifest(self.get_provenance())
        self.verify_queries(store)

    def repeat_queries(self, store: ResultStore) -> bool | None:
        is_hashed_whole = isinstance(self.context.classifier.network, OnnxModel)
        queries = None if is_hashed_whole else self._read_queries(store)
        return self._compare_outputs(queries, store) if queries else None

    def _is_original_function(self, store: ResultStore) -> bool:
        stored_name_digest = store.manifest["behaviour"]["classifier"]["weights"]
        has_same_name = (
            self.context.classifier.is_function and stored_name_digest == self.context.classifier.fingerprint
        )
        return has_same_name and bool(self.reproduces_queries(store))

    def _read_queries(self, store: ResultStore) -> StoredQueries | None:
        """Those of the first finished unit, or else of the first journal."""
        for unit in shards.get_finished_shards(store):
            table = store.read_shard(shards.get_unit_shards(store, EVALUATIONS)[unit], ["stage", *_FIELDS])
            columns = {name: _convert_column(table[name]) for name in _FIELDS}
            images_shard = shards.get_unit_shards(store, shards.IMAGES_TABLE)[unit]
            dataset_indices = store.read_shard(images_shard, ["image"])["image"].to_numpy()
            order = np.argsort(dataset_indices)
            columns["image"] = order.take(dataset_indices.searchsorted(columns["image"], sorter=order))
            return StoredQueries(unit, table["stage"].to_numpy(), columns)
        for unit in list_journaled_units(store):
            by_stage = Journal(store, unit, self.context.record_dtype).read_records()
            record_counts = [len(records) for records in by_stage.values()]
            if any(record_counts):
                records = np.concatenate(list(by_stage.values()))
                stages = np.repeat(list(by_stage), record_counts)
                return StoredQueries(unit, stages, {name: records[name] for name in _FIELDS})
        return None

    def _compare_outputs(self, queries: StoredQueries, store: ResultStore) -> bool | None:
        classifier, columns = self.context.classifier, queries.columns
        query_count = LABEL_QUERY_COUNT if classifier.labels_only else SCORE_QUERY_COUNT
        unit_images = self.context.work_units[
            queries.unit % NaturalManifest.from_json(store.manifest).units_per_seed
        ]
        alternatives = self.context.images.get_alternatives(unit_images[columns["image"]])
        is_failure = self.context.criterion.is_met(columns["predicted"], columns["label"], alternatives)
        indices = _select_queries(queries, is_failure, store.manifest["device"] == "cpu")[:query_count]
        if not len(indices):
            return None
        image_indices = columns["image"][indices]
        space = self.context.build_space(unit_images[image_indices])
        parameters = space.build_parameters(columns["levels"][indices] / self.context.config.resolution)
        images = space.render_exact(parameters, np.arange(len(indices)), range(len(indices))).to(
            self.context.device
        )

        def compute_top_probabilities() -> np.ndarray:
            with torch.no_grad(), wrap_errors(f"The {classifier.name} failed"):
                probabilities = classifier(images / 255).softmax(1).cpu().numpy()
            return np.take_along_axis(probabilities, columns["top_classes"][indices], 1)

        actual, expected = compute_top_probabilities(), columns["top_probabilities"][indices]
        tolerance = FUNCTION_TOLERANCE if self.context.classifier.is_function else MODULE_TOLERANCE
        if np.allclose(actual, expected, tolerance, NEGLIGIBLE_PROBABILITY):
            return True
        if store.config["check"]:  # it has shown that the original model is repeatable
            return False
        is_repeatable = np.allclose(actual, compute_top_probabilities(), FUNCTION_TOLERANCE, equal_nan=True)
        return False if is_repeatable else None


def _select_queries(queries: StoredQueries, is_failure: np.ndarray, is_rendered_on_cpu: bool) -> np.ndarray:
    """Return the indices of clean queries, and of those on either side of the decision boundary, in turn.

    An image's last queries are its closest to the boundary, which retraining moves.
    """
    images, is_clean = queries.columns["image"], queries.stages == "clean"
    is_searched = np.isin(queries.stages, ("search", "shrink"))

    def get_last_queries(mask: np.ndarray) -> list[int]:
        last_by_image = {images[index]: index for index in np.flatnonzero(mask).tolist()}
        return [last_by_image[image] for image in sorted(last_by_image)]

    # On a GPU, only the clean images and the failures are rendered as they are here.
    masks = is_clean, is_searched & is_failure, is_searched & ~is_failure & is_rendered_on_cpu
    interleaved = chain.from_iterable(zip_longest(*map(get_last_queries, masks)))
    return np.array([index for index in interleaved if index is not None], np.int64)


def _convert_column(column: pa.ChunkedArray) -> np.ndarray:
    values = column.combine_chunks()
    if pa.types.is_fixed_size_list(values.type):
        return np.asarray(values.flatten().to_numpy().reshape(len(values), -1))
    return np.asarray(values.to_numpy())
