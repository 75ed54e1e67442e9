"""Draws a natural run's first pairs of before and after as one picture, as in docs/natural.md."""

import argparse
import io
import json
import textwrap
from pathlib import Path

import matplotlib.figure
import numpy as np
from PIL import Image

import advattack
from advattack.perturbations.registry import format_perturbations

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path)
parser.add_argument("--to", type=Path, required=True)
parser.add_argument("--pairs", type=int, default=3)
arguments = parser.parse_args()

result = advattack.load(arguments.directory)
names = result.manifest["class_names"]
rows = result.read("examples").merge(result.read("photos")).merge(result.read("audit")).query("confirmed")
rows = rows.head(arguments.pairs).sort_values("source")
figure = matplotlib.figure.Figure((4.5 * len(rows), 3.15), dpi=100, layout="constrained")
for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows.itertuples(), strict=True):
    before, after = (
        np.array(Image.open(io.BytesIO(file)).convert("RGB")) for file in (row.before, row.after)
    )
    axes.imshow(np.hstack([before, np.full_like(before[:, :4], 255), after]))
    axes.set_title(f"{names[row.label]} \N{RIGHTWARDS ARROW} {names[row.predicted]}", fontweight="bold")
    axes.text(
        0.5,
        -0.03,
        textwrap.fill(format_perturbations(json.loads(row.changes)), 52),
        transform=axes.transAxes,
        ha="center",
        va="top",
        size=11,
    )
    axes.set_axis_off()
figure.savefig(arguments.to, pil_kwargs={"quality": 92})
