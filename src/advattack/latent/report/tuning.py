"""The paper's parameter study: configurations of the EA, ranked by Friedman's test.

A run's first generations don't depend on how many follow, so each result also stands for shorter runs.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import matplotlib.figure
import numpy as np
import pandas as pd

from advattack.latent.report import compatibility
from advattack.latent.report.comparison import format_friedman_note
from advattack.latent.report.paper import Paper
from advattack.latent.report.run_comparison import RunComparison
from advattack.latent.report.search import ComparedSearch
from advattack.reporting import statistics
from advattack.reporting.document import (
    Element,
    Figure,
    Format,
    Section,
    Table,
    format_p_value,
    format_percent,
)
from advattack.storage import ResultStore

PREFIXES = (0.5, 0.75, 1)  # of 400 generations: the paper's 200, 300 and 400
_TUNED = ("population", "crossover", "mutation")


class Configuration(NamedTuple):
    population: int
    generations: int
    crossover: float
    mutation: float

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in self._asdict().items())


@dataclass(frozen=True)
class Ranking:
    name: str
    title: str
    format: Format
    configurations: list[Configuration]
    scores: pd.DataFrame  # a column for each configuration, by position
    result: statistics.Friedman

    @property
    def order(self) -> list[Configuration]:
        return [self.configurations[position] for position in self.result.mean_ranks.index]


def is_parameter_study(stores: list[ResultStore]) -> bool:
    """Whether the results are runs of the EA that differ in its parameters, and otherwise only in fitness."""
    settings = [compatibility.get_search_settings(store) for store in stores]
    # Under truncation, a shorter run ends in the middle of a generation.
    if any(values["kind"] != "ea" or values.get("replacement") == "truncation" for values in settings):
        return False
    varied = (*_TUNED, "fitness.kind")
    fixed = [{key: value for key, value in values.items() if key not in varied} for values in settings]
    points = {tuple(values.get(key) for key in varied) for values in settings}
    tuned = len({point[:-1] for point in points}) > 1
    return tuned and len(points) == len(stores) and all(values == fixed[0] for values in fixed)


def iter_rankings(comparison: RunComparison) -> Iterator[Ranking]:
    """Yield rankings by attack success rate and by final fitness, for each fitness with enough data."""
    for number, fitness in enumerate(dict.fromkeys(search.fitness for search in comparison.searches), 1):
        prefixes = [
            prefix for search in comparison.find_searches("ea", fitness) for prefix in _iter_prefixes(search)
        ]
        if len(prefixes) < 3 or len(comparison.seeds) * len(comparison.labels) < 2:
            continue
        configurations, rates, finals = zip(*sorted(prefixes, key=lambda prefix: prefix[0]), strict=True)
        stem = f"tuning-{fitness if fitness.isalnum() else number}"
        for name, title, spec, columns in (
            (f"{stem}-attack-rate", f"attack rate with {fitness}", format_percent, rates),
            (f"{stem}-fitness", f"final fitness {fitness}", ".4f", finals),
        ):
            scores = pd.DataFrame(np.column_stack(columns))
            yield Ranking(name, title, spec, list(configurations), scores, statistics.run_friedman(scores))


def format_headline(rankings: list[Ranking], paper: Paper) -> str:
    if not rankings:
        return "A single run of each configuration is too little to rank them: run more seeds or classes."
    ranking = rankings[-2]  # the last fitness, by attack rate
    best = ranking.result.mean_ranks.index[0]
    sentence = (
        f"Of {len(ranking.configurations)} configurations, the first by {ranking.title} is {ranking.order[0]} "
        f"({format_percent(ranking.scores[best].mean())} of queries misclassified, not audited)"
    )
    if ranking.result.p >= statistics.ALPHA:
        sentence += ", but the ranks don't differ significantly"
    if paper.best_parameters in ranking.order:
        sentence += f"; the paper's choice has rank {ranking.order.index(paper.best_parameters) + 1}"
    return f"{sentence}."


def build_sections(comparison: RunComparison, rankings: list[Ranking], paper: Paper) -> list[Section]:
    introduction = (
        f"Each configuration ran {comparison.scope}. Shorter runs are the first generations of longer ones. Larger "
        "populations and longer runs make more queries, which favours them, above all in final fitness."
    )
    sections = []
    for ranking in rankings:
        elements: list[Element] = [_build_effects_figure(ranking), _build_ranking_table(ranking, paper)]
        sections.append(
            Section(
                f"Parameter study: {ranking.title}",
                [introduction, *elements],
                folded=ranking is not rankings[-2],
            )
        )
    return sections


def _iter_prefixes(search: ComparedSearch) -> Iterator[tuple[Configuration, np.ndarray, np.ndarray]]:
    """Yield each shortened configuration, with its runs' attack success rates and final fitness."""
    settings = search.store.config["search"]
    queries = search.map_runs(lambda run: run.queries).cumsum(axis=-1)
    attacks = search.map_runs(lambda run: run.misclassified).cumsum(axis=-1)
    best = search.map_runs(lambda run: run.best_fitness).astype(float)
    for last in sorted({max(1, round(fraction * settings["generations"])) for fraction in PREFIXES}):
        configuration = Configuration(generations=last, **{key: settings[key] for key in _TUNED})
        query_counts = queries[..., last]
        yield configuration, (attacks[..., last] / query_counts).ravel(), best[..., last].ravel()


def _build_ranking_table(ranking: Ranking, paper: Paper) -> Table:
    ranks = ranking.result.mean_ranks
    frame = pd.DataFrame(ranking.order).rename(columns=str.capitalize)
    frame.insert(0, "Rank", range(1, len(frame) + 1))
    frame["Mean rank"], frame["Mean"] = ranks.to_numpy(), ranking.scores.mean()[ranks.index].to_numpy()
    frame["p against the first"] = (
        statistics.run_nemenyi(ranking.scores).loc[ranks.index[0], ranks.index].to_numpy()
    )
    frame.loc[0, "p against the first"] = np.nan
    if paper.best_parameters in ranking.order:
        frame["Paper"] = ["its choice" if values == paper.best_parameters else "" for values in ranking.order]
    note = (
        f"{format_friedman_note(ranking.result, len(ranking.scores))} The column's p is from Nemenyi's test."
    )
    formats: dict[str, Format] = {
        "Mean rank": ".2f",
        "Mean": ranking.format,
        "p against the first": format_p_value,
    }
    return Table(ranking.name, f"Configurations by {ranking.title}", frame, note, formats)


def _build_effects_figure(ranking: Ranking) -> Figure:
    frame = pd.DataFrame(ranking.configurations).assign(rank=ranking.result.mean_ranks)

    def draw_effects(canvas: matplotlib.figure.Figure) -> None:
        panels = canvas.subplots(1, len(Configuration._fields), sharey=True)
        for axes, parameter in zip(panels, Configuration._fields, strict=True):
            positions, values = pd.factorize(frame[parameter], sort=True)
            axes.plot(positions, frame["rank"], "o", alpha=0.3, markersize=4)
            axes.plot(frame["rank"].groupby(positions).mean(), "D-", color="C1", markersize=4)
            axes.set_xticks(range(len(values)), [f"{value:g}" for value in values])
            axes.set(xlabel=parameter.capitalize(), xlim=(-0.5, len(values) - 0.5))
        panels[0].set_ylabel("Mean rank")
        panels[0].invert_yaxis()

    note = "A dot is a configuration, and the line is their mean. The best are at the top."
    return Figure(
        f"{ranking.name}-effects",
        f"What each parameter does to the rank by {ranking.title}",
        draw_effects,
        note,
        (7.5, 2.8),
    )
