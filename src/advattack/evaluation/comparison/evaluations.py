"""`advattack compare` for evaluations: a verdict for clean accuracy, each group and each condition."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from advattack.evaluation.comparison.adapter import Run, run_search
from advattack.evaluation.comparison.config import CompareOptions
from advattack.evaluation.comparison.report import SUMMARY_FILE, remove_verdict
from advattack.evaluation.comparison.result import REPORT_FILE
from advattack.evaluation.comparison.runner import DEFAULT_OUTPUT_ROOT
from advattack.evaluation.config import EvaluationConfig
from advattack.evaluation.paired import Difference, Verdict, compare_agreement, compare_proportions
from advattack.evaluation.ranking import (
    BACKGROUND_SUFFIX,
    OVERALL,
    PairedModel,
    check_finished,
    list_clean_measures,
    pair_models,
)
from advattack.evaluation.report.curves import compute_curves, plot_curves
from advattack.evaluation.schema import EvaluationManifest
from advattack.experiment.config import ExperimentConfig, hash_values
from advattack.experiment.families import create_runner
from advattack.files import write_text
from advattack.reporting.document import Element, Report, Section, Table, format_p_value
from advattack.reporting.render import html
from advattack.reporting.statistics import ALPHA, adjust_holm
from advattack.settings import describe
from advattack.storage import ResultStore

DEFAULT_TOLERANCE = 0.2
WORSE_STATUS = 3
METHOD_NOTE = (
    "A group's score is the strength at which a random direction fails, as a fraction of the scale. Both "
    "models get the "
    "same directions and draws, and only their predictions count. Brackets hold 95% intervals, and p has Holm's "
    "correction. A change is slight unless its whole interval lies beyond the tolerance."
)


@dataclass(frozen=True)
class EvaluationComparison:
    """The new model against the old. Printing it gives the command's output.

    Attributes:
        differences: By measure. They are of losses, so a positive change is a regression.
        path: The directory of comparison.json and the report.
    """

    old: PairedModel
    new: PairedModel
    differences: dict[str, Difference]
    path: Path

    @property
    def verdicts(self) -> dict[str, Verdict]:
        return {
            name: entry.verdict if entry.p < ALPHA else "no clear change"
            for name, entry in self.differences.items()
        }

    @property
    def worse(self) -> bool:
        return "worse" in self.verdicts.values()

    @property
    def exit_status(self) -> int:
        return WORSE_STATUS if self.worse else 0

    @property
    def report(self) -> Path:
        return self.path / REPORT_FILE

    @property
    def summary(self) -> dict[str, object]:
        """The contents of comparison.json."""
        return {
            "worse": self.worse,
            "finding": self.format_headline(),
            "models": {
                role: {"source": model.name, "run": str(model.store.path)}
                for role, model in (("old", self.old), ("new", self.new))
            },
            "measures": {
                name: {
                    "verdict": self.verdicts[name],
                    "old": 1 - entry.old.mean,
                    "new": 1 - entry.new.mean,
                    "change": -entry.change.mean,
                    "change_interval": [-entry.change.high, -entry.change.low],
                    "p": entry.p,
                }
                for name, entry in self.differences.items()
            },
        }

    def format_headline(self) -> str:
        findings = [
            f"significantly {verdict} in {', '.join(names)}"
            for verdict in ("worse", "better")
            if (names := [name for name, actual in self.verdicts.items() if actual == verdict])
        ]
        finding = " and ".join(findings) or "neither significantly worse nor better in any measure"
        return f"Against the old model ({self.old.name}), the new one ({self.new.name}) is {finding}."

    def build_frame(self) -> pd.DataFrame:
        """Return a row of text for each measure."""
        rows = [
            {
                "Measure": name,
                "Old": f"{1 - entry.old.mean:.1%}",
                "New": f"{1 - entry.new.mean:.1%}",
                "Change": f"{0 - entry.change.mean:+.1%} ({-entry.change.high:+.1%} to {-entry.change.low:+.1%})",
                "p": format_p_value(entry.p),
                "Verdict": self.verdicts[name],
            }
            for name, entry in self.differences.items()
        ]
        return pd.DataFrame(rows)

    def __str__(self) -> str:
        return f"{self.format_headline()}\n\n{self.build_frame().to_string(index=False)}"


def compare_with_model(
    old_run: Run[ExperimentConfig],
    experiment: ExperimentConfig,
    options: CompareOptions,
    output_directory: Path | None,
) -> EvaluationComparison:
    """Evaluate the model of `experiment`, which has `old_run`'s other settings, and test it against that run."""
    old, old_experiment = old_run.store, old_run.experiment
    assert isinstance(experiment, EvaluationConfig) and isinstance(old_experiment, EvaluationConfig)
    check_finished(old)
    manifest = EvaluationManifest.from_json(old.manifest)
    if manifest.task and not manifest.is_labeled and not experiment.reference:
        create_runner(old_experiment).verify_provenance(old, {"classifier"})
        experiment = dataclasses.replace(experiment, reference=old_experiment.classifier)
    output_directory = (
        output_directory or DEFAULT_OUTPUT_ROOT / f"{old.path.name}-{hash_values(experiment.get_identity())}"
    )
    remove_verdict(output_directory)
    # A model that has collapsed must get the verdict "worse", not an error about its preprocessing.
    has_same_interface = all(
        old.config["classifier"].get(name) == value
        for name, value in describe(experiment.classifier).items()
        if name not in ("weights", "path")
    )
    check = experiment.check and not has_same_interface and manifest.is_labeled
    candidate = dataclasses.replace(experiment, check=check, audit=False, require={}, blocks=None)
    return compare_evaluations(
        old, run_search(candidate, output_directory.absolute() / "new").store, options, output_directory
    )


