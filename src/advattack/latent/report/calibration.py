"""Calibration of the audit: its verdicts on baseline images, and human ratings."""

import pandas as pd

from advattack.latent.report.run_comparison import RunComparison
from advattack.latent.report.search import ComparedSearch
from advattack.reporting.document import Element, Table, format_percent
from advattack.validation.ratings_report import build_ratings_elements

_GROUPS = {"real": "Real test images", "unsearched": "Unsearched samples"}
_VERDICTS = ("Confirmed", "Realistic", "Both")


def build_calibration_elements(comparison: RunComparison) -> list[Element]:
    """Return the baseline table, if the best search was validated, and the tables of human ratings."""
    best = comparison.best_search
    ratings = build_ratings_elements({search.name: search.store for search in comparison.searches})
    return [_build_baseline_table(best), *ratings] if best.is_validated and best.summary.baseline else ratings


def _build_baseline_table(search: ComparedSearch) -> Table:
    baseline = search.summary.baseline
    rows = []
    for group, heading in _GROUPS.items():
        if counts := baseline.get(group):
            verdicts = zip(_VERDICTS, (counts.confirmed, counts.realistic, counts.both), strict=True)
            rates = {column: count / counts.images for column, count in verdicts if count is not None}
            rows.append({"Images": heading, "Count": counts.images, **rates})
    note = "They were validated like attacks, regardless of the classifier's predictions."
    if "real" not in baseline:
        note += " No real test images were available."
    if probe := search.audit_method.probe:
        note += (
            f" In cross-validation on {probe.images:,} real images, the DINOv2 probe alone has an accuracy of "
            f"{probe.accuracy:.1%}, confirms {probe.confirmed_fraction:.0%} and rates "
            f"{probe.realistic_fraction:.0%} realistic."
        )
    formats = dict.fromkeys(_VERDICTS, format_percent)
    return Table("ordinary", "The same verdicts on baseline images", pd.DataFrame(rows), note, formats)
