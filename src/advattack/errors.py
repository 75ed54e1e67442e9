"""Errors that the user can fix. The CLI prints them without a traceback."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType

MIN_SIMILARITY = 0.75  # difflib's ratio for one wrong letter in four. Its default matches "chunk" to "check"
MAX_LISTED_NAMES = 40


class AdvattackError(Exception):
    """Invalid settings, models, data or files. The message names the cause and the fix."""


@contextmanager
def wrap_errors(operation: str, fix: str = "") -> Iterator[None]:
    """Convert an exception from third-party code (a user's model, a file parser) to an AdvattackError.

    Args:
        operation: What failed, such as "Cannot read rows.csv".
        fix: A sentence that tells the user what to do.
    """
    try:
        yield
    except AdvattackError:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise AdvattackError(f"{operation}: {type(error).__name__}: {reason}. {fix}".strip()) from error


def suggest_name(name: str, known: Iterable[str], prefix: str = "") -> str:
    """Return a sentence that offers the known name of which `name` is a misspelling, or else lists them.

    `prefix` is displayed before each name, and takes no part in the comparison.
    """
    names = sorted(known)
    by_lowercase = {known_name.casefold(): known_name for known_name in names}
    if matches := difflib.get_close_matches(name.casefold(), by_lowercase, n=1, cutoff=MIN_SIMILARITY):
        return f"Did you mean {prefix}{by_lowercase[matches[0]]}?"
    listed = ", ".join(prefix + known_name for known_name in names[:MAX_LISTED_NAMES])
    omitted_count = len(names[MAX_LISTED_NAMES:])
    suffix = f" and {omitted_count:,} more" if omitted_count else ""
    return f"Choose from: {listed}{suffix}."


def import_extra(module: str, extra: str) -> ModuleType:
    """Import `module`, or raise an AdvattackError that names the optional dependency group `extra`."""
    with wrap_errors(
        f"Cannot import {module}", f"In advattack's source directory, run: pip install '.[{extra}]'"
    ):
        return importlib.import_module(module)
