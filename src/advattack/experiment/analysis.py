"""`advattack analyze`: finds results, has each family build its report, and writes the files."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from advattack.errors import AdvattackError, wrap_errors
from advattack.experiment.families import build_report
from advattack.files import hash_file, write_bytes, write_text
from advattack.reporting.render import html, render_files
from advattack.storage import ResultStore

# The files that the last analysis wrote, with their hashes. No other file is replaced or deleted.
FILE_LIST = ".advattack-files.json"


def write_report(store: ResultStore) -> Path:
    """Write report.html, and nothing else, in a run's output directory, and return its path."""
    path = store.path / "report.html"
    write_text(path, html.render_report(build_report([store])))
    return path


def analyze(paths: Sequence[Path], to: Path | None = None) -> Path:
    """Write tables, figures and a report.

    Each family and dataset gets its own report. Several go in subdirectories, which report.html links to.

    Args:
        paths: Output directories, or parents of some.
        to: The destination. By default analysis/ inside a single path, or else one under results/analysis/.

    Returns:
        The path of report.html.

    Raises:
        AdvattackError: The results are not comparable, or a file that no analysis wrote would be replaced.
    """
    groups: dict[str, list[ResultStore]] = {}
    for store in find_stores(paths):
        groups.setdefault(f"{store.family}-{_get_dataset_name(store)}", []).append(store)
    destination = (to or _get_default_destination(paths)).absolute()
    if destination.exists() and not destination.is_dir():
        raise AdvattackError(f"{destination} is a file. --to must be a directory.")
    reports = {name: build_report(stores) for name, stores in groups.items()}
    if len(reports) == 1:
        files = render_files(*reports.values())
    else:
        files = {"report.html": html.render_index(reports).encode()}
        for name, report in reports.items():
            files |= {f"{name}/{file}": content for file, content in render_files(report).items()}
    _replace_files(destination, files)
    return destination / "report.html"


def find_stores(paths: Sequence[Path]) -> list[ResultStore]:
    """Return each distinct result that is in one of `paths`, or directly below it."""
    if not paths:
        raise AdvattackError("There is nothing to analyze. Name at least one output directory.")
    fix = "Name the output directory that `advattack run` printed."
    directories: dict[Path, Path] = {}
    for path in paths:
        if not path.is_dir():
            raise AdvattackError(f"There is no directory {path}. {fix}")
        manifests = [*path.glob("manifest.json")] or sorted(path.glob("*/manifest.json"))
        if not manifests:
            raise AdvattackError(
                f"{path} holds no results: neither it nor a direct subdirectory has a manifest.json. {fix}"
            )
        directories |= {manifest.parent.resolve(): manifest.parent for manifest in manifests}
    return [ResultStore(path) for path in directories.values()]


def _get_dataset_name(store: ResultStore) -> str:
    """Return `dataset.kind`, made safe as a directory name."""
    with wrap_errors(f"{store.path / 'config.yaml'} names no dataset", "Restore it."):
        return "".join(char if char.isalnum() else "_" for char in store.config["dataset"]["kind"])


def _get_default_destination(paths: Sequence[Path]) -> Path:
    if len(paths) == 1:
        return paths[0] / "analysis"
    digest = hashlib.sha256(repr(sorted(str(path.resolve()) for path in paths)).encode()).hexdigest()
    return Path("results/analysis") / f"comparison-{digest[:6]}"


def _replace_files(destination: Path, files: Mapping[str, bytes]) -> None:
    list_path = destination / FILE_LIST
    with wrap_errors(f"{list_path} is damaged", "Give --to a new directory."):
        old_hashes = dict(json.loads(list_path.read_bytes())) if list_path.exists() else {}
    new_hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    with wrap_errors(f"Cannot update {destination}", "Give --to a writable directory."):
        for name, new_hash in new_hashes.items():
            path = destination / name
            if path.exists() and not _is_replaceable(path, (new_hash, old_hashes.get(name))):
                raise AdvattackError(
                    f"{path} exists, and was edited or not written by an analysis. Move it, or give --to a new "
                    "directory."
                )
        # The old files go first and the new list next, so that an interruption leaves no file unlisted.
        for name, old_hash in old_hashes.items():
            if new_hashes.get(name) != old_hash:
                _remove_if_unedited(destination, name, old_hash)
    write_text(list_path, json.dumps(new_hashes, indent=0, sort_keys=True) + "\n")
    for name, content in files.items():
        write_bytes(destination / name, content)


def _is_replaceable(path: Path, known_hashes: tuple[str | None, ...]) -> bool:
    """A run's report.html is in no file list, so its signature identifies it."""
    return hash_file(path) in known_hashes or (path.suffix == ".html" and html.SIGNATURE in path.read_bytes())


def _remove_if_unedited(destination: Path, name: str, written_hash: str) -> None:
    path, root = (destination / name).resolve(), destination.resolve()
    if path.is_relative_to(root) and path.is_file() and hash_file(path) == written_hash:
        path.unlink()
        for parent in path.parents:
            if parent == root or any(parent.iterdir()):
                break
            parent.rmdir()
