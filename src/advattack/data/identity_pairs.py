"""Pairs of images for verification: read from a file, or drawn from a directory for each identity."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from advattack.data.annotated_images import fold_file_name
from advattack.data.csv_annotations import DELIMITERS, MAX_TITLE_ROWS, read_annotation_text
from advattack.data.file_scanning import format_names
from advattack.errors import AdvattackError

MAX_IMPOSTORS = 100
_IS_GENUINE = {
    **dict.fromkeys(("1", "1.0", "true", "yes", "same", "genuine", "match"), True),
    **dict.fromkeys(("0", "0.0", "-1", "false", "no", "different", "impostor", "mismatch"), False),
}
_LFW_ROW = re.compile(r"([^\s,]+)[\s,]+(\d+)[\s,]+(?:([^\s,]+)[\s,]+)?(\d+),?")  # NAME 1 4, or NAME 1 OTHER 2
_HEADER_FLAG = re.compile(r"\b(same|genuine|match)\b", re.IGNORECASE)  # both a flag and a column name
_REFERENCE_FIRST = re.compile(r"\breference\b.*\bprobe\b", re.IGNORECASE)  # in a header
_FORMAT = "Write each pair as FILE,FILE,1 for one identity or FILE,FILE,0 for two"


@dataclass(frozen=True)
class Pairs:
    """The P pairs of one probe, which is the image that is perturbed.

    Attributes:
        references: int64 (P,) dataset indices of the other images.
        is_genuine: Boolean (P,): both images show one identity.
    """

    references: np.ndarray
    is_genuine: np.ndarray


class Gallery:
    """Pairs each image with the reference of its own identity, and with those of other identities.

    An identity's reference is its first image, which is itself paired with the second. The impostors are a seeded
    sample of up to `MAX_IMPOSTORS` identities, so that the references to embed do not outgrow the probes.

    Args:
        identities: (N,) identity of each image. If it is None, each image is its own identity and reference.
        image_count: N.
    """

    def __init__(self, identities: np.ndarray | None, image_count: int) -> None:
        self.is_labeled = identities is not None
        identities = np.arange(image_count) if identities is None else identities
        _, self.references, self.identities = np.unique(identities, return_index=True, return_inverse=True)
        others = np.setdiff1d(np.arange(image_count), self.references)[::-1]
        self.second_images = dict(zip(self.identities[others].tolist(), others.tolist(), strict=True))
        self.impostors = np.random.default_rng(0).permutation(self.references)[:MAX_IMPOSTORS]

    def get_pairs(self, probe: int) -> Pairs:
        """Return the genuine pair if the identity has one, and then the impostor pairs in a seeded order."""
        identity = int(self.identities[probe])
        own = int(self.references[identity])
        impostors = np.random.default_rng(probe).permutation(self.impostors[self.impostors != own])
        genuine = self.second_images.get(identity) if probe == own and self.is_labeled else own
        references = impostors if genuine is None else np.append(genuine, impostors)
        return Pairs(references, np.arange(len(references)) < len(references) - len(impostors))


def read_pairs(path: Path, sources: Sequence[str]) -> dict[int, Pairs]:
    """Return each probe's pairs, from LFW's pairs.txt or from rows of two files and a flag.

    The first file is the probe, unless a header has `reference` before `probe`.

    Args:
        path: The file. Lines above the first pair, such as a header, are skipped.
        sources: The dataset's images, relative to `dataset.path`.

    Raises:
        AdvattackError: A row is malformed or ambiguous, or names an image that is not in `sources`.
    """
    index = _SourceIndex(sources, path)
    rows: list[tuple[int, int, bool]] = []
    is_reference_first = False
    for line_number, line in enumerate(io.StringIO(read_annotation_text(path)), 1):
        is_reference_first |= (
            not rows and bool(_REFERENCE_FIRST.search(line)) and not index.is_mentioned_in(line)
        )
        if not line.strip(f"{DELIMITERS} \r\n") or line.startswith("#"):
            continue
        if pair := _parse_lfw_row(line, index) or _parse_delimited_row(line):
            if not rows and _HEADER_FLAG.search(line) and not any(map(index.find_matches, pair[:2])):
                continue
            first, second = index.resolve(pair[0]), index.resolve(pair[1])
            rows.append((second, first, pair[2]) if is_reference_first else (first, second, pair[2]))
        elif rows or line_number > MAX_TITLE_ROWS or index.is_mentioned_in(line):
            raise AdvattackError(
                f"Line {line_number} of {path} is not a pair: {line.strip()!r:.80}. {_FORMAT}."
            )
    if index.missing:
        raise AdvattackError(
            f"{len(index.missing):,} of the images in {path} are not in the dataset: "
            f"{format_names([*index.missing])}. Set dataset.path to their directory, or remove their rows."
        )
    if not rows:
        raise AdvattackError(f"{path} has no pairs. {_FORMAT}.")
    pairs_by_probe: defaultdict[int, dict[int, bool]] = defaultdict(dict)
    for probe, reference, is_genuine in rows:
        if pairs_by_probe[probe].setdefault(reference, is_genuine) != is_genuine:
            raise AdvattackError(
                f"{path} lists {sources[probe]} and {sources[reference]} both as one identity and as two. Keep one row."
            )
    return {
        probe: Pairs(np.array([*flags]), np.array([*flags.values()]))
        for probe, flags in sorted(pairs_by_probe.items())
    }


class _SourceIndex:
    """Finds an image by the end of its path, with or without the extension, in any case."""

    def __init__(self, sources: Sequence[str], path: Path) -> None:
        self.sources, self.path = sources, path
        self.missing: dict[str, None] = {}  # an ordered set
        self._exact = {fold_file_name(source): index for index, source in enumerate(sources)}
        self._by_suffix: defaultdict[str, set[int]] = defaultdict(set)
        for source, index in self._exact.items():
            for name in (PurePosixPath(source), PurePosixPath(source).with_suffix("")):
                for start in range(len(name.parts)):
                    self._by_suffix["/".join(name.parts[start:])].add(index)

    def find_matches(self, file: str) -> set[int]:
        parts = PurePosixPath(fold_file_name(file.replace("\\", "/"))).parts
        for start in range(len(parts)):  # the file may be absolute, or relative to a parent of dataset.path
            if (name := "/".join(parts[start:])) in self._exact:
                return {self._exact[name]}
        return self._by_suffix.get("/".join(parts), set())

    def resolve(self, file: str) -> int:
        """Return the index of `file`, or add it to `missing` and return -1."""
        if len(matches := sorted(self.find_matches(file))) > 1:
            names = format_names([self.sources[match] for match in matches])
            raise AdvattackError(f"{file} in {self.path} could be {names}. Give its path under dataset.path.")
        if not matches:
            self.missing[file] = None
        return matches[0] if matches else -1

    def is_mentioned_in(self, line: str) -> bool:
        words = re.split(rf'[{DELIMITERS}\s"]+', line)
        return any("." in word and self.find_matches(word) for word in words)


def _parse_lfw_row(line: str, index: _SourceIndex) -> tuple[str, str, bool] | None:
    if not (match := _LFW_ROW.fullmatch(line.strip())) or index.find_matches(match[1]):
        return None
    name, other_name = match[1], match[3] or match[1]
    return f"{name}_{int(match[2]):04d}", f"{other_name}_{int(match[4]):04d}", name == other_name


def _parse_delimited_row(line: str) -> tuple[str, str, bool] | None:
    """The flag is the last or the first of the first three cells, after any row number."""
    for delimiter in f"{DELIMITERS} ":
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        cells = [cell.strip() for cell in row if cell.strip()]
        if len(cells) < 3:
            continue
        has_row_number = len(cells) > 3 and cells[0].isdecimal() and cells[3].casefold() in _IS_GENUINE
        cells = cells[1:4] if has_row_number else cells[:3]
        for first, second, flag in (cells, cells[1:] + cells[:1]):
            if flag.casefold() in _IS_GENUINE:
                return first, second, _IS_GENUINE[flag.casefold()]
    return None
