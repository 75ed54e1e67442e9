"""A tabular result, as the report reads it."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from advattack.errors import AdvattackError
from advattack.reporting.document import MISSING
from advattack.reporting.statistics import compute_mean_interval
from advattack.storage import EVALUATIONS, ResultStore
from advattack.tabular.schema import TabularManifest, TabularSummary

MODELS = {"decision_tree": "Decision tree", "random_forest": "Random forest", "xgboost": "XGBoost"}


@dataclass(frozen=True)
class Run:
    """One result and the metadata of its finished seeds."""

    store: ResultStore
    seeds: list[dict[str, Any]]  # each seed's figures, leak scores and notes
    tag: str  # tells runs of one report apart; empty if there is only one

    @cached_property
    def manifest(self) -> TabularManifest:
        return TabularManifest.from_json(self.store.manifest)

    @property
    def search(self) -> str:
        return str(self.store.config["search"]["kind"])

    @property
    def models(self) -> dict[str, str]:
        """Each model's name, and its title."""
        return {name: MODELS.get(name, name) for name in self.seeds[0]["figures"]["clean_accuracy"]}

    @property
    def is_binary(self) -> bool:
        return len(self.manifest.table.classes) == 2

    @property
    def notes(self) -> list[str]:
        summary = TabularSummary.from_json(self.store.summary) if self.store.summary else None
        if summary and summary.seed_count == len(self.seeds):
            return list(summary.notes)
        return [
            *self.manifest.notes,
            "This run is unfinished: its summary doesn't cover every seed.",
        ]

    @property
    def interval_note(self) -> str:
        count = len(self.seeds)
        return f"Means of {count} seeds, with 95% intervals." if count > 1 else "One seed, so no intervals."

    def get_figures(self, *keys: str) -> list[Any]:
        """Return the figure at the path `keys`, from each seed that has it."""
        values = [seed["figures"] for seed in self.seeds]
        for key in keys:
            values = [figures[key] for figures in values if key in figures]
        return values

    def qualify_name(self, name: str) -> str:
        return f"{self.tag}_{name}" if self.tag else name

    def qualify_title(self, title: str) -> str:
        return f"{self.tag}: {title}" if self.tag else title


def load_runs(stores: list[ResultStore]) -> list[Run]:
    """Read the finished seeds of each store. Raises AdvattackError if a store has none."""
    tags = [re.sub(r"[^\w-]+", "_", store.path.name)[:60] for store in stores]
    if len(set(tags)) < len(tags):
        tags = [f"{tag}-{index}" for index, tag in enumerate(tags, 1)]
    runs = []
    for store, tag in zip(stores, tags, strict=True):
        if not (seeds := [store.read_shard_metadata(shard) for shard in store.list_shards(EVALUATIONS)]):
            raise AdvattackError(f"{store.path} has no finished seed. Repeat the run command first.")
        runs.append(Run(store, seeds, tag if len(stores) > 1 else ""))
    return runs


def format_mean_interval(per_seed: ArrayLike, spec: str = ".1%") -> str:
    """Format the mean over seeds and the half-width of its 95% interval, ignoring NaN."""
    values = np.asarray(per_seed, float)
    if not len(values := values[~np.isnan(values)]):
        return MISSING
    interval = compute_mean_interval(values)
    half_width = "" if len(values) < 2 else f" ± {interval.high - interval.mean:{spec}}"
    return f"{interval.mean:{spec}}{half_width}"
