"""Which tables and figures a report holds, and in which order."""

from collections.abc import Iterator

import pandas as pd

from advattack.errors import AdvattackError
from advattack.latent.report import compatibility, confusion, counts, figures, galleries, paper_tables, tuning
from advattack.latent.report.calibration import build_calibration_elements
from advattack.latent.report.classifiers import build_ranking_report
from advattack.latent.report.comparison import build_statistics_elements
from advattack.latent.report.explorer import build_explorer
from advattack.latent.report.failure_modes import build_mode_elements, build_modes_frame
from advattack.latent.report.overview import build_overview
from advattack.latent.report.paper import TITLE, Paper, format_table_heading, get_paper
from advattack.latent.report.reproduction import build_reproduction_section
from advattack.latent.report.run_comparison import RunComparison, load_comparison
from advattack.reporting.document import Element, Report, Section
from advattack.storage import ResultStore

MAX_SEARCHES = 40
MAX_TUNED_RESULTS = 200
# A parameter study of more results than this gets only its rankings.
MAX_TUNED_IN_FULL = 8


def build_report(stores: list[ResultStore]) -> Report:
    """Return the report that compares `stores`: several searches, classifiers or EA configurations.

    Raises:
        AdvattackError: The results are too many, not comparable, or have no finished run in common.
    """
    compatibility.check_comparable(stores)
    tuned = tuning.is_parameter_study(stores)
    if len(stores) > (limit := MAX_TUNED_RESULTS if tuned else MAX_SEARCHES):
        raise AdvattackError(f"{len(stores)} results are too many for one report. Analyze {limit} or fewer.")
    in_full = not tuned or len(stores) <= MAX_TUNED_IN_FULL
    comparison = load_comparison(stores, detailed=in_full)
    paper = get_paper(comparison.dataset)
    if compatibility.ranks_classifiers(stores) and len(comparison.searches) > 1:
        return build_ranking_report(comparison, paper)
    rankings = list(tuning.iter_rankings(comparison)) if tuned else []
    ranked = tuning.build_sections(comparison, rankings, paper)
    if not in_full:
        headline = tuning.format_headline(rankings, paper)
        return Report(
            f"Parameter study on {paper.title}",
            headline,
            [*ranked, build_reproduction_section(comparison)],
            comparison.warnings,
        )
    confusions = [confusion.Confusion(comparison, search) for search in comparison.searches]
    modes = build_modes_frame(comparison)
    growth = figures.build_growth_figure(comparison)
    explorer = build_explorer(comparison)
    sections = [
        Section("Failures", [explorer] if explorer else []),
        Section("Audit stages", counts.build_stage_elements(comparison)),
        Section("Failure modes", build_mode_elements(comparison, modes)),
        Section(
            "Confusions",
            _build_confusion_elements(confusions[comparison.searches.index(comparison.best_search)]),
        ),
        Section("Gallery", [galleries.build_gallery(comparison)], folded=explorer is not None),
        Section("Calibration of the audit", build_calibration_elements(comparison)),
        Section(
            "Yield",
            [counts.build_searches_table(comparison), *([growth] if growth else [])],
        ),
        Section("The paper's tables", list(_build_paper_tables(comparison, paper, confusions))),
        Section("The paper's figures", list(_build_paper_figures(comparison, paper))),
        Section("Class by class", list(_build_class_tables(comparison, confusions)), folded=True),
        Section("Statistics", build_statistics_elements(comparison)),
        *ranked,
        build_reproduction_section(comparison),
    ]
    pairs = pd.concat([matrix.to_frame() for matrix in confusions], ignore_index=True)
    data = {"runs": counts.build_runs_frame(comparison), "confusion": pairs} | (
        {"kinds": modes} if len(modes) else {}
    )
    return Report(
        f"Latent search on {paper.title}",
        counts.format_headline(comparison),
        sections,
        comparison.warnings,
        data,
        build_overview(comparison, has_explorer=explorer is not None),
    )


def _build_confusion_elements(matrix: confusion.Confusion) -> list[Element]:
    if not matrix.above[matrix.comparison.displayed_indices].any():
        return [f"{matrix.search.name} found no misclassified image to show."]
    return [confusion.build_heatmap(matrix), confusion.build_top_pairs_table(matrix)]


def _build_paper_tables(
    comparison: RunComparison, paper: Paper, confusions: list[confusion.Confusion]
) -> Iterator[Element]:
    yield f'These follow "{TITLE}", in which every misclassified query is an attack, confirmed or not.'
    if published := paper_tables.build_published_table(comparison, paper):
        yield published
    yield paper_tables.build_counts_table(comparison, paper)
    yield paper_tables.build_low_margin_table(comparison, paper)
    # The paper looks at its most and its least attacked class.
    extreme_labels = list(
        dict.fromkeys([comparison.labels_by_attack_rate[0], comparison.labels_by_attack_rate[-1]])
    )
    labels = (
        paper.strip_labels
        if paper.strip_labels and {*paper.strip_labels} <= {*comparison.labels}
        else extreme_labels
    )
    yield confusion.build_threshold_table(
        confusions,
        labels[0],
        *format_table_heading(paper.confusion_table, _format_class_title(comparison, labels[0])),
    )
    strip_search = next(
        (search for search in comparison.find_searches("ea", "f2") if search.audits), comparison.best_search
    )
    for label, number in zip(labels, paper.strip_tables, strict=False):
        yield galleries.build_strip(comparison, paper, strip_search, label, number)
    if pair := paper_tables.find_ea_and_mils(comparison):
        yield paper_tables.build_ea_mils_table(comparison, paper, *pair)
    else:
        yield (
            f"Table {paper.ea_mils_table} needs a result of search=ea and one of search=mils, with the same "
            "fitness and number of queries."
        )


def _build_paper_figures(comparison: RunComparison, paper: Paper) -> Iterator[Element]:
    pair = paper_tables.find_ea_and_mils(comparison)
    yield figures.build_fitness_figure(comparison)
    yield figures.build_boxplot(comparison, paper, list(pair or comparison.searches))
    fitness = (pair[0] if pair else comparison.best_search).fitness
    if len(comparable := [search for search in comparison.searches if search.fitness == fitness]) > 1:
        yield figures.build_fitness_comparison(comparison, comparable)


def _build_class_tables(
    comparison: RunComparison, confusions: list[confusion.Confusion]
) -> Iterator[Element]:
    yield counts.build_classes_table(comparison)
    for label in comparison.displayed_labels:
        yield confusion.build_threshold_table(
            confusions, label, f"confusion-{label}", _format_class_title(comparison, label)
        )


def _format_class_title(comparison: RunComparison, label: int) -> str:
    return f"Attacks on class {comparison.class_names[label]} by predicted class and probability"
