"""Compares directories, and names a small one of images."""

from pathlib import Path

# Two images of each class of toy_models.
IMAGE_DIRECTORY = Path(__file__).parent / "fixtures/format1/stopped/pictures"


def snapshot_directory(directory):
    """Every file's bytes by its name, apart from the locks, which are empty."""
    files = (path for path in Path(directory).rglob("*") if path.is_file() and ".locks" not in path.parts)
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}
