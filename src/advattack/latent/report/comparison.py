"""Compares searches: means with intervals over seeds, and rank tests paired by (seed, label)."""

from collections.abc import Iterator
from dataclasses import dataclass

import matplotlib.figure
import numpy as np
import pandas as pd

from advattack.latent.report.run_comparison import RunComparison, format_count
from advattack.latent.report.search import ComparedSearch, select_attacks
from advattack.reporting import statistics
from advattack.reporting.document import (
    Element,
    Figure,
    Format,
    Table,
    format_cell,
    format_p_value,
    format_percent,
)
from advattack.reporting.render.images import shorten_label

_MAX_SEARCHES_ALL_PAIRS = 6
_MAX_SEARCHES_IN_DIAGRAM = 24
_COUNTED = {
    "distinct": "Distinct attacks",
    "realistic": "Distinct realistic attacks",
    "kinds": "Failure modes",
}


@dataclass(frozen=True)
class Metric:
    """A score of every run, by which searches or classifiers are ranked."""

    name: str
    title: str
    scores: dict[str, np.ndarray]  # by search: [seeds, labels]
    format: Format = ".4g"
    lower_is_better: bool = False  # as between classifiers

    @property
    def paired_scores(self) -> pd.DataFrame:
        """A row for each (seed, label), and a column for each search."""
        return pd.DataFrame({name: scores.ravel() for name, scores in self.scores.items()})

    def format_means(self) -> dict[str, str]:
        """Return each search's mean as text, with its 95% interval if there are several seeds."""
        cells = {}
        for name, scores in self.scores.items():
            by_seed = scores.mean(axis=1)
            half = (
                f" ± {format_cell(float(statistics.compute_half_width(by_seed)), self.format)}"
                if len(by_seed) > 1
                else ""
            )
            cells[name] = format_cell(by_seed.mean(), self.format) + half
        return cells


def iter_metrics(comparison: RunComparison) -> Iterator[Metric]:
    """Yield the attack success rate, the available counts of distinct attacks, and each final fitness."""
    yield Metric(
        "attack-rate", "Attack success rate", {s.name: s.rates for s in comparison.searches}, format_percent
    )
    for stage, title in _COUNTED.items():
        if searches := [search for search in comparison.searches if search.has_stage(stage, in_run=True)]:
            budget = min(search.budget for search in searches)
            scope = "a run" if comparison.equal_budgets else f"in a run's first {budget:,} queries"
            yield Metric(
                stage,
                f"{title} {scope}",
                {s.name: _count_attacks(s, stage, budget) for s in searches},
                ",.1f",
            )
    for number, fitness in enumerate(dict.fromkeys(search.fitness for search in comparison.searches), 1):
        searches_with_fitness = [search for search in comparison.searches if search.fitness == fitness]
        scores = {
            search.name: search.map_runs(lambda run: float(run.best_fitness[-1]))
            for search in searches_with_fitness
        }
        yield Metric(
            f"fitness-{fitness if fitness.isalnum() else number}", f"Final fitness {fitness}", scores, ".4f"
        )


def build_statistics_elements(comparison: RunComparison) -> list[Element]:
    """Return the table of means and, for several searches and runs, the rank tests of each metric."""
    metrics = list(iter_metrics(comparison))
    elements: list[Element] = [_build_means_table(comparison, metrics)]
    count = len(comparison.seeds) * len(comparison.labels)
    if len(comparison.searches) == 1:
        return [*elements, "To compare searches, give their directories to the analyze command together."]
    if count == 1:
        return [*elements, "A single run is too little for a test. Run more seeds or classes."]
    elements.append(
        f"The tests pair the searches in {count:,} blocks, one for each class and seed."
        + (" With one seed, they compare across classes only." if len(comparison.seeds) == 1 else "")
        + (" Wilcoxon's test needs 6 blocks to find any difference significant." if count < 6 else "")
    )
    for metric in metrics:
        if len(metric.scores) > 1:
            elements += build_rank_tests(comparison, metric)
    return elements


def format_friedman_note(result: statistics.Friedman, run_count: int) -> str:
    verdict = "differ" if result.p < statistics.ALPHA else "don't differ significantly"
    return (
        f"The ranks {verdict}: Friedman's chi-squared is {result.statistic:,.2f} with "
        f"{len(result.mean_ranks) - 1} degrees of freedom over {format_count(run_count, 'block')} "
        f"(p: {format_p_value(result.p)}; effect size, Kendall's W: {result.kendall_w:.2f}). Rank 1 is the best. "
        f"Nemenyi's critical difference at 5% is {result.critical_difference:.2f}."
    )


