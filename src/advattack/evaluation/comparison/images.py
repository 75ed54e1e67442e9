"""The parts of `compare` that all families of image runs share."""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import batched, groupby
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from pydantic import AliasChoices, Field

from advattack.cores import resolve_workers
from advattack.errors import AdvattackError, wrap_errors
from advattack.evaluation.comparison.adapter import Adapter, Outcomes, Run, run_search
from advattack.evaluation.comparison.examples import ComparedModel, FailureGroup, build_example_elements
from advattack.evaluation.comparison.score_free import PredictionsOnlyClassifier
from advattack.experiment.config import hash_values
from advattack.experiment.families import create_runner, load_failures
from advattack.hardware import limit_torch_threads, resolve_device, use_exact_float32
from advattack.latent.config import LatentConfig
from advattack.models.auto_training import load_or_train
from advattack.models.classifier import Classifier
from advattack.models.identity import compute_signature, verify_model
from advattack.models.inputs import get_crop_slices, load_model_images
from advattack.natural.config import ImageSearchConfig, NaturalConfig
from advattack.pixel.config import PixelConfig
from advattack.reporting.document import Element
from advattack.storage import ResultStore
from advattack.storage.failures import Failures
from advattack.storage.records import Record
from advattack.tasks.criterion import Criterion

MAX_REPLAYED_FAILURES = 20_000
BATCH_VALUE_COUNT = 2**20  # pixel values in one forward pass
UNLABELED_WARNING = "The images have no labels, so the old model's clean predictions are used as labels."

type ImageConfig = LatentConfig | ImageSearchConfig | PixelConfig


class ImageManifest(Record):
    """The manifest entries that latent, natural and pixel runs have in common."""

    class_names: tuple[str, ...]
    shape: list[int] = Field(validation_alias=AliasChoices("image_shape", "shape"))  # of the model's inputs
    target: int | None = None
    is_labeled: bool = Field(True, alias="labelled")
    data_digest: object = Field(None, alias="data")


class ImageAdapter[ConfigT: ImageConfig](Adapter[ConfigT]):
    """Replays stored images, and hides a classifier's scores."""

    def __init__(self) -> None:
        self._failure_cache: dict[Path, Failures] = {}

    def hash_model(self, experiment: ConfigT) -> str:
        store = ResultStore(experiment.get_output_directory())
        return compute_signature(load_classifier(experiment), read_manifest(store).shape)

    def is_model_available(self, run: Run[ConfigT]) -> bool:
        if run.store.config.get("store", {}).get("latents") == "none":  # no stored input can be replayed
            return matches_manifest(run)
        try:
            create_runner(run.experiment).verify_provenance(run.store, {"classifier"})
        except AdvattackError:
            return False
        return True

    def is_score_free(self, run: Run[ConfigT]) -> bool:
        outputs = run.store.config["classifier"].get("outputs")
        return bool(run.experiment.search.kind == "random" or outputs == "labels")

    def configure_checks(self, old: Run[ConfigT], experiment: ConfigT) -> ConfigT:
        """With new weights alone, or without labels, poor predictions are no mistake in the settings."""
        has_same_settings = _get_classifier_settings(old.experiment) == _get_classifier_settings(experiment)
        if has_same_settings or not read_manifest(old.store).is_labeled:
            return dataclasses.replace(experiment, check=False)
        return experiment

    def build_score_free_experiment(self, old: Run[ConfigT], run: Run[ConfigT]) -> ConfigT:
        """Return the search of `run`, with its classifier reduced to predictions."""
        classifier = PredictionsOnlyClassifier(load_model=functools.partial(load_classifier, run.experiment))
        experiment = self.configure_search(old, run.experiment, for_examples=False)
        return dataclasses.replace(experiment, classifier=classifier, check=False)

    def run_score_free(
        self, old: Run[ConfigT], runs: Sequence[Run[ConfigT]], output_directory: Path
    ) -> list[Run[ConfigT]]:
        """Return the search that decides the verdict, for each of `runs`."""
        searches = [*runs]
        for index, run in enumerate(runs):
            if not self.is_score_free(run):
                directory = output_directory / f"verdict{index}-{hash_values(run.get_provenance())}"
                searches[index] = run_search(self.build_score_free_experiment(old, run), directory)
        return searches

    def measure_score_free(
        self, old: Run[ConfigT], runs: Sequence[Run[ConfigT]], output_directory: Path
    ) -> list[Outcomes]:
        searches = self.run_score_free(old, runs, output_directory)
        return [self.read_aligned_outcomes(old, search) for search in searches]

    def load_alternatives(self, run: Run[ConfigT], rows: pd.DataFrame) -> np.ndarray | None:
        """Return the further acceptable labels of each row's image, as class indices of the run's model."""
        return None

    def load_failures(self, run: Run[ConfigT]) -> Failures:
        """Return all of the run's failures that count."""
        return load_failures(run.store, run.experiment, False)

    def get_failure_sample(self, run: Run[ConfigT]) -> Failures:
        """Return the failures that are replayed: at most MAX_REPLAYED_FAILURES, and the same on every call."""
        if run.store.path not in self._failure_cache:
            sample = subsample_failures(self.load_failures(run), MAX_REPLAYED_FAILURES)
            self._failure_cache[run.store.path] = sample
        return self._failure_cache[run.store.path]

    def replay_failures(self, old: Run[ConfigT], new: Run[ConfigT]) -> np.ndarray:
        failures = self.get_failure_sample(old)
        predictions = predict_classes(new, load_classifier(new.experiment), failures.read, len(failures))
        labels = _map_classes(failures.index["label"].to_numpy(int), old.store, new.store)
        criterion = Criterion(read_manifest(new.store).target)
        return criterion.is_met(predictions, labels, self.load_alternatives(new, failures.index))

    def build_examples(self, old: Run[ConfigT], new: Run[ConfigT], reproduces: np.ndarray) -> list[Element]:
        old_failures, new_failures = self.get_failure_sample(old), self.get_failure_sample(new)
        replay_note = "The old run's search, replayed on the new model"
        search_note = "The new model's own search"
        if not self.has_counts:
            old_rates = self.read_outcomes(old).search.reindex(_get_cases(new_failures.index))
            new_failures = new_failures.select(old_rates.to_numpy() == 0)
            search_note += ", on images where the old run found no failure"
        old_model = _build_compared_model("Old model", old, self.is_model_available(old))
        new_model = _build_compared_model("New model", new, is_available=True)
        groups = [
            FailureGroup("New failures", search_note, new_model, new_failures),
            FailureGroup(
                "Old failures that reproduce", replay_note, old_model, old_failures.select(reproduces)
            ),
            FailureGroup(
                "Old failures that no longer reproduce",
                replay_note,
                old_model,
                old_failures.select(~reproduces),
            ),
        ]
        return build_example_elements(groups, [old_model, new_model])


