"""One result's runs, on the grid of seeds and classes that a report covers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from advattack.latent.report.runs import Audit, Run
from advattack.latent.schema import AuditSummary, LatentManifest, LatentSummary
from advattack.latent.shard_names import RunKey
from advattack.storage import ResultStore

# The stages of the audit by stored key, with their headings.
STAGES = {
    "queries": "Queries",
    "misclassified": "Misclassified",
    "confirmed": "Confirmed",
    "distinct": "Distinct",
    "realistic": "Distinct and realistic",
    "kinds": "Failure modes",
}


@dataclass(frozen=True, eq=False)
class ComparedSearch:
    """One result under its display `name`, restricted to `seeds` and `labels`."""

    name: str
    store: ResultStore
    finished: dict[RunKey, Run]  # every finished run, on the grid or not
    seeds: list[int]
    labels: list[int]

    @property
    def kind(self) -> str:
        return str(self.store.config["search"]["kind"])

    @property
    def fitness(self) -> str:
        return str(self.store.config["fitness"]["kind"])

    @property
    def budget(self) -> int:
        return self.manifest.queries_per_run

    @cached_property
    def manifest(self) -> LatentManifest:
        return LatentManifest.from_json(self.store.manifest)

    @cached_property
    def summary(self) -> LatentSummary:
        return LatentSummary.from_json(self.store.summary)

    @cached_property
    def audit_method(self) -> AuditSummary:
        return self.summary.audit or AuditSummary()

    @cached_property
    def runs(self) -> dict[RunKey, Run]:
        return {(seed, label): self.finished[seed, label] for seed in self.seeds for label in self.labels}

    @cached_property
    def audits(self) -> dict[RunKey, Audit]:
        return {key: run.audit for key, run in self.runs.items() if run.audit}

    @cached_property
    def is_validated(self) -> bool:
        """Whether validators saw every attack. If there are no attacks, the summary decides."""
        if len(self.audits) < len(self.runs) or any(audit.unvalidated for audit in self.audits.values()):
            return False
        return bool(self.audit_method.validators) or any(r.misclassified.any() for r in self.runs.values())

    @cached_property
    def has_realism(self) -> bool:
        if not self.is_validated or any(audit.unmeasured for audit in self.audits.values()):
            return False
        return self.audit_method.realism or any(a.confirmed for a in self.audits.values())

    @cached_property
    def starts_at_first_seed(self) -> bool:
        """Whether the grid includes all earlier audited seeds, which distinct counts depend on."""
        last, labels = self.seeds[-1], set(self.labels)
        audited = (key for key, run in self.finished.items() if run.audit)
        return all(key in self.runs for key in audited if key[0] < last and key[1] in labels)

    def map_runs(self, read_value: Callable[[Run], object]) -> np.ndarray:
        """Return `read_value` of each run as a (seeds, labels, ...) array."""
        values = np.array([read_value(run) for run in self.runs.values()])
        return values.reshape(len(self.seeds), len(self.labels), *values.shape[1:])

    def has_stage(self, stage: str, in_run: bool = False) -> bool:
        """Whether the counts of `stage` are available, over all seeds or with `in_run` within each run."""
        if stage in ("queries", "misclassified"):
            return True
        is_comparable = in_run or self.starts_at_first_seed or stage == "confirmed"
        if stage == "kinds":
            return (
                is_comparable
                and self.is_validated
                and all(audit.mode_counts is not None for audit in self.audits.values())
            )
        return is_comparable and (self.has_realism if stage == "realistic" else self.is_validated)

    def count_stage(self, stage: str, in_run: bool = False) -> np.ndarray:
        """Return (seeds, labels) counts of an available stage. `in_run` compares attacks within runs only."""
        if stage in ("queries", "misclassified"):
            return self.map_runs(lambda run: getattr(run, stage).sum())
        if stage == "confirmed":
            return self.map_runs(lambda run: run.audit and run.audit.confirmed)
        return self.map_runs(lambda run: len(select_attacks(run, stage, in_run)))

    def sum_stage(self, stage: str) -> int | None:
        return int(self.count_stage(stage).sum()) if self.has_stage(stage) else None

    @cached_property
    def rates(self) -> np.ndarray:
        """The (seeds, labels) attack success rates: the fraction of queries that were misclassified."""
        return self.count_stage("misclassified") / self.budget

    @property
    def seconds(self) -> float | None:
        """The search time, prorated to the grid; None unless the summary timed exactly the finished runs."""
        current = self.summary.queries == len(self.finished) * self.budget
        seconds = self.summary.search_seconds
        return seconds * len(self.runs) / len(self.finished) if current and seconds else None


def select_attacks(run: Run, stage: str, in_run: bool = False) -> np.ndarray:
    """Return an audited run's distinct attacks, the realistic ones among them, or each failure mode's first."""
    assert run.audit
    attacks = run.audit.attacks
    flag = "new_kind" if stage == "kinds" else "distinct"
    mask: np.ndarray = attacks[f"{flag}_in_run" if in_run else flag]
    if stage == "realistic":
        mask = mask & attacks["realistic"]
    return attacks.compress(mask)
