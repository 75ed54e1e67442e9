"""Writes the moved ground truth beside the exported failures of an `InstanceTask`."""

from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import pandas as pd

from advattack.natural.instances.context import InstanceContext
from advattack.tasks.instances import ExportedImage


class ExportedImages(Sequence[ExportedImage[object]]):
    """Transforms each target on demand, since masks would not all fit in memory.

    Args:
        context: The run's problem.
        rows: The failures' outcomes, with each one's `file`.
    """

    def __init__(self, context: InstanceContext, rows: pd.DataFrame) -> None:
        self.context, self.rows = context, rows
        self._read_target = lru_cache(1)(context.read_target)  # an image's failures are consecutive

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, position: int) -> ExportedImage[object]:  # type: ignore[override]
        row = self.rows.iloc[position]
        shape, index = self.context.read_stored_image(row).pixels.shape, self.context.find_stored_index(row)
        target = self.context.transform_stored_target(row, self._read_target(index))
        return ExportedImage(row["file"], index, int(row["instance"]), target, shape)


def write_annotations(context: InstanceContext, rows: pd.DataFrame, directory: Path) -> None:
    context.problem.write_annotations(directory, ExportedImages(context, rows))
