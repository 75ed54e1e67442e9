"""What a Python process costs, for the benchmarks that time whole commands."""

import os
import subprocess
import sys
import tempfile
import time


def measure_process(*arguments: object, cwd: str | None = None) -> str:
    """Wall time in seconds and peak memory in GB, as cells of a table."""
    started = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], cwd=cwd, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{arguments} failed:\n{log.read()}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return f"{time.perf_counter() - started:.1f} | {peak / 1e9:.2f}"
