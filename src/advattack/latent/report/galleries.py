"""Galleries of adversarial examples, from the pixels that the audit stored."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from advattack.errors import wrap_errors
from advattack.latent.report.paper import Paper, format_table_heading
from advattack.latent.report.run_comparison import RunComparison
from advattack.latent.report.runs import ATTACK
from advattack.latent.report.search import ComparedSearch
from advattack.latent.shard_names import format_step_name
from advattack.reporting.document import Gallery, GalleryImage

GALLERY_SIZE = 40
STRIP_SIZE = 10


@dataclass(frozen=True)
class Attack:
    seed: int
    label: int
    row: np.void  # of runs.ATTACK

    @property
    def name(self) -> str:
        """Unique within a result."""
        return format_step_name((self.seed, self.label), int(self.row["step"]))


def build_gallery(comparison: RunComparison) -> Gallery | str:
    """Return the best search's distinct attacks, or its samples if unvalidated, or a message if there are none."""
    search = comparison.best_search
    flag = "distinct" if search.is_validated else "sample"
    chosen: list[Attack] = []
    for label in comparison.displayed_labels:
        seeds, rows = select_flagged(search, label, flag)
        chosen += select_evenly(seeds, label, rows, GALLERY_SIZE // len(comparison.displayed_labels))
    if search.is_validated:
        title, note = "Confirmed distinct attacks", "Evenly spaced among each class's attacks, not picked."
    else:
        title, note = "Misclassified images, not audited", "From the most confident errors of each run."
    images = list(read_gallery_images(comparison, search, chosen))
    note += f" p is the classifier's probability for its prediction.{comparison.truncation_note}"
    if images:
        return Gallery("gallery", f"{title}: {search.name}", images, note)
    if search.is_validated or not search.rates.any():
        return f"{search.name} has no distinct confirmed attack to show.{comparison.truncation_note}"
    return _describe_missing_images(search)


def build_strip(
    comparison: RunComparison, paper: Paper, search: ComparedSearch, label: int, number: int
) -> Gallery:
    """Return the most confident attacks on `label`, as the paper's Table `number`: 4, 5, 9 or 10."""
    seeds, rows = select_flagged(search, label, "sample")
    order = np.argsort(-rows["probability"], kind="stable")
    first_indices = np.sort(np.unique(rows["predicted"][order], return_index=True)[1])
    ranked = chain(order[first_indices], order) if paper.strips_cover_classes else iter(order)
    attacks = (Attack(int(seeds[i]), label, rows[i]) for i in ranked)
    images = list(islice(read_gallery_images(comparison, search, attacks), STRIP_SIZE))
    if images:
        each = (
            "The most confident error for each predicted class, then the"
            if paper.strips_cover_classes
            else "The"
        )
        note = f"{each} most confident errors under {search.name}, whether or not validators confirm them."
    elif search.rates[:, comparison.labels.index(label)].any():
        note = _describe_missing_images(search)
    else:
        note = f"No query of this class was misclassified under {search.name}."
    return Gallery(
        *format_table_heading(number, f"Sample attacks on class {comparison.class_names[label]}"),
        images,
        note,
    )


def select_evenly(seeds: np.ndarray, label: int, rows: np.ndarray, max_count: int) -> list[Attack]:
    """Return up to `max_count` evenly spaced attacks among `rows`."""
    count = min(len(rows), max_count)
    indices = ((np.arange(count) + 0.5) * len(rows) / max(1, count)).astype(int)
    return [Attack(int(seeds[i]), label, rows[i]) for i in indices]


def _describe_missing_images(search: ComparedSearch) -> str:
    return f"No images of {search.name} were kept. The audit command makes them from stored latents."


def select_flagged(search: ComparedSearch, label: int, flag: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the seeds and the rows of the attacks on `label` whose `flag` column is true."""
    by_seed = {
        seed: a.attacks.compress(a.attacks[flag])
        for (seed, other), a in search.audits.items()
        if other == label
    }
    rows = np.concatenate([np.empty(0, ATTACK), *by_seed.values()])
    return np.repeat(list(by_seed), [len(attacks) for attacks in by_seed.values()]) if by_seed else np.empty(
        0
    ), rows


def create_pixel_reader(search: ComparedSearch) -> Callable[[Attack], np.ndarray]:
    """Return a reader of attacks' stored uint8 (channels, height, width) images. It is fastest in stored order."""

    @lru_cache(maxsize=1)
    def read_shard_layout(shard_path: Path) -> tuple[np.ndarray, np.ndarray]:
        """Return the shard's steps, and the first row of each row group."""
        steps = search.store.read_shard(shard_path, ["step"])["step"].to_numpy()
        return steps, np.cumsum([0, *search.store.read_row_group_sizes(shard_path)])

    @lru_cache(maxsize=1)
    def read_pixels(shard_path: Path, group: int) -> pa.ChunkedArray:
        return search.store.read_shard(shard_path, ["pixels"], group)["pixels"]

    def read_attack(attack: Attack) -> np.ndarray:
        shard_path, row = search.audits[attack.seed, attack.label].shard_path, attack.row
        with wrap_errors(
            f"{shard_path} is damaged", "Delete that file and run `advattack audit` on the result."
        ):
            steps, starts = read_shard_layout(shard_path)
            row_index = int(steps.searchsorted(row["step"]))
            group = int(starts.searchsorted(row_index, "right")) - 1
            raw = read_pixels(shard_path, group)[int(row_index - starts[group])].as_py()
            return np.frombuffer(raw, np.uint8).reshape(search.manifest.image_shape)

    return read_attack


def read_gallery_images(
    comparison: RunComparison, search: ComparedSearch, attacks: Iterable[Attack]
) -> Iterator[GalleryImage]:
    """Yield the captioned image of each attack, skipping duplicates."""
    seen, read_pixels = set(), create_pixel_reader(search)
    for attack in attacks:
        pixels = read_pixels(attack)
        row, key = attack.row, (attack.label, pixels.tobytes())
        if key in seen:
            continue
        seen.add(key)
        metadata = {
            "true": comparison.class_names[attack.label],
            "predicted": comparison.class_names[row["predicted"]],
        }
        metadata["p"] = f"{row['probability']:.2f}"
        if search.is_validated:
            measured = search.has_realism and row["distinct"]
            realism = "realistic" if row["realistic"] else "unrealistic"
            metadata["audit"] = realism if measured else "confirmed" if row["confirmed"] else "rejected"
        yield GalleryImage(pixels, metadata)
