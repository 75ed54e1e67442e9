"""The figures that the summary of an `InstanceTask` adds: counts by class and attribute, and its own metrics."""

import json
from collections import defaultdict

import pandas as pd

from advattack.natural import shards
from advattack.natural.schema import InstanceSummary, Metrics, NaturalManifest, OutcomeCounts
from advattack.storage import ResultStore
from advattack.tasks.instances import InstanceTask

CLASS_BREAKDOWN = "class"
PERTURBED_TITLE = "random draws"


def expand_attributes(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a column for each of the task's `Instance.attributes`, with the index of `rows`."""
    return pd.DataFrame([*map(json.loads, rows["attributes"])], index=rows.index)


def summarize_instances(rows: pd.DataFrame, manifest: NaturalManifest) -> InstanceSummary:
    """Count the outcomes `rows` of a natural run."""

    def count_outcomes(subset: pd.DataFrame) -> OutcomeCounts:
        failure_count = len(shards.select_headline_failures(subset))
        return OutcomeCounts(instances=len(subset), correct=subset["right"].sum(), failures=failure_count)

    foreground = shards.select_foreground(rows)
    keys = {CLASS_BREAKDOWN: foreground["label"].map(manifest.class_names.__getitem__)}
    keys |= dict(expand_attributes(foreground).items())
    return InstanceSummary(
        foreground=count_outcomes(foreground),
        background=count_outcomes(rows[rows["is_background"]]),
        failure_types=shards.select_headline_failures(rows)["failure_type"].value_counts().to_dict(),
        breakdowns={
            name: {value: count_outcomes(subset) for value, subset in foreground.groupby(values)}
            for name, values in keys.items()
        },
    )


def compute_metrics(store: ResultStore, task: InstanceTask) -> defaultdict[str, dict[str, dict[str, float]]]:
    """Return the task's metrics over the finished work units, by stage and then by group or condition."""
    paths = shards.get_unit_shards(store, shards.STATISTICS_TABLE)
    rows = pd.concat(
        [store.read_shard(paths[unit]).to_pandas() for unit in shards.get_finished_shards(store)]
    )
    rows = rows[(rows["stage"] != "clean") | ~rows.duplicated(["image", "stage"])]  # each seed repeats those
    metrics = defaultdict[str, dict[str, dict[str, float]]](dict)
    for (stage, name), draws in rows.groupby(["stage", "name"], sort=False):
        # A metric may break ties by the order of the images.
        ordered = draws.sort_values("image", kind="stable")["values"]
        metrics[stage][name] = task.compute_metrics([*map(json.loads, ordered)])
    return metrics


def build_metric_frame(metrics: Metrics) -> pd.DataFrame:
    """Return a row of text for each set of queries, and a column for each metric. It is empty without metrics."""
    sets = [("clean", metrics.clean), (PERTURBED_TITLE, metrics.random)]
    sets += [(f"{name} at strength 1", values) for name, values in (metrics.groups or {}).items()]
    sets += (metrics.conditions or {}).items()
    rows = [
        {"Images": title} | {name: f"{value:.3f}" for name, value in values.items()}
        for title, values in sets
        if values
    ]
    return pd.DataFrame(rows).fillna("-")


def format_metrics(metrics: Metrics | None) -> list[str]:
    """Return the table of metrics for the terminal, or nothing if there are none."""
    if metrics is None or (frame := build_metric_frame(metrics)).empty:
        return []
    return [frame.to_string(index=False)]
