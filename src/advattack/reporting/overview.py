"""Builds the elements of a report's first screen, so that every family words them alike."""

from advattack.reporting.document import Bar, KeyFigure, format_percent
from advattack.reporting.statistics import compute_wilson_interval

MAX_BARS = 4  # two rankings of this length fit the first screen of a phone


def build_fraction_figure(label: str, fraction: float, sample_size: int) -> KeyFigure:
    """Return a fraction of `sample_size` independent cases, with Wilson's 95% interval."""
    interval = compute_wilson_interval(fraction * sample_size, sample_size)
    return KeyFigure(
        label, format_percent(fraction), f"95% interval: {interval.low:.0%} to {interval.high:.0%}"
    )


def build_count_bar(label: str, count: int, total: int, link: str = "") -> Bar:
    """Return a bar for `count` of `total`. `link` is its target, as from `explorer.format_filter_link`."""
    return Bar(label, count / total, f"{format_percent(count / total)} ({count:,} of {total:,})", link)
