"""The elements of a report. Markdown, CSV, LaTeX, PNG, PDF and report.html are all rendered from these.

Every string is plain text, never markup: the renderers escape it. An element's `name` is the stem of its files,
and unique within a report. With `name=None` it appears in report.html only.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from advattack.reporting.explorer import Explorer

if TYPE_CHECKING:
    import matplotlib.figure

MISSING = "\N{EN DASH}"
# In paragraphs, notes and warnings, a command between backticks is set as code. Other backticks stay text.
COMMAND_SPAN = re.compile(r"`((?:advattack|hf|pip|make) [^`]+)`")
Format = str | Callable[[float], str]


@dataclass(frozen=True)
class Table:
    """Rendered as tables/NAME.md, .csv and .tex. The index is ignored, and None and NaN appear as a dash.

    Keep numbers as numbers: the CSV holds them unrounded. `formats` maps a column to a format spec (".1%")
    or a function. By default, integers get thousands separators and floats four significant digits.
    """

    name: str | None
    title: str
    frame: pd.DataFrame
    note: str = ""
    formats: Mapping[str, Format] = field(default_factory=dict)

    @property
    def header(self) -> list[str]:
        return [str(column) for column in self.frame.columns]

    @property
    def rows(self) -> list[list[str]]:
        specs = [self.formats.get(column) for column in self.header]
        rows = self.frame.itertuples(index=False, name=None)
        return [[format_cell(cell, spec) for cell, spec in zip(row, specs, strict=True)] for row in rows]

    @property
    def numeric(self) -> list[bool]:
        """For each column, whether it is right-aligned: it holds a number, or is empty."""
        columns = (column.dropna() for _, column in self.frame.items())
        return [column.empty or any(isinstance(cell, Real) for cell in column) for column in columns]


@dataclass(frozen=True)
class Figure:
    """Rendered as figures/NAME.png and .pdf. `draw` fills an empty matplotlib Figure of `size` inches.

    The layout is constrained, colors cycle through a colorblind-safe palette ("C0", "C1", ...), and
    text is never parsed as TeX. Do not use pyplot.
    """

    name: str | None
    title: str
    draw: Callable[[matplotlib.figure.Figure], None]
    note: str = ""
    size: tuple[float, float] = (7.5, 3.6)


@dataclass(frozen=True)
class GalleryImage:
    """`pixels` is uint8 (C, H, W) with 1 or 3 channels. `metadata` is its caption, such as {"true": "3"}."""

    pixels: np.ndarray
    metadata: Mapping[str, str]


@dataclass(frozen=True)
class Gallery:
    """Rendered as tables/NAME.png, a grid `columns` images wide, with .md, .csv and .tex beside it."""

    name: str | None
    title: str
    images: Sequence[GalleryImage]
    note: str = ""
    columns: int = 10

    @property
    def frame(self) -> pd.DataFrame:
        rows = [{"image": number, **image.metadata} for number, image in enumerate(self.images, 1)]
        return pd.DataFrame(rows, columns=None if rows else ["image"])


@dataclass(frozen=True)
class KeyFigure:
    """A formatted `value` under its `label`. `detail` gives its interval, its denominator or its control."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class KeyFigures:
    """A few figures in large type, side by side."""

    figures: Sequence[KeyFigure]
    title: str = ""
    note: str = ""
    name: None = None


@dataclass(frozen=True)
class Bar:
    """`fraction`, in 0..1, is its length and `value` its text. `link` is a URL fragment of the page."""

    label: str
    fraction: float
    value: str
    link: str = ""


@dataclass(frozen=True)
class Ranking:
    """A short list of bars, such as the weakest classes or groups."""

    title: str
    bars: Sequence[Bar]
    note: str = ""
    name: None = None


@dataclass(frozen=True)
class Code:
    """Preformatted text, such as a command."""

    text: str


Element = str | Code | Table | Figure | Gallery | Explorer  # a str is a paragraph
OverviewRow = Sequence[KeyFigures | Ranking]


@dataclass(frozen=True)
class Section:
    """A `folded` section starts collapsed on the page, which suits long reference material."""

    title: str
    elements: Sequence[Element]
    folded: bool = False


@dataclass(frozen=True)
class Report:
    """A whole report.

    Attributes:
        headline: The result, in a sentence or two.
        warnings: What a reader must know before relying on it.
        data: Frames too long to display. Each is written to data/NAME.csv.
        overview: The first screen, below the headline. The elements of a row stand side by side.
    """

    title: str
    headline: str
    sections: Sequence[Section]
    warnings: Sequence[str] = ()
    data: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    overview: Sequence[OverviewRow] = ()

    def iter_named_elements(self) -> Iterator[Table | Figure | Gallery]:
        """Yield the elements that have files of their own."""
        for section in self.sections:
            for element in section.elements:
                if isinstance(element, Table | Figure | Gallery) and element.name:
                    yield element


def format_cell(value: object, spec: Format | None = None) -> str:
    """Return a table cell as displayed text."""
    if isinstance(value, str):
        return value
    if pd.isna(value):
        return MISSING
    if spec is not None:
        return spec(cast(float, value)) if callable(spec) else format(value, spec)
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Integral):
        return f"{int(value):,}"
    if isinstance(value, Real):
        return f"{float(value):,.0f}" if abs(float(value)) >= 1000 else f"{float(value):.4g}"
    return str(value)


def format_percent(fraction: float) -> str:
    """Return a percentage that is 0% or 100% only if `fraction` is exactly 0 or 1."""
    if 0 < abs(fraction) < 0.01:
        return f"{fraction:.{-1 - math.floor(math.log10(abs(fraction)))}%}"  # two significant digits
    return ">99.9%" if 0.9995 <= fraction < 1 else f"{fraction:.1%}"


def format_p_value(p: float) -> str:
    """Return three decimals, or scientific notation below 0.001."""
    return "<1e-15" if p < 1e-15 else f"{p:.1e}" if p < 0.001 else f"{p:.3f}"