class RealImageAdapter[ConfigT: NaturalConfig | PixelConfig](ImageAdapter[ConfigT]):
    """For the families that perturb real images, each of which is one case."""

    @abstractmethod
    def read_rows(self, run: Run[ConfigT]) -> pd.DataFrame:
        """Return a row for each seed and image, with `label`, `is_correct` (when clean) and `failed`."""

    @abstractmethod
    def hash_test_data(self, run: Run[ConfigT]) -> str:
        """Return the manifest's `data` digest as `run.experiment` would compute it now."""

    def find_changed_input(self, old: Run[ConfigT], new: Run[ConfigT]) -> str | None:
        old_digest = read_manifest(old.store).data_digest
        if old_digest == read_manifest(new.store).data_digest:
            return None
        # The digest covers preprocessed images, so it also differs where the two models' preprocessing does.
        if not matches_manifest(old):
            return "data, or the preprocessing of a model that can no longer be loaded,"
        return None if self.hash_test_data(old) == old_digest else "data"

    def read_outcomes(self, run: Run[ConfigT]) -> Outcomes:
        rows = self.read_rows(run)
        rows = rows[rows["seed"].isin(run.experiment.seeds)]
        # The seeds of one image are not independent, so it is one case.
        cases, is_error = _get_cases(rows), ~rows["is_correct"]
        is_labeled = read_manifest(run.store).is_labeled
        return Outcomes(
            search=(is_error | rows["failed"]).groupby(cases).mean(),
            clean=is_error.groupby(cases).mean(),
            measure="Images that fail",
            warnings=() if is_labeled else (UNLABELED_WARNING,),
            is_labeled=is_labeled,
        )

    def read_aligned_outcomes(self, old: Run[ConfigT], run: Run[ConfigT]) -> Outcomes:
        outcomes = self.read_outcomes(run)
        if outcomes.is_labeled:
            return outcomes
        expected, predicted = (
            rows["label"].groupby(_get_cases(rows)).first() for rows in map(self.read_rows, (old, run))
        )
        expected_classes = _map_classes(expected.to_numpy(int), old.store, run.store)
        # A targeted run omits the images that its model assigns to the target.
        disagrees = predicted.reindex(expected.index) != expected_classes
        search = outcomes.search.reindex(expected.index).mask(disagrees, 1.0)
        return dataclasses.replace(outcomes, search=search, clean=disagrees.astype(float))

    def aggregate_by_case(self, run: Run[ConfigT], is_failure: np.ndarray) -> pd.Series:
        rows = self.get_failure_sample(run).index
        is_counted = rows["seed"].isin(run.experiment.seeds) & is_failure
        return is_counted.groupby(_get_cases(rows)).sum() / len(run.experiment.seeds)

    def load_alternatives(self, run: Run[ConfigT], rows: pd.DataFrame) -> np.ndarray | None:
        dataset = run.experiment.dataset
        if dataset.open_images("test", hold_out=False).alternatives is None:
            return None
        images = load_model_images(load_classifier(run.experiment), dataset)
        return images.get_alternatives(rows["image"].to_numpy(int))


