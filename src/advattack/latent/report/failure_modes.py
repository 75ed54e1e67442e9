"""Failure modes: their sizes, example images, and the seeds that found them."""

from collections import Counter, defaultdict

import pandas as pd

from advattack.latent.report.galleries import read_gallery_images, select_evenly, select_flagged
from advattack.latent.report.run_comparison import RunComparison, format_count
from advattack.latent.report.search import ComparedSearch
from advattack.reporting.document import Element, Gallery, GalleryImage, Table

MAX_DISPLAYED_MODES = 10
EXAMPLES = 5
_COLUMNS = ["search", "kind", "label", "predicted", "distinct", "realistic", "confirmed", "seeds"]


def build_modes_frame(comparison: RunComparison) -> pd.DataFrame:
    """Return a row for each failure mode of each search, the largest first."""
    rows = [row for search in comparison.searches if search.has_stage("kinds") for row in _list_modes(search)]
    return pd.DataFrame(rows, columns=_COLUMNS).astype({"realistic": "Int64"})


def build_mode_elements(comparison: RunComparison, modes: pd.DataFrame) -> list[Element]:
    """Return a table and a gallery of the best search's largest failure modes."""
    search = comparison.best_search
    search_modes = modes[modes["search"] == search.name]
    if search_modes.empty:
        return []
    largest = search_modes.head(MAX_DISPLAYED_MODES)
    frame = (
        largest[["kind", "distinct", "realistic", "confirmed"]]
        .rename(columns=str.capitalize)
        .rename(columns={"Kind": "Failure mode"})
    )
    frame = frame.dropna(axis="columns")
    note = (
        "A failure mode is a cluster of similar attacks with the same true and predicted class. Distinct counts its "
        "distinct attacks, and Confirmed its confirmed queries with their repeats."
    )
    if "Realistic" in frame:
        note += " Realistic counts the realistic ones among the distinct."
    if (seed_count := len(comparison.seeds)) > 1:
        frame["Found by"] = [f"{len(seeds.split())} of {seed_count} seeds" for seeds in largest["seeds"]]
    if len(search_modes) > len(largest):
        note += f" The analyze command writes all {len(search_modes):,} to data/kinds.csv."
    prefix = "The largest of" if len(search_modes) > len(largest) else "The"
    title = f"{prefix} {format_count(len(search_modes), 'failure mode')} under {search.name}"
    images = []
    for mode in largest.itertuples():
        attack_seeds, rows = select_flagged(search, mode.label, "distinct")
        members = rows["kind"] == mode.kind
        examples = select_evenly(attack_seeds[members], mode.label, rows[members], EXAMPLES)
        prediction = f"{comparison.class_names[mode.predicted]} #{mode.kind.rpartition('#')[2]}"
        caption = {"": comparison.class_names[mode.label], "as": prediction}  # one line would be cut short
        images += [
            GalleryImage(image.pixels, caption) for image in read_gallery_images(comparison, search, examples)
        ]
    spacing = f"Up to {EXAMPLES} of each, evenly spaced among its distinct attacks."
    return [
        Table("kinds", title, frame, note),
        Gallery("kind-examples", "Examples of those failure modes", images, spacing),
    ]


def _list_modes(search: ComparedSearch) -> list[tuple[object, ...]]:
    counts: dict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    seeds: dict[tuple[int, str], list[int]] = defaultdict(list)
    predictions = {}
    for (seed, label), audit in search.audits.items():
        for mode, confirmed in (audit.mode_counts or {}).items():
            counts[label, mode]["confirmed"] += confirmed
            seeds[label, mode].append(seed)
        is_distinct = audit.attacks["distinct"]
        distinct = audit.attacks[is_distinct]
        for mode, predicted, realistic in distinct[["kind", "predicted", "realistic"]].tolist():
            counts[label, mode]["distinct"] += 1
            counts[label, mode]["realistic"] += realistic
            predictions[label, mode] = predicted
    return [
        (
            search.name,
            mode,
            label,
            predictions[label, mode],
            mode_counts["distinct"],
            mode_counts["realistic"] if search.has_realism else None,
            mode_counts["confirmed"],
            " ".join(map(str, seeds[label, mode])),
        )
        for (label, mode), mode_counts in sorted(counts.items(), key=lambda item: -item[1]["distinct"])
    ]
