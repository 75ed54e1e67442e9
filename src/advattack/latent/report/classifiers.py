"""Ranks several classifiers under one search by their number of adversarial examples."""

import dataclasses

import pandas as pd

from advattack.latent.report import counts, galleries
from advattack.latent.report.calibration import build_calibration_elements
from advattack.latent.report.comparison import Metric, build_rank_tests, iter_metrics
from advattack.latent.report.paper import Paper
from advattack.latent.report.reproduction import build_reproduction_section
from advattack.latent.report.run_comparison import RunComparison
from advattack.reporting import statistics
from advattack.reporting.document import Element, Report, Section, Table, format_p_value

# The first metric available for all decides. Realistic attacks can be too few to separate two classifiers.
_RANKED_BY = ("distinct", "attack-rate")


def build_ranking_report(comparison: RunComparison, paper: Paper) -> Report:
    """Return the report for a comparison of classifiers, with the most robust first."""
    metrics = {
        metric.name: dataclasses.replace(metric, lower_is_better=True)
        for metric in iter_metrics(comparison)
        if len(metric.scores) == len(comparison.searches) and not metric.name.startswith("fitness")
    }
    ranking_metric = next(metrics[name] for name in _RANKED_BY if name in metrics)
    order = list(ranking_metric.paired_scores.mean().sort_values(kind="stable").index)
    frame = pd.DataFrame({"Rank": range(1, len(order) + 1), "Classifier": order})
    for metric in metrics.values():
        frame[metric.title] = frame["Classifier"].map(metric.format_means())
    note = (
        f"Means over {comparison.scope}{', with 95% intervals over seeds' if len(comparison.seeds) > 1 else ''}. Each "
        "classifier was searched separately, with the same settings. This says nothing of accuracy on real images."
    )
    tests: list[Element] = []
    if len(ranking_metric.paired_scores) > 1:
        tests.append(
            "The tests pair the classifiers by class and seed. The one with fewer failures wins a pair."
        )
        tests += [element for metric in metrics.values() for element in build_rank_tests(comparison, metric)]
    sections = [
        Section("The ranking", [Table("ranking", "From the fewest failures to the most", frame, note)]),
        Section("Statistics", tests),
        Section("Gallery", [galleries.build_gallery(comparison)]),
        Section("Calibration of the audit", build_calibration_elements(comparison)),
        build_reproduction_section(comparison),
    ]
    search = comparison.searches[0]
    title = f"{len(order)} classifiers under {search.kind} {search.fitness}, on {paper.title}"
    headline = " ".join(
        filter(
            None,
            [_format_headline(ranking_metric, order), comparison.best_search.summary.generator_limit],
        )
    )
    runs = counts.build_runs_frame(comparison).rename(columns={"search": "classifier"})
    return Report(title, headline, sections, comparison.warnings, {"runs": runs})


def _format_headline(metric: Metric, order: list[str]) -> str:
    means, (first, second) = metric.format_means(), order[:2]
    last = f" and {means[order[-1]]} for the last, {order[-1]}" if len(order) > 2 else ""
    # The pair is selected post hoc, so the correction covers every pair.
    p = statistics.run_pairwise_wilcoxon(metric.paired_scores[order])["p_holm"].iat[0]
    return (
        f"By {metric.title.lower()}, {first} fails least: {means[first]}, against {means[second]} for {second}"
        f"{last}. The gap between the "
        f"first two is {'' if p < statistics.ALPHA else 'not '}significant (p: {format_p_value(p)})."
    )
