"""Locations of data, models and caches, and atomic file writes."""

import hashlib
import importlib
import os
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

import platformdirs

from advattack.errors import AdvattackError

type StrPath = str | os.PathLike[str]  # a `Result` is path-like too

_PACKAGE = Path(__file__).parent
# A wheel carries the configs inside the package; a checkout has them at its root.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
TEMPORARY = ".advattack-*.tmp"  # left behind if a process is killed during `write_atomically`


def get_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of ADVATTACK_CACHE, or of the user's cache directory."""
    directory = Path(os.environ.get("ADVATTACK_CACHE") or platformdirs.user_cache_dir("advattack"))
    directory = directory.expanduser() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def find_local_path(variable: str, name: str) -> Path | None:
    """Return `name` under the directory in the environment variable `variable`, or None if it is absent."""
    root = os.environ.get(variable)
    return path if root and (path := Path(root).expanduser() / name).exists() else None


def import_user_module(module: str) -> ModuleType:
    """Import a user's module, searching the working directory too, as `python -m advattack` does."""
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, working_directory)
    return importlib.import_module(module)


def require_file(path: Path, setting: str) -> Path:
    """Return `path`, or raise an AdvattackError that names `setting` if it is missing or a Git LFS pointer."""
    if not path.is_file():
        raise AdvattackError(f"There is no file {path}. Check {setting}.")
    if path.stat().st_size < 1024 and path.read_bytes().startswith(b"version https://git-lfs"):
        raise AdvattackError(
            f"{path} is a Git LFS pointer, not the file itself. Fetch that with: git lfs pull"
        )
    return path


def hash_file(path: Path) -> str:
    """Return the SHA-256 hex digest of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success. Its leading dot hides it from pandas."""
    temporary = path.with_name(TEMPORARY.replace("*", uuid.uuid4().hex))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise AdvattackError(
            f"Cannot write {path}: {reason}. What was saved is intact: free some space or choose "
            "another directory, then repeat the command."
        ) from error
    finally:
        if temporary.exists():
            temporary.unlink()


def write_bytes(path: Path, content: bytes) -> None:
    """Replace `path` with `content` atomically."""
    with write_atomically(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    """Replace `path` with `text`, as UTF-8, atomically."""
    write_bytes(path, text.encode())


def decode_file_name(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, so that it can be written to a report."""
    return os.fsencode(name).decode(errors="backslashreplace")
