"""The tables of a natural report."""

import numpy as np
import pandas as pd
from scipy.stats import binomtest

from advattack.natural.instances.summary import CLASS_BREAKDOWN, build_metric_frame
from advattack.natural.report.run_data import RunData
from advattack.natural.schema import Metrics
from advattack.natural.shards import is_searched
from advattack.perturbations.registry import format_perturbations, get_failure_mode
from advattack.reporting.document import Element, Table, format_p_value, format_percent

MAX_ROWS = 12


def build_failure_mode_table(run: RunData) -> Table:
    """Return the most frequent failure modes, each with its median failure by size."""
    rows = []
    for mode, failures in run.failures.groupby(run.failures["changes"].map(get_failure_mode)):
        by_size = sorted(
            failures.itertuples(), key=lambda row: (len(row.changes), [*map(abs, row.changes.values())])
        )
        median = by_size[(len(failures) - 1) // 2]
        mistake = f"{run.get_class_name(median.label)} becomes {run.get_class_name(median.predicted)}"
        example = f"{format_perturbations(median.changes)}: {mistake}"
        rows.append((mode, len(failures), len(failures) / len(run.failures), example))
    frame = pd.DataFrame(rows, columns=["Cause", "Failures", "Fraction", "Median example"])
    frame = frame.sort_values("Failures", ascending=False, kind="stable")
    note = "A failure that needs three or more perturbations counts under the one with the largest estimated effect."
    if len(omitted := frame[MAX_ROWS:]):
        note += f" {len(omitted)} rarer failure modes hold the other {omitted['Failures'].sum():,} failures."
    return Table(f"{run.prefix}kinds", "Failure modes", frame[:MAX_ROWS], note, {"Fraction": format_percent})


def build_class_table(run: RunData) -> Table:
    """Return the first rows of `summarize_classes`."""
    frame = summarize_classes(run).dropna(subset="Failure rate")
    note = (
        f"The weakest {len(frame[:MAX_ROWS])} of {len(frame):,} classes: by the lower end of the failure rate's 95% "
        "interval, then by how few perturbations a failure needs. Failures that the audit rejected do not count."
    )
    formats = {"Failure rate": format_percent}
    return Table(f"{run.prefix}classes", "The weakest classes", frame[:MAX_ROWS], note, formats)


def summarize_classes(run: RunData) -> pd.DataFrame:
    """Return a row for each class, the weakest first."""
    searched_counts = is_searched(run.rows).groupby(run.rows["label"]).sum()
    failures = run.failures.groupby("label")
    failure_counts = failures.size().reindex(searched_counts.index, fill_value=0)
    modal_predictions = failures["predicted"].agg(lambda predicted: np.bincount(predicted).argmax())
    frame = pd.DataFrame(
        {
            "Class": searched_counts.index.map(run.get_class_name),
            run.manifest.noun.capitalize(): run.rows.groupby("label").size(),
            "Correct when clean": searched_counts,
            "Fail": failure_counts,
            "Failure rate": failure_counts / searched_counts,
            "Median perturbations": run.failures["changes"].map(len).groupby(run.failures["label"]).median(),
            "Most often becomes": modal_predictions.map(run.get_class_name),
        },
        index=searched_counts.index,
    )
    counts = [*zip(failure_counts, searched_counts, strict=True)]
    lower_bounds = {pair: binomtest(*pair).proportion_ci().low if pair[1] else 0 for pair in set(counts)}
    sort_keys = frame["Median perturbations"].astype(float), [-lower_bounds[pair] for pair in counts]
    return frame.iloc[np.lexsort(sort_keys)]


def build_attribute_tables(run: RunData) -> list[Element]:
    """Return a table for each attribute of an `InstanceTask`'s instances, such as an object's size."""
    breakdowns = run.summary.instances.breakdowns if run.summary.instances else {}
    tables: list[Element] = []
    for name in sorted(breakdowns.keys() - {CLASS_BREAKDOWN}):
        rows = [(value, *dict(counts).values()) for value, counts in breakdowns[name].items()]
        columns = [name.capitalize(), run.manifest.noun.capitalize(), "Correct when clean", "Fail"]
        frame = pd.DataFrame(rows, columns=columns)
        frame["Failure rate"] = frame["Fail"] / frame["Correct when clean"]
        tables.append(
            Table(f"{run.prefix}by_{name}", f"By {name}", frame, formats={"Failure rate": format_percent})
        )
    return tables


def build_metric_table(metrics: Metrics | None, prefix: str = "") -> list[Element]:
    """Return an `InstanceTask`'s own metrics, or nothing if there are none."""
    if metrics is None or (frame := build_metric_frame(metrics)).empty:
        return []
    note = (
        "The perturbations are uniform random draws, not the search's. What they take out of view is ignored."
    )
    return [Table(f"{prefix}metrics", "The task's own metrics", frame, note)]


def build_control_table(run: RunData) -> list[Element]:
    """Return the search beside uniform random search, or nothing if the run has no control."""
    sample = run.rows[run.rows["control_failed"].notna()]
    if sample.empty:
        return []
    by_search, by_control = sample["failed"].to_numpy(), sample["control_failed"].to_numpy(bool)
    rows = []
    for name, failed in ((run.store.config["search"]["kind"], by_search), ("uniform random", by_control)):
        interval = binomtest(failed.sum(), len(sample)).proportion_ci()
        rows.append((name, len(sample), failed.sum(), failed.mean(), *interval))
    frame = pd.DataFrame(
        rows,
        columns=["Search", run.manifest.noun.capitalize(), "Fail", "Success rate", "95% low", "95% high"],
    )
    note = f"The same sample of {run.manifest.noun}, {run.budget:,} queries each, before the audit."
    if discordant_count := int((by_search != by_control).sum()):
        p = binomtest(int((by_search > by_control).sum()), discordant_count).pvalue
        note += f" McNemar's exact p: {format_p_value(p)}."
    formats = dict.fromkeys(("Success rate", "95% low", "95% high"), format_percent)
    return [Table(f"{run.prefix}control", "Beside uniform random perturbations", frame, note, formats)]


def describe_audit(run: RunData) -> list[Element]:
    """Return a paragraph on the audit's method and result, or nothing if it saw no failure."""
    summary, audit = run.summary, run.summary.audit
    if not audit or not summary.misclassified:
        return []
    text = f"It confirms {summary.confirmed:,} of {summary.misclassified:,} failures."
    if audit.features:
        text += (
            " DINOv2-small, which took no part in the search, must embed the failure close to its original: at a "
            f"cosine similarity of {audit.min_similarity} or more. Rain and snow are left out of that test, "
            "and get a weaker one."
        )
    if audit.control_count:
        text += (
            f" As a control, {audit.control_passed:,} of {audit.control_count:,} failures pass that test "
            "against an image of another class."
        )
    if audit.validators:
        text += (
            f" The validators ({', '.join(audit.validators)}) must keep the label wherever they classify the "
            f"clean image correctly. They reject {audit.vetoed:,}."
        )
    return [text]


def get_ranked_accuracies(runs: list[RunData]) -> tuple[bool, list[float]]:
    """Return whether only confirmed failures count, and the robust accuracy by which each run is ranked.

    Confirmed counts are comparable only if every run is audited, and by the same validators.
    """
    audits = [run.summary.audit for run in runs]
    methods = {audit and (audit.features, audit.min_similarity, audit.validators) for audit in audits}
    accuracies = [run.summary.confirmed_accuracy for run in runs]
    confirmed_accuracies = [accuracy for accuracy in accuracies if accuracy is not None]
    if len(methods) == 1 and len(confirmed_accuracies) == len(runs):
        return True, confirmed_accuracies
    return False, [run.summary.attacked_accuracy for run in runs]


def build_ranking_table(runs: list[RunData]) -> Table:
    """Return a row for each run, the most robust model first."""
    is_confirmed, accuracies = get_ranked_accuracies(runs)
    frame = pd.DataFrame(
        {
            "Run": run.title,
            "Model": run.model_name,
            "Search": run.store.config["search"]["kind"],
            "Strength": run.strength,
            "Budget": run.budget,
            "Images": run.summary.image_count,
            "Clean accuracy": run.summary.clean_accuracy,
            "Confirmed accuracy": accuracy,
            "Confirmed": run.summary.confirmed,
            "Attacked accuracy": run.summary.attacked_accuracy,
            "Fail": run.summary.misclassified,
            "Queries": run.summary.queries,
            "Median perturbations": run.summary.median_perturbation_count,
        }
        for run, accuracy in zip(runs, accuracies, strict=True)
    ).sort_values("Confirmed accuracy", ascending=False, kind="stable")
    if is_confirmed:
        note = "Ranked by confirmed accuracy, which counts only the failures that the audit confirms."
    else:
        frame = frame.drop(columns=["Confirmed accuracy", "Confirmed"])
        note = "Ranked by attacked accuracy, because the runs are not all audited by the same validators."
    note += " Attacked accuracy and Fail are before the audit. `advattack compare` tests a difference between models."
    formats = dict.fromkeys(("Clean accuracy", "Confirmed accuracy", "Attacked accuracy"), format_percent)
    return Table("comparison", "The runs, by robust accuracy", frame, note, formats)
