"""An evaluation's stored rows, reduced to one value for each image and figure."""

from dataclasses import dataclass
from typing import Self

import pandas as pd

from advattack.evaluation.schema import CONDITIONS_TABLE, STRENGTHS_TABLE, EvaluationManifest
from advattack.natural import shards
from advattack.natural.instances.summary import expand_attributes
from advattack.storage import ResultStore

INSTANCE_COLUMNS = ("label", "is_background", "attributes", "clean_score")


@dataclass(frozen=True)
class Measurements:
    """Each frame has a row for each finished image, in order, which is its mean over the seeds and instances.

    Attributes:
        images: `source`, `checksum`, `label`, `clean_accuracy` and `sample_count`, and an `InstanceTask`'s
            `clean_score`.
        min_strength: A column for each group, as `random_direction_strength` and `sampled_accuracy` have.
        accuracy: A column for each condition.
    """

    manifest: EvaluationManifest
    images: pd.DataFrame
    min_strength: pd.DataFrame
    random_direction_strength: pd.DataFrame
    sampled_accuracy: pd.DataFrame
    accuracy: pd.DataFrame

    @classmethod
    def read(cls, store: ResultStore, *, background: bool = False, breakdown: str | None = None) -> Self:
        """Read the finished work units, of which there must be at least one.

        Args:
            store: An evaluation.
            background: Whether to read the backgrounds of an `InstanceTask` instead of its other instances.
            breakdown: `label` or an attribute of the instances. The index then has its value after the image.
        """
        manifest, units = EvaluationManifest.from_json(store.manifest), shards.get_finished_shards(store)
        index = ["image", "subset"] if breakdown else ["image"]

        def read_table(table: str, columns: list[str]) -> pd.DataFrame:
            paths = shards.get_unit_shards(store, table)
            columns = [*{"image", *columns, *(INSTANCE_COLUMNS if manifest.task else ())}]
            frames = [store.read_shard(paths[unit], columns).to_pandas() for unit in units]
            rows = pd.concat(frames, ignore_index=True)
            if manifest.task:
                rows = rows[rows["is_background"] == background]
            if breakdown:
                rows = rows.assign(
                    subset=(rows if breakdown == "label" else expand_attributes(rows))[breakdown]
                )
            return rows

        images = read_table(shards.IMAGES_TABLE, ["source", "checksum", "label", "right"]).groupby(index)
        per_image = images.agg(
            source=("source", "first"),
            checksum=("checksum", "first"),
            label=("label", "first"),
            clean_accuracy=("right", "mean"),
            sample_count=("right", "size"),
        )
        if manifest.task:
            per_image["clean_score"] = images["clean_score"].mean()

        def pivot_column(table: str, key: str, names: list[str], column: str) -> pd.DataFrame:
            if not names or per_image.empty:
                return per_image[[]]
            return read_table(table, [key, column]).pivot_table(column, index, key)[names]

        min_strength, random_direction_strength, sampled_accuracy = (
            pivot_column(STRENGTHS_TABLE, "group", list(manifest.groups), column)
            for column in ("min_strength", "random_direction_strength", "sampled_accuracy")
        )
        return cls(
            manifest,
            per_image,
            min_strength,
            random_direction_strength,
            sampled_accuracy,
            accuracy=pivot_column(CONDITIONS_TABLE, "condition", list(manifest.conditions), "accuracy"),
        )
