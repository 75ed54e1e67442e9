"""Computes summary.json of a latent run from its shards, and formats it for the terminal."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from advattack.latent.schema import AuditSummary, BaselineCounts, ClassSummary, LatentManifest, LatentSummary
from advattack.latent.shard_names import RunKey
from advattack.latent.shards import Shard, ShardMetadata, get_audit_shards, is_finished, list_shards
from advattack.storage import ResultStore

VERDICTS = ("confirmed", "distinct", "realistic", "kinds")
STAGES = ("queries", "misclassified", *VERDICTS)
LEGEND = {
    "confirmed": "misclassified images in which independent validators still see the class",
    "distinct": "confirmed images that are no near-duplicates of earlier ones",
    "realistic": "distinct images that look like real data",
    "kinds": "failure modes, which are clusters of similar distinct images",
}
MAX_PRINTED_CLASSES = 20
MIN_GENERATOR_PASS_RATIO = 0.5  # the pass rate of unsearched samples, relative to that of real images


def write_summary(store: ResultStore) -> None:
    """Recompute summary.json from the metadata of the evaluation and audit shards."""
    runs = list_shards(store)
    finished = [key for key, shards in runs.items() if is_finished(store, shards)]
    audits = {key: metadata for key, (_, metadata) in get_audit_shards(store, finished).items()}
    all_shards = [shard for shards in runs.values() for shard in shards]
    # Counts from a partial audit would be mistaken for counts over all runs.
    counted_audits = audits if len(audits) == len(finished) else {}
    controls = [metadata["random_control"] for metadata in audits.values() if metadata.get("random_control")]
    costs = [*map(vars, all_shards), *({"outside_budget": 0} | metadata for metadata in audits.values())]
    baseline = _sum_baselines(list(audits.values()))
    method = audit_seconds = None
    if audits:
        method = AuditSummary.from_json(next(iter(audits.values()))["method"] | {"runs": len(audits)})
        audit_seconds = sum(shard.judging_seconds for shard in all_shards) + sum(
            metadata["seconds"] for metadata in audits.values()
        )
    values = {
        **_count_stages(all_shards, counted_audits.values()),
        **_sum_columns(costs, ["outside_budget"]),
        "search_seconds": sum(shard.seconds for shard in all_shards),
        "audit_seconds": audit_seconds,
        "finished_runs": len(finished),
        "audit": method,
        "random_control": _sum_columns(controls, STAGES) if controls else None,
        "baseline": baseline,
        "generator_limit": method and _describe_generator_limit(baseline, method),
        "classes": _summarize_classes(store, runs, counted_audits),
    }
    store.write_summary(LatentSummary.from_json(values).to_json())


def format_summary(store: ResultStore) -> str:
    """Return the table of counts by class, followed by the attack success rate and the audit's status."""
    summary, manifest = LatentSummary.from_json(store.summary), LatentManifest.from_json(store.manifest)
    if not summary.queries:
        return "The summary is written by a run of all the seeds."
    lines = _format_table(summary)
    target = "" if manifest.target is None else f" as {manifest.class_names[manifest.target]}"
    lines.append(
        f"{summary.misclassified / summary.queries:.1%} of queries were misclassified{target}. The search took "
        f"{summary.search_seconds:,.1f} s, at {summary.queries / summary.search_seconds:,.0f} queries a second."
    )
    if summary.outside_budget:
        lines.append(
            f"The classifier saw {summary.outside_budget:,} more images, for checks, the control and padding."
        )
    audit = summary.audit or AuditSummary()
    if audit.unconfirmed:
        lines.append(f"No attack is confirmed, or ruled out. {audit.unconfirmed}")
    elif summary.confirmed is None:
        lines.append("Not audited: no validator has checked that the images still show their class.")
    elif audit.radius_source == "generated samples":
        lines.append("No real images are available, so generated images set the radius of 'distinct'.")
    if summary.generator_limit:
        lines.append(summary.generator_limit)
    return "\n".join(lines)


def _format_table(summary: LatentSummary) -> list[str]:
    columns = list(summary.to_stage_counts())
    rows = [(row.name, row.to_stage_counts()) for row in summary.classes[:MAX_PRINTED_CLASSES]]
    rows.append(("total", summary.to_stage_counts()))
    if summary.random_control:
        rows.append(("(no search)", summary.random_control.to_stage_counts()))
    width = max(len(name) for name, _ in rows)
    lines = ["class".ljust(width) + "".join(f"{column:>15}" for column in columns)]
    for name, counts in rows:
        cells = [f"{counts[column]:>15,}" if column in counts else " " * 15 for column in columns]
        lines.append(name.ljust(width) + "".join(cells))
    if (hidden_count := len(summary.classes) - MAX_PRINTED_CLASSES) > 0:
        lines.append(f"The total includes {hidden_count} more classes, which are in summary.json.")
    return lines + [f"  {column}: {LEGEND[column]}" for column in columns if column in LEGEND]


def _summarize_classes(
    store: ResultStore, runs: Mapping[RunKey, list[Shard]], audits: Mapping[RunKey, ShardMetadata]
) -> list[ClassSummary]:
    class_names = LatentManifest.from_json(store.manifest).class_names
    keys_by_label = defaultdict(list)
    for key in runs:
        keys_by_label[key[1]].append(key)
    classes = []
    for label, keys in sorted(keys_by_label.items()):
        shards = [shard for key in keys for shard in runs[key]]
        counts = _count_stages(shards, (audits[key] for key in keys if key in audits))
        classes.append(ClassSummary.from_json({"label": label, "name": class_names[label], **counts}))
    return classes


def _count_stages(shards: Sequence[Shard], audits: Iterable[ShardMetadata]) -> dict[str, int | None]:
    return {
        "queries": sum(shard.stop - shard.start for shard in shards),
        "misclassified": sum(shard.misclassified for shard in shards),
        **_sum_columns([metadata["counts"] for metadata in audits], VERDICTS),
    }


def _sum_baselines(audits: Sequence[ShardMetadata]) -> dict[str, BaselineCounts]:
    totals = {}
    for group in ("unsearched", "real"):
        if rows := [
            metadata["ordinary"][group] for metadata in audits if group in metadata.get("ordinary", {})
        ]:
            totals[group] = BaselineCounts.from_json(_sum_columns(rows, BaselineCounts.model_fields))
    return totals


def _describe_generator_limit(baseline: Mapping[str, BaselineCounts], method: AuditSummary) -> str | None:
    """Return a sentence for the headline if the generator's image quality is what limits the counts."""
    rates = {
        group: counts.both / counts.images for group, counts in baseline.items() if counts.both is not None
    }
    if "real" not in rates and method.probe:
        rates["real"] = method.probe.confirmed_fraction * method.probe.realistic_fraction
    if len(rates) < 2 or rates["unsearched"] >= MIN_GENERATOR_PASS_RATIO * rates["real"]:
        return None
    about = "" if "real" in baseline else "about "
    return (
        f"The generator is the limit: {rates['unsearched']:.0%} of its unsearched samples are confirmed and "
        f"realistic, against {about}{rates['real']:.0%} of real images. To attack real images, use space=natural."
    )


def _sum_columns(rows: Sequence[ShardMetadata], names: Iterable[str]) -> dict[str, int | None]:
    """Sum each named column. The sum is None if `rows` is empty or any term is missing."""
    columns = {name: [row[name] for row in rows if row.get(name) is not None] for name in names}
    return {name: sum(terms) if 0 < len(terms) == len(rows) else None for name, terms in columns.items()}
