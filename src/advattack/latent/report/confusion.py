"""Confusion matrices of the attacks, by true and predicted class."""

import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib.colors import PowerNorm

from advattack.latent.report.run_comparison import MAX_DISPLAYED_CLASSES, RunComparison
from advattack.latent.report.runs import THRESHOLDS
from advattack.latent.report.search import ComparedSearch, select_attacks
from advattack.reporting.document import Figure, Table, format_percent
from advattack.reporting.render.images import shorten_label

_TOP_PAIRS = 5


class Confusion:
    """One search's attacks by true and predicted class, summed over seeds."""

    def __init__(self, comparison: RunComparison, search: ComparedSearch) -> None:
        self.comparison, self.search = comparison, search
        classes, row = len(comparison.class_names), {label: i for i, label in enumerate(comparison.labels)}
        self.above = np.zeros((len(row), classes, len(THRESHOLDS)), np.int64)  # counts by confidence
        self.distinct = np.zeros((len(row), classes), np.int64) if search.has_stage("distinct") else None
        for (_, label), run in search.runs.items():
            self.above[row[label], run.mistaken_for] += run.confusion
            if self.distinct is not None:
                self.distinct[row[label]] += np.bincount(
                    select_attacks(run, "distinct")["predicted"], minlength=classes
                )

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each pair of true and predicted class that has an attack."""
        rows, predicted = np.nonzero(self.above[..., 0])
        names, labels = (
            np.array(self.comparison.class_names, dtype=object),
            np.array(self.comparison.labels)[rows],
        )
        columns = {"search": self.search.name, "label": labels, "class": names[labels]}
        columns |= {"predicted": predicted, "predicted_class": names[predicted]}
        columns |= {f"above_{t:g}": self.above[rows, predicted, i] for i, t in enumerate(THRESHOLDS)}
        distinct = None if self.distinct is None else self.distinct[rows, predicted]
        return pd.DataFrame(
            columns | {"distinct": pd.Series(distinct, index=range(len(rows)), dtype="Int64")}
        )


def build_threshold_table(confusions: list[Confusion], label: int, name: str, title: str) -> Table:
    """Count the attacks on `label` by predicted class and confidence, as in the paper's Tables 3 and 8."""
    comparison = confusions[0].comparison
    counts = np.stack([confusion.above[comparison.labels.index(label)] for confusion in confusions])
    totals = counts[..., 0].sum(axis=0)
    displayed = _select_most_frequent(totals)
    rows = []
    for confusion, search_counts in zip(confusions, counts, strict=True):
        for threshold, by_class in zip(THRESHOLDS, search_counts.T, strict=True):
            row: dict[str, object] = {"Search": confusion.search.name, "Probability": f"> {threshold:g}"}
            row |= {comparison.class_names[predicted]: by_class[predicted] for predicted in displayed}
            if np.count_nonzero(totals) > len(displayed):
                row["Other"] = by_class.sum() - by_class[displayed].sum()
            rows.append(row | {"Total": by_class.sum()})
    note = "Columns are the predicted class; rows count the attacks that it was given more than this probability."
    return Table(
        name, title, pd.DataFrame(rows), note if displayed else "No query of this class was misclassified."
    )


def build_top_pairs_table(confusion: Confusion) -> Table:
    pairs = confusion.to_frame()
    pairs = pairs.sort_values(["distinct", "above_0"], ascending=False, kind="stable").head(_TOP_PAIRS)
    queries = confusion.search.budget * len(confusion.comparison.seeds)
    columns = {
        "True": pairs["class"],
        "Predicted": pairs["predicted_class"],
        "Misclassified": pairs["above_0"],
    }
    columns["Of the class's queries"] = pairs["above_0"] / queries
    if confusion.distinct is not None:
        columns["Distinct"] = pairs["distinct"]
    title = f"The most frequent confusions under {confusion.search.name}"
    return Table("mistakes", title, pd.DataFrame(columns), formats={"Of the class's queries": format_percent})


def build_heatmap(confusion: Confusion) -> Figure:
    comparison = confusion.comparison
    panels = {"Misclassified": confusion.above[comparison.displayed_indices, :, 0]}
    if confusion.distinct is not None:
        panels["Confirmed and distinct"] = confusion.distinct[comparison.displayed_indices]
    shows_all_classes = len(comparison.class_names) <= MAX_DISPLAYED_CLASSES
    columns = (
        list(range(len(comparison.class_names)))
        if shows_all_classes
        else _select_most_frequent(panels["Misclassified"].sum(axis=0))
    )
    x_labels, y_labels = (
        [shorten_label(comparison.class_names[label], 14) for label in axis]
        for axis in (columns, comparison.displayed_labels)
    )
    slanted = (
        {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if max(map(len, x_labels)) > 3 else {}
    )

    def draw_heatmap(canvas: matplotlib.figure.Figure) -> None:
        for axes, (title, counts) in zip(
            canvas.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
        ):
            counts, shade = counts[:, columns], PowerNorm(0.5, 0, max(1, int(counts.max())))
            axes.imshow(counts, cmap="Blues", norm=shade, aspect="auto")
            for row, column in zip(*np.nonzero(counts), strict=True):
                color = "white" if shade(counts[row, column]) > 0.6 else "black"
                style = {"ha": "center", "va": "center", "fontsize": 6.5, "in_layout": False}
                axes.text(column, row, _format_compact(counts[row, column]), color=color, **style)
            axes.set_xticks(range(len(x_labels)), x_labels, **slanted)
            axes.set_yticks(range(len(y_labels)), y_labels)
            axes.set(title=title, xlabel="Predicted class", ylabel="True class")

    note = "An empty cell is zero; k is thousands and M millions." + comparison.truncation_note
    note += "" if shows_all_classes else " The columns are the classes most often predicted for these."
    size = (4.2 * len(panels), 1.1 + 0.27 * len(y_labels) + 0.4 * bool(slanted))
    return Figure(
        "confusion",
        f"Attacks of {confusion.search.name} by true and predicted class",
        draw_heatmap,
        note,
        size,
    )


def _select_most_frequent(counts: np.ndarray) -> list[int]:
    return sorted(int(i) for i in np.argsort(-counts, kind="stable")[:MAX_DISPLAYED_CLASSES] if counts[i])


def _format_compact(count: int) -> str:
    if count < 1000:
        return str(count)
    value, unit = (count / 1e3, "k") if count < 999_500 else (count / 1e6, "M")
    return f"{value:.{int(value < 9.95)}f}{unit}"
