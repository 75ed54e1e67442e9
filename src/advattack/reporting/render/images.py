"""Figures and galleries, as PNG and PDF."""

import io
import math
import warnings

import matplotlib
import matplotlib.figure
import numpy as np
from matplotlib import rcsetup, ticker
from PIL import Image

from advattack.imaging import to_image
from advattack.reporting.document import Figure, Gallery

# Okabe and Ito's colorblind-safe palette, then three darker colors.
PALETTE = [
    "#0072B2",
    "#D55E00",
    "#009E73",
    "#CC79A7",
    "#E69F00",
    "#56B4E9",
    "#555555",
    "#882255",
    "#999933",
    "#332288",
]
_STYLE = {
    "axes.prop_cycle": rcsetup.cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.formatter.use_mathtext": False,
    "font.size": 9,
    "legend.frameon": False,
    "pdf.fonttype": 42,
    "text.parse_math": False,
    "text.usetex": False,
}
_NO_DATE: dict[str, dict[str, None]] = {"png": {}, "pdf": {"CreationDate": None}}
_MAX_SIDE = 256


def render_figure(figure: Figure, *formats: str) -> list[bytes]:
    """Return the content of a file in each of `formats`, which are "png" or "pdf"."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        canvas = matplotlib.figure.Figure(figsize=figure.size, layout="constrained")
        figure.draw(canvas)
        _use_plain_log_ticks(canvas)
        files = []
        for suffix in formats:
            canvas.savefig(file := io.BytesIO(), format=suffix, dpi=150, metadata=_NO_DATE[suffix])
            canvas.set_layout_engine("none")  # the first format's layout serves the others
            files.append(file.getvalue())
        return files


def encode_png(pixels: np.ndarray) -> bytes:
    """Return a PNG thumbnail of uint8 (C, H, W) `pixels`."""
    _to_thumbnail(pixels).save(file := io.BytesIO(), format="png")
    return file.getvalue()


def render_gallery(gallery: Gallery) -> bytes:
    """Return a PNG file of the images in a grid, each above its caption."""
    column_count = min(gallery.columns, len(gallery.images))
    row_count = math.ceil(len(gallery.images) / column_count)
    row_height = 1.05 + 0.15 * max(len(item.metadata) for item in gallery.images)

    def draw_grid(canvas: matplotlib.figure.Figure) -> None:
        canvas.set_layout_engine("none")
        axes = canvas.add_axes((0, 0, 1, 1))
        for number, item in enumerate(gallery.images):
            x, y = number % column_count + 0.5, number // column_count * row_height + 0.5
            image = _to_thumbnail(item.pixels).convert("RGB")
            dx, dy = (0.46 * side / max(image.size) for side in image.size)
            axes.imshow(image, extent=(x - dx, x + dx, y + dy, y - dy), interpolation="nearest")
            lines = [shorten_label(f"{key} {value}", 20) for key, value in item.metadata.items()]
            axes.text(x, y + 0.5, "\n".join(lines), ha="center", va="top", fontsize=6.3)
        axes.set(xlim=(0, column_count), ylim=(row_count * row_height, 0))
        axes.set_axis_off()

    return render_figure(
        Figure(None, gallery.title, draw_grid, size=(column_count, row_count * row_height)), "png"
    )[0]


def shorten_label(text: str, width: int) -> str:
    """Return `text` on one line of at most `width` characters. Its end stays, as names often differ there."""
    text = " ".join(text.split())
    tail = width // 4
    return text if len(text) <= width else f"{text[: width - tail - 1]}\N{HORIZONTAL ELLIPSIS}{text[-tail:]}"


def _to_thumbnail(pixels: np.ndarray) -> Image.Image:
    image = to_image(pixels)
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    return image


def _use_plain_log_ticks(canvas: matplotlib.figure.Figure) -> None:
    """Matplotlib writes the ticks of a log axis in TeX, which is off so that users' text stays text."""
    for axis in (axis for axes in canvas.axes for axis in (axes.xaxis, axes.yaxis)):
        if isinstance(axis.get_major_formatter(), ticker.LogFormatterMathtext):
            axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
        if isinstance(axis.get_minor_formatter(), ticker.LogFormatterMathtext):
            axis.set_minor_formatter(ticker.NullFormatter())
