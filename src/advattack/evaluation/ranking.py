"""Paired tests between evaluations of several models on the same images.

They use only figures that depend on predictions: a model that hides its scores weakens the search, and so
raises its `mean_min_strength`, but changes nothing here.
"""

from dataclasses import dataclass
from itertools import combinations
from pathlib import PurePath

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.evaluation.config import CLEAN_ACCURACY
from advattack.evaluation.measurements import Measurements
from advattack.evaluation.paired import compare_proportions
from advattack.evaluation.schema import EvaluationManifest
from advattack.natural import shards
from advattack.reporting.statistics import ALPHA, adjust_holm
from advattack.settings import flatten
from advattack.storage import ResultStore

OVERALL = "overall score"
BACKGROUND_SUFFIX = " (backgrounds)"  # of a measure
RESIZE_SETTINGS = ("kind", "name", "resize", "crop", "size", "interpolation", "channels")
# They decide the random draws, or what counts as a failure.
PAIRED_SETTINGS = (
    "seeds",
    "groups",
    "conditions",
    "max_strength",
    "samples",
    "target",
    "min_confidence",
    "task",
)


@dataclass(frozen=True)
class PairedModel:
    """`losses` has a row for each image and a column for each measure, in 0..1. Lower is better.

    A group's loss is 1 minus `random_direction_strength` as a fraction of `max_strength`. Any other is an error rate.
    The backgrounds of an `InstanceTask` have measures of their own, and an image without instances has NaN.
    """

    name: str
    store: ResultStore
    losses: pd.DataFrame

    def get_losses(self, measure: str) -> np.ndarray:
        return self.losses[measure].dropna().to_numpy()


def pair_models(stores: list[ResultStore]) -> list[PairedModel]:
    """Read finished evaluations. On unlabelled images, the first one's clean predictions are the labels of all.

    Raises:
        AdvattackError: One is unfinished, or they differ in their images or in what they measure.
    """
    for store in stores:
        check_finished(store)
    measurements = [*map(Measurements.read, stores)]
    for store, entry in zip(stores[1:], measurements[1:], strict=True):
        _check_settings(stores[0], store)
        _check_images(stores[0], measurements[0], store, entry)
    names = name_models(stores)
    return [
        PairedModel(name, store, _compute_losses(store, entry, measurements[0]))
        for name, store, entry in zip(names, stores, measurements, strict=True)
    ]


def list_clean_measures(manifest: EvaluationManifest) -> dict[str, str]:
    """Return the name of each measure on clean images, by its column of `Measurements.images`."""
    measures = {CLEAN_ACCURACY: CLEAN_ACCURACY}
    if manifest.task and manifest.task.score_name:
        measures["clean_score"] = f"clean_{manifest.task.score_name}"
    return measures


def name_models(stores: list[ResultStore]) -> list[str]:
    """Return a distinct name for each model: its file, hub name or factory, or else its directory's name."""
    configs = [store.config["classifier"] for store in stores]
    files = [config.get("weights") or config.get("path") for config in configs]
    model_names = [
        PurePath(file).name if file else config.get("name") or config.get("factory") or config.get("role")
        for file, config in zip(files, configs, strict=True)
    ]
    for names in (model_names, [store.path.name for store in stores]):
        if all(names) and len(set(names)) == len(stores):
            return [*map(str, names)]
    return [f"{index}: {store.path.name}" for index, store in enumerate(stores, 1)]


def compare_all_pairs(models: list[PairedModel], measure: str) -> pd.DataFrame:
    """Return a row for each pair: `better`, `worse`, the `difference` in loss, Holm's `p` and `is_significant`."""
    rows = []
    for pair in combinations(models, 2):
        better, worse = sorted(pair, key=lambda model: model.losses[measure].mean())
        result = compare_proportions(better.get_losses(measure), worse.get_losses(measure), 0)
        rows.append(
            {"better": better.name, "worse": worse.name, "difference": result.change.mean, "p": result.p}
        )
    tests = pd.DataFrame(rows)
    tests["p"] = adjust_holm(tests["p"].to_numpy())
    return tests.assign(is_significant=tests["p"] < ALPHA)


def rank_models(models: list[PairedModel], measure: str) -> dict[str, int]:
    """Return each model's rank, the best first: 1 plus the number of models that are significantly better."""
    defeats = compare_all_pairs(models, measure).query("is_significant")["worse"].value_counts()
    ordered = sorted(models, key=lambda model: (defeats.get(model.name, 0), model.losses[measure].mean()))
    return {model.name: 1 + int(defeats.get(model.name, 0)) for model in ordered}


