"""Apportions wall time among the shards that several threads write."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Splits wall time into primary and secondary work, over `threads` concurrent threads."""

    def __init__(self, threads: int = 1) -> None:
        self.started = time.monotonic()
        self.lock = threading.Lock()
        self.threads = threads
        self.secondary_seconds = 0.0

    @contextmanager
    def measure_secondary(self) -> Iterator[None]:
        """Count the calling thread's time in this context as secondary work."""
        start_time = time.monotonic()
        yield
        with self.lock:
            self.secondary_seconds += (time.monotonic() - start_time) / self.threads

    def read_lap(self) -> tuple[float, float]:
        """Return (primary, secondary) seconds since the last call. All laps sum to the wall time."""
        with self.lock:
            lap_start, self.started = self.started, time.monotonic()
            secondary_seconds = min(self.secondary_seconds, self.started - lap_start)
            self.secondary_seconds -= secondary_seconds
            return self.started - lap_start - secondary_seconds, secondary_seconds
