"""The report of natural runs. It opens with what breaks the model."""

import re

from advattack.natural.report import figures, tables
from advattack.natural.report.explorer import build_explorer
from advattack.natural.report.overview import build_overview
from advattack.natural.report.run_data import RunData
from advattack.natural.summary import NO_CAUSES, collect_warnings, format_headline, is_shrunk
from advattack.reporting.document import Element, Report, Section, format_percent
from advattack.storage import ResultStore
from advattack.validation.ratings_report import build_ratings_elements, format_ratings


def build_report(stores: list[ResultStore]) -> Report:
    """Return the report of one run, or a ranking of several followed by each one's sections."""
    if len(stores) > 1:
        return _build_ranking_report(stores)
    run = RunData.from_store(stores[0], "")
    return Report(
        f"Natural failures of {run.model_name} on {run.dataset_name}",
        f"{format_headline(run.store)} {format_ratings(run.store)}".strip(),
        _build_sections(run),
        collect_warnings(run.store),
        {"photos": run.rows.drop(columns="checksum"), "classes": tables.summarize_classes(run)},
        build_overview(run),
    )


def _build_ranking_report(stores: list[ResultStore]) -> Report:
    runs = [
        RunData.from_store(store, f"{number}_{re.sub(r'\W', '_', store.config['search']['kind'])}_")
        for number, store in enumerate(stores, 1)
    ]
    sections = [Section("Runs compared", [tables.build_ranking_table(runs), figures.plot_by_queries(runs)])]
    warnings = []
    if len({run.conditions for run in runs}) > 1:
        warnings.append(
            "These runs differ in their ranges, budget or target, so their accuracies do not rank them."
        )
    if len({run.rows["checksum"].drop_duplicates().sum() for run in runs}) > 1:
        warnings.append("These runs differ in their images, or in the input size of their models.")
    for run in runs:
        elements = [element for section in _build_sections(run) for element in section.elements]
        sections.append(Section(run.title, [format_headline(run.store), *elements], folded=True))
        warnings += [f"{run.title}: {warning}" for warning in collect_warnings(run.store)]
    is_confirmed, accuracies = tables.get_ranked_accuracies(runs)
    headline = (
        f"{'Counting confirmed failures' if is_confirmed else 'Before the audit'}, the {len(runs)} runs have a "
        f"robust accuracy between {format_percent(min(accuracies))} and {format_percent(max(accuracies))}."
    )
    return Report(f"Natural failures on {runs[0].dataset_name}", headline, sections, warnings)


def _build_sections(run: RunData) -> list[Section]:
    causes: list[Element] = []
    if len(run.failures):
        causes = [tables.build_failure_mode_table(run) if is_shrunk(run.store) else NO_CAUSES]
    sensitivity: list[Element] = ["This run has no sensitivity analysis. Add survey=50 for one."]
    if len(run.sensitivity):
        sensitivity = [figures.plot_by_strength(run), figures.plot_single_perturbations(run)]
    sections = [
        Section("Failures", [build_explorer(run.store, run.rows, run.prefix)]),
        Section("What breaks the model", causes),
        Section("Strength, and each perturbation alone", sensitivity),
        Section("The weakest classes", [tables.build_class_table(run), *tables.build_attribute_tables(run)]),
        Section("Clean and perturbed", tables.build_metric_table(run.summary.metrics, run.prefix)),
        Section(
            "The search and its control", [figures.plot_by_queries([run]), *tables.build_control_table(run)]
        ),
        Section("The audit", tables.describe_audit(run)),
        Section("What raters say", build_ratings_elements({run.title: run.store}, run.prefix)),
    ]
    return [section for section in sections if section.elements]
