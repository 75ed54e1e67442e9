"""`compare` for natural runs of an `InstanceTask`. A case is an image, with the fraction of its instances that fail."""

import dataclasses

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.evaluation.comparison.adapter import Outcomes
from advattack.evaluation.comparison.examples import OUTCOME, SAMPLE_SIZE, build_group_elements
from advattack.evaluation.comparison.natural import NaturalAdapter, NaturalRun
from advattack.natural import shards
from advattack.natural.config import NaturalConfig
from advattack.natural.context import limit_library_threads
from advattack.natural.instances.context import InstanceContext
from advattack.natural.report.explorer import build_explorer
from advattack.natural.schema import NaturalManifest
from advattack.reporting.document import Element
from advattack.reporting.explorer import Case, Explorer

INSTANCE_KEY = ["source", "instance"]


class InstancesAdapter(NaturalAdapter):
    """Without ground truth, every search takes the old model's clean predictions for it."""

    def find_unsupported_setting(self, experiment: NaturalConfig) -> str | None:
        return None

    def hash_model(self, experiment: NaturalConfig) -> str:
        return InstanceContext(experiment).problem.fingerprint

    def is_score_free(self, run: NaturalRun) -> bool:
        return run.experiment.predictions_only

    def configure_checks(self, old: NaturalRun, experiment: NaturalConfig) -> NaturalConfig:
        if not (NaturalManifest.from_json(old.store.manifest).is_labeled or self.is_model_available(old)):
            raise AdvattackError(
                f"The model of {old.store.path} can no longer be loaded, and its predictions stand for the ground "
                "truth. Restore that model."
            )
        return super().configure_checks(old, experiment)

    def configure_search(
        self, old: NaturalRun, experiment: NaturalConfig, *, for_examples: bool
    ) -> NaturalConfig:
        if not NaturalManifest.from_json(old.store.manifest).is_labeled:
            reference = old.experiment.reference or old.experiment.classifier
            experiment = dataclasses.replace(experiment, reference=reference)
        return super().configure_search(old, experiment, for_examples=for_examples)

    def build_score_free_experiment(self, old: NaturalRun, run: NaturalRun) -> NaturalConfig:
        experiment = self.configure_search(old, run.experiment, for_examples=False)
        return dataclasses.replace(experiment, predictions_only=True, check=False)

    def find_changed_input(self, old: NaturalRun, new: NaturalRun) -> str | None:
        digest = old.store.manifest["data"]
        # The digest covers preprocessed images, so it also differs where the two models' preprocessing does.
        if digest != new.store.manifest["data"] and not self.is_model_available(old):
            return "data, or the preprocessing of a model that can no longer be loaded,"
        old_instances, new_instances = (
            self.read_rows(run)[INSTANCE_KEY].drop_duplicates() for run in (old, new)
        )
        if not np.array_equal(old_instances, new_instances):
            raise AdvattackError(
                f"The two models are tested on different {_get_noun(old)}, so they cannot be paired. Run the old "
                "model on the classes that both have."
            )
        return None

    def read_outcomes(self, run: NaturalRun) -> Outcomes:
        rows, task = self.read_rows(run), NaturalManifest.from_json(run.store.manifest).task
        has_backgrounds = rows["is_background"].any()
        measure = f"{_get_noun(run).capitalize()}{' and backgrounds' if has_backgrounds else ''} that fail"
        outcomes = dataclasses.replace(super().read_outcomes(run), measure=measure)
        if not (task and task.score_name):
            return outcomes
        losses = 1 - rows.groupby("source")["clean_score"].mean()
        return dataclasses.replace(outcomes, clean=losses, clean_measure=f"Clean {task.score_name}")

    def read_aligned_outcomes(self, old: NaturalRun, run: NaturalRun) -> Outcomes:
        return self.read_outcomes(run)

    def aggregate_by_case(self, run: NaturalRun, is_failure: np.ndarray) -> pd.Series:
        instance_counts = self.read_rows(run).groupby("source")["instance"].nunique()
        return (super().aggregate_by_case(run, is_failure) / instance_counts).dropna()

    def replay_failures(self, old: NaturalRun, new: NaturalRun) -> np.ndarray:
        with limit_library_threads():
            context, rows = InstanceContext(new.experiment), self.get_failure_sample(old).index
            context.calibrate_model()
            images = [[*failures.itertuples()] for _, failures in rows.groupby("image")]
            reproduces = np.zeros(len(rows), bool)
            with context.create_pool() as pool:
                for failures, verdicts in zip(images, pool.map(context.replay_failures, images), strict=True):
                    reproduces[[row.Index for row in failures]] = verdicts
        return reproduces

    def build_examples(self, old: NaturalRun, new: NaturalRun, reproduces: np.ndarray) -> list[Element]:
        key = ["seed", *INSTANCE_KEY]
        replayed, old_rows = self.get_failure_sample(old).index[key], shards.read_outcomes(old.store)
        survivors = old_rows.loc[old_rows["right"] & ~old_rows["failed"], key]
        new_rows = shards.read_outcomes(new.store).merge(survivors)
        replay_note = "The old run's search, replayed on the new model. The outputs are the old model's"
        groups = {
            "New failures": (
                new,
                shards.select_headline_failures(new_rows),
                f"The new model's own search, on {_get_noun(old)} where the old run found no failure",
            ),
            "Old failures that reproduce": (old, old_rows.merge(replayed[reproduces]), replay_note),
            "Old failures that no longer reproduce": (
                old,
                old_rows.merge(replayed[~reproduces]),
                replay_note,
            ),
        }
        return build_group_elements(
            [
                (title, len(rows), _build_cases(run, rows, title, number), note)
                for number, (title, (run, rows, note)) in enumerate(groups.items())
            ],
            "They are chosen across classes.",
        )


def _get_noun(run: NaturalRun) -> str:
    return NaturalManifest.from_json(run.store.manifest).noun


def _build_cases(run: NaturalRun, rows: pd.DataFrame, title: str, group_number: int) -> list[Case]:
    explorer = build_explorer(run.store, rows) if len(rows) else None
    return [
        dataclasses.replace(case, id=f"{group_number}-{case.id}", facets={OUTCOME: [title], **case.facets})
        for case in (explorer.cases[:SAMPLE_SIZE] if isinstance(explorer, Explorer) else ())
    ]
