"""`compare` for `search=evade`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np
import pandas as pd

from advattack.errors import AdvattackError
from advattack.evaluation.comparison.adapter import Adapter, Outcomes, Run
from advattack.experiment.config import hash_values
from advattack.reporting.document import Element, Table
from advattack.tabular.config import TabularConfig
from advattack.tabular.criterion import TabularCriterion
from advattack.tabular.evade_attack import attempt_evasion, select_attacked_rows
from advattack.tabular.evasion import evade
from advattack.tabular.layout import CHANGES, ROWS
from advattack.tabular.schema import TabularManifest
from advattack.tabular.searches import Evade
from advattack.tabular.training_rows import cast_like
from advattack.tabular.victims import Victims

EXAMPLE_COUNT = 8

type TabularRun = Run[TabularConfig]


@dataclasses.dataclass(frozen=True)
class _PredictionsOnly:
    """Replaces the probabilities of `victims` by one-hot predictions."""

    victims: Victims
    criterion: TabularCriterion

    def predict_probabilities(self, rows: pd.DataFrame) -> np.ndarray:
        probabilities = self.victims.predict_probabilities(rows)
        return np.eye(probabilities.shape[2])[self.criterion.predict_classes(probabilities)]


class TabularAdapter(Adapter[TabularConfig]):
    """A case is one test row, however many seeds tested it."""

    model_settings = ("classifier", "models", "refit")

    def find_unsupported_setting(self, experiment: TabularConfig) -> str | None:
        if experiment.search.kind == "evade":
            return None
        return (
            f"On a table, compare and repair need a run of search=evade, got search={experiment.search.kind}."
        )

    def hash_model(self, experiment: TabularConfig) -> str:
        return hash_values(experiment.provenance)

    def find_changed_input(self, old: TabularRun, new: TabularRun) -> str | None:
        before, after = (TabularManifest.from_json(run.store.manifest).table for run in (old, new))
        is_same_file = old.store.manifest["table_sha256"] == new.store.manifest["table_sha256"]
        return None if is_same_file and before.classes == after.classes else "table"

    def is_model_available(self, run: TabularRun) -> bool:
        try:
            provenance = run.experiment.provenance
            run.store.verify_manifest({key: provenance[key] for key in ("model_sha256", "refit_sha256")})
        except AdvattackError:
            return False
        return True

    def measure_score_free(
        self, old: TabularRun, runs: Sequence[TabularRun], output_directory: Path
    ) -> list[Outcomes]:
        return [_build_outcomes(run, _evade_without_scores(run.experiment)) for run in runs]

    def aggregate_by_case(self, run: TabularRun, is_failure: np.ndarray) -> pd.Series:
        evaluations = run.store.evaluations(["set", "row"])
        seed_counts = evaluations.loc[evaluations["set"] == "test", "row"].value_counts()
        return (_read_evasions(run)["row"][is_failure].value_counts() / seed_counts).fillna(0)

    def read_outcomes(self, run: TabularRun) -> Outcomes:
        evaluations = run.store.evaluations(["set", "row", "success"])
        return _build_outcomes(run, evaluations[evaluations["set"] == "evade"])

    def replay_failures(self, old: TabularRun, new: TabularRun) -> np.ndarray:
        evasions, experiment = _read_evasions(old), new.experiment
        reproduces = np.zeros(len(evasions), bool)
        stored_rows = old.store.read(ROWS)
        attempted_rows = stored_rows[stored_rows["_set"] == "evade"]
        for seed, group in evasions.reset_index().groupby("seed"):
            rows = cast_like(attempted_rows.take(group["index"]), experiment.table.features)
            victims = experiment.custom_victims or experiment.build_seed_context(seed).victims
            reproduces[group.index] = experiment.criterion.is_adversarial(
                victims.predict_probabilities(rows), group["label"].to_numpy()
            )
        return reproduces

    def build_examples(self, old: TabularRun, new: TabularRun, reproduces: np.ndarray) -> list[Element]:
        before, after = _read_evasions(old), _read_evasions(new)
        groups = {
            "Old evasions that no longer reproduce": (old, before[~reproduces]),
            "Old evasions that reproduce": (old, before[reproduces]),
            "Rows that evade only the new model": (new, after[~after["row"].isin(before["row"])]),
        }
        return [
            Table(
                None,
                title,
                run.store.read(CHANGES)
                .merge(evasions[["seed", "row"]][:EXAMPLE_COUNT])
                .rename(columns=str.title),
            )
            for title, (run, evasions) in groups.items()
            if len(evasions)
        ]


def _build_outcomes(run: TabularRun, attempts: pd.DataFrame) -> Outcomes:
    """`attempts` has `row` and `success`. A row that only some of the run's models detect is not a case."""
    evaluations, criterion = run.store.evaluations(), run.experiment.criterion
    test = evaluations[evaluations["set"] == "test"]
    model_names = [column.removeprefix("p_") for column in evaluations if column.startswith("p_")]
    if len(TabularManifest.from_json(run.store.manifest).table.classes) == 2:
        predicted = test[[f"p_{name}" for name in model_names]].to_numpy() > criterion.threshold
    else:
        predicted = test[[f"predicted_{name}" for name in model_names]].to_numpy()
    is_error = predicted != test[["label"]].to_numpy()
    is_adversarial = is_error if criterion.target is None else predicted == criterion.target
    is_missed = criterion.applies_to(test["label"].to_numpy()) & is_adversarial.all(axis=1)
    cases = pd.concat([attempts, test[is_missed].assign(success=True)])
    return Outcomes(
        search=cases.astype({"success": float}).groupby("row")["success"].mean(),
        clean=pd.Series(is_error.mean(axis=1), test["row"]).groupby(level=0).mean(),
        measure="Rows evaded or missed",
    )


def _evade_without_scores(experiment: TabularConfig) -> pd.DataFrame:
    """Return the `row` and `success` of each seed's attacked rows, from a search that sees only predictions."""
    row_indices, successes = [], []
    for seed in experiment.seeds:
        context = experiment.build_seed_context(seed)
        victims = cast(Victims, _PredictionsOnly(context.victims, context.criterion))
        context = dataclasses.replace(context, victims=victims)
        test = context.score(context.test.rows, context.test.labels)
        if len(attacked := select_attacked_rows(context, test)):
            attempts = attempt_evasion(
                context, cast(Evade, experiment.search), experiment.threat_model, test.take(attacked), evade
            )
            row_indices += test.rows.index[attacked].tolist()
            successes += attempts.success.tolist()
    return pd.DataFrame({"row": np.array(row_indices, np.int64), "success": np.array(successes, bool)})


def _read_evasions(run: TabularRun) -> pd.DataFrame:
    """Return the successful attempts, indexed by their position among all attempts."""
    evaluations = run.store.evaluations(["seed", "set", "row", "label", "success"])
    attempts = evaluations[evaluations["set"] == "evade"].reset_index(drop=True)
    return attempts[attempts["success"]]