def read_manifest(store: ResultStore) -> ImageManifest:
    return ImageManifest.from_json(store.manifest)


def load_classifier(experiment: ImageConfig) -> Classifier:
    """Return the experiment's classifier, on its device."""
    device = resolve_device(experiment.device)
    return load_or_train(experiment.classifier, experiment.dataset, device).to(device)


def load_verified_classifier(run: Run[ImageConfig]) -> Classifier:
    """Return the run's classifier.

    Raises:
        AdvattackError: It cannot be loaded, or it is not the model that the manifest records.
    """
    classifier = load_classifier(run.experiment)
    verify_model(run.store, "classifier", classifier, read_manifest(run.store).shape)
    return classifier


def matches_manifest(run: Run[ImageConfig]) -> bool:
    """Like `Adapter.is_model_available`, without reading the run's images."""
    try:
        load_verified_classifier(run)
    except AdvattackError:
        return False
    return True


def predict_classes(
    run: Run[ImageConfig], classifier: Classifier, read_image: Callable[[int], np.ndarray], image_count: int
) -> np.ndarray:
    """Classify images as they would be exported, through the classifier's preprocessing.

    Args:
        run: Gives the thread count, and the name for error messages.
        classifier: The model to query.
        read_image: Maps an index to a uint8 (channels, height, width) image.
        image_count: The number of indices.

    Returns:
        int64 (image_count,) class indices.
    """
    batches = _iter_logits(run, classifier, read_image, image_count)
    return np.concatenate([np.zeros(0, np.int64), *(logits.argmax(1).numpy() for logits in batches)])


def _iter_logits(
    run: Run[ImageConfig], classifier: Classifier, read_image: Callable[[int], np.ndarray], image_count: int
) -> Iterator[torch.Tensor]:
    def read_view(index: int) -> np.ndarray:
        image = classifier.resize_image(read_image(index)) if classifier.resize_crop else read_image(index)
        return image[get_crop_slices(classifier, image)]

    batch_size = max(1, BATCH_VALUE_COUNT // read_view(0).size) if image_count else 1
    with (
        torch.no_grad(),
        use_exact_float32(),
        limit_torch_threads(resolve_workers(run.experiment.workers)),
        wrap_errors(f"The classifier of {run.store.path.name} failed"),
    ):
        for indices in batched(range(image_count), batch_size):
            # Another model's failures may have kept the aspect ratios of their source images.
            for _, views in groupby(map(read_view, indices), np.shape):
                images = torch.from_numpy(np.stack([*views])).to(classifier.scale.device) / 255
                yield classifier(images).cpu()


def subsample_failures(failures: Failures, max_count: int) -> Failures:
    """Return at most `max_count` evenly spaced failures."""
    if len(failures) <= max_count:
        return failures
    return failures.select(np.arange(max_count) * len(failures) // max_count)


def _get_classifier_settings(experiment: ImageConfig) -> dict[str, object]:
    """Return the settings that describe the classifier, whichever file or object holds its weights."""
    return {
        key: value
        for key, value in experiment.get_identity().items()
        if key.partition(".")[0] == "classifier" and not key.endswith(".weights")
    }


def _map_classes(class_indices: np.ndarray, source: ResultStore, destination: ResultStore) -> np.ndarray:
    """Convert class indices between two models that have the same classes in another order."""
    old_names, new_names = read_manifest(source).class_names, read_manifest(destination).class_names
    if old_names == new_names or sorted(old_names) != sorted(new_names):
        return class_indices
    index_by_name = {name: index for index, name in enumerate(new_names)}
    index_map: np.ndarray = np.array([index_by_name[name] for name in old_names])
    return index_map.take(class_indices)


def _get_cases(rows: pd.DataFrame) -> pd.Series:
    return rows["source" if "source" in rows else "image"]


def _build_compared_model(title: str, run: Run[ImageConfig], is_available: bool) -> ComparedModel:
    get_classifier = functools.cache(functools.partial(load_classifier, run.experiment))

    def compute_probabilities(images: Sequence[np.ndarray]) -> np.ndarray:
        batches = _iter_logits(run, get_classifier(), images.__getitem__, len(images))
        return torch.cat([*batches]).softmax(1).numpy()

    class_names = read_manifest(run.store).class_names
    return ComparedModel(title, run.store, class_names, compute_probabilities if is_available else None)
