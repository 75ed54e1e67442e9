"""A result directory of any family: its config, manifest, summary, and tables of Parquet shards."""

from __future__ import annotations

import importlib.metadata
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import TEMPORARY, write_atomically, write_text
from advattack.settings import JsonObject, flatten
from advattack.storage import locks, model_records

if TYPE_CHECKING:
    import pandas as pd

FORMAT_VERSION = 1
EVALUATIONS = "evaluations"
JOURNAL = "journal"  # the queries of unfinished units, in files named UNIT-STAGE.bin
CUSTOM_CODE = "own_code"  # a manifest key
_PACKAGES = (
    *("advattack", "torch", "numpy", "pygad", "onnxruntime", "pyarrow", "pandas"),
    *("scikit-learn", "xgboost", "xgboost-cpu", "imbalanced-learn", "ctgan"),
)
_SHARD_NAME = re.compile(r"[a-z]+\d{5,}.*\.parquet")  # as in seed00003-label00001.parquet
_METADATA_KEY = b"advattack"
_MAX_VALUE_LENGTH = 60


class ExperimentMismatchError(AdvattackError):
    """A directory holds the results of other settings, models or data."""

    def __init__(self, path: Path, differences: Sequence[str]) -> None:
        self.differences = "; ".join(differences[:4])
        super().__init__(f"{path} holds another experiment: {self.differences}. Choose another output.")


