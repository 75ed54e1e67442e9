"""The paper's Figures 1 to 4, and the growth of distinct attacks with queries."""

import math
from collections.abc import Callable
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, MaxNLocator

from advattack.latent.report.paper import Paper
from advattack.latent.report.run_comparison import RunComparison
from advattack.latent.report.runs import Run
from advattack.latent.report.search import STAGES, ComparedSearch, select_attacks
from advattack.reporting.document import Figure
from advattack.reporting.render.images import PALETTE, shorten_label
from advattack.reporting.statistics import compute_half_width

_MAX_BOXED_SEARCHES = 5
_POINTS = 100
_SEEDS_FOR_INTERVALS = 5  # with fewer, a t interval is so wide that it hides the lines
Panel = Callable[[Axes], None]


def build_fitness_figure(comparison: RunComparison) -> Figure:
    searches = comparison.find_searches("ea") or comparison.searches
    panels = [
        _build_fitness_panel(
            comparison,
            [s for s in searches if s.fitness == fitness],
            f"Mean {fitness}",
            lambda r: r.mean_fitness,
        )
        for fitness in dict.fromkeys(search.fitness for search in searches)
    ]
    note = f"Means over a generation's queries and over classes. Elites are not requeried.{_describe_bands(comparison)}"
    return _combine_panels("figure-1", "Figure 1. Mean fitness by generation", note, panels, searches)


def build_fitness_comparison(comparison: RunComparison, searches: list[ComparedSearch]) -> Figure:
    """Plot the mean and best fitness of `searches`, which share a fitness function."""
    fitness = searches[0].fitness
    panels = [
        _build_fitness_panel(comparison, searches, f"Mean {fitness}", lambda run: run.mean_fitness),
        _build_fitness_panel(comparison, searches, f"Best {fitness} so far", lambda run: run.best_fitness),
    ]
    note = f"For searches other than the EA, a generation is as many queries as the EA's.{_describe_bands(comparison)}"
    return _combine_panels(
        "figure-4", "Figure 4. Fitness of the searches, side by side", note, panels, searches
    )


def build_boxplot(comparison: RunComparison, paper: Paper, searches: list[ComparedSearch]) -> Figure:
    note = (
        "A box spans the quartiles over seeds."
        if len(comparison.seeds) > 1
        else "With one seed, a box is a line."
    )
    if len(searches) > _MAX_BOXED_SEARCHES:
        searches = searches[:_MAX_BOXED_SEARCHES]
        note += f" The first {_MAX_BOXED_SEARCHES} searches are shown."
    names = [shorten_label(comparison.class_names[label], 14) for label in comparison.displayed_labels]
    slanted: dict[str, Any] = (
        {"rotation": 30, "ha": "right"} if max(map(len, names)) * len(names) > 100 else {}
    )

    def draw_figure(canvas: matplotlib.figure.Figure) -> None:
        axes, width = canvas.subplots(), 0.8 / len(searches)
        for number, search in enumerate(searches):
            color = _get_style(comparison, search)["color"]
            percentages = 100 * search.rates[:, comparison.displayed_indices]
            positions = np.arange(len(names)) + (number + 0.5) * width - 0.4
            axes.boxplot(
                percentages,
                positions=positions,
                widths=0.85 * width,
                manage_ticks=False,
                patch_artist=True,
                boxprops={"facecolor": (color, 0.35), "edgecolor": color},
                medianprops={"color": color, "linewidth": 2},
                whiskerprops={"color": color},
                capprops={"color": color},
                flierprops={"markeredgecolor": color, "markersize": 3},
            )
        axes.set_xticks(range(len(names)), names, **slanted)
        axes.set(xlabel="Class", ylabel="Attack success rate (%)")
        _draw_legend(canvas, {s.name: Patch(color=_get_style(comparison, s)["color"]) for s in searches})

    number = paper.boxplot_figure
    return Figure(
        f"figure-{number}",
        f"Figure {number}. Attack success rate by class",
        draw_figure,
        note + comparison.truncation_note,
    )


def build_growth_figure(comparison: RunComparison) -> Figure | None:
    """Plot distinct attacks against queries. Return None if no search was validated."""
    panels = []
    for in_run in (False, True) if len(comparison.seeds) > 1 else (False,):
        for stage in ("distinct", "realistic"):
            if searches := [search for search in comparison.searches if search.has_stage(stage, in_run)]:
                panels.append(_build_growth_panel(comparison, searches, stage, in_run))
    note = "Over all seeds, the queries are taken seed after seed, with the classes in step."
    if len(comparison.seeds) > 1:
        note += f" Within a run, the line is the mean over classes and seeds.{_describe_bands(comparison)}"
    validated = [search for search in comparison.searches if search.is_validated]
    title = "Distinct confirmed attacks against queries"
    return _combine_panels("distinct-attacks", title, note, panels, validated) if panels else None


