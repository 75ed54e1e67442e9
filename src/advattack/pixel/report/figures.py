"""The plots of a pixel report."""

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from advattack.pixel.report.run_data import MASK_NAMES, NOISE, RunData
from advattack.pixel.report.tables import compute_accuracies, compute_differences
from advattack.reporting.document import Figure

_STYLES = {
    name: {"color": color, "marker": marker, "markersize": 4}
    for name, color, marker in zip(
        [*MASK_NAMES.values(), NOISE], ["C0", "C1", "C2", "C3", "C6"], "os^Dx", strict=True
    )
}


def plot_accuracy_by_epsilon(run: RunData) -> Figure:
    def draw(canvas: matplotlib.figure.Figure) -> None:
        accuracy_axes, difference_axes = canvas.subplots(1, 2, sharex=True)
        for name, curve in compute_accuracies(run).items():
            accuracy_axes.plot(curve.index, 100 * curve, label=name, **_STYLES[str(name)])
        for name, differences in compute_differences(run).groupby("Control", sort=False):
            style = _STYLES[str(name)]
            difference_axes.plot(differences[run.attack.epsilon_label], differences["Points"], **style)
            difference_axes.fill_between(
                differences[run.attack.epsilon_label],
                differences["95% low"],
                differences["95% high"],
                color=style["color"],
                alpha=0.15,
                lw=0,
            )
        difference_axes.axhline(0, color=_STYLES[MASK_NAMES[run.masks[0]]]["color"])
        difference_axes.set(xlabel=run.attack.epsilon_label, ylabel="Control minus attack (points)")
        accuracy_axes.xaxis.set_major_locator(
            MaxNLocator(steps=[1, 2, 4, 8, 10], integer=run.attack.norm == "linf")
        )
        _label_axes(canvas, accuracy_axes, run.attack.epsilon_label)

    note = "Right: each control against the attack, with 95% intervals paired by image."
    return Figure(f"{run.prefix}accuracy_by_epsilon", "Accuracy against epsilon", draw, note)


def plot_accuracy_by_l2(run: RunData) -> Figure:
    """Plot the robust accuracy of a minimum-norm attack as a function of the L2 bound."""

    def draw(canvas: matplotlib.figure.Figure) -> None:
        axes, headline = canvas.subplots(), run.rows[run.rows["epsilon"] == run.attack.epsilon]
        for mask in run.masks:
            rows, name = headline[headline["mask"] == mask], MASK_NAMES[mask]
            norms = [0, *sorted(rows.loc[rows["fooled"], "l2"])]
            accuracy = rows["clean"].mean() - np.arange(len(norms)) / len(rows)
            axes.step(norms, 100 * accuracy, where="post", label=name, color=_STYLES[name]["color"])
        axes.axhline(
            100 * run.select_images()["noise"].mean(), ls=":", color="C6", label=f"{NOISE}, full epsilon"
        )
        _label_axes(canvas, axes, "L2 of the 8-bit perturbation (pixels in 0..1)")

    note = f"No pixel moves by more than {run.attack.epsilon}/255."
    return Figure(f"{run.prefix}accuracy_by_l2", "Accuracy against the L2 bound", draw, note)


def _label_axes(canvas: matplotlib.figure.Figure, axes: Axes, xlabel: str) -> None:
    axes.set(xlabel=xlabel, ylabel="Accuracy (%)", ylim=(-2, 102))
    canvas.legend(loc="outside upper center", ncols=5)
