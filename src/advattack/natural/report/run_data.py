"""The stored rows and settings of a natural run, as its report reads them."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath
from typing import Self

import pandas as pd

from advattack.errors import AdvattackError
from advattack.natural import shards
from advattack.natural.schema import NaturalManifest, NaturalSummary
from advattack.storage import ResultStore


@dataclass(frozen=True)
class RunData:
    """A natural run whose summary covers all its finished work.

    Attributes:
        prefix: Starts the names of its files, in a report of several runs.
        rows: One for each seed and image.
        sensitivity: The trials of the sensitivity analysis. Empty if the run has none.
    """

    store: ResultStore
    prefix: str
    manifest: NaturalManifest
    summary: NaturalSummary
    rows: pd.DataFrame
    sensitivity: pd.DataFrame

    @classmethod
    def from_store(cls, store: ResultStore, prefix: str) -> Self:
        """Read a run.

        Raises:
            AdvattackError: It has no finished image, or its summary is missing or outdated.
        """
        rows = shards.read_outcomes(store)
        summary = NaturalSummary.from_json(store.summary) if store.summary else None
        image_count = len(rows.drop_duplicates(["seed", "image"]))
        if summary is None or not 0 < image_count <= summary.image_count * summary.seed_count:
            raise AdvattackError(f"{store.path} is unfinished. Repeat its run command, then analyze it.")
        manifest = NaturalManifest.from_json(store.manifest)
        return cls(store, prefix, manifest, summary, rows, store.read(shards.SENSITIVITY_TABLE))

    @cached_property
    def failures(self) -> pd.DataFrame:
        """The failures that the audit has not rejected, with `changes` parsed into a dict."""
        rows = shards.select_headline_failures(self.rows)
        return rows.assign(changes=[*map(json.loads, rows["changes"])])

    @property
    def title(self) -> str:
        return self.store.path.name

    @property
    def model_name(self) -> str:
        config = self.store.config["classifier"]
        file = config.get("weights") or config.get("path")
        name = PurePath(file).name if file else config.get("name") or config.get("factory")
        return str(name or f"the {config['kind']} classifier")

    @property
    def dataset_name(self) -> str:
        config = self.store.config["dataset"]
        return str(PurePath(config["path"]).name if config.get("path") else config["kind"])

    @property
    def strength(self) -> float:
        return float(self.store.config["space"]["strength"])

    @property
    def budget(self) -> int:
        return self.manifest.queries_per_image

    @property
    def conditions(self) -> tuple[object, ...]:
        """What must be equal for two runs' accuracies to be comparable."""
        return self.strength, self.budget, self.manifest.target, *self.manifest.perturbation_names

    def get_class_name(self, label: int) -> str:
        return self.manifest.class_names[label]
