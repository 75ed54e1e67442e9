"""The ratings of a run's blind sample, as part of a report on images."""

import pandas as pd

from advattack.reporting.document import Element, Table, format_percent
from advattack.reporting.statistics import compute_wilson_interval
from advattack.storage import ResultStore
from advattack.validation import ratings

_HEADLINE_GROUPS = {ratings.CONFIRMED: "confirmed attacks", ratings.UNAUDITED: "attacks"}


def format_ratings(store: ResultStore) -> str:
    """Return the sentences for a headline, or "" if nobody has rated an attack or failed the decoys."""
    summary, sentences = ratings.count_ratings(store), []
    if group := next(filter(summary.groups.__contains__, _HEADLINE_GROUPS), None):
        count = summary.groups[group]
        interval = compute_wilson_interval(count.accepted, count.image_count)
        sentences.append(
            f"In a blind sample of {count.image_count:,}, raters accepted {interval.mean:.0%} of the "
            f"{_HEADLINE_GROUPS[group]} (95% interval: {interval.low:.0%} to {interval.high:.0%})."
        )
    if summary.excluded_rater_count:
        sentences.append(_format_exclusion(summary.excluded_rater_count))
    return " ".join(sentences)


def build_ratings_elements(stores: dict[str, ResultStore], prefix: str = "") -> list[Element]:
    """Return a table of the ratings of `stores`, which are keyed by display name, or how to get some."""
    rows, excluded_count = [], 0
    for name, store in stores.items():
        summary = ratings.count_ratings(store)
        excluded_count += summary.excluded_rater_count
        for group, count in summary.groups.items():
            interval = compute_wilson_interval(count.accepted, count.image_count)
            rows.append((name, group, count.image_count, count.rater_count, *vars(interval).values()))
    elements: list[Element] = []
    if rows:
        frame = pd.DataFrame(rows, columns=["Run", "Images", "Rated", "Raters", "Accepted", "Low", "High"])
        if len(stores) == 1:
            frame = frame.drop(columns="Run")
        note = (
            'Raters saw these shuffled and unmarked, and were asked whether each shows its class. "Unsure" counts '
            "as no, and an image counts as the fraction of its raters who said yes. The intervals are Wilson's, "
            "at 95%."
        )
        formats = dict.fromkeys(("Accepted", "Low", "High"), format_percent)
        elements.append(Table(f"{prefix}ratings", "The fraction that raters accept", frame, note, formats))
    if excluded_count:
        elements.append(_format_exclusion(excluded_count))
    if not elements and any((store.path / ratings.PAGE).exists() for store in stores.values()):
        elements.append(
            f"No person has rated these images. Open {ratings.PAGE} in the output directory, rate its blind "
            "sample, and add the answers with `advattack audit DIR ratings=FILE`."
        )
    return elements


def _format_exclusion(rater_count: int) -> str:
    subject = "1 rater is" if rater_count == 1 else f"{rater_count:,} raters are"
    return f"{subject} left out for accepting half or more of the decoys (real images under a wrong name)."