def check_finished(store: ResultStore) -> None:
    """Raise unless `store` is an evaluation with all its work units."""
    if store.family != "evaluation":
        raise AdvattackError(
            f"{store.path} is a {store.family} run, not an evaluation. Use `advattack evaluate`."
        )
    expected_count = len(store.config["seeds"]) * shards.count_units(store.manifest["images"])
    if len(shards.get_finished_shards(store)) < expected_count:
        raise AdvattackError(f"{store.path} is unfinished. Repeat its evaluate command.")


def _check_settings(first: ResultStore, second: ResultStore) -> None:
    expected, actual = (
        flatten(
            {
                **{name: store.config[name] for name in PAIRED_SETTINGS},
                "the code of": store.manifest.get("own_code", {}),
                "groups": store.manifest["groups"],
            }
        )
        for store in (first, second)
    )
    for key in sorted(expected.keys() | actual.keys()):
        if expected.get(key) != actual.get(key):
            raise AdvattackError(
                f"{first.path} and {second.path} differ in {key}, so they cannot be paired. Evaluate both "
                "with the same settings."
            )


def _check_images(
    first_store: ResultStore, first: Measurements, second_store: ResultStore, second: Measurements
) -> None:
    if first.manifest.task:
        _check_instances(first_store, first, second_store, second)
    is_same = (
        first.images["source"].equals(second.images["source"])
        and first.manifest.is_labeled == second.manifest.is_labeled
    )
    if is_same:
        # A checksum is of the resized image, so another resize changes most of them.
        changed_fraction = (first.images["checksum"] != second.images["checksum"]).mean()
        resizes = [
            [entry.manifest.shape, *map(store.config["classifier"].get, RESIZE_SETTINGS)]
            for store, entry in ((first_store, first), (second_store, second))
        ]
        is_same = changed_fraction == 0 or (resizes[0] != resizes[1] and changed_fraction > 0.5)
    if is_same and first.manifest.is_labeled:
        # Two models may number the classes differently, but must group the images alike.
        is_same = np.array_equal(*(pd.factorize(entry.images["label"])[0] for entry in (first, second)))
    if not is_same:
        raise AdvattackError(
            f"The data changed: {first_store.path} and {second_store.path} differ in their images or labels. "
            "Evaluate both models on the same dataset."
        )


def _check_instances(
    first_store: ResultStore, first: Measurements, second_store: ResultStore, second: Measurements
) -> None:
    models = [store.manifest["models"] for store in (first_store, second_store)]
    references = {each.get("reference", each["classifier"]) for each in models}
    shares_reference = len(references) == 1 and any("reference" in each for each in models)
    if not (first.manifest.is_labeled or shares_reference):
        raise AdvattackError(
            f"{first_store.path} and {second_store.path} each take their own model's predictions for ground truth, so "
            "they cannot be paired. Evaluate both in one sweep, or give `advattack compare` the new model's settings."
        )
    if not first.images["sample_count"].equals(second.images["sample_count"]):
        raise AdvattackError(
            f"{first_store.path} and {second_store.path} differ in their {first.manifest.noun}. Evaluate both models "
            "on the same dataset, and on the classes that both have."
        )


def _compute_losses(store: ResultStore, measurements: Measurements, reference: Measurements) -> pd.DataFrame:
    scores = _compute_scores(measurements)
    if not measurements.manifest.task:
        if not measurements.manifest.is_labeled:
            scores.loc[measurements.images["label"] != reference.images["label"]] = 0
    elif not (background := Measurements.read(store, background=True)).images.empty:
        # A model that reports everything everywhere loses no instance, so its backgrounds weigh as much.
        scores = scores.join(_compute_scores(background).add_suffix(BACKGROUND_SUFFIX), how="outer")
        overall_scores = pd.concat([scores[OVERALL], scores.pop(OVERALL + BACKGROUND_SUFFIX)], axis=1)
        scores[OVERALL] = overall_scores.mean(axis=1)
    return 1 - scores


def _compute_scores(measurements: Measurements) -> pd.DataFrame:
    scores = measurements.random_direction_strength / measurements.manifest.max_strength
    clean_accuracy = measurements.images[[CLEAN_ACCURACY]]
    primary = next(frame for frame in (scores, measurements.accuracy, clean_accuracy) if len(frame.columns))
    clean_measures = list_clean_measures(measurements.manifest)
    clean = measurements.images[[*clean_measures]].rename(columns=clean_measures)
    return pd.concat([primary.mean(axis=1).rename(OVERALL), clean, scores, measurements.accuracy], axis=1)
