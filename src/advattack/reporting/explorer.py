"""The explorer element of a report: failures that a reader can filter, sort and enlarge.

It knows no family or task. A `Case` names its own facets and measures, and the page offers a control for each.
"""

import shlex
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pyarrow as pa

from advattack.imaging import encode_thumbnail

ANCHOR = "failures"  # of a run's explorer
MAX_CASES = 5_000
MAX_IMAGE_BYTES = 8_000_000  # of all encoded images on a page, before Base64
MAX_IMAGE_SIDE = 384
JPEG_QUALITY = 82
TOP_SCORE_COUNT = 5
# The columns that identify a stored pair of images. A result may lack the last two.
PAIR_KEY = ["seed", "image", "instance", "group"]
CLASS, PREDICTED, CAUSE, GROUP, VERDICT = "Class", "Predicted", "Cause", "Group", "Verdict"
CONFIDENCE, STRENGTH = "Confidence", "Strength"
_BATCH_GROWTH = 8
_IMAGE_CREDITS = {"olivetti": " Faces: AT&T Laboratories Cambridge."}


@dataclass(frozen=True)
class Box:
    """`corners` is (x0, y0, x1, y1) as fractions of the image's width and height."""

    corners: tuple[float, float, float, float]
    label: str
    is_expected: bool = False


@dataclass(frozen=True)
class View:
    """`image` is the content of a PNG or JPEG file."""

    caption: str
    image: bytes
    boxes: Sequence[Box] = ()


@dataclass(frozen=True)
class Scores:
    """A model's top classes as (name, probability). The probability is None if the model gives only labels."""

    title: str
    entries: Sequence[tuple[str, float | None]]

    @classmethod
    def from_probabilities(cls, title: str, probabilities: np.ndarray, class_names: Sequence[str]) -> Self:
        """Return the top classes of (classes,) `probabilities`. A class without a name is called by its index."""
        top_indices = np.argsort(-probabilities, kind="stable")[:TOP_SCORE_COUNT].tolist()
        names = [class_names[index] if index < len(class_names) else str(index) for index in top_indices]
        return cls(title, [*zip(names, probabilities[top_indices].tolist(), strict=True)])


@dataclass(frozen=True)
class Case:
    """One failure.

    Attributes:
        id: Unique within the explorer, and stable, because it appears in URL fragments.
        title: The outcome in a few words.
        facets: Values to filter by, under each filter's title. A case may have several values, or none.
        measures: Numbers to sort by, under each one's title.
        views: The failing image, preceded by its original if it has one. Empty if no image is available.
        scores: The outputs to show side by side: before and after, or of two models.
        description: What was done to the image.
        source: The file or query that the image comes from.
        command: A shell command that saves the failing image.
    """

    id: str
    title: str
    facets: Mapping[str, Sequence[str]]
    measures: Mapping[str, float] = field(default_factory=dict)
    views: Sequence[View] = ()
    scores: Sequence[Scores] = ()
    description: str = ""
    source: str = ""
    command: str | None = None


@dataclass(frozen=True)
class Explorer:
    """Appears in report.html only.

    Attributes:
        anchor: The element's id on the page, of letters, digits, `_` and `-`.
        cases: In order of priority, as from `interleave_groups`. A page that is full drops the last ones' images.
        total_count: The number of failures, of which `cases` may be a part.
    """

    anchor: str
    title: str
    cases: Sequence[Case]
    total_count: int
    note: str = ""
    name: None = None


def format_parameter_name(title: str) -> str:
    """Return the name of a facet or measure in a URL fragment."""
    return title.lower().replace(" ", "_")


def format_filter_link(anchor: str, facets: Mapping[str, str]) -> str:
    """Return the URL fragment of the explorer `anchor`, filtered by {facet title: value}."""
    return f"#{anchor}?{urlencode({format_parameter_name(title): value for title, value in facets.items()})}"


def format_mistake(label: str, predicted: str, is_rejected: bool = False) -> str:
    """Return the title of a misclassification, from two class names and whether the audit rejected it."""
    return f"{label} \N{RIGHTWARDS ARROW} {predicted}{' (rejected)' if is_rejected else ''}"


