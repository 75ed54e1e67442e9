"""Robust accuracy against strength."""

import math
from collections.abc import Mapping

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.ticker import PercentFormatter

from advattack.evaluation.intervals import compute_mean_intervals
from advattack.natural import shards
from advattack.reporting.document import Figure
from advattack.reporting.render.images import shorten_label
from advattack.storage import ResultStore

STEP_COUNT = 80  # of the strength's scale
MAX_COLUMNS = 4


def compute_curves(store: ResultStore, max_strength: float) -> pd.DataFrame:
    """Return a row for each `group` and `strength`, with the robust `accuracy` and its `low` and `high` ends."""
    rows = shards.select_foreground(shards.read_outcomes(store)).reset_index(drop=True)
    strengths = np.linspace(0, max_strength, STEP_COUNT + 1)
    failing_strengths = rows["min_strength"].where(rows["failed"] | ~rows["right"], np.inf).to_numpy()
    survives = pd.DataFrame(np.greater.outer(failing_strengths, strengths), columns=strengths)
    by_image = survives.groupby([rows["group"], rows["image"]], sort=False).mean()
    estimates = compute_mean_intervals(
        by_image.reset_index(drop=True), pd.Series(by_image.index.get_level_values(0))
    )
    columns = {
        name: frame.loc[rows["group"].unique()].stack()
        for name, frame in zip(("accuracy", "low", "high"), estimates, strict=True)
    }
    return pd.DataFrame(columns).rename_axis(["group", "strength"]).reset_index()


def plot_curves(curves: Mapping[str, pd.DataFrame]) -> Figure:
    """Return a panel for each group, with a line for each model's result of `compute_curves`."""
    groups = next(iter(curves.values()))["group"].unique()
    column_count, row_count = min(MAX_COLUMNS, len(groups)), math.ceil(len(groups) / MAX_COLUMNS)

    def draw_panels(figure: matplotlib.figure.Figure) -> None:
        for index, group in enumerate(groups, 1):
            axes = figure.add_subplot(row_count, column_count, index)
            for name, frame in curves.items():
                curve = frame[frame["group"] == group]
                axes.plot(curve["strength"], curve["accuracy"], label=shorten_label(name, 40))
                axes.fill_between(curve["strength"], curve["low"], curve["high"], alpha=0.15, linewidth=0)
            axes.set(title=shorten_label(group, 24), xlim=(0, curve["strength"].max()), ylim=(0, 1.02))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.tick_params(labelleft=index % MAX_COLUMNS == 1)
        figure.supxlabel("Strength", fontsize="medium")
        figure.supylabel("Robust accuracy", fontsize="medium")
        if len(curves) > 1:
            figure.legend(
                *axes.get_legend_handles_labels(), loc="outside upper center", ncols=min(3, len(curves))
            )

    note = (
        "The fraction with no failure at or below each strength, with 95% intervals. The area under a "
        "curve is the mean minimum strength. A longer search could only lower a curve."
    )
    return Figure(
        "robust-accuracy",
        "Robust accuracy against strength",
        draw_panels,
        note,
        (max(4.5, 2.2 * column_count), 0.8 + 2 * row_count),
    )
