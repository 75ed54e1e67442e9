"""Tables 2 to 5 of the paper, and each synthetic set beside its controls."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure as MatplotlibFigure

from advattack.reporting.document import Element, Figure, Section, Table
from advattack.reporting.statistics import compute_half_width
from advattack.tabular.report.runs import MODELS, Run, format_mean_interval

SETS = {
    "ctgan_smote": "CTGAN, then SMOTE",
    "ctgan": "CTGAN",
    "smote": "SMOTE",
    "shuffled": "Control: shuffled columns",
    "resampled": "Control: resampled rows",
}
_RATES = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "balanced_accuracy": "Balanced accuracy",
    "recall": "Recall",
    "precision": "Precision",
}
_COUNTS = {"tp": "True positives", "tn": "True negatives", "fp": "False positives", "fn": "False negatives"}
# As printed in "Undermining Image and Text Classification Algorithms Using Adversarial Attacks", by table.
PAPER: dict[int, dict[str, tuple[float, float, float]]] = {
    2: {
        "accuracy": (0.9122, 0.94175, 0.9412),
        "auc": (0.91, 0.94, 0.94),
        "recall": (0.91, 0.89, 0.91),
        "precision": (0.91, 0.99, 0.97),
    },
    3: {"tp": (1822, 1977, 1946), "tn": (1827, 1801, 1837), "fp": (165, 191, 155), "fn": (186, 31, 62)},
    4: {
        "accuracy": (0.6875, 0.6211, 0.6594),
        "auc": (0.73, 0.69, 0.72),
        "recall": (0.58, 0.45, 0.53),
        "precision": (0.89, 0.93, 0.92),
    },
    5: {"tp": (1211, 1304, 1255), "tn": (1535, 1177, 1379), "fp": (1074, 1432, 1230), "fn": (174, 81, 130)},
}
# The paper's counts take legitimate rows as positive. Ours take fraud, so each of its counts changes name.
_MIRRORED = {"tp": "tn", "tn": "tp", "fp": "fn", "fn": "fp"}


def format_finding(run: Run) -> str:
    def compute_mean(*keys: str) -> float:
        return float(pd.DataFrame(run.get_figures(*keys)).to_numpy().mean())

    name = _get_attack_set(run)
    return (
        f"Appending rows from {SETS[name]} takes the models' mean accuracy "
        f"from {compute_mean('clean_accuracy'):.1%} to "
        f"{compute_mean('attacked_accuracy'):.1%}, "
        f"and {compute_mean('sets', name, 'invalid'):.0%} of those rows are invalid. "
        f"Shuffling the columns of the same boundary rows gives {compute_mean('sets', 'shuffled', 'appended'):.1%}."
    )


def build_sections(run: Run) -> list[Section]:
    metrics = run.store.read("metrics")
    clean = metrics[metrics["set"] == "test"]
    tables = 2 if run.is_binary else 1  # the counts are of two classes
    titles = {2: "Clean test rows", 3: "Counts on clean test rows"}
    before = Section(
        run.qualify_title("Before the attack"),
        [_build_paper_table(run, n, titles[n], clean) for n in (2, 3)[:tables]],
    )
    if not run.get_figures("attacked_accuracy"):
        return [before]
    name = _get_attack_set(run)
    attacked = metrics[(metrics["set"] == name) & (metrics["scope"] == "appended")]
    titles = {4: f"With rows from {SETS[name]} appended", 5: f"Counts with rows from {SETS[name]} appended"}
    after = [_build_paper_table(run, n, titles[n], attacked) for n in (4, 5)[:tables]]
    controls = Section(run.qualify_title("The synthetic sets and their controls"), _build_controls(run))
    return [controls, before, Section(run.qualify_title("After the attack"), after)]


def _get_attack_set(run: Run) -> str:
    return "ctgan_smote" if run.manifest.uses_ctgan else "smote"


def _is_paper_setup(run: Run) -> bool:
    is_baf = run.store.config["dataset"]["kind"] == "baf" and run.manifest.table.label == "fraud_bool"
    return is_baf and not run.manifest.model_sha256


def _build_paper_table(run: Run, number: int, title: str, metrics: pd.DataFrame) -> Table:
    counts, note = "tp" in PAPER[number], run.interval_note
    spec, lines = ",.0f" if counts else ".1%", []
    for key, metric in (_COUNTS if counts else _RATES).items():
        line = {"Metric": metric}
        for position, (model, heading) in enumerate(run.models.items()):
            line[heading] = format_mean_interval(metrics.loc[metrics["model"] == model, key], spec)
            if _is_paper_setup(run):
                published = PAPER[number].get(_MIRRORED.get(key, key))
                precision = spec if counts or key == "accuracy" else ".0%"
                line[f"{heading}, paper"] = format(published[position], precision) if published else ""
        lines.append(line)
    if _is_paper_setup(run):
        note += " Fraud is the positive class. " + (
            "The paper's counts take legitimate rows as positive, and are renamed here to match. Its test set "
            "has another size."
            if counts
            else "The paper's AUC equals the balanced accuracy of its counts."
        )
    return Table(
        run.qualify_name(f"table{number}"),
        run.qualify_title(f"Table {number}. {title}"),
        pd.DataFrame(lines),
        note,
    )


def _build_controls(run: Run) -> list[Element]:
    set_names = [name for name in SETS if run.get_figures("sets", name)]

    def build_row(title: str, scored: str, *keys: str, invalid: str = "") -> dict[str, str]:
        accuracy = {
            heading: format_mean_interval(run.get_figures(*keys, model))
            for model, heading in run.models.items()
        }
        return {"Rows": title, "Scored": scored, **accuracy, "Invalid rows": invalid}

    lines = [build_row("Clean test rows", "alone", "clean_accuracy")]
    for scope in ("appended", "alone"):
        for name in set_names:
            invalid = format_mean_interval(run.get_figures("sets", name, "invalid"))
            lines.append(build_row(SETS[name], scope, "sets", name, scope, invalid=invalid))
    if _is_paper_setup(run):
        for title, number in (("Paper, clean", 2), ("Paper, attacked", 4)):
            published = {
                m: f"{p:.1%}" for m, p in zip(MODELS.values(), PAPER[number]["accuracy"], strict=True)
            }
            lines.append({"Rows": title, "Scored": "", **published, "Invalid rows": ""})

    def draw_bars(figure: MatplotlibFigure) -> None:
        axes, height = figure.subplots(), 0.8 / len(run.models)
        keys = [("clean_accuracy",), *(("sets", name, "appended") for name in set_names)]
        for number, (model, heading) in enumerate(run.models.items()):
            values = [100 * np.array(run.get_figures(*key, model)) for key in keys]
            offsets = np.arange(len(keys)) - 0.4 + height * (number + 0.5)
            errors = np.nan_to_num([compute_half_width(v) for v in values])
            axes.barh(offsets, [v.mean() for v in values], height, xerr=errors, label=heading)
        axes.set_yticks(range(len(keys)), ["Clean test rows", *(f"+ {SETS[name]}" for name in set_names)])
        axes.set(xlabel="Accuracy (%)", xlim=(0, 100), ylim=(len(keys) - 0.5, -0.5))
        axes.legend(loc="lower right")

    note = (
        f"{run.interval_note} Each set is made from "
        f"the {format_mean_interval(run.get_figures('boundary_rows'), ',.0f')} test "
        f"rows that every model misclassifies, and appended to the {run.get_figures('test_rows')[0]:,} test rows at "
        f"{run.store.config['search']['ratio']:g} to 1. Shuffled rows have labels unrelated to their cells, so "
        "they show what label noise does. Resampled rows are copies of known errors. A row is invalid if a cell "
        "lies outside its column's range or values, or if it violates a dependency or a rule."
    )
    return [
        Table(
            run.qualify_name("controls"),
            run.qualify_title("Accuracy beside the controls"),
            pd.DataFrame(lines),
            note,
        ),
        Figure(
            run.qualify_name("accuracy"),
            run.qualify_title("Accuracy with each set appended"),
            draw_bars,
            run.interval_note,
        ),
    ]