def compare_evaluations(
    old: ResultStore, new: ResultStore, options: CompareOptions, output_directory: Path | None
) -> EvaluationComparison:
    """Test two finished evaluations of the same images, and write the verdicts to `output_directory`."""
    output_directory = (
        output_directory
        or DEFAULT_OUTPUT_ROOT
        / f"{old.path.name}-{hash_values({'old': str(old.path), 'new': str(new.path)})}"
    )
    remove_verdict(output_directory)
    comparison = pair_evaluations(old, new, options, output_directory)
    models, manifest = (comparison.old, comparison.new), EvaluationManifest.from_json(old.manifest)

    elements: list[Element] = [Table(None, "Each measure", comparison.build_frame(), METHOD_NOTE)]
    if manifest.groups:
        elements.append(
            plot_curves({model.name: compute_curves(model.store, manifest.max_strength) for model in models})
        )
    warnings = (
        []
        if manifest.is_labeled
        else ["The images are unlabelled, so the old model's clean predictions stand for the labels."]
    )
    report = Report(
        "Comparison of two evaluations",
        comparison.format_headline(),
        [Section("Verdicts", elements)],
        warnings,
    )
    write_text(comparison.path / SUMMARY_FILE, json.dumps(comparison.summary, indent=2, allow_nan=False))
    write_text(comparison.report, html.render_report(report))
    return comparison


def pair_evaluations(
    old: ResultStore, new: ResultStore, options: CompareOptions, output_directory: Path
) -> EvaluationComparison:
    """As `compare_evaluations`, without writing any file."""
    models, manifest = pair_models([old, new]), EvaluationManifest.from_json(old.manifest)
    tolerance = DEFAULT_TOLERANCE if options.search_tolerance is None else options.search_tolerance
    differences = {}
    for name in models[0].losses.columns.drop(OVERALL):
        old_losses, new_losses = (model.get_losses(name) for model in models)
        is_clean = name.removesuffix(BACKGROUND_SUFFIX) in list_clean_measures(manifest).values()
        if is_clean and not manifest.is_labeled:
            differences[name] = compare_agreement(new_losses, options.clean_tolerance)
        else:
            differences[name] = compare_proportions(
                old_losses, new_losses, options.clean_tolerance if is_clean else tolerance
            )
    p_values = adjust_holm(np.array([entry.p for entry in differences.values()]))
    adjusted = {
        name: dataclasses.replace(entry, p=float(p))
        for (name, entry), p in zip(differences.items(), p_values, strict=True)
    }
    return EvaluationComparison(models[0], models[1], adjusted, output_directory.absolute())