def build_rank_diagram(name: str, title: str, ranks: pd.Series, p_values: pd.DataFrame) -> Figure:
    def draw_diagram(canvas: matplotlib.figure.Figure) -> None:
        import scikit_posthocs

        axes, order = canvas.subplots(), ranks.index
        # The rank in front keeps the labels apart if shortening made two names alike.
        labels = [f"{rank}. {shorten_label(str(search), 44)}" for rank, search in enumerate(order, 1)]
        scikit_posthocs.critical_difference_diagram(
            pd.Series(ranks.to_numpy(), index=labels),
            pd.DataFrame(p_values.loc[order, order].to_numpy(), index=labels, columns=labels),
            ax=axes,
            label_fmt_left="{label} ({rank:.2f}) ",
            label_fmt_right=" {label} ({rank:.2f})",
            color_palette=dict.fromkeys(labels, "0.25"),
            elbow_props={"linewidth": 0.8},
            crossbar_props={"color": "C1", "linewidth": 3},
        )
        axes.spines["top"].set_visible(True)

    note = "Mean ranks, the best on the left. A bar joins those that Nemenyi's test can't tell apart at 5%."
    return Figure(name, title, draw_diagram, note, size=(7.5, 0.9 + 0.17 * len(ranks)))


def _count_attacks(search: ComparedSearch, stage: str, budget: int) -> np.ndarray:
    return search.map_runs(
        lambda run: np.count_nonzero(select_attacks(run, stage, in_run=True)["step"] < budget)
    )


def _build_means_table(comparison: RunComparison, metrics: list[Metric]) -> Table:
    frame = pd.DataFrame({"Search": [search.name for search in comparison.searches]})
    for metric in metrics:
        frame[metric.title] = frame["Search"].map(metric.format_means())
    note = "Final fitness is a run's maximum. Distinct attacks and failure modes are counted within each run."
    interval = ", with 95% intervals over seeds" if len(comparison.seeds) > 1 else ""
    return Table("means", f"Means over runs{interval}", frame, note)


def build_rank_tests(comparison: RunComparison, metric: Metric) -> Iterator[Element]:
    """Yield pairwise Wilcoxon tests, preceded by Friedman's test if there are more than two searches."""
    scores = -metric.paired_scores if metric.lower_is_better else metric.paired_scores
    post_hoc = reference_name = None
    if len(metric.scores) > 2:
        result, post_hoc = statistics.run_friedman(scores), statistics.run_nemenyi(scores)
        ranks = result.mean_ranks
        heading, means = (
            "Classifier" if metric.lower_is_better else "Search",
            metric.paired_scores.mean()[ranks.index],
        )
        frame = pd.DataFrame({heading: ranks.index, "Mean rank": ranks, "Mean": means})
        formats = {"Mean rank": ".2f", "Mean": metric.format}
        note = format_friedman_note(result, len(scores))
        yield Table(f"friedman-{metric.name}", f"{metric.title}: Friedman's test", frame, note, formats)
        if len(ranks) <= _MAX_SEARCHES_IN_DIAGRAM:
            yield build_rank_diagram(
                f"ranks-{metric.name}", f"{metric.title}: critical differences", ranks, post_hoc
            )
        scores = scores[ranks.index]
        reference_name = ranks.index[0] if len(ranks) > _MAX_SEARCHES_ALL_PAIRS else None
    yield _build_pairs_table(
        comparison, metric, statistics.run_pairwise_wilcoxon(scores), post_hoc, reference_name
    )


def _build_pairs_table(
    comparison: RunComparison,
    metric: Metric,
    tests: pd.DataFrame,
    post_hoc: pd.DataFrame | None,
    reference_name: str | None,
) -> Table:
    # The best is selected post hoc, so the correction covers every pair even if only its pairs are displayed.
    tests = tests[tests["first"] == reference_name] if reference_name else tests
    rows = []
    for test in tests.itertuples():
        first, second = (metric.scores[name].mean(axis=1) for name in (test.first, test.second))
        difference = statistics.compute_paired_interval(first, second)
        row = {"First": test.first, "Second": test.second, "Difference": difference.mean}
        if len(comparison.seeds) > 1:
            row |= {"Low": difference.low, "High": difference.high}
        row |= {"Won": test.wins, "Tied": test.ties, "Lost": test.losses, "Effect": test.rank_biserial}
        row["p, Wilcoxon"] = test.p_holm
        if post_hoc is not None:
            row["p, Nemenyi"] = post_hoc.loc[test.first, test.second]
        rows.append(row)
    note = "The difference is the first's mean less the second's"
    note += ", with a 95% interval over seeds." if len(comparison.seeds) > 1 else "."
    note += " The effect is the rank-biserial correlation, from -1 to 1."
    note += " Wilcoxon's p has Holm's correction over all pairs." if post_hoc is not None else ""
    note += " Only the pairs with the best are shown." if reference_name else ""
    formats: dict[str, Format] = dict.fromkeys(("Difference", "Low", "High"), metric.format)
    formats |= {"Effect": ".2f", "p, Wilcoxon": format_p_value, "p, Nemenyi": format_p_value}
    return Table(f"pairs-{metric.name}", f"{metric.title}: pair by pair", pd.DataFrame(rows), note, formats)
