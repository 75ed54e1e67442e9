"""The names of a latent run's files, which the search writes and the analysis reads."""

import re
from pathlib import Path

from advattack.errors import AdvattackError

AUDIT = "audit"
RunKey = tuple[int, int]  # seed, label
_STEP_NAME = re.compile(r"seed(\d+)-label(\d+)-step(\d+)")


def format_run_name(key: RunKey) -> str:
    return f"seed{key[0]:05d}-label{key[1]:05d}"


def format_step_name(key: RunKey, step: int) -> str:
    return f"{format_run_name(key)}-step{step:08d}"


def format_file_name(key: RunKey, step: int) -> str:
    """Return the relative path of a query's image in an export."""
    return f"label{key[1]}/{format_step_name(key, step)}.png"


def parse_step_name(shard_path: Path) -> tuple[RunKey, int]:
    """Return the (seed, label) and the first step of an evaluation shard."""
    if not (match := _STEP_NAME.fullmatch(shard_path.stem)):
        raise AdvattackError(f"{shard_path} was not written by a run. Move it out of the output directory.")
    seed, label, step = map(int, match.groups())
    return (seed, label), step
