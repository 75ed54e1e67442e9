"""Audits the finished runs of a result in parallel and resumably, writing one shard under audit/ per run."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from tqdm import tqdm

from advattack.errors import AdvattackError
from advattack.experiment.stopwatch import Stopwatch
from advattack.latent.audit import controls
from advattack.latent.audit.blind_sample import write_blind_sample
from advattack.latent.audit.class_references import FeatureClassReference
from advattack.latent.audit.reference import RealImages, choose_reference
from advattack.latent.audit.verdicts import AttackArchive, Verdicts
from advattack.latent.replay import Replay
from advattack.latent.shard_names import AUDIT, RunKey, format_run_name
from advattack.latent.shards import Shard, ShardMetadata, get_audit_shards, get_finished_runs, read_attacks
from advattack.validation.cascade import THRESHOLD, ValidatorCascade, compute_digest
from advattack.validation.ratings import PAGE

log = logging.getLogger(__name__)


class Auditor:
    """Applies the validators, the distinctness test and the realism test to every stored attack."""

    def __init__(self, replay: Replay, cascade: ValidatorCascade) -> None:
        self.store, self.replay, self.cascade = replay.store, replay, cascade
        self.runs = get_finished_runs(self.store)
        if not self.runs:
            raise AdvattackError(
                f"{self.store.path} has no finished run to audit. Repeat the run command first."
            )
        self.stopwatch = Stopwatch()
        self.real = RealImages(replay)
        self.reference = reference = choose_reference(replay, self.real, bool(cascade.validators))
        validators = cascade.identities | reference.validators if reference.fingerprint else {}
        self.method: ShardMetadata = {"judges": validators, "threshold": THRESHOLD, **reference.metadata}
        self.method["key"] = compute_digest(
            cascade.signatures, THRESHOLD, reference.metadata, reference.fingerprint
        )
        self.archives: dict[int, AttackArchive | None] = {}  # by class

    def run(self) -> None:
        """Write the missing and outdated audit shards, and the rating page."""
        audited = get_audit_shards(self.store, self.runs)
        previous_methods = [metadata["method"] for _, metadata in audited.values()]
        if (reason := self.method["unconfirmed"]) and any(method["judges"] for method in previous_methods):
            log.warning("The result keeps its earlier verdicts, and gains none. %s", reason)
            return
        # Verdicts from another method are kept until the new table is complete.
        stamps = self._compute_stamps()
        is_replacement = any(metadata["stamp"] != stamps[key] for key, (_, metadata) in audited.items())
        with self.store.stage_table(AUDIT) if is_replacement else nullcontext(AUDIT) as self.table:
            is_updated = self._complete_table(stamps)
        if is_updated or not (self.store.path / PAGE).exists():
            write_blind_sample(self.replay, self.real, self.method["key"])

    def _compute_stamps(self) -> dict[RunKey, str]:
        """Return a digest per run. Each chains the earlier seeds of its class, on which the verdicts depend."""
        stamps: dict[RunKey, str] = {}
        latest: dict[int, str] = {}
        for seed, label in self.runs:
            stamps[seed, label] = latest[label] = compute_digest(latest.get(label, self.method["key"]), seed)
        return stamps

    def _complete_table(self, stamps: dict[RunKey, str]) -> bool:
        """Audit the runs that lack a shard with their stamp. Return whether there were any."""
        paths = {key: self.store.path / self.table / f"{format_run_name(key)}.parquet" for key in self.runs}
        current = {
            key: path
            for key, path in paths.items()
            if path.exists() and self.store.read_shard_metadata(path).get("stamp") == stamps[key]
        }
        for outdated in set(self.store.list_shards(self.table)) - set(current.values()):
            outdated.unlink()
        if pending := {key: stamp for key, stamp in stamps.items() if key not in current}:
            self._audit_runs(pending, current)
        return bool(pending)

    def _audit_runs(self, pending: dict[RunKey, str], current: dict[RunKey, Path]) -> None:
        labels = sorted({label for _, label in pending})
        # Models and images are loaded before the threads need them.
        self.cascade.warm_up()
        has_validators = bool(self.method["judges"])
        self.victim = (
            self.replay.victim if has_validators and not self.replay.is_exact else self.replay.find_victim()
        )
        if has_validators:
            _ = self.real.test
        total = sum(shard.misclassified for key in pending for shard in self.runs[key])
        with (
            ThreadPoolExecutor(self.replay.workers) as pool,
            tqdm(desc="audit", total=total, unit=" images", unit_scale=True, smoothing=0.05) as bar,
        ):
            try:
                self.class_references = dict(
                    zip(labels, pool.map(self.reference.build_class_reference, labels), strict=True)
                )
                jobs: list[Future[int]] = []
                last_jobs: dict[int, Future[int]] = {}
                for key, shards in self.runs.items():
                    if key in pending:
                        job = pool.submit(self._audit_run, key, shards, pending[key], last_jobs.get(key[1]))
                    elif key[1] in self.class_references:
                        job = pool.submit(self._restore_archive, key[1], current[key], last_jobs.get(key[1]))
                    else:
                        continue
                    last_jobs[key[1]] = job
                    jobs.append(job)
                for job in jobs:
                    bar.update(job.result())
            finally:
                pool.shutdown(cancel_futures=True)

    def _audit_run(
        self, key: RunKey, shards: Sequence[Shard], stamp: str, earlier_seed: Future[int] | None
    ) -> int:
        label, cascade_key = key[1], self.cascade.key if self.replay.is_exact else None
        shard_rows = [read_attacks(self.store, shard, cascade_key) for shard in shards]
        rows = {name: np.concatenate([columns[name] for columns in shard_rows]) for name in shard_rows[0]}
        class_reference = self.class_references[label]
        verdicts = Verdicts(key, rows, self.replay, self.cascade, class_reference)
        if earlier_seed:
            earlier_seed.result()  # submitted first, so already running
        self.archives[label] = verdicts.merge_archive(self.archives.get(label))
        metadata: dict[str, object] = {
            "stamp": stamp,
            "method": self.method,
            "counts": verdicts.count_verdicts(),
        }
        if earlier_seed is None and self.victim:
            metadata["random_control"] = controls.run_random_control(
                label, self.victim, self.replay, self.cascade, class_reference
            )
        if earlier_seed is None and class_reference:
            metadata["ordinary"] = controls.validate_baseline_images(
                label, self.real, self.replay, self.cascade, class_reference
            )
        metadata["seconds"] = sum(self.stopwatch.read_lap())
        metadata["outside_budget"] = self.victim.take_unbudgeted_count() if self.victim else 0
        tables = verdicts.iter_tables()
        self.store.write_shard(
            self.table, format_run_name(key), tables, metadata, use_dictionary=False, compression="zstd"
        )
        return len(rows["step"])

    def _restore_archive(self, label: int, path: Path, earlier_seed: Future[int] | None) -> int:
        """Add the distinct attacks of an already audited run to its class's archive. Return 0 progress."""
        if earlier_seed:
            earlier_seed.result()
        if (class_reference := self.class_references[label]) is None:
            return 0
        archive = self.archives[label] = self.archives.get(label) or AttackArchive(class_reference)
        column = "features" if isinstance(class_reference, FeatureClassReference) else "pixels"
        for group in range(len(self.store.read_row_group_sizes(path))):
            rows: pa.Table = self.store.read_shard(path, ["distinct", "predicted", column], group)
            if not len(rows := rows.filter(rows["distinct"])):
                continue
            stored = bytearray().join(rows[column].to_pylist())
            if column == "features":
                points = torch.frombuffer(stored, dtype=torch.int16).view(len(rows), -1)
            else:
                points = class_reference.compute_points(
                    np.frombuffer(stored, np.uint8).reshape(-1, *self.replay.space.shape)
                )
            archive.add_attacks(points.to(self.replay.device), rows["predicted"].to_numpy())
        return 0
