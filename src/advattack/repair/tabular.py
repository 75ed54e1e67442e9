"""`repair` for `search=evade`: refits the models to their training rows and evasions of those rows."""

import dataclasses
from pathlib import Path
from typing import cast

import joblib
import numpy as np
import pandas as pd

from advattack.data.table_files import PARQUET
from advattack.errors import AdvattackError, wrap_errors
from advattack.files import hash_file, require_file, write_atomically
from advattack.repair.base import Trainer
from advattack.tabular.config import Refit, TabularConfig
from advattack.tabular.dependencies import hash_rows
from advattack.tabular.hardening import find_training_evasions
from advattack.tabular.searches import Evade
from advattack.tabular.training_rows import TrainingRows

DEFAULT_ROUNDS = 3
DEFAULT_ATTACKED_FRACTION = 0.4
MODEL_SUFFIXES = (".joblib", ".pkl")
SUPPORTED_OPTIONS = ("control", "rounds", "share", "path", "seed")


class TabularTrainer(Trainer[TabularConfig]):
    """The output is the rows to fit or, under one of MODEL_SUFFIXES, the custom models fitted to them."""

    @property
    def training_path(self) -> Path | None:
        """The file of the rows that the custom models were fitted to."""
        refit = self.run.experiment.refit
        return self.options.path or (refit.path if refit else None)

    def hash_training_data(self) -> str | None:
        return hash_file(require_file(self.training_path, "repair.path")) if self.training_path else None

    def train_models(self, output_path: Path) -> tuple[TabularConfig, TabularConfig]:
        self._validate_options(output_path)
        experiment, saves_models = self.run.experiment, output_path.suffix.lower() in MODEL_SUFFIXES
        rows_path = self.work_directory / "rows.parquet" if saves_models else output_path
        paths = rows_path, self.work_directory / "control.parquet"
        if not all(path.exists() for path in paths):
            for rows, path in zip(self._build_training_rows(), paths, strict=True):
                rows.write(path, experiment.table)
        repaired, control = (dataclasses.replace(experiment, refit=Refit(path=path)) for path in paths)
        if saves_models and not output_path.exists() and repaired.custom_victims:
            models = repaired.custom_victims.models
            with (
                wrap_errors(f"Cannot save the model in {output_path}", "Give --to a .parquet file."),
                write_atomically(output_path) as file,
            ):
                joblib.dump(models if experiment.models else models["classifier"], file)
        assert repaired.training_rows is not None
        self.metadata = {
            "Rows to fit, over all seeds": len(repaired.training_rows.rows),
            "Rounds": self.options.rounds or DEFAULT_ROUNDS,
            "The control's rows": "the same, with each evasion replaced by its source row",
        }
        return repaired, control

    def _validate_options(self, output_path: Path) -> None:
        has_custom_models, default_options = bool(self.run.experiment.custom_models), type(self.options)()
        for name in (field.name for field in dataclasses.fields(self.options)):
            if name not in SUPPORTED_OPTIONS and getattr(self.options, name) != getattr(
                default_options, name
            ):
                raise AdvattackError(
                    f"repair.{name} is for images. A table takes {', '.join(SUPPORTED_OPTIONS)}."
                )
        if output_path.suffix.lower() not in (*PARQUET, *(MODEL_SUFFIXES if has_custom_models else ())):
            also = ", or a .joblib file for the fitted model" if has_custom_models else ""
            raise AdvattackError(f"Give --to a .parquet file for the rows to fit{also}.")
        if has_custom_models and not self.training_path:
            raise AdvattackError(
                "The run's rows are all test rows. Set repair.path to a file of the rows that the model was fitted to."
            )
        if self.options.path and not has_custom_models:
            raise AdvattackError(
                "The default models are repaired on the run's training split. Leave out repair.path."
            )

    def _build_training_rows(self) -> tuple[TrainingRows, TrainingRows]:
        """Return the training rows plus evasions of some, and for the control plus copies of their source rows."""
        experiment, options = self.run.experiment, self.options
        custom_victims, per_seed = experiment.custom_victims, []
        for seed in experiment.seeds[:1] if custom_victims else experiment.seeds:
            context = experiment.build_seed_context(seed)
            if custom_victims and self.training_path:
                training = _read_without_test_rows(experiment, self.training_path)
                sample = dataclasses.replace(context.sample, refit=training)
                context = dataclasses.replace(context, victims=custom_victims.refit(*training), sample=sample)
            source_indices, evasions = find_training_evasions(
                context,
                cast(Evade, experiment.search),
                experiment.threat_model,
                options.share or DEFAULT_ATTACKED_FRACTION,
                options.rounds or DEFAULT_ROUNDS,
                np.random.default_rng([seed, options.seed, 3]),
            )
            rows, labels = context.sample.training
            labels = np.append(labels, labels[source_indices])
            with_evasions, with_copies = (
                pd.concat([rows, evasions]),
                pd.concat([rows, rows.take(source_indices)]),
            )
            per_seed.append((with_evasions, with_copies, labels, np.full(len(labels), seed)))
        repaired, control, all_labels, seeds = zip(*per_seed, strict=True)
        labels_and_seeds = np.concatenate(all_labels), None if custom_victims else np.concatenate(seeds)
        return TrainingRows(pd.concat(repaired), *labels_and_seeds), TrainingRows(
            pd.concat(control), *labels_and_seeds
        )


def _read_without_test_rows(experiment: TabularConfig, path: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the rows and labels of `path`, without the rows that the run tests with."""
    training = TrainingRows.read(path, "repair.path", experiment.dataset, experiment.table)
    columns = experiment.schema.used
    is_test_row = np.isin(hash_rows(training.rows, columns), hash_rows(experiment.table.features, columns))
    if is_test_row.all():
        raise AdvattackError(
            f"Every row of {path} is one of the run's test rows. Give repair.path other rows."
        )
    return training.rows[~is_test_row], training.labels[~is_test_row]
