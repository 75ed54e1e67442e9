"""The queries of an unfinished work unit, appended to disk as they are answered.

A search is a deterministic function of its seed and the model's outputs. A resume therefore runs the work unit
from its start, and takes from the journal every output that it holds.
"""

import json
import threading
import zlib
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import numpy as np

from advattack.errors import wrap_errors
from advattack.natural.shards import format_shard_name
from advattack.storage.store import JOURNAL, ResultStore


def build_record_dtype(
    dimension_count: int, step_dtype: str, top_count: int, probability_count: int
) -> np.dtype:
    """Return the fixed-size record of one query.

    Args:
        dimension_count: The number of perturbations.
        step_dtype: The integer type of a quantized normalized magnitude.
        top_count: The number of top classes that `evaluations` stores.
        probability_count: The number of classes if the search reads every probability, otherwise 0.
    """
    return np.dtype(
        [
            ("image", "<i8"),  # the index within the work unit
            ("levels", step_dtype, (dimension_count,)),
            ("label", "<i4"),
            ("predicted", "<i4"),
            ("is_correct", "?"),
            ("margin", "<f4"),
            ("label_probability", "<f4"),
            ("top_classes", "<i4", (top_count,)),
            ("top_probabilities", "<f4", (top_count,)),
            ("probabilities", "<f4", (probability_count,)),
            # The first record of a batch holds the whole batch's costs.
            ("query_count", "<i4"),
            ("seconds", "<f4"),
            ("checksum", "<u4"),
        ]
    )


class JournalFiles:
    """One file for each stage of a work unit. Only the process that holds the work unit's lock may write to it."""

    def __init__(self, store: ResultStore, unit: int) -> None:
        self.directory, self.prefix = store.path / JOURNAL, f"{format_shard_name(unit)}-"
        # If another experiment takes over the directory, the previous one's records fail their checksums.
        manifest = {key: store.manifest.get(key) for key in ("identity", "data", "models")}
        self._checksum_seed = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
        self._write_lock = threading.Lock()

    def delete_files(self) -> None:
        """Remove the work unit's files."""
        for path in self._list_files():
            path.unlink(missing_ok=True)

    def _get_path(self, stage: str) -> Path:
        return self.directory / f"{self.prefix}{stage}.bin"

    def _list_files(self) -> list[Path]:
        return sorted(self.directory.glob(f"{self.prefix}*.bin"))

    def _append_bytes(self, stage: str, content: bytes) -> None:
        """Write unbuffered, so that `content` survives SIGKILL. Thread-safe."""
        path = self._get_path(stage)
        with (
            self._write_lock,
            wrap_errors(f"Cannot write {path}", "Free some space, and repeat the command."),
        ):
            self.directory.mkdir(exist_ok=True)
            with path.open("ab") as file:
                file.write(content)

    def _read_files(self) -> Iterator[tuple[str, bytes]]:
        """Yield each stage and its file's content."""
        for path in self._list_files():
            with suppress(FileNotFoundError):  # another process has just finished the work unit
                yield path.stem.removeprefix(self.prefix), path.read_bytes()

    def _truncate_file(self, stage: str, byte_count: int) -> None:
        with self._get_path(stage).open("r+b") as file:
            file.truncate(byte_count)


class LineJournal(JournalFiles):
    """Records of any length, each on a line after its checksum. A record contains no line break."""

    def read_records(self) -> dict[str, list[bytes]]:
        """Return each stage's records, up to the first that is incomplete or fails its checksum."""
        records_by_stage = {}
        for stage, content in self._read_files():
            valid_lines = takewhile(self._is_valid, content.splitlines(keepends=True))
            records_by_stage[stage] = [self._parse_line(line) for line in valid_lines]
        return records_by_stage

    def load(self) -> list[bytes]:
        """Return the records of all stages, and truncate each file after its last valid record."""
        records_by_stage = self.read_records()
        for stage, records in records_by_stage.items():
            self._truncate_file(stage, sum(len(self._format_line(record)) for record in records))
        return [record for records in records_by_stage.values() for record in records]

    def append(self, stage: str, records: Iterable[bytes]) -> None:
        self._append_bytes(stage, b"".join(map(self._format_line, records)))

    def _format_line(self, record: bytes) -> bytes:
        return b"%08x %b\n" % (zlib.crc32(record, self._checksum_seed), record)

    def _parse_line(self, line: bytes) -> bytes:
        return line.partition(b" ")[2].removesuffix(b"\n")

    def _is_valid(self, line: bytes) -> bool:
        return line == self._format_line(self._parse_line(line))


class Journal(JournalFiles):
    """Records of a fixed size, as from `build_record_dtype`."""

    def __init__(self, store: ResultStore, unit: int, dtype: np.dtype) -> None:
        super().__init__(store, unit)
        self.dtype = dtype
        self._unreplayed: defaultdict[tuple[str, int, bytes], deque[np.void]] = defaultdict(deque)

    def read_records(self) -> dict[str, np.ndarray]:
        """Return each stage's records, up to the first that is incomplete or fails its checksum."""
        records_by_stage = {}
        for stage, content in self._read_files():
            records = np.frombuffer(content, self.dtype, len(content) // self.dtype.itemsize)
            is_valid = self._compute_checksums(records) == records["checksum"]
            valid_count = len(records) if is_valid.all() else int(is_valid.argmin())
            records_by_stage[stage] = records[:valid_count]
        return records_by_stage

    def load(self) -> None:
        """Queue the saved records for `pop_record`, and truncate each file after its last valid record."""
        for stage, records in self.read_records().items():
            self._truncate_file(stage, records.nbytes)
            for record in records:
                self._unreplayed[stage, int(record["image"]), record["levels"].tobytes()].append(record)

    def pop_record(self, stage: str, image_index: int, steps: np.ndarray) -> np.void | None:
        """Return the earliest loaded record of this query that was not yet returned, if there is one."""
        records = self._unreplayed.get((stage, image_index, steps.tobytes()))
        return records.popleft() if records else None

    def append(self, stage: str, records: np.ndarray) -> None:
        records["checksum"] = self._compute_checksums(records)
        self._append_bytes(stage, records.tobytes())

    def _compute_checksums(self, records: np.ndarray) -> np.ndarray:
        _, checksum_offset = self.dtype.fields["checksum"][:2]  # type: ignore[index]
        payloads = records.view(np.uint8).reshape(len(records), self.dtype.itemsize)[:, :checksum_offset]
        return np.array([zlib.crc32(payload.data, self._checksum_seed) for payload in payloads], np.uint32)


def list_journaled_units(store: ResultStore) -> list[int]:
    """Return the sorted indices of the work units that have a journal."""
    prefixes = {path.stem.partition("-")[0] for path in (store.path / JOURNAL).glob("block*.bin")}
    return sorted(int(prefix.removeprefix("block")) for prefix in prefixes)
