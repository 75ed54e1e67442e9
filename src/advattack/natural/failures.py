"""A natural run's failures as images. They are not stored, but rendered again from their source images."""

import dataclasses
import json
import logging
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError, suggest_name
from advattack.natural import shards
from advattack.natural.config import ImageSearchConfig
from advattack.natural.context import ImageContext
from advattack.natural.drivers import create_driver
from advattack.natural.instances.context import InstanceContext
from advattack.natural.instances.exporting import write_annotations
from advattack.natural.instances.summary import expand_attributes
from advattack.natural.schema import NaturalManifest
from advattack.natural.summary import is_shrunk
from advattack.perturbations.base import MAX_STRENGTH
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import PERTURBATIONS, format_perturbations, get_failure_mode
from advattack.storage import ResultStore
from advattack.storage.failures import Failures
from advattack.storage.store import CUSTOM_CODE

log = logging.getLogger(__name__)
_COLUMNS = ["source", "label", "predicted", "changes", "confirmed", "similarity", "margin", "seed", "image"]
_INSTANCE_COLUMNS = ["instance", "failure_type", "box", "score", "clean_box", "clean_score"]


def load_failures(store: ResultStore, config: ImageSearchConfig, include_all: bool) -> Failures:
    """Return the failures that the audit has not rejected, or with `include_all` every one."""
    rows = _read_outcomes(store, config)
    if not include_all and store.list_shards(shards.AUDIT) and not shards.is_audited(store):
        raise AdvattackError(
            f"{store.path} is not audited to the end. Run `advattack audit` on it, or export every "
            "misclassified image with --all."
        )
    rows = rows[rows["failed"]] if include_all else shards.select_headline_failures(rows)
    if not include_all and (unaudited_count := int(rows["confirmed"].isna().sum())):
        log.warning("%d of these failures are not audited, so their `confirmed` is empty.", unaudited_count)
    class_names = np.array(NaturalManifest.from_json(store.manifest).class_names)
    magnitudes = [json.loads(text) for text in rows["changes"]]
    index = rows[_COLUMNS].assign(
        label_name=class_names[rows["label"]],
        predicted_name=class_names[rows["predicted"]],
        words=[*map(format_perturbations, magnitudes)],
        kind=[*map(get_failure_mode, magnitudes)] if is_shrunk(store) else None,
    )
    stored_rows = [*rows.itertuples()]
    file_stems = [
        f"label{row.label}/seed{row.seed}-{row.image:06d}-{_to_safe_stem(row.source)}" for row in stored_rows
    ]
    if has_instances := "instance" in rows:  # one directory, as annotation formats expect
        index = index.join(rows[_INSTANCE_COLUMNS]).join(expand_attributes(rows))
        file_stems = [
            f"images/seed{row.seed}-{row.image:06d}-{_to_safe_stem(row.source)}-{row.instance}"
            for row in stored_rows
        ]
    if "group" in rows:  # an evaluation has a failure for each image and group
        index = index.assign(kind=rows["group"], group=rows["group"], min_strength=rows["min_strength"])
        group_numbers = pd.factorize(rows["group"])[0]
        file_stems = [
            f"{stem}-{number}-{_to_safe_stem(group)}"
            for stem, number, group in zip(file_stems, group_numbers, rows["group"], strict=True)
        ]
    index.insert(0, "file", [f"{stem}.png" for stem in file_stems])
    get_context = cache(lambda: _create_context(store, config))

    def write_moved_annotations(directory: Path) -> None:
        context = get_context()
        assert isinstance(context, InstanceContext)
        write_annotations(context, rows.assign(file=index["file"]), directory)

    return Failures(
        index,
        lambda position: get_context().render_failure(stored_rows[position]),
        write_moved_annotations if has_instances else None,
    )


def reproduce_failure(
    store: ResultStore, config: ImageSearchConfig, source: str, magnitudes: Mapping[str, float]
) -> np.ndarray:
    """Return the run's image `source` under any `magnitudes`, as it would be exported."""
    rows = _read_outcomes(store, config)
    if (matches := rows[rows["source"] == source]).empty:
        raise AdvattackError(
            f"This run has no image {source!r}. Name it as in index.csv, like {rows['source'].iat[0]!r}."
        )
    # The run's perturbations keep their order, and any other built-in one may be added.
    available = {entry.name: entry for entry in config.ranges.perturbations}
    available |= {
        entry.name: entry for entry in PerturbationRanges.from_references(PERTURBATIONS).perturbations
    }
    context = _create_context(store, config)
    image = context.read_stored_image(next(matches.itertuples()))
    for name, magnitude in magnitudes.items():
        if name not in available:
            raise AdvattackError(f"There is no perturbation {name}. {suggest_name(name, available)}")
        low, high = available[name].get_bounds(MAX_STRENGTH, min(image.view.height, image.view.width))
        if not isinstance(magnitude, int | float | np.number) or not low <= magnitude <= high:
            raise AdvattackError(
                f"{name}={magnitude!r} is out of range. Give a number from {low:.3g} to {high:.3g}."
            )
    context.ranges = dataclasses.replace(context.ranges, perturbations=tuple(available.values()))
    return image.render_full(context.build_parameters(magnitudes, image), 0)


def _create_context(store: ResultStore, config: ImageSearchConfig) -> ImageContext:
    task = NaturalManifest.from_json(store.manifest).task
    if task and task.kind != config.task.kind:
        raise AdvattackError(
            f"{store.path} was created with the custom task={task.kind}. Pass it again from Python."
        )
    return create_driver(config).context


def _read_outcomes(store: ResultStore, config: ImageSearchConfig) -> pd.DataFrame:
    # Edited code would render other images.
    store.verify_manifest({CUSTOM_CODE: config.hash_perturbation_code()})
    if (rows := shards.read_outcomes(store)).empty:
        raise AdvattackError(f"{store.path} has no finished images. Repeat the run command.")
    return rows


def _to_safe_stem(source: str) -> str:
    return re.sub(r"[^\w-]+", "_", PurePosixPath(source).stem)[:40]
