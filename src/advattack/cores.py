"""Resolves the `workers` setting."""

import joblib


def resolve_workers(workers: int | str) -> int:
    """Return the worker count. `auto` is the cores available to this process, under SLURM or container limits."""
    return workers if isinstance(workers, int) else int(joblib.cpu_count())
