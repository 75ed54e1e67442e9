"""`compare` for natural runs."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.evaluation.comparison.adapter import Outcomes, Run
from advattack.evaluation.comparison.images import RealImageAdapter, matches_manifest
from advattack.natural import failures, shards
from advattack.natural.config import NaturalConfig
from advattack.natural.context import ExperimentContext, limit_library_threads
from advattack.storage.failures import Failures
from advattack.tasks.classification import Classification

type NaturalRun = Run[NaturalConfig]


class NaturalAdapter(RealImageAdapter[NaturalConfig]):
    """`min_confidence` is a threshold on scores, so the verdict's searches ignore it for every model."""

    def find_unsupported_setting(self, experiment: NaturalConfig) -> str | None:
        if type(experiment.task) is Classification:
            return None
        return (
            f"compare and repair require task=classification, got task={experiment.task.kind}: they count wrong "
            "top-1 predictions. Run each model with this task, and compare their reports."
        )

    def is_score_free(self, run: NaturalRun) -> bool:
        return run.experiment.min_confidence is None and super().is_score_free(run)

    def configure_search(
        self, old: NaturalRun, experiment: NaturalConfig, *, for_examples: bool
    ) -> NaturalConfig:
        if not for_examples:
            search = dataclasses.replace(experiment.search, shrink=False)
            experiment = dataclasses.replace(experiment, search=search, audit=False)
        return dataclasses.replace(experiment, control=0, survey=0)

    def build_score_free_experiment(self, old: NaturalRun, run: NaturalRun) -> NaturalConfig:
        return dataclasses.replace(super().build_score_free_experiment(old, run), min_confidence=None)

    def measure_score_free(
        self, old: NaturalRun, runs: Sequence[NaturalRun], output_directory: Path
    ) -> list[Outcomes]:
        outcomes = super().measure_score_free(old, runs, output_directory)
        if old.experiment.min_confidence is None:
            return outcomes
        warning = (
            f"The run has min_confidence={old.experiment.min_confidence:g}, but the verdict hides scores, so it "
            "counts every wrong prediction of each model."
        )
        return [dataclasses.replace(each, warnings=(*each.warnings, warning)) for each in outcomes]

    def read_fallback_outcomes(self, old: NaturalRun) -> Outcomes:
        if old.experiment.min_confidence is not None:
            raise AdvattackError(
                f"The model of {old.store.path} can no longer be loaded. Its stored search counts only failures "
                f"of min_confidence={old.experiment.min_confidence:g}, but the verdict counts every wrong "
                "prediction. Restore that model."
            )
        return super().read_fallback_outcomes(old)

    def load_failures(self, run: NaturalRun) -> Failures:
        return failures.load_failures(run.store, run.experiment, not shards.is_audited(run.store))

    def read_rows(self, run: NaturalRun) -> pd.DataFrame:
        return shards.read_outcomes(run.store).rename(columns={"right": "is_correct"})

    def hash_test_data(self, run: NaturalRun) -> str:
        with limit_library_threads():
            return ExperimentContext(run.experiment).compute_data_digest()

    def replay_failures(self, old: NaturalRun, new: NaturalRun) -> np.ndarray:
        if not matches_manifest(old):
            # Failures are rendered from source images at the model's size, which a checksum verifies.
            old = Run(old.store, new.experiment)
        return super().replay_failures(old, new)