def _build_fitness_panel(
    comparison: RunComparison, searches: list[ComparedSearch], label: str, curve: Callable[[Run], np.ndarray]
) -> Panel:
    def draw_panel(axes: Axes) -> None:
        for search in searches:
            by_seed = search.map_runs(curve).mean(axis=1)
            _draw_line(axes, comparison, search, np.arange(by_seed.shape[1]), by_seed)
        axes.set(xlabel="Generation", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5]))

    return draw_panel


def compute_growth(search: ComparedSearch, stage: str, in_run: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return (points,) query counts and cumulative attack counts: (seeds, points) if `in_run`, else (1, points)."""
    steps = np.unique(np.linspace(0, search.budget, _POINTS + 1).round().astype(int))
    counts = search.map_runs(lambda run: np.searchsorted(select_attacks(run, stage, in_run)["step"], steps))
    if in_run:
        return steps, counts.mean(axis=1)
    by_seed = counts.sum(axis=1)
    earlier = by_seed[:, -1].cumsum() - by_seed[:, -1]
    queries = (np.arange(len(by_seed))[:, None] * search.budget + steps) * len(search.labels)
    return queries.ravel(), (by_seed + earlier[:, None]).reshape(1, -1)


def _build_growth_panel(
    comparison: RunComparison, searches: list[ComparedSearch], stage: str, in_run: bool
) -> Panel:
    def draw_panel(axes: Axes) -> None:
        for search in searches:
            _draw_line(axes, comparison, search, *compute_growth(search, stage, in_run))
        title = "Within a run" if in_run else "Over all seeds"
        axes.set(title=title, xlabel="Queries", ylabel=STAGES[stage], xlim=(0, None))
        axes.set_ylim(0, max(1, axes.get_ylim()[1]))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5]))
            axis.set_major_formatter(EngFormatter(sep=""))

    return draw_panel


def _draw_line(
    axes: Axes, comparison: RunComparison, search: ComparedSearch, x: np.ndarray, by_seed: np.ndarray
) -> None:
    mean, style = by_seed.mean(axis=0), _get_style(comparison, search)
    axes.plot(x, mean, label=search.name, marker="o" if len(x) == 1 else None, linewidth=1.3, **style)
    if len(by_seed) >= _SEEDS_FOR_INTERVALS:
        low, high = mean - compute_half_width(by_seed), mean + compute_half_width(by_seed)
    else:
        low, high = by_seed.min(axis=0), by_seed.max(axis=0)
    axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)


def _combine_panels(
    name: str, title: str, note: str, panels: list[Panel], searches: list[ComparedSearch]
) -> Figure:
    columns, rows = min(2, len(panels)), math.ceil(len(panels) / 2)

    def draw_figure(canvas: matplotlib.figure.Figure) -> None:
        lines: dict[str, Artist] = {}
        for number, panel in enumerate(panels, 1):
            panel(axes := canvas.add_subplot(rows, columns, number))
            lines |= {str(line.get_label()): line for line in axes.lines}
        _draw_legend(canvas, lines)

    legend_rows = math.ceil(len(searches) / _count_legend_columns([search.name for search in searches]))
    return Figure(
        name, title, draw_figure, note, (7.5 if columns > 1 else 5.2, 2.7 * rows + 0.2 * legend_rows)
    )


def _draw_legend(canvas: matplotlib.figure.Figure, handles: dict[str, Artist]) -> None:
    names = [shorten_label(name, 80) for name in handles]
    canvas.legend(
        list(handles.values()), names, loc="outside upper center", ncols=_count_legend_columns(names)
    )


def _count_legend_columns(names: list[str]) -> int:
    return max(1, 90 // (max(map(len, names)) + 9))


def _get_style(comparison: RunComparison, search: ComparedSearch) -> dict[str, Any]:
    """Return the line style of `search`, which is the same in every figure."""
    cycle, color_index = divmod(comparison.searches.index(search), len(PALETTE))
    return {"color": PALETTE[color_index], "linestyle": ("-", "--", ":", "-.")[cycle % 4]}


def _describe_bands(comparison: RunComparison) -> str:
    if len(comparison.seeds) >= _SEEDS_FOR_INTERVALS:
        return " Bands are 95% intervals over seeds."
    return " Bands span the lowest and the highest seed." if len(comparison.seeds) > 1 else ""
