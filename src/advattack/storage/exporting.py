"""Stages an export, so that it appears only when complete and never overwrites a user's file."""

import filecmp
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from advattack.errors import AdvattackError
from advattack.storage.locks import hold_lock

INDEX = "index.csv"  # it is moved last, so an export that has one is complete
_WORKSPACE = ".advattack-export"


@contextmanager
def stage_export(target: Path) -> Iterator[Path]:
    """Yield an empty staging directory, whose files move to `target` on success.

    `target` may already hold some or all of the same export, so an interrupted export can be repeated.

    Raises:
        AdvattackError: `target` holds any other file.
    """
    workspace, is_new = target / _WORKSPACE, not target.exists()
    staged, marker = workspace / "files", workspace / "moving"
    not_empty_error = AdvattackError(f"{target} is not empty. Export to a new directory.")
    is_export = workspace.exists() or (target / INDEX).exists()
    if target.is_file() or (any(target.glob("[!.]*")) and not is_export):
        raise not_empty_error
    with hold_lock(workspace, "all", 0):
        is_moving = marker.exists()
        try:
            shutil.rmtree(staged, ignore_errors=True)
            staged.mkdir()
            yield staged
            for old in _iter_visible_files(target):
                new = staged / old.relative_to(target)
                if not (new.is_file() and filecmp.cmp(old, new, shallow=False)):
                    raise not_empty_error
            is_moving = True
            marker.touch()
            for path in sorted(staged.iterdir(), key=lambda path: path.name == INDEX):
                _merge_path(path, target / path.name)
            is_moving = False
        finally:
            if not is_moving:  # otherwise the workspace marks the files beside it as a partial export
                shutil.rmtree(workspace)
            if is_new:
                with suppress(OSError):
                    target.rmdir()


def _iter_visible_files(directory: Path) -> Iterator[Path]:
    for path in directory.glob("[!.]*"):
        yield from _iter_visible_files(path) if path.is_dir() else [path]


def _merge_path(new: Path, destination: Path) -> None:
    if not destination.exists():
        new.rename(destination)
    elif new.is_dir():
        for child in new.iterdir():
            _merge_path(child, destination / child.name)
