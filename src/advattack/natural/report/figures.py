"""The figures of a natural report."""

import matplotlib.figure
import numpy as np
from matplotlib.ticker import MaxNLocator

from advattack.natural.report.run_data import RunData
from advattack.natural.shards import ALONE, AT_RANDOM, SEARCHED, is_searched
from advattack.perturbations.registry import PERTURBATIONS, format_perturbations
from advattack.reporting.document import Figure
from advattack.reporting.render.images import shorten_label


def plot_by_strength(run: RunData) -> Figure:
    """Return robust accuracy against strength, under the search and under one random perturbation."""
    trials = run.sensitivity
    labels = {SEARCHED: f"Searched, {run.budget} queries", AT_RANDOM: "One random draw of every perturbation"}

    def draw_curves(canvas: matplotlib.figure.Figure) -> None:
        axes = canvas.subplots()
        for trial_type, label in labels.items():
            failure_rates = trials[trials["trial"] == trial_type].groupby("level")["failed"].mean()
            accuracies = run.summary.clean_accuracy * np.r_[1, 1 - failure_rates]
            axes.plot([0, *run.strength * failure_rates.index], 100 * accuracies, "o-", label=label)
        axes.set(xlabel="Strength", ylabel="Accuracy (%)", ylim=(-2, 102))
        canvas.legend(loc="outside upper center", ncols=2)

    sample_size = ((trials["trial"] == SEARCHED) & (trials["level"] == 1)).sum()
    note = (
        f"The clean accuracy, times the fraction that stay correctly classified in a sample of {sample_size} "
        f"{run.manifest.noun}. Before the audit."
    )
    return Figure(
        f"{run.prefix}accuracy_by_strength", "Accuracy against strength", draw_curves, note, (7.5, 3.2)
    )


def plot_single_perturbations(run: RunData) -> Figure:
    """Return the effect of each perturbation alone, at the more harmful end of its range."""
    trials = run.sensitivity[run.sensitivity["trial"] == ALONE].groupby(["change", "level"])
    ends = trials.agg(failed=("failed", "mean"), fall=("fall", "median"), image_count=("failed", "size"))
    worse_ends = ends.sort_values(["failed", "fall"]).reset_index().drop_duplicates("change", keep="last")
    labels = [
        _format_magnitude(name, run.strength * end, min(run.manifest.shape[1:]))
        for name, end in zip(worse_ends["change"], worse_ends["level"], strict=True)
    ]

    panels = {"Median decrease in the margin (log odds)": (worse_ends["fall"], "C1")}
    note = (
        f"Each at the more harmful end of its range, on a sample of {ends['image_count'].max()} correctly "
        f"classified {run.manifest.noun}."
    )
    if worse_ends["failed"].any():
        panels = {
            f"{run.manifest.noun.capitalize()} that fail (%)": (100 * worse_ends["failed"], "C0")
        } | panels
    else:
        note += " No perturbation alone causes a failure."

    def draw_bars(canvas: matplotlib.figure.Figure) -> None:
        all_axes = canvas.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, (values, color)) in zip(all_axes, panels.items(), strict=True):
            axes.barh(labels, values, color=color)
            axes.set(xlabel=title, ylim=(-0.7, len(labels) - 0.3))

    size = (7.5, 0.9 + 0.2 * len(labels))
    return Figure(f"{run.prefix}each_change", "Each perturbation alone", draw_bars, note, size)


def plot_by_queries(runs: list[RunData]) -> Figure:
    """Return each run's attack success rate against the number of queries for an image."""

    def draw_curves(canvas: matplotlib.figure.Figure) -> None:
        axes = canvas.subplots()
        for run in runs:
            query_counts = run.rows.loc[run.rows["failed"], "queries"]
            failure_counts = np.bincount(query_counts, minlength=run.budget + 1)
            percentages = 100 * failure_counts.cumsum() / max(1, is_searched(run.rows).sum())
            axes.step(range(run.budget + 1), percentages, where="post", label=shorten_label(run.title, 40))
        axes.set(xlabel="Queries", ylabel="Attack success rate (%)", ylim=(-2, 102))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
        if len(runs) > 1:
            canvas.legend(loc="outside upper center", ncols=2)

    prefix = runs[0].prefix if len(runs) == 1 else ""
    note = f"Of the correctly classified {runs[0].manifest.noun}, before the audit."
    return Figure(f"{prefix}failures_by_queries", "Failures against queries", draw_curves, note, (7.5, 3.2))


def _format_magnitude(name: str, strength: float, side: int) -> str:
    if name not in PERTURBATIONS:  # a report imports no custom code, so the unit is unknown
        return f"{name} at strength {strength:g}"
    return format_perturbations({name: PERTURBATIONS[name].scale_magnitudes(strength, side)})
