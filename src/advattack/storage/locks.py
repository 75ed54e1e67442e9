"""Write locks on a result directory: one process locks all of it, or several lock their work units."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from advattack.errors import AdvattackError

LOCKS = ".locks"
_DEFAULT_TIMEOUT = 30  # seconds to wait for a lock that is held only briefly


class LockUnavailableError(AdvattackError):
    """Another process holds a required lock."""


@contextmanager
def hold_lock(directory: Path, name: str, timeout: float = _DEFAULT_TIMEOUT) -> Iterator[None]:
    """Hold the exclusive lock `name` of `directory`.

    Raises:
        LockUnavailableError: It was not released within `timeout` seconds.
        AdvattackError: The lock file cannot be created.
    """
    lock = FileLock(directory / LOCKS / name, timeout=timeout)
    try:
        lock.acquire()
    except Timeout:
        if hasattr(lock, "pid"):  # only the marker file that filelock uses where there is no flock has one
            raise LockUnavailableError(
                f"{directory} is locked, perhaps by a process that died: its file system has no flock, so a "
                f"lock outlives its owner. If nothing is writing there, delete {directory / LOCKS} and repeat."
            ) from None
        raise LockUnavailableError(
            f"Another process is writing to {directory}. Wait for it, or choose another output."
        ) from None
    except OSError as error:
        raise AdvattackError(
            f"Cannot lock {directory}: {error.strerror}. Use a writable directory on a file system "
            "with flock."
        ) from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def lock_directory(directory: Path, timeout: float = 0.5) -> Iterator[None]:
    """Lock the whole directory. It fails while any work unit is locked."""
    with hold_lock(directory, "all", timeout):
        for unit in (directory / LOCKS).glob("seed-*"):
            with hold_lock(directory, unit.name, 0):
                pass
        yield


@contextmanager
def lock_work_units(directory: Path, units: Iterable[int]) -> Iterator[None]:
    """Hold an exclusive lock for each of `units`."""
    with ExitStack() as stack:
        with hold_lock(directory, "all"):  # taking a unit's lock under this one excludes `lock_directory`
            for unit in units:
                stack.enter_context(hold_lock(directory, f"seed-{unit}", 0))
        yield


def get_busy_reason(directory: Path) -> str | None:
    """Return an error message if any process holds a lock on `directory`, and otherwise None."""
    try:
        if os.access(directory / LOCKS, os.W_OK):
            with lock_directory(directory, 0.1):
                pass
    except LockUnavailableError as error:
        return str(error)
    return None
