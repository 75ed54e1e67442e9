"""The first screen of a pixel report: how robust the model is, and which classes suffer."""

from advattack.pixel.report.run_data import NOISE, RunData
from advattack.reporting.document import KeyFigures, OverviewRow, Ranking
from advattack.reporting.explorer import ANCHOR, CLASS, PREDICTED, format_filter_link, format_mistake
from advattack.reporting.overview import MAX_BARS, build_count_bar, build_fraction_figure
from advattack.reporting.statistics import compute_wilson_interval


def build_overview(run: RunData) -> list[OverviewRow]:
    """Return the accuracies at the headline setting, then rankings whose bars link to the explorer."""
    images, rows = run.select_images(), run.select_rows()
    labels = {"clean": "Clean accuracy", "correct": "Robust accuracy", "noise": f"Control: {NOISE.lower()}"}
    figures = [
        build_fraction_figure(label, images[column].mean(), len(images)) for column, label in labels.items()
    ]
    overview: list[OverviewRow] = [[KeyFigures(figures)]]
    if rows["fooled"].any():
        overview.append([_rank_mistakes(run), _rank_classes(run)])
    return overview


def _rank_mistakes(run: RunData) -> Ranking:
    failures, bars = run.select_rows().query("fooled"), []
    for classes, count in failures.value_counts(["label", "predicted"]).head(MAX_BARS).items():
        label, predicted = map(run.get_class_name, classes)
        link = format_filter_link(ANCHOR, {CLASS: label, PREDICTED: predicted})
        bars.append(build_count_bar(format_mistake(label, predicted), count, len(failures), link))
    return Ranking("Most frequent errors: adversarial examples", bars)


def _rank_classes(run: RunData) -> Ranking:
    """Order by the lower end of the success rate's interval, so that a class of one image does not lead."""
    counts = run.select_rows().query("clean").groupby("label")["fooled"].agg(["sum", "size"])
    weakest = sorted(counts.itertuples(name=None), key=lambda row: -compute_wilson_interval(*row[1:]).low)
    bars = []
    for label, failure_count, attacked_count in weakest[:MAX_BARS]:
        name = run.get_class_name(label)
        bars.append(
            build_count_bar(name, failure_count, attacked_count, format_filter_link(ANCHOR, {CLASS: name}))
        )
    return Ranking("Weakest classes: successful attacks", bars)
