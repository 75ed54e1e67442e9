"""The outcome of repairing an evaluation: the profile before and after, beside the control."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import pandas as pd

from advattack.evaluation.comparison.adapter import Run, run_search
from advattack.evaluation.comparison.config import CompareOptions
from advattack.evaluation.comparison.evaluations import METHOD_NOTE, EvaluationComparison, pair_evaluations
from advattack.evaluation.comparison.report import SUMMARY_FILE, remove_verdict
from advattack.evaluation.comparison.result import ORIGINAL_CHECKPOINT, ORIGINAL_KEPT_HEADLINE, REPORT_FILE
from advattack.evaluation.config import CLEAN_ACCURACY, EvaluationConfig
from advattack.evaluation.paired import compare_proportions
from advattack.evaluation.report.curves import compute_curves, plot_curves
from advattack.evaluation.schema import EvaluationManifest, EvaluationSummary
from advattack.evaluation.summary import format_accuracy, format_requirements, format_strength
from advattack.experiment.analysis import write_report
from advattack.experiment.config import ExperimentConfig
from advattack.files import write_text
from advattack.reporting.document import Element, KeyFigure, KeyFigures, Report, Section, Table
from advattack.reporting.render import html
from advattack.settings import describe
from advattack.storage import ResultStore

log = logging.getLogger(__name__)
PROFILE_NOTE = (
    "A group's figure is its mean minimum failing strength, and any other is an accuracy. Higher is better. Each "
    "model was evaluated with the same settings. Brackets hold 95% intervals. The verdicts come from the paired tests, "
    "which use predictions alone."
)


@dataclasses.dataclass(frozen=True, repr=False)
class RepairedProfile:
    """What `repair` returns for an evaluation. Printing it gives the verdict and the profile.

    Attributes:
        comparisons: The repaired model against the `original`, and against the `control` if there is one.
        trained: The names of the groups and conditions that it trained on.
        training: How the models were trained, by caption.
        path: The directory of comparison.json, the report and the evaluations.
    """

    comparisons: Mapping[str, EvaluationComparison]
    trained: Sequence[str]
    training: Mapping[str, object]
    path: Path

    @property
    def worse(self) -> bool:
        """Whether the repaired model is significantly worse than the original in any measure."""
        return self.comparisons["original"].worse

    @property
    def exit_status(self) -> int:
        return self.comparisons["original"].exit_status

    @property
    def report(self) -> Path:
        return self.path / REPORT_FILE

    @cached_property
    def evaluations(self) -> dict[str, ResultStore]:
        """The evaluation of the `original`, the `control` and the `repaired` model."""
        others = {name: comparison.old.store for name, comparison in self.comparisons.items()}
        return others | {"repaired": self.comparisons["original"].new.store}

    @property
    def summary(self) -> dict[str, object]:
        """The contents of comparison.json."""
        return {
            "worse": self.worse,
            "finding": self.format_headline(),
            "trained": [*self.trained],
            "models": {name: {"run": str(store.path)} for name, store in self.evaluations.items()},
            "against": {
                name: comparison.summary["measures"] for name, comparison in self.comparisons.items()
            },
            "training": dict(self.training),
        }

    def format_headline(self) -> str:
        """The repair must beat both other models, in the mean over the measures that it trained on."""
        if self.training.get("Checkpoint") == ORIGINAL_CHECKPOINT:
            return ORIGINAL_KEPT_HEADLINE
        verdicts = self.comparisons["original"].verdicts
        losses = ", ".join(name for name, verdict in verdicts.items() if verdict.endswith("worse"))
        gains = ", ".join(name for name, verdict in verdicts.items() if verdict.endswith("better"))
        if unbeaten := [
            name for name, comparison in self.comparisons.items() if not self._is_better(comparison)
        ]:
            opening = f"The repair did not help: it does not clearly beat the {unbeaten[0]} model."
        elif losses:
            opening = "The repair is a trade-off."
        elif "control" in self.comparisons:
            opening = "The repair helped."
        else:
            opening = "The model improved, but no control shows why."
        changes = " and ".join(
            f"{word} in {names}" for word, names in (("better", gains), ("worse", losses)) if names
        )
        finding = f" Against the original, it is significantly {changes}." if changes else ""
        return f"{opening} It trained on {', '.join(self.trained)}.{finding}"

    def build_frame(self) -> pd.DataFrame:
        """Return a row of text for each measure, the trained ones first, with a column for each model."""
        frame = pd.DataFrame(
            {name.capitalize(): _format_figures(store) for name, store in self.evaluations.items()}
        )
        names = [*dict.fromkeys([CLEAN_ACCURACY, *self.trained, *frame.index])]
        frame = frame.loc[names]
        frame.insert(0, "Trained on", ["", *("yes" if name in self.trained else "no" for name in names[1:])])
        for name, comparison in self.comparisons.items():
            frame[f"Against the {name}"] = pd.Series(comparison.verdicts)
        return frame.reset_index(names="Measure")

    def __repr__(self) -> str:
        frame = self.build_frame().replace(r" \([\d.%]+ to [\d.%]+\)$", "", regex=True)
        return f"{frame.to_string(index=False)}\n\n{self.format_headline()}"

    def _is_better(self, comparison: EvaluationComparison) -> bool:
        old, new = (model.losses[[*self.trained]].mean(axis=1) for model in (comparison.old, comparison.new))
        return compare_proportions(old.to_numpy(), new.to_numpy(), 0).verdict == "better"


def compare_profiles(
    original: Run[ExperimentConfig],
    candidates: Mapping[str, ExperimentConfig],
    tolerances: CompareOptions,
    output_directory: Path,
    training: Mapping[str, object],
    trained: Sequence[str],
) -> RepairedProfile:
    """Evaluate the `control` and the `repaired` model of `candidates`, and write the report.

    The original is evaluated again if its experiment has groups or conditions that its store lacks.
    """
    remove_verdict(output_directory)
    stores = {"original": original.store}
    current = describe(original.experiment)
    if any(current[name] != original.store.config[name] for name in ("groups", "conditions")):
        candidates = {"original": original.experiment, **candidates}
    for name, experiment in candidates.items():
        log.info("Evaluating the %s model.", name)
        assert isinstance(experiment, EvaluationConfig)
        experiment = dataclasses.replace(experiment, check=False, audit=False, blocks=None)
        stores[name] = run_search(experiment, output_directory / "runs" / name).store
    write_report(repaired := stores.pop("repaired"))
    comparisons = {
        name: pair_evaluations(store, repaired, tolerances, output_directory)
        for name, store in stores.items()
    }
    profile = RepairedProfile(comparisons, trained, training, output_directory)
    write_text(output_directory / SUMMARY_FILE, json.dumps(profile.summary, indent=2, allow_nan=False))
    write_text(profile.report, html.render_report(_build_report(profile)))
    return profile


def _format_figures(store: ResultStore) -> dict[str, str]:
    summary = EvaluationSummary.from_json(store.summary)
    figures = {CLEAN_ACCURACY: format_accuracy(summary.clean_accuracy, summary.clean_accuracy_interval)}
    for name, group in summary.groups.items():
        figures[name] = format_strength(group.mean_min_strength, group.mean_min_strength_interval)
    for name, condition in summary.conditions.items():
        figures[name] = format_accuracy(condition.accuracy, condition.accuracy_interval)
    return figures


def _build_key_figures(name: str, store: ResultStore, trained: Sequence[str]) -> KeyFigures:
    summary = EvaluationSummary.from_json(store.summary)
    figures = [KeyFigure("Clean accuracy", f"{summary.clean_accuracy:.1%}")]
    for label, is_trained in (("Trained groups", True), ("Other groups", False)):
        strengths = [
            entry.mean_min_strength
            for group, entry in summary.groups.items()
            if (group in trained) == is_trained
        ]
        if strengths:
            figures.append(
                KeyFigure(label, f"{sum(strengths) / len(strengths):.2f}", "mean minimum strength")
            )
    if accuracies := [
        entry.accuracy for condition, entry in summary.conditions.items() if condition in trained
    ]:
        figures.append(
            KeyFigure("Trained conditions", f"{sum(accuracies) / len(accuracies):.1%}", "mean accuracy")
        )
    return KeyFigures(figures, f"{name.capitalize()} model")


def _build_report(profile: RepairedProfile) -> Report:
    stores = profile.evaluations
    max_strength = EvaluationManifest.from_json(stores["repaired"].manifest).max_strength
    repaired_summary = EvaluationSummary.from_json(stores["repaired"].summary)
    elements: list[Element] = [Table(None, "Before and after", profile.build_frame(), PROFILE_NOTE)]
    if repaired_summary.groups:
        elements.append(
            plot_curves({name: compute_curves(store, max_strength) for name, store in stores.items()})
        )
    tests = [
        Table(
            None, f"The repaired model (new) against the {name} (old)", comparison.build_frame(), METHOD_NOTE
        )
        for name, comparison in profile.comparisons.items()
    ]
    training = pd.DataFrame(profile.training.items(), columns=["Setting", "Value"], dtype=object)
    directories = pd.DataFrame(
        {"Model": name, "Result directory": str(store.path)} for name, store in stores.items()
    )
    sections = [
        Section("The profile", elements),
        Section("Requirements of the repaired model", format_requirements(repaired_summary)),
        Section(
            "Training",
            [
                Table(None, "How the models were trained", training),
                Table(None, "The evaluations", directories),
            ],
        ),
        Section("Paired tests", tests, folded=True),
    ]
    return Report(
        f"Repair of {profile.comparisons['original'].old.name}",
        profile.format_headline(),
        [section for section in sections if section.elements],
        overview=[[_build_key_figures(name, store, profile.trained) for name, store in stores.items()]],
    )
