"""summary.json of a natural run, and the lines that the command prints."""

import json
from collections import Counter

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.natural import shards
from advattack.natural.instances.summary import compute_metrics, format_metrics, summarize_instances
from advattack.natural.schema import (
    AuditSummary,
    ControlSummary,
    InstanceSummary,
    Metrics,
    NaturalManifest,
    NaturalSummary,
)
from advattack.perturbations.registry import drop_positions, get_failure_mode
from advattack.storage import ResultStore
from advattack.tasks.base import Task
from advattack.tasks.instances import InstanceTask

PRINTED_MODE_COUNT = 3
NO_AUDIT = "Run `advattack audit` on the output directory."
NO_CAUSES = (
    "The failures are not shrunk, so their causes are unknown. Run with search.shrink=true to find them."
)


def write_summary(store: ResultStore, task: Task | InstanceTask, unaudited_reason: str | None = None) -> None:
    """Summarize the finished work units, if there are any."""
    if not shards.get_finished_shards(store):
        return
    rows = shards.read_outcomes(store)
    costs = [store.read_shard_metadata(shard) for shard in shards.get_finished_shards(store).values()]
    query_counts = sum((Counter(unit["spent"]) for unit in costs), Counter[str]())
    failures, control_rows = rows[rows["failed"]], rows[rows["control_failed"].notna()]
    manifest, foreground = NaturalManifest.from_json(store.manifest), require_foreground(rows, store)
    is_audited = shards.is_audited(store)
    magnitudes = [
        drop_positions(json.loads(text)) for text in shards.select_headline_failures(rows)["changes"]
    ]
    control = ControlSummary(
        image_count=len(control_rows),
        misclassified=control_rows["control_failed"].sum(),
        misclassified_by_search=control_rows["failed"].sum(),
        queries=query_counts["control"],
    )
    summary = NaturalSummary(
        image_count=rows["image"].nunique(),
        seed_count=rows["seed"].nunique(),
        is_labeled=manifest.is_labeled,
        clean_accuracy=foreground["right"].mean(),
        attacked_accuracy=(foreground["right"] & ~foreground["failed"]).mean(),
        searched=shards.is_searched(rows).sum(),
        misclassified=len(failures),
        confirmed=failures["confirmed"].sum() if is_audited else None,
        queries=query_counts["search"],
        shrink_queries=query_counts["shrink"],
        outside_budget=sum(unit["outside_budget"] for unit in costs),
        median_perturbation_count=float(np.median([*map(len, magnitudes)])) if magnitudes else None,
        failure_modes=dict(Counter(map(get_failure_mode, magnitudes)).most_common())
        if is_shrunk(store)
        else {},
        random_control=control if len(control_rows) else None,
        audit=summarize_audit(store) if is_audited else None,
        not_audited=None if is_audited else unaudited_reason or NO_AUDIT,
        search_seconds=sum(unit["seconds"] for unit in costs),
    )
    if manifest.task and isinstance(task, InstanceTask):
        metrics = compute_metrics(store, task)
        additions = {
            "instances": summarize_instances(rows, manifest),
            "metrics": Metrics(clean=metrics["clean"][""], random=metrics[shards.RANDOM_STAGE][""]),
            "calibration": manifest.task.calibration or None,
        }
        summary = summary.model_copy(update=additions)
    store.write_summary(summary.to_json())


def require_foreground(rows: pd.DataFrame, store: ResultStore) -> pd.DataFrame:
    """Return `shards.select_foreground` of a finished run's `rows`, which must not be empty."""
    if (foreground := shards.select_foreground(rows)).empty:
        noun = NaturalManifest.from_json(store.manifest).noun
        raise AdvattackError(
            f"The selected images have no {noun} to test. Select more, or check the annotations."
        )
    return foreground


def is_shrunk(store: ResultStore) -> bool:
    """Return whether the run shrinks its failures. Otherwise nothing shows which perturbation causes one."""
    return store.config["search"].get("shrink") not in (False, 0)


def summarize_audit(store: ResultStore) -> AuditSummary:
    method = store.read_shard_metadata(store.list_shards(shards.AUDIT)[0])["method"]
    verdicts = store.read(shards.AUDIT, ["vetoed", "other_similarity"])
    control_similarities = verdicts["other_similarity"].dropna()
    return AuditSummary(
        features=method["features"],
        min_similarity=method["least_similarity"],
        validators=tuple(method["judges"]),
        vetoed=verdicts["vetoed"].sum(),
        control_count=len(control_similarities),
        control_passed=(control_similarities >= (method["least_similarity"] or 1)).sum(),
    )