def format_verdict(is_confirmed: bool | None) -> str:
    """Return the value of the verdict facet. A missing `is_confirmed` means that no audit saw the failure."""
    if pd.isna(is_confirmed):
        return "not audited"
    return "confirmed" if is_confirmed else "rejected"


def format_reproduce_command(
    run_path: Path, image: str, arguments: Sequence[str] = (), destination_prefix: str = ""
) -> str:
    """Return the POSIX shell command that saves a run's failure as failure.png.

    Args:
        run_path: The absolute output directory.
        image: The failure's `file`, or for a natural run its `source`.
        arguments: NAME=MAGNITUDE for each perturbation of a natural run.
        destination_prefix: Shell syntax for the destination's directory. It alone is not quoted.
    """
    command = f"advattack reproduce {shlex.quote(str(run_path))} --to {destination_prefix}failure.png"
    return " ".join([command, f"--image={shlex.quote(image)}", *map(shlex.quote, arguments)])


def get_image_credit(dataset_kind: str) -> str:
    """Return the sentence, after a space, that a dataset's license requires beside its images, or ""."""
    return _IMAGE_CREDITS.get(dataset_kind, "")


def encode_view(pixels: np.ndarray) -> bytes:
    """Return uint8 (channels, height, width) `pixels` as the `image` of a `View`."""
    return encode_thumbnail(pixels, MAX_IMAGE_SIDE, JPEG_QUALITY)


def encode_within_budget(
    rows: np.ndarray, read_views: Callable[[int], Sequence[np.ndarray]]
) -> dict[int, list[bytes]]:
    """Encode the views of the first cases, until they fill `MAX_IMAGE_BYTES`.

    Args:
        rows: The cases' row numbers, in order of priority.
        read_views: Returns a row's uint8 (channels, height, width) images. It is called in a few ascending passes,
            so that a reader of shards opens each of them only a few times.

    Returns:
        The encoded views by row, in order of priority.
    """
    pending, encoded = rows[:MAX_CASES].tolist(), dict[int, list[bytes]]()
    batch_size, byte_count = _BATCH_GROWTH, 0
    while pending and batch_size > 0:
        batch, pending = pending[:batch_size], pending[batch_size:]
        views = {row: [*map(encode_view, read_views(row))] for row in sorted(batch)}
        encoded |= {row: views[row] for row in batch}
        byte_count += sum(len(view) for row_views in views.values() for view in row_views)
        estimated_room = (MAX_IMAGE_BYTES - byte_count) * len(encoded) // byte_count
        batch_size = min(estimated_room, _BATCH_GROWTH * len(encoded))
    return encoded


def encode_pairs(
    keys: pd.DataFrame, rows: np.ndarray, read_views: Callable[[int], Sequence[np.ndarray]]
) -> pa.Table:
    """Return `encode_within_budget` of (before, after) views as a table, with the `PAIR_KEY` of `keys`."""
    pairs = encode_within_budget(rows, read_views)
    table = pa.Table.from_pandas(keys.filter(PAIR_KEY).iloc[[*pairs]], preserve_index=False)
    for side, name in enumerate(("before", "after")):
        table = table.append_column(name, pa.array([pair[side] for pair in pairs.values()], pa.binary()))
    return table


def interleave_groups(*groupings: Sequence[Hashable] | pd.Series) -> np.ndarray:
    """Return a seeded permutation of N cases, every prefix of which is spread over the groups.

    Args:
        groupings: Each gives the group of every case, such as its class or its cause. Within a group, the order
            is random.
    """
    frame = pd.DataFrame({index: list(grouping) for index, grouping in enumerate(groupings)})
    frame = frame.iloc[np.random.RandomState(0).permutation(len(frame))]
    # A case's rank in each grouping counts the cases of its group that come before it.
    ranks = pd.DataFrame({column: frame.groupby(column, dropna=False).cumcount() for column in frame})
    return frame.index.to_numpy()[np.lexsort((ranks.max(axis=1), ranks.min(axis=1)))]
