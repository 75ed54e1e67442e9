"""The misclassified images of any image run, and their export as files."""

import functools
import html
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Self

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
from tqdm import tqdm

from advattack.cores import resolve_workers
from advattack.errors import AdvattackError, wrap_errors
from advattack.imaging import to_image, to_thumbnail_uri
from advattack.spreadsheet import write_csv
from advattack.storage.store import ResultStore

ImageReader = Callable[[int], np.ndarray]  # maps a row of the index to uint8 (C, H, W)
_IMAGES_IN_FLIGHT = 64
_GALLERY_IMAGES, _GALLERY_SIDE = 24, 112


class Failures:
    """Misclassified images, which are read on demand. Sequential reads are fastest.

    Attributes:
        index: A row for each image: `file` (its name in an export), `label`, `predicted`, and the family's
            columns on its origin and verdicts.
        read: Maps a row number to uint8 (C, H, W) pixels.
        write_annotations: Adds the ground truth of all the images to an export's directory, if a task has any.
    """

    def __init__(
        self, index: pd.DataFrame, read: ImageReader, write_annotations: Callable[[Path], None] | None = None
    ) -> None:
        self.index, self.read, self.write_annotations = index.reset_index(drop=True), read, write_annotations

    def __repr__(self) -> str:
        return f"<Failures: {len(self):,} images>"

    def __len__(self) -> int:
        return len(self.index)

    def _repr_html_(self) -> str:
        """Return a gallery for notebooks, sampled round-robin from the classes."""
        rank_in_class = self.index.groupby("label").cumcount().to_numpy()
        order = np.argsort(rank_in_class, kind="stable")
        rows = np.sort(order[:_GALLERY_IMAGES])
        suffix = f", of which {len(rows)} are shown" if len(rows) < len(self) else ""
        figures = "".join(_render_figure(self.read(row), self.index.iloc[row]) for row in rows.tolist())
        return (
            f"<p>{len(self):,} failures{suffix}: true class → predicted class.</p>"
            f'<div style="display:flex;flex-wrap:wrap;gap:8px">{figures}</div>'
        )

    def read_file(self, file: str) -> np.ndarray:
        """Return the image whose `file` in `index` is `file`."""
        if not len(rows := np.flatnonzero(self.index["file"] == file)):
            raise AdvattackError(
                f"This run has no failure {file!r}. Name it by its `file` in an export's index.csv."
            )
        return self.read(int(rows[0]))

    def select(self, rows: npt.ArrayLike) -> Self:
        """Return the failures that `rows` selects: a boolean mask over `index`, or row numbers."""
        selector = np.asarray(rows)
        selected = np.arange(len(self))[selector if selector.size else []]
        return type(self)(self.index.iloc[selected], functools.partial(_read_selected, self.read, selected))

    def save(self, target: Path, workers: int | str = "auto") -> int:
        """Write each image to `target` as a PNG file, then index.csv, and return the image count."""
        paths = [target / file for file in self.index["file"]]
        with (
            ThreadPoolExecutor(resolve_workers(workers)) as pool,
            tqdm(desc="export", total=len(self), unit=" images", delay=2) as bar,
        ):
            for rows in batched(range(len(self)), _IMAGES_IN_FLIGHT):
                # Only the encoding runs in threads, so `read` need not be thread-safe.
                for job in [pool.submit(_save_png, self.read(row), paths[row]) for row in rows]:
                    job.result()
                bar.update(len(rows))
        if self.write_annotations:
            self.write_annotations(target)
        write_csv(self.index, target / "index.csv")
        return len(self)


class StoredPixels:
    """An `ImageReader` of the `pixels` column of a table's shards. It caches one row group.

    Image i is row `rows[i]` of `shards[i]`. `shapes` is one (C, H, W) for all images, or one for each.
    """

    def __init__(
        self, store: ResultStore, shards: Sequence[Path], rows: Sequence[int], shapes: npt.ArrayLike
    ) -> None:
        self.store, self.shards, self.rows = store, list(shards), list(rows)
        self.shapes = np.broadcast_to(shapes, (len(self.rows), 3))
        self._cached_group: tuple[Path, range, pa.ChunkedArray] | None = None

    def __call__(self, image_index: int) -> np.ndarray:
        shard, row = self.shards[image_index], int(self.rows[image_index])
        cached = self._cached_group
        if cached is None or cached[0] != shard or row not in cached[1]:
            starts = np.cumsum([0, *self.store.read_row_group_sizes(shard)])
            group = int(starts.searchsorted(row, "right")) - 1
            pixels = self.store.read_shard(shard, ["pixels"], group)["pixels"]
            cached = self._cached_group = shard, range(*starts[group : group + 2]), pixels
        _, group_rows, pixels = cached
        content = pixels[row - group_rows.start].as_py()
        return np.frombuffer(content, np.uint8).reshape(self.shapes[image_index])


def _render_figure(pixels: np.ndarray, row: pd.Series) -> str:
    caption = html.escape(
        " → ".join(str(row.get(f"{name}_name", row[name])) for name in ("label", "predicted"))
    )
    rendering = "pixelated" if pixels.shape[2] < _GALLERY_SIDE else "auto"
    return (
        f'<figure style="margin:0;width:{_GALLERY_SIDE}px;font-size:small;text-align:center">'
        f'<img style="width:100%;image-rendering:{rendering}" '
        f'alt="{caption}" src="{to_thumbnail_uri(pixels, 2 * _GALLERY_SIDE)}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def _read_selected(read: ImageReader, selected: np.ndarray, row: int) -> np.ndarray:
    return read(int(selected[row]))


def _save_png(pixels: np.ndarray, path: Path) -> None:
    with wrap_errors(f"Cannot write {path.name}", "Free some space, or export to another directory."):
        path.parent.mkdir(parents=True, exist_ok=True)
        to_image(pixels).save(path, "png", compress_level=1)