def format_summary(store: ResultStore) -> str:
    """Return the lines that the command prints."""
    if not store.summary:
        return "The summary is written by a run of all the blocks."
    summary, lines = NaturalSummary.from_json(store.summary), [format_headline(store)]
    if control := summary.random_control:
        lines.append(
            f"Before the audit, on a sample of {control.image_count:,}, uniform random perturbations succeed on "
            f"{control.misclassified:,}, and the search on {control.misclassified_by_search:,}."
        )
    if not is_shrunk(store):
        lines.append(NO_CAUSES)
    elif modes := [*summary.failure_modes.items()][:PRINTED_MODE_COUNT]:
        listing = ", ".join(f"{mode} ({count:,})" for mode, count in modes)
        lines.append(
            f"Perturbations in the median failure: {summary.median_perturbation_count:g}. "
            f"The commonest failure modes: {listing}."
        )
    lines.append(
        f"Queries: {summary.queries:,} to search, {summary.shrink_queries:,} to shrink, and "
        f"{summary.outside_budget:,} for the clean images, checks, the control, the sensitivity analysis and padding."
    )
    return "\n".join(lines + format_metrics(summary.metrics) + collect_warnings(store))


def format_headline(store: ResultStore) -> str:
    """Return the headline. In an audited run, the confirmed failures lead it and decide its accuracy."""
    summary, manifest = NaturalSummary.from_json(store.summary), NaturalManifest.from_json(store.manifest)
    if summary.instances:
        return _format_instance_headline(summary, summary.instances, manifest)
    target = "" if manifest.target is None else f" as {manifest.class_names[manifest.target]}"
    seeds = f", over {summary.seed_count} seeds" if summary.seed_count > 1 else ""
    searched = (
        f"Of {summary.searched:,} {'correctly classified images' if summary.is_labeled else 'images'}{seeds}"
    )
    budget = f"within {manifest.queries_per_image:,} queries"
    accuracy_from = f"accuracy on {summary.image_count:,} images goes from {summary.clean_accuracy:.1%}"
    if summary.confirmed is None:
        counts = f"{searched}, {summary.misclassified:,} fail{target} {budget}."
        accuracy = f"Before the audit, {accuracy_from} to {summary.attacked_accuracy:.1%}."
    else:
        counts = f"{searched}, {summary.confirmed:,} have a confirmed failure{target} {budget}."
        if rejected_count := summary.misclassified - summary.confirmed:
            counts += f" The audit rejects {rejected_count:,} more."
        accuracy = f"Counting confirmed failures, {accuracy_from} to {summary.confirmed_accuracy:.1%}."
    return f"{counts} {accuracy}" if summary.is_labeled else counts


def _format_instance_headline(
    summary: NaturalSummary, instances: InstanceSummary, manifest: NaturalManifest
) -> str:
    foreground, background = instances.foreground, instances.background
    seeds = f", over {summary.seed_count} seeds" if summary.seed_count > 1 else ""
    failure = "a failure" if summary.confirmed is None else "a confirmed failure"
    sentences = [
        f"The model gets {foreground.correct:,} of {foreground.instances:,} {manifest.noun} right in "
        f"{summary.image_count:,} clean images{seeds}.",
        f"Of those, {foreground.failures:,} have {failure} within {manifest.queries_per_image:,} queries each.",
    ]
    if background.correct:
        sentences.append(f"Of {background.correct:,} correct backgrounds, {background.failures:,} fail.")
    if counts := ", ".join(f"{count:,} {name}" for name, count in instances.failure_types.items()):
        sentences.append(f"By type: {counts}.")
    if summary.confirmed is not None and (rejected_count := summary.misclassified - summary.confirmed):
        sentences.append(f"The audit rejects {rejected_count:,} more.")
    return " ".join(sentences)


def collect_warnings(store: ResultStore) -> list[str]:
    """Return what a reader must know before trusting the figures."""
    manifest, warnings = NaturalManifest.from_json(store.manifest), []
    expected_count = len(store.config["seeds"]) * shards.count_units(manifest.image_count)
    if (finished_count := len(shards.get_finished_shards(store))) < expected_count:
        warnings.append(f"Only {finished_count:,} of {expected_count:,} blocks of images are finished.")
    if not manifest.is_labeled:
        warnings.append(
            "The images are unlabelled, so the model's prediction on each clean image stands for its "
            f"{'ground truth' if manifest.task else 'label'}."
        )
    if reason := store.summary["not_audited"]:
        warnings.append(f"Not audited. {reason}")
    return warnings
