"""The paper's tables of counts. As in the paper, every misclassified query is an attack."""

import numpy as np
import pandas as pd

from advattack.latent.report.paper import Paper, format_table_heading
from advattack.latent.report.run_comparison import RunComparison
from advattack.latent.report.runs import DELTAS
from advattack.latent.report.search import ComparedSearch
from advattack.reporting import statistics
from advattack.reporting.document import Format, Table, format_p_value, format_percent


def build_counts_table(comparison: RunComparison, paper: Paper) -> Table:
    rows = [
        {"Search": search.name}
        | _key_by_class(comparison, search.count_stage("misclassified").sum(axis=0))
        | {"Queries": search.sum_stage("queries"), "Rate": search.rates.mean()}
        for search in comparison.searches
    ]
    note = f"Duplicate queries count too. Sums over {comparison.scope}.{comparison.truncation_note}"
    return Table(
        *format_table_heading(paper.counts_table, "Attacks by class"),
        pd.DataFrame(rows),
        note,
        {"Rate": format_percent},
    )


def build_low_margin_table(comparison: RunComparison, paper: Paper) -> Table:
    rows = [
        {"Search": search.name, "Top-two gap": f"< {delta}"} | _key_by_class(comparison, counts)
        for search in comparison.searches
        for delta, counts in zip(
            DELTAS, search.map_runs(lambda run: run.low_margin_counts).sum(axis=0).T, strict=True
        )
    ]
    title = "Correctly classified queries whose two highest probabilities are close"
    return Table(
        *format_table_heading(paper.low_margin_table, title),
        pd.DataFrame(rows),
        f"Sums over {comparison.scope}.{comparison.truncation_note}",
    )


def find_ea_and_mils(comparison: RunComparison) -> tuple[ComparedSearch, ComparedSearch] | None:
    """Return an EA and a MILS search with the same fitness and budget, preferring f2 as in the paper."""
    pairs = [
        (ea, mils)
        for ea in comparison.find_searches("ea")
        for mils in comparison.find_searches("mils", ea.fitness)
    ]
    fair = [(ea, mils) for ea, mils in pairs if ea.budget == mils.budget]
    return min(fair, key=lambda pair: pair[0].fitness != "f2", default=None)


def build_ea_mils_table(
    comparison: RunComparison, paper: Paper, ea: ComparedSearch, mils: ComparedSearch
) -> Table:
    ea_counts, mils_counts = ea.count_stage("misclassified"), mils.count_stage("misclassified")
    displayed = comparison.displayed_indices
    frame = pd.DataFrame(
        {"Class": [*(comparison.class_names[label] for label in comparison.displayed_labels), "Total"]}
    )
    for heading, counts in (("EA", ea_counts), ("MILS", mils_counts)):
        frame[heading] = [*counts.sum(axis=0)[displayed], counts.sum()]
    frame["EA over MILS"] = (frame["EA"] - frame["MILS"]) / frame["EA"].where(frame["EA"] > 0)
    note = f"{ea.name} against {mils.name}, {comparison.scope}. EA over MILS is (EA - MILS) / EA."
    if _has_published_gain(comparison, paper, ea):
        frame["In the paper"] = [
            *(paper.ea_over_mils_by_class[label] for label in comparison.displayed_labels),
            paper.ea_over_mils,
        ]
    if len(comparison.seeds) > 1:
        by_class = [statistics.run_wilcoxon(a, b).p for a, b in zip(ea_counts.T, mils_counts.T, strict=True)]
        frame["p"] = [
            *statistics.adjust_holm(by_class)[displayed],
            statistics.run_wilcoxon(ea_counts.ravel(), mils_counts.ravel()).p,
        ]
        note += " p is Wilcoxon's over seeds, with Holm's correction across classes; the total's is over all runs."
        note += " Fewer than 6 seeds can't make one class significant." if len(comparison.seeds) < 6 else ""
    formats: dict[str, Format] = {"EA over MILS": ".2%", "In the paper": ".2%", "p": format_p_value}
    return Table(
        *format_table_heading(paper.ea_mils_table, "Attacks of the EA and of MILS"),
        frame,
        note + comparison.truncation_note,
        formats,
    )


def build_published_table(comparison: RunComparison, paper: Paper) -> Table | None:
    """Compare with the published rates. Return None unless a search repeats the paper's on all classes."""
    rows: list[dict[str, object]] = []
    for search in comparison.find_searches("ea"):
        if search.fitness in paper.rates and _has_all_classes(comparison, paper):
            rate = statistics.compute_mean_interval(search.rates.mean(axis=1))
            rows.append(
                _build_published_row(
                    f"Attack success rate of {search.name}", paper.rates[search.fitness], rate
                )
            )
    if (
        (pair := find_ea_and_mils(comparison))
        and _has_published_gain(comparison, paper, pair[0])
        and pair[0].rates.any()
    ):
        gain = 1 - pair[1].rates.sum() / pair[0].rates.sum()
        rows.append(
            _build_published_row(
                "EA over MILS, f2", paper.ea_over_mils, statistics.Interval(gain, np.nan, np.nan)
            )
        )
    note = (
        "Rates are fractions of the queries made, with a 95% interval over seeds. The paper attacked other "
        "networks and counted other numbers of queries, so its counts are not shown."
    )
    if rows and paper.best_parameters:
        population, generations = paper.best_parameters[:2]
        settings = [search.store.config["search"] for search in comparison.find_searches("ea")]
        if any(
            (values["population"], values["generations"]) != (population, generations) for values in settings
        ):
            note += f" Its runs had a population of {population} and {generations} generations, unlike those here."
    frame = pd.DataFrame(rows).dropna(axis="columns", how="all")
    title = "The paper's figures beside these"
    return (
        Table("published", title, frame, note, dict.fromkeys(frame.columns, format_percent)) if rows else None
    )


def _build_published_row(
    figure: str, published: float | None, measured: statistics.Interval
) -> dict[str, object]:
    low, high = np.clip([measured.low, measured.high], 0, 1)
    return {"Figure": figure, "Paper": published, "Here": measured.mean, "Low": low, "High": high}


def _has_all_classes(comparison: RunComparison, paper: Paper) -> bool:
    return comparison.labels == list(range(len(paper.ea_over_mils_by_class)))


def _has_published_gain(comparison: RunComparison, paper: Paper, ea: ComparedSearch) -> bool:
    return ea.fitness == "f2" and _has_all_classes(comparison, paper)


def _key_by_class(comparison: RunComparison, counts: np.ndarray) -> dict[str, int]:
    displayed = zip(comparison.displayed_labels, counts[comparison.displayed_indices], strict=True)
    return {comparison.class_names[label]: count for label, count in displayed} | {"Total": counts.sum()}