class ResultStore:
    """Reads and writes one result directory. A table is a subdirectory of Parquet shards.

    Attributes:
        experiment: The config that wrote it, if that was in this process. It holds the in-memory objects.
    """

    def __init__(self, path: str | os.PathLike[str], experiment: object = None) -> None:
        self.experiment = experiment
        self.path = Path(path).expanduser().absolute()
        if not (self.path / "manifest.json").is_file():
            raise AdvattackError(f"{self.path} is not a result directory: it has no manifest.json.")
        with wrap_errors(
            f"{self.path / 'manifest.json'} is damaged", "Restore it, or choose another output."
        ):
            self.manifest: JsonObject = json.loads((self.path / "manifest.json").read_bytes())
            self.family: str = self.manifest["family"]
            if (version := self.manifest["format_version"]) > FORMAT_VERSION:
                raise AdvattackError(
                    f"{self.path} has format version {version}. Upgrade advattack to open it."
                )
        with wrap_errors(f"{self.path / 'config.yaml'} is damaged", "Restore it, or choose another output."):
            self.config: JsonObject = dict(
                yaml.load((self.path / "config.yaml").read_bytes(), yaml.CSafeLoader)
            )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def __fspath__(self) -> str:
        return str(self.path)

    @classmethod
    def create(
        cls, path: Path, config: JsonObject, manifest: JsonObject, metadata: JsonObject
    ) -> ResultStore:
        """Create the directory, or open it if it matches `manifest`. See `ExperimentConfig.open_store`."""
        check_output_directory(path)
        with locks.hold_lock(path, "config"):
            if (path / "manifest.json").exists():
                store = cls(path)
                if store.has_work() or locks.get_busy_reason(path):
                    store.verify_manifest(manifest)
                    return store
            _write_config(path, config)
            header = {"format_version": FORMAT_VERSION, "versions": _get_versions()}
            write_text(path / "manifest.json", json.dumps(header | manifest | metadata, indent=2))
            return cls(path)

    def has_work(self) -> bool:
        """Return whether any result is stored. If not, a command with other settings may reuse the directory."""
        searched = (path for path in self.path.glob(f"{JOURNAL}/*.bin") if not path.stem.endswith("-clean"))
        return any(self.path.glob("*/*.parquet")) or any(searched)

    @contextmanager
    def claim(self, units: Iterable[int] | None = None) -> Iterator[None]:
        """Lock the whole directory for writing, or only `units`. The lock is released if the process dies."""
        with locks.lock_directory(self.path) if units is None else locks.lock_work_units(self.path, units):
            with locks.hold_lock(self.path, "config"):
                # Another process's `create` may have reused the directory while it held no work.
                opened, self.manifest = self.manifest, ResultStore(self.path).manifest
                self.verify_manifest({"identity": opened.get("identity")})
                for ready in self.path.glob(".*.ready"):
                    _commit_table(ready)
            if units is None:
                for leftover in [*self.path.glob(TEMPORARY), *self.path.glob(f"*/{TEMPORARY}")]:
                    leftover.unlink(missing_ok=True)
            yield

    @contextmanager
    def stage_table(self, table: str) -> Iterator[str]:
        """Yield the name of a hidden table, which atomically replaces `table` on success.

        Readers see the old table until then. An interrupted attempt leaves its shards in the hidden table, and
        the caller deletes those that are stale. The whole directory must be locked.
        """
        pending = self.path / f".{table}.pending"
        pending.mkdir(exist_ok=True)
        try:
            yield pending.name
        except BaseException:
            if not any(pending.iterdir()):
                pending.rmdir()
            raise
        # The rename is the commit point: `list_shards` then reads the new table, even after a kill.
        _commit_table(pending.rename(pending.with_suffix(".ready")))

    def write_shard(
        self,
        table: str,
        name: str,
        rows: pa.Table | Iterable[pa.Table],
        metadata: JsonObject | None = None,
        **options: object,
    ) -> None:
        """Atomically add or replace one shard.

        Args:
            table: The table's name.
            name: The shard's file name, without a suffix.
            rows: One table, or several that become row groups and are never in memory together.
            metadata: JSON values stored in the same file, so that a checkpoint always matches its rows.
            **options: Passed to `pyarrow.parquet.ParquetWriter`.
        """
        groups = iter([rows] if isinstance(rows, pa.Table) else rows)
        first = next(groups)
        schema = (
            first.schema
            if metadata is None
            else first.schema.with_metadata({_METADATA_KEY: json.dumps(metadata)})
        )
        with (
            write_atomically(self.path / table / f"{name}.parquet") as temporary,
            pq.ParquetWriter(temporary, schema, write_page_checksum=True, **options) as writer,
        ):
            for group in chain([first], groups):
                writer.write_table(group)

    def list_shards(self, table: str) -> list[Path]:
        """Return the shards of a table, in name order."""
        ready = self.path / f".{table}.ready"
        return sorted((ready if ready.exists() else self.path / table).glob("[!._]*.parquet"))

    def read_shard_metadata(self, shard: Path) -> JsonObject:
        """Return the `metadata` that `write_shard` stored."""
        with _wrap_read_errors(shard):
            return dict(json.loads((pq.read_schema(shard).metadata or {}).get(_METADATA_KEY, "{}")))

    def read_shard(
        self, shard: Path, columns: Sequence[str] | None = None, group: int | None = None
    ) -> pa.Table:
        """Read `columns` (default: all) of a shard, or of its row group `group`."""
        with _wrap_read_errors(shard), pq.ParquetFile(shard, page_checksum_verification=True) as file:
            groups = range(file.num_row_groups) if group is None else [group]
            return file.read_row_groups(groups, columns, use_threads=False).replace_schema_metadata()

    def read_row_group_sizes(self, shard: Path) -> list[int]:
        """Return the row count of each row group of a shard."""
        with _wrap_read_errors(shard):
            footer = pq.read_metadata(shard)
        return [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]

    def read(self, table: str, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Load a whole table into memory.

        Args:
            table: The table's name, such as `evaluations` or `audit`. A missing table has no rows.
            columns: The columns to read, which saves memory on a large table. The default is all.

        Raises:
            AdvattackError: A shard is corrupt.
        """
        shards = [self.read_shard(shard, columns) for shard in self.list_shards(table)]
        rows = pa.concat_tables(shards, promote_options="permissive") if shards else pa.table({})
        return rows.to_pandas() if shards else rows.to_pandas().reindex(columns=columns)

    def evaluations(self, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Return `read("evaluations", columns)`."""
        return self.read(EVALUATIONS, columns)

    @property
    def summary(self) -> JsonObject:
        """The content of summary.json. It is empty until a run has finished or been interrupted."""
        path = self.path / "summary.json"
        with wrap_errors(f"{path} is damaged", "Delete it and repeat the run command."):
            return dict(json.loads(path.read_bytes())) if path.exists() else {}

    def write_summary(self, summary: JsonObject) -> None:
        """Atomically replace summary.json."""
        write_text(self.path / "summary.json", json.dumps(summary, indent=2, allow_nan=False))

    def verify_manifest(self, manifest: JsonObject) -> None:
        """Raise ExperimentMismatchError unless the stored manifest has the entries of `manifest`."""
        exact = {
            key: value for key, value in manifest.items() if key not in (CUSTOM_CODE, *model_records.KEYS)
        }
        current = flatten(json.loads(json.dumps(exact)))
        stored = flatten({key: self.manifest.get(key) for key in exact})
        differences = [
            _format_difference(key.removeprefix("identity."), stored.get(key), current.get(key))
            for key in dict.fromkeys([*current, *stored])
            if stored.get(key) != current.get(key)
        ]
        differences += [
            f"the code of {name} has changed"
            for name, digest in manifest.get(CUSTOM_CODE, {}).items()
            if self.manifest.get(CUSTOM_CODE, {}).get(name, digest) != digest  # older results have none
        ]
        differences += model_records.find_model_differences(self.manifest, manifest)
        if differences:
            raise ExperimentMismatchError(self.path, differences)

    def extend_config(self, config: JsonObject, growing: Iterable[str] = ()) -> None:
        """Update config.yaml. The lists named in `growing` are merged by union, where None means all values."""
        with locks.hold_lock(self.path, "config"):
            saved = ResultStore(self.path).config  # another task may have extended it since
            self.config = saved | config
            for key in config.keys() & growing:
                new, old = config[key], saved.get(key)
                self.config[key] = None if new is None or old is None else sorted({*new, *old})
            if self.config != saved:
                _write_config(self.path, self.config)

    @contextmanager
    def restore_config_on_error(self) -> Iterator[None]:
        """Restore config.yaml if an AdvattackError is raised before any shard is written."""

        def list_inodes() -> set[tuple[Path, int]]:
            return {(shard, shard.stat().st_ino) for shard in self.path.glob("[!.]*/*.parquet")}

        text = (self.path / "config.yaml").read_text(encoding="utf-8")
        initial_inodes = list_inodes()
        try:
            yield
        except AdvattackError:
            if list_inodes() == initial_inodes and self.config != (config := yaml.safe_load(text)):
                write_text(self.path / "config.yaml", text)
                self.config = config
            raise


def _write_config(directory: Path, config: JsonObject) -> None:
    write_text(directory / "config.yaml", yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _commit_table(ready: Path) -> None:
    """Replace a table by its staged version, preserving any files that the user added to it."""
    table = ready.with_name(ready.stem.removeprefix("."))
    if table.exists():
        for entry in table.iterdir():
            if not _SHARD_NAME.fullmatch(entry.name):
                entry.rename(ready / entry.name)
        shutil.rmtree(table)
    ready.rename(table)


def _wrap_read_errors(shard: Path) -> AbstractContextManager[None]:
    return wrap_errors(f"{shard} is damaged", "Delete that file and repeat the run command to recreate it.")


def check_output_directory(path: Path) -> None:
    """Raise AdvattackError unless `path` is absent, empty, or a result directory."""
    if path.is_file():
        raise AdvattackError(f"{path} is a file. Set output to a directory.")
    if (path / "manifest.json").exists():
        return
    if (path / EVALUATIONS).exists():
        raise AdvattackError(
            f"{path} has results but no manifest.json. Restore it, or choose another output."
        )
    # `create` writes config.yaml just before manifest.json, and may be killed between the two.
    expected_names = {"config.yaml"} if (path / locks.LOCKS / "config").exists() else set()
    if {entry.name for entry in path.glob("[!.]*")} - expected_names:
        raise AdvattackError(
            f"{path} holds other files and no results. Set output to a new or empty directory."
        )


def _format_difference(key: str, stored: object, current: object) -> str:
    old, new = ("unset" if value is None else str(value) for value in (stored, current))
    if max(len(old), len(new)) > _MAX_VALUE_LENGTH:  # a hash or a long list would be unreadable
        return f"{key} has changed"
    return f"{key} was {old} and is now {new}"


def _get_versions() -> dict[str, str]:
    return {
        name: distribution.version
        for name in _PACKAGES
        for distribution in importlib.metadata.distributions(name=name)
    }
