"""The lifecycle steps of `advattack evaluate`."""

from functools import cached_property

from advattack.evaluation.config import EvaluationConfig
from advattack.evaluation.plan import EvaluationPlan
from advattack.evaluation.schema import EvaluationManifest
from advattack.evaluation.summary import write_summary
from advattack.evaluation.work_unit import evaluate_work_unit
from advattack.natural.oracle import Oracle
from advattack.natural.runner import ImageSearchRunner
from advattack.storage import ResultStore


class EvaluationRunner(ImageSearchRunner[EvaluationConfig]):
    @cached_property
    def plan(self) -> EvaluationPlan:
        return EvaluationPlan(self.config, self.context.ranges, self.context.shape)

    def build_manifest(self) -> EvaluationManifest:
        return EvaluationManifest(
            **super().build_manifest().model_dump(),
            groups={name: ranges.names for name, ranges in self.plan.groups.items()},
            max_strength=self.config.max_strength,
            conditions=tuple(self.plan.conditions),
        )

    def run_unit(self, unit: int, oracle: Oracle, store: ResultStore) -> None:
        evaluate_work_unit(self.config, self.plan, unit, oracle, store)

    def write_summary(self, store: ResultStore) -> None:
        write_summary(store, self.config.task, self.unaudited_reason)
