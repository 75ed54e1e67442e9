"""The first screen of a natural report: how robust the model is, what breaks it, and which classes suffer."""

from collections import Counter

from advattack.natural.report import tables
from advattack.natural.report.run_data import RunData
from advattack.natural.summary import NO_CAUSES, is_shrunk
from advattack.perturbations.registry import drop_positions
from advattack.reporting.document import KeyFigure, KeyFigures, OverviewRow, Ranking
from advattack.reporting.explorer import ANCHOR, CAUSE, CLASS, VERDICT, format_filter_link, format_verdict
from advattack.reporting.overview import MAX_BARS, build_count_bar, build_fraction_figure


def build_overview(run: RunData) -> list[OverviewRow]:
    """Return the key figures, then the rankings, whose bars link to the failures that they count."""
    overview: list[OverviewRow] = [[_build_key_figures(run)]]
    if len(run.failures):
        overview.append([_rank_causes(run), _rank_classes(run)])
    return overview


def _build_key_figures(run: RunData) -> KeyFigures:
    summary, image_count = run.summary, run.summary.image_count
    is_audited = summary.confirmed_accuracy is not None
    accuracy = summary.attacked_accuracy if summary.confirmed_accuracy is None else summary.confirmed_accuracy
    figures = [
        build_fraction_figure(
            "Robust accuracy" if summary.is_labeled else "Stable predictions", accuracy, image_count
        )
    ]
    if summary.is_labeled:
        figures.insert(0, build_fraction_figure("Clean accuracy", summary.clean_accuracy, image_count))
    failure_count = summary.confirmed if is_audited else summary.misclassified
    label = "Confirmed failures" if is_audited else "Failures"
    figures.append(KeyFigure(label, f"{failure_count:,}", f"of {summary.searched:,} searched"))
    if summary.metrics and summary.metrics.clean:
        name, value = next(iter(summary.metrics.clean.items()))
        perturbed = (summary.metrics.random or {}).get(name)
        detail = "" if perturbed is None else f"{perturbed:.3f} under random draws"
        figures.append(KeyFigure(f"Clean {name}", f"{value:.3f}", detail))
    if control := summary.random_control:
        detail = f"fail, against {control.misclassified_by_search:,} under the search; before the audit"
        figures.append(
            KeyFigure("Random control", f"{control.misclassified:,} of {control.image_count:,}", detail)
        )
    return KeyFigures(figures)


def _rank_causes(run: RunData) -> Ranking:
    title = "What breaks it: failures that involve"
    if not is_shrunk(run.store):
        return Ranking("What breaks it", [], NO_CAUSES)
    counts = Counter(name for magnitudes in run.failures["changes"] for name in drop_positions(magnitudes))
    bars = [
        build_count_bar(name, count, len(run.failures), _format_link(run, CAUSE, name))
        for name, count in counts.most_common(MAX_BARS)
    ]
    return Ranking(title, bars)


def _rank_classes(run: RunData) -> Ranking:
    classes = tables.summarize_classes(run).dropna(subset="Failure rate").head(MAX_BARS)
    bars = [
        build_count_bar(name, failure_count, searched_count, _format_link(run, CLASS, name))
        for name, failure_count, searched_count in classes[["Class", "Fail", "Correct when clean"]].to_numpy()
    ]
    return Ranking(f"Weakest classes: {run.manifest.noun} that fail", bars)


def _format_link(run: RunData, facet: str, value: str) -> str:
    has_rejections = run.summary.confirmed not in (None, run.summary.misclassified)
    return format_filter_link(
        ANCHOR, {facet: value} | ({VERDICT: format_verdict(True)} if has_rejections else {})
    )
