"""The tables of a pixel report."""

import numpy as np
import pandas as pd

from advattack.pixel.attribution import compute_method_fractions
from advattack.pixel.report.run_data import MASK_NAMES, NOISE, RunData
from advattack.reporting.document import Table, format_percent
from advattack.reporting.statistics import compute_paired_interval

PAPER_CLEAN, PAPER_ATTACKED = 0.9875, 0.68


def compute_accuracies(run: RunData) -> pd.DataFrame:
    """Return a row for each epsilon, with a column for the attack and each control."""
    return pd.DataFrame(
        {epsilon: pd.DataFrame(run.get_accuracies(epsilon)).mean() for epsilon in run.epsilons}
    ).T


def compute_differences(run: RunData) -> pd.DataFrame:
    """Return each control's accuracy minus the attack's, in points, paired by image."""
    rows = []
    for epsilon in run.epsilons:
        (_, attacked), *controls = run.get_accuracies(epsilon).items()
        for name, control in controls:
            interval = compute_paired_interval(100 * control, 100 * attacked)
            rows.append((epsilon, name, interval.mean, *np.clip([interval.low, interval.high], -100, 100)))
    return pd.DataFrame(rows, columns=[run.attack.epsilon_label, "Control", "Points", "95% low", "95% high"])


def build_accuracy_table(run: RunData) -> Table:
    frame = compute_accuracies(run)
    magnitude = "an equal part of epsilon" if run.attack.norm == "l2" else "epsilon"
    return Table(
        f"{run.prefix}accuracy",
        "Accuracy by mask and epsilon",
        frame.rename_axis(run.attack.epsilon_label).reset_index(),
        f"Decided on the 8-bit images. {NOISE} is no attack: each pixel that the first column's attack may perturb "
        f"moves up or down at random, by {magnitude}.",
        dict.fromkeys(frame.columns, format_percent),
    )


def build_difference_table(run: RunData) -> Table:
    return Table(
        f"{run.prefix}differences",
        "Each control's accuracy minus the attack's",
        compute_differences(run),
        "Above zero, the attack is stronger than the control. Student's t intervals over images, paired, "
        "after averaging each image over the seeds, and clipped to 100 points; not corrected for multiple comparisons.",
        dict.fromkeys(["Points", "95% low", "95% high"], "+.1f"),
    )


def build_outcome_table(run: RunData) -> Table:
    rows = []
    median_norms = run.rows[run.rows["fooled"]].groupby(["mask", "epsilon"])["l2"].median()
    for mask in run.masks:
        for epsilon in run.epsilons:
            images = run.select_images(mask, epsilon)
            attacked = images[images["clean"] == 1]
            rows.append(
                {
                    "Mask": MASK_NAMES[mask],
                    run.attack.epsilon_label: epsilon,
                    "Misclassified": 1 - attacked["correct"].mean(),
                    **({"Target hit": attacked["target_hit"].mean()} if run.attack.targeted else {}),
                    "Misclassified before rounding": 1 - attacked["unrounded"].mean(),
                    "Median L2": median_norms.get((mask, epsilon)),
                    "Mean steps": attacked["steps"].mean(),
                }
            )
    fractions = dict.fromkeys(
        ["Misclassified", "Target hit", "Misclassified before rounding"], format_percent
    )
    return Table(
        f"{run.prefix}outcomes",
        "Misclassification and target hits" if run.attack.targeted else "Misclassification",
        pd.DataFrame(rows),
        "Fractions of the correctly classified images. L2 is over the misclassified ones, for pixels in 0..1.",
        fractions | {"Median L2": ".3f", "Mean steps": ".1f"},
    )


def build_method_tables(run: RunData) -> list[Table]:
    """Return the table of methods at the headline setting, or none if no stored row names one."""
    rows = run.select_rows()
    counts = [
        (method, round(fraction * len(rows)), fraction)
        for method, fraction in compute_method_fractions(rows).items()
    ]
    frame = pd.DataFrame(counts, columns=["Attack", "Adversarial examples", "Fraction of all"])
    note = (
        f"At epsilon {run.attack.format_epsilon()}, over all seeds. Each attack gets only the images that the "
        "earlier ones did not break."
    )
    table = Table(
        f"{run.prefix}broken_by",
        "Which attack broke the images",
        frame,
        note,
        {"Fraction of all": format_percent},
    )
    return [table] if counts else []


def build_mask_table(run: RunData) -> Table:
    areas = {MASK_NAMES[mask]: run.select_images(mask)["mask_area"] for mask in run.masks}
    rows = [
        (name, area.mean(), area.median(), int((area == 0).sum()), len(area)) for name, area in areas.items()
    ]
    layer = run.manifest.gradcam_layer
    gradcam = f"Grad-CAM is taken at the layer named {layer!r}, with threshold {run.attack.threshold}. "
    return Table(
        f"{run.prefix}masks",
        "Masks",
        pd.DataFrame(rows, columns=["Mask", "Mean area", "Median area", "Empty", "Images"]),
        f"{'' if layer is None else gradcam}An image with an empty mask is not perturbed, and counts in the accuracy.",
        {"Mean area": format_percent, "Median area": format_percent},
    )


def build_paper_table(run: RunData) -> Table:
    """The paper states no epsilon, so use the smallest one that lowers the accuracy as far."""
    curve = compute_accuracies(run)
    reached = curve[curve.iloc[:, 0] <= PAPER_ATTACKED].head(1)
    rows: list[tuple[object, ...]] = [("Clean", None, PAPER_CLEAN, run.select_images()["clean"].mean())]
    for epsilon, values in (reached if len(reached) else curve.tail(1)).iterrows():
        rows += [
            (name, epsilon, PAPER_ATTACKED if name == "Grad-CAM" else None, accuracy)
            for name, accuracy in values.items()
        ]
    selection = (
        "the smallest epsilon tried that reaches"
        if len(reached)
        else "the largest epsilon tried, which misses"
    )
    return Table(
        f"{run.prefix}paper",
        "Accuracy beside the paper's",
        pd.DataFrame(rows, columns=["Attack", "Epsilon (/255)", "Paper", "Here"]),
        '"Undermining Image and Text Classification Algorithms Using Adversarial Attacks" states no epsilon. '
        f"These figures are at {selection} its {PAPER_ATTACKED:.0%}.",
        {"Epsilon (/255)": ".0f", "Paper": ".2%", "Here": ".2%"},
    )


def build_comparison_table(runs: list[RunData]) -> Table:
    rows = [
        {
            "Run": run.title,
            "Attack": run.attack.kind,
            "Targeted": run.attack.targeted,
            "Mask": MASK_NAMES[run.masks[0]],
            "Classifier": run.manifest.models["classifier"][:8],
            "Images": len(run.select_images()),
            run.attack.epsilon_label: run.attack.epsilon,
            "Clean": run.select_images()["clean"].mean(),
            "Attacked": run.select_images()["correct"].mean(),
            NOISE: run.select_images()["noise"].mean(),
        }
        for run in runs
    ]
    note = "Classifier is the start of the model's sha256."
    fractions = dict.fromkeys(["Clean", "Attacked", NOISE], format_percent)
    ranked = pd.DataFrame(rows).sort_values("Attacked", ascending=False, kind="stable", ignore_index=True)
    return Table("attacks", "Accuracy at each run's headline setting", ranked, note, fractions)
