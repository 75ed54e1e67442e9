"""The report of one evaluation. It opens with the profile, the weakest group and the weakest class."""

from collections.abc import Mapping

import pandas as pd

from advattack.errors import AdvattackError
from advattack.evaluation import summary as text
from advattack.evaluation.measurements import Measurements
from advattack.evaluation.ranking import name_models
from advattack.evaluation.report.curves import compute_curves, plot_curves
from advattack.evaluation.schema import EvaluationManifest, EvaluationSummary, GroupFigures, Profile
from advattack.natural.report.explorer import build_explorer
from advattack.natural.report.tables import build_metric_table
from advattack.natural.shards import read_outcomes
from advattack.reporting.document import (
    Bar,
    Element,
    KeyFigure,
    KeyFigures,
    OverviewRow,
    Ranking,
    Report,
    Section,
    Table,
)
from advattack.reporting.explorer import ANCHOR, CLASS, GROUP, format_filter_link
from advattack.storage import ResultStore

MAX_CLASS_BARS, MAX_CLASS_ROWS = 7, 50
GROUP_NOTE = (
    "Random direction is the control: the strength at which one random corner of the group fails, from predictions "
    "alone. Accuracy at strength 1 is under uniform random draws. Confirmed is the fraction of the failures in which "
    "the audit still finds the subject."
)
BACKGROUND_NOTE = (
    "Backgrounds is the mean minimum strength at which the model reports something that is not there."
)


def build_profile_report(store: ResultStore) -> Report:
    if not store.summary:
        raise AdvattackError(f"{store.path} is unfinished. Repeat its evaluate command, then analyze it.")
    summary, manifest = (
        EvaluationSummary.from_json(store.summary),
        EvaluationManifest.from_json(store.manifest),
    )
    (model_name,), measurements = name_models([store]), Measurements.read(store)
    data = {
        "images": measurements.images.drop(columns="sample_count").merge(
            measurements.min_strength,
            "left",
            left_index=True,
            right_index=True,
            suffixes=("", "_min_strength"),
        )
    }
    profile: list[Element] = []
    if summary.groups:
        data["curves"] = compute_curves(store, manifest.max_strength)
        note = f"{text.format_scale(manifest)} {GROUP_NOTE} {BACKGROUND_NOTE if summary.background else ''}".strip()
        profile += [
            Table("groups", "Each group", text.build_group_frame(summary), note),
            plot_curves({model_name: data["curves"]}),
        ]
    if summary.conditions:
        note = "Under uniform random draws from each condition's ranges, with 95% intervals."
        profile.append(
            Table(
                "conditions", "Each operating condition", text.build_condition_frame(summary.conditions), note
            )
        )
    sections = [
        Section("Requirements", text.format_requirements(summary)),
        Section("The profile", profile + build_metric_table(summary.metrics)),
        Section("Failures", [build_explorer(store, read_outcomes(store))] if summary.groups else []),
        Section("By class", [_build_breakdown_table("classes", "class", summary.classes)]),
        *(
            Section(f"By {name}", [_build_breakdown_table(f"by_{name}", name, profiles)])
            for name, profiles in (summary.breakdowns or {}).items()
        ),
    ]
    return Report(
        f"Robustness of {model_name}",
        text.format_headline(summary, manifest),
        [section for section in sections if section.elements],
        text.collect_warnings(store, summary),
        data,
        _build_overview(summary, manifest),
    )


def _build_overview(summary: EvaluationSummary, manifest: EvaluationManifest) -> list[OverviewRow]:
    def build_accuracy_figure(label: str, value: float, bounds: tuple[float, float]) -> KeyFigure:
        return KeyFigure(label, f"{value:.1%}", f"{bounds[0]:.1%} to {bounds[1]:.1%}")

    class_scores, figures = text.score_classes(summary), []
    if manifest.is_labeled:
        figures.append(
            build_accuracy_figure("Clean accuracy", summary.clean_accuracy, summary.clean_accuracy_interval)
        )
    for name, value in [*summary.metrics.clean.items()][:1] if summary.metrics else ():
        figures.append(KeyFigure(f"Clean {name}", f"{value:.3f}"))
    if weakest := text.find_weakest_group(summary):
        figures.append(
            KeyFigure(
                "Weakest group",
                weakest,
                f"fails at a mean strength of {summary.groups[weakest].mean_min_strength:.2f}",
            )
        )
    for name, score in list(class_scores.items())[:1]:
        figures.append(
            KeyFigure(
                "Weakest class",
                name,
                f"{score:.2f} over all groups, on {summary.classes[name].images:,} images",
            )
        )
    figures += [
        build_accuracy_figure(f"Accuracy: {name}", entry.accuracy, entry.accuracy_interval)
        for name, entry in summary.conditions.items()
    ]
    if summary.requirements:
        figures.append(KeyFigure("Requirements", "Passed" if summary.passed else "Failed"))

    group_bars = [
        Bar(
            name,
            entry.mean_min_strength / manifest.max_strength,
            text.format_strength(entry.mean_min_strength, entry.mean_min_strength_interval),
            format_filter_link(ANCHOR, {GROUP: name}),
        )
        for name, entry in sorted(summary.groups.items(), key=lambda item: item[1].mean_min_strength)
    ]
    class_bars = [
        Bar(name, score / manifest.max_strength, f"{score:.2f}", format_filter_link(ANCHOR, {CLASS: name}))
        for name, score in class_scores.items()
    ]
    rankings = [
        Ranking("Mean minimum failing strength: longer is more robust", group_bars),
        Ranking("The same for the weakest classes, over all groups", class_bars[:MAX_CLASS_BARS]),
    ]
    return [[KeyFigures(figures)], [ranking for ranking in rankings if ranking.bars]]


def _build_breakdown_table(
    table_name: str, attribute: str, profiles: Mapping[str, Profile[GroupFigures]]
) -> Table:
    def get_total_strength(name: str) -> float:
        return sum(entry.mean_min_strength for entry in profiles[name].groups.values())

    rows = []
    for name in sorted(profiles, key=get_total_strength)[:MAX_CLASS_ROWS]:
        profile = profiles[name]
        row = {
            attribute.capitalize(): name,
            "Images": profile.images,
            "Clean accuracy": text.format_accuracy(profile.clean_accuracy, profile.clean_accuracy_interval),
        }
        row |= {
            f"{group}: strength": text.format_strength(
                entry.mean_min_strength, entry.mean_min_strength_interval
            )
            for group, entry in profile.groups.items()
        }
        row |= {
            f"{condition}: accuracy": text.format_accuracy(entry.accuracy, entry.accuracy_interval)
            for condition, entry in profile.conditions.items()
        }
        rows.append(row)
    note = f"The weakest {len(rows):,} of {len(profiles):,}, with 95% intervals. summary.json has all."
    return Table(table_name, f"Each {attribute}", pd.DataFrame(rows), note)
