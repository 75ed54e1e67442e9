"""Finds the image files under a directory, and recognises the names of splits."""

import functools
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image

from advattack.files import decode_file_name

log = logging.getLogger(__name__)
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".jp2", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pgm", ".ppm", ".pbm", ".pnm"),
    *(".heic", ".heif"),  # Pillow reads neither, but they must raise an error instead of being skipped
}
# Recognised by content under any name. TIFF is not, because Pillow would read a RAW file's thumbnail.
DETECTED_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF")
HIDDEN_PREFIXES = (".", "__MACOSX", "@eaDir", "$RECYCLE.BIN")  # the third holds a Synology's thumbnails
LISTED_NAME_COUNT = 3
# As a word of a directory's or file's name: Training, seg_test, val2017, testset.
TRAIN, TEST, VALIDATION = (
    re.compile(rf"(?<![a-z])({alternatives})(set|data|images)?(?![a-z])")
    for alternatives in (
        "train|training",
        "test|tests|testing",
        "val|valid|validation|validate|eval|evaluation|dev",
    )
)


def matches_split(path: Path, *patterns: re.Pattern[str]) -> bool:
    """Return whether the name of `path` matches one of `TRAIN`, `TEST` or `VALIDATION` in `patterns`."""
    return any(pattern.search(path.name.lower()) for pattern in patterns)


def find_splits(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the paths named as training data, and those named as test data or else as validation data."""
    train = [path for path in paths if matches_split(path, TRAIN)]
    test, validation = (
        [path for path in paths if matches_split(path, pattern) and path not in train]
        for pattern in (TEST, VALIDATION)
    )
    return train, test or validation


def list_visible(directory: Path) -> list[Path]:
    """Return the sorted entries of `directory` that are not hidden."""
    return sorted(entry for entry in directory.iterdir() if not _is_hidden(entry))


def has_images(directory: Path) -> bool:
    """Return whether there is an image at any depth under `directory`."""
    return any(map(is_image, _walk_directory(directory)))


def scan_files(roots: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Return the sorted images under `roots`, and the skipped entries. A root may be a file."""
    images: list[Path] = []
    skipped: list[Path] = []
    for root in roots:
        for path in sorted(_walk_directory(root)) if root.is_dir() else [root]:
            (images if is_image(path) else skipped).append(path)
    return images, skipped


def is_image(path: Path) -> bool:
    """Whether `path` is a visible file with an image's extension or, failing that, an image's header."""
    if _is_hidden(path):
        return False
    if path.suffix.lower() in SUFFIXES:
        return not path.is_dir()
    if not path.is_file():
        return False
    try:
        with Image.open(path, formats=DETECTED_FORMATS):
            return True
    except Image.DecompressionBombError:  # decoding it reports the size
        return True
    except (OSError, ValueError):
        return False


def _walk_directory(directory: Path, ancestors: frozenset[str] = frozenset()) -> Iterator[Path]:
    """Yield every file, following symlinks. A hidden directory or a symlink cycle is yielded, not entered."""
    ancestors |= {os.path.realpath(directory)}
    for path in directory.iterdir():
        if path.is_dir() and not _is_hidden(path) and os.path.realpath(path) not in ancestors:
            yield from _walk_directory(path, ancestors)
        else:
            yield path


def _is_hidden(path: Path) -> bool:
    return path.name.startswith(HIDDEN_PREFIXES)


def get_source_name(path: Path, root: Path) -> str:
    """Return the name that results store for an image: its path under `root`, or else its absolute path."""
    return decode_file_name((path.relative_to(root) if path.is_relative_to(root) else path).as_posix())


def format_names(names: Sequence[str]) -> str:
    """Return the first `LISTED_NAME_COUNT` names, and the count of the rest."""
    listed = ", ".join(names[:LISTED_NAME_COUNT])
    remaining_count = len(names) - LISTED_NAME_COUNT
    return f"{listed} and {remaining_count:,} more" if remaining_count > 0 else listed


def warn_skipped(paths: Sequence[Path], root: Path, reason: str, advice: str = "") -> None:
    """Log how many `paths` are skipped, and the first few."""
    if paths:
        names = format_names([get_source_name(path, root) for path in paths])
        count = "1 file" if len(paths) == 1 else f"{len(paths):,} files"
        warn_once(f"In {root}, skipped {count} ({reason}): {names}. {advice}".strip())


def warn_unused_splits(unused: Sequence[Path], used: Sequence[Path], location: object) -> None:
    """Log which splits under `location` are read, if any are `unused`."""
    if unused:
        used_names, unused_names = (format_names([path.name for path in paths]) for paths in (used, unused))
        warn_once(f"In {location}, using {used_names} and leaving out {unused_names}.")


@functools.cache  # a command reads the layout several times
def warn_once(message: str) -> None:
    log.warning("%s", message)
