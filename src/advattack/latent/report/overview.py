"""The first screen of a latent report: how often the classifier fails, in which ways, and on which classes."""

from collections import Counter

import numpy as np

from advattack.latent.report.counts import StageCounts, find_control
from advattack.latent.report.run_comparison import RunComparison
from advattack.latent.report.search import STAGES, select_attacks
from advattack.reporting.document import KeyFigure, KeyFigures, OverviewRow, Ranking, format_percent
from advattack.reporting.explorer import ANCHOR, CAUSE, CLASS, format_filter_link, format_mistake
from advattack.reporting.overview import MAX_BARS, build_count_bar


def build_overview(comparison: RunComparison, has_explorer: bool) -> list[OverviewRow]:
    """Return the best search's key figures, then its rankings, which link to the explorer if there is one."""
    overview: list[OverviewRow] = [[_build_key_figures(comparison)]]
    if comparison.best_search.rates.any():
        overview.append([_rank_causes(comparison), _rank_classes(comparison, has_explorer)])
    return overview


def _build_key_figures(comparison: RunComparison) -> KeyFigures:
    best, control = StageCounts.from_search(comparison.best_search), find_control(comparison)
    figures = []
    for stage in filter(best.counts.__contains__, ("misclassified", "confirmed")):
        detail = "of the queries"
        if control and stage in control.counts:
            detail += f"; {format_percent(control.get_fraction(stage))} with random sampling"
        figures.append(KeyFigure(STAGES[stage], format_percent(best.get_fraction(stage)), detail))
    for stage in filter(best.counts.__contains__, ("distinct", "realistic")):
        figures.append(
            KeyFigure(STAGES[stage], f"{best.counts[stage]:,}", f"in {best.counts['queries']:,} queries")
        )
    return KeyFigures(figures)


def _rank_causes(comparison: RunComparison) -> Ranking:
    search, names = comparison.best_search, comparison.class_names
    counts = Counter[str]()
    if search.sum_stage("kinds"):
        for run in search.runs.values():
            counts.update(select_attacks(run, "distinct")["kind"].tolist())
        bars = [
            build_count_bar(mode, count, counts.total(), format_filter_link(ANCHOR, {CAUSE: mode}))
            for mode, count in counts.most_common(MAX_BARS)
        ]
        return Ranking("Largest failure modes: distinct attacks", bars)
    for (_, label), run in search.runs.items():
        for predicted, count in zip(run.mistaken_for, run.confusion[:, 0].tolist(), strict=True):
            counts[format_mistake(names[label], names[predicted])] += count
    bars = [
        build_count_bar(mistake, count, counts.total()) for mistake, count in counts.most_common(MAX_BARS)
    ]
    return Ranking("Most frequent errors: misclassified queries", bars)


def _rank_classes(comparison: RunComparison, has_explorer: bool) -> Ranking:
    search = comparison.best_search
    stage = "confirmed" if search.has_stage("confirmed") else "misclassified"
    counts = search.count_stage(stage).sum(axis=0)
    bars = []
    for index in np.argsort(-counts, kind="stable")[:MAX_BARS]:
        name = comparison.class_names[search.labels[index]]
        link = format_filter_link(ANCHOR, {CLASS: name}) if has_explorer else ""
        bars.append(build_count_bar(name, int(counts[index]), search.budget * len(search.seeds), link))
    return Ranking(f"Weakest classes: {stage} queries", bars)
