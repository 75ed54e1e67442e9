"""The models under attack: the paper's three, or custom ones."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from advattack.data.table import Table
from advattack.errors import AdvattackError, wrap_errors
from advattack.tabular.model_classes import FittedModel, get_model_classes, match_outputs
from advattack.tabular.row_schema import RowSchema

_ROWS_PER_THREAD = 2000
_PROBE_ROWS = 1000


class Victims(Protocol):
    """A set of models that are attacked together."""

    @property
    def names(self) -> Sequence[str]: ...

    def predict_probabilities(self, rows: pd.DataFrame) -> np.ndarray:
        """Return shape (rows, models, classes), with the classes in the table's order."""

    def retrain(self, rows: pd.DataFrame, labels: np.ndarray, seed: int) -> "Victims":
        """Return new models of the same types, fitted to `rows` and their class indices `labels`."""


class PaperVictims:
    """A decision tree, a random forest and XGBoost, with their libraries' defaults, on label-encoded rows."""

    names: Sequence[str] = ("decision_tree", "random_forest", "xgboost")

    def __init__(self, schema: RowSchema, rows: pd.DataFrame, labels: np.ndarray, seed: int, threads: int):
        from xgboost import XGBClassifier

        self.schema, self.threads = schema, threads
        forest = RandomForestClassifier(random_state=seed, n_jobs=threads)
        # Threads that share a sum change its last bits, so only whole trees and whole rows run in parallel.
        self.models = [
            DecisionTreeClassifier(random_state=seed),
            forest,
            XGBClassifier(random_state=seed, n_jobs=1),
        ]
        matrix = schema.encode(rows).astype(np.float32)
        for model in self.models:
            model.fit(matrix, labels)
        forest.n_jobs = 1
        self._forest = [(tree.tree_, tree.tree_.value[:, 0].copy()) for tree in forest.estimators_]

    def predict_probabilities(self, rows: pd.DataFrame) -> np.ndarray:
        return self.predict_encoded(self.schema.encode(rows))

    def predict_encoded(self, matrix: np.ndarray) -> np.ndarray:
        """As `predict_probabilities`, for the output of `RowSchema.encode`."""

        def predict_batch(batch: np.ndarray) -> np.ndarray:
            # The forest's own predict_proba gives the same, and adds 10 ms to each of a search's many calls.
            forest = sum(fractions.take(tree.apply(batch), 0) for tree, fractions in self._forest) / len(
                self._forest
            )
            single, _, boosted = self.models
            return np.stack([single.predict_proba(batch), forest, boosted.predict_proba(batch)], axis=1)

        batches = np.array_split(
            matrix.astype(np.float32), min(self.threads, len(matrix) // _ROWS_PER_THREAD + 1)
        )
        if len(batches) == 1:
            return predict_batch(batches[0])
        with ThreadPoolExecutor(len(batches)) as pool:
            return np.concatenate(list(pool.map(predict_batch, batches)))

    def retrain(self, rows: pd.DataFrame, labels: np.ndarray, seed: int) -> Victims:
        return PaperVictims(self.schema, rows, labels, seed, self.threads)


@dataclass(frozen=True)
class CustomVictims:
    """Fitted models with `predict_proba`. They see the table's own columns and types, and are never changed."""

    models: dict[str, FittedModel]
    orders: dict[str, list[int]]  # for each of the table's classes, the index of the model's output
    schema: RowSchema
    notes: tuple[str, ...] = ()

    @classmethod
    def from_models(
        cls,
        models: dict[str, FittedModel],
        table: Table,
        schema: RowSchema,
        declared: Sequence[object] | None,
    ) -> "CustomVictims":
        """Match each model's outputs to the classes of `table`. `declared` is dataset.model_classes."""
        codes, rng = table.labels.codes, np.random.default_rng(0)
        pools = [np.flatnonzero(codes == code) for code in np.unique(codes)]
        chosen = np.concatenate([rng.permutation(pool)[:_PROBE_ROWS] for pool in pools])
        orders, notes = {}, []
        for name, model in models.items():
            probabilities = _predict_checked(name, model, table.features.take(chosen))
            orders[name], note = match_outputs(
                name, model, table.labels, declared, probabilities, codes[chosen]
            )
            notes += [note] if note else []
        return cls(models, orders, schema, tuple(notes))

    @property
    def names(self) -> Sequence[str]:
        return list(self.models)

    def predict_probabilities(self, rows: pd.DataFrame) -> np.ndarray:
        probabilities = [
            _predict_checked(name, model, rows)[:, self.orders[name]] for name, model in self.models.items()
        ]
        return np.stack(probabilities, axis=1)

    def retrain(self, rows: pd.DataFrame, labels: np.ndarray, seed: int) -> Victims:
        """Refit clones if scikit-learn can make them, and otherwise fit the paper's three models."""
        if not all(map(_is_cloneable, self.models.values())):
            return PaperVictims(self.schema, rows, labels, seed, threads=1)
        return self.refit(rows, labels, seed)

    def refit(self, rows: pd.DataFrame, labels: np.ndarray, seed: int = 0) -> "CustomVictims":
        """Return clones fitted to `rows`. Raises AdvattackError if a model cannot be cloned or fitted."""
        copies = {}
        for name, model in self.models.items():
            if not _is_cloneable(model):
                raise AdvattackError(
                    f"The model {name} cannot be fitted again: that needs fit and get_params, as in scikit-learn."
                )
            with wrap_errors(f"Cannot retrain {name}"):
                model_copy = clone(model)
                model_copy.set_params(
                    **{key: seed for key in model_copy.get_params() if key.endswith("random_state")}
                )
                outputs, known = np.array(self.orders[name])[labels], np.array(get_model_classes(model))
                model_copy.fit(_prepare_input(model, rows), known[outputs] if len(known) else outputs)
            copies[name] = model_copy
        return replace(self, models=copies)

    def compute_fingerprints(self, features: pd.DataFrame) -> dict[str, str]:
        """Hash each model's outputs. Shuffled rows distinguish models that agree on their training rows."""
        rng = np.random.default_rng(0)
        real = features.take(rng.integers(len(features), size=_PROBE_ROWS)).reset_index(drop=True)
        shuffled = pd.DataFrame({name: real[name].array.take(rng.permutation(len(real))) for name in real})
        probabilities = self.predict_probabilities(pd.concat([real, shuffled], ignore_index=True)).astype(
            np.float32
        )
        return {
            name: hashlib.sha256(probabilities[:, index, 1:].tobytes()).hexdigest()
            for index, name in enumerate(self.names)
        }


def filter_known_rows(models: dict[str, FittedModel], table: Table) -> Table:
    """Drop the rows outside a column's declared values, if a model fails on those values."""
    for name, model in models.items():
        if not hasattr(model, "predict_proba"):
            raise AdvattackError(
                f"The model {name} ({type(model).__name__}) has no predict_proba. "
                "Pass a fitted classifier or pipeline that has one."
            )
        if absent := [c for c in getattr(model, "feature_names_in_", ()) if c not in table.features]:
            raise AdvattackError(
                f"The model {name} was fitted with {absent[0]}, which is not a feature here."
            )
    masks = {
        name: _is_among(table.features[name], rule.values)
        for name, rule in table.columns.items()
        if rule.values
    }
    unknown = [name for name, mask in masks.items() if not mask.all()]
    if not unknown or _can_predict(models, table, unknown):
        return table
    for name in unknown[::-1]:  # a list may be there only to limit the attacker
        others = [other for other in unknown if other != name]
        if others and _can_predict(models, _filter_rows(table, masks, others), [name]):
            unknown = others
    return _filter_rows(table, masks, unknown)


def _is_among(cells: pd.Series, values: Sequence[object]) -> np.ndarray:
    return np.asarray(
        cells.isna() | cells.isin(values) | cells.astype(str).isin([str(v) for v in values]), bool
    )


def _filter_rows(table: Table, masks: dict[str, np.ndarray], names: list[str]) -> Table:
    mask = np.all([masks[name] for name in names], axis=0)
    settings = " and ".join(f"dataset.columns.{name}.values" for name in names)
    if not mask.any():
        raise AdvattackError(f"The model fails on the table, and no row is within {settings}.")
    note = f"{(~mask).sum():,} rows are left out: they are outside {settings}, and the model fails on them."
    table = table.select_rows(mask, note)
    features = table.features.copy(deep=False)
    for name in names:
        if features[name].dtype == "category":  # XGBoost refuses an unknown category that no row has
            unknown = features[name].cat.categories.to_series()
            unknown = unknown[~_is_among(unknown, table.columns[name].values or ())]
            features[name] = features[name].cat.remove_categories(unknown.tolist())
    return replace(table, features=features)


def _can_predict(models: dict[str, FittedModel], table: Table, names: list[str]) -> bool:
    """Return whether every model can score a row with each value of the columns `names`."""
    rows = table.features[np.any([~table.features[name].duplicated() for name in names], axis=0)]
    try:
        for name, model in models.items():
            _predict_checked(name, model, rows[: 10 * _PROBE_ROWS])
    except AdvattackError:
        return False
    return True


def _predict_checked(name: str, model: FittedModel, rows: pd.DataFrame) -> np.ndarray:
    """Return validated (rows, model classes) probabilities. A single output is the second of two classes."""
    fix = (
        "It must be fitted, and take the table without its label. If it doesn't know a category, list those "
        "that it knows in dataset.columns.NAME.values."
    )
    with wrap_errors(f"The model {name} failed", fix):
        output = np.asarray(model.predict_proba(_prepare_input(model, rows)), float)
    if output.ndim not in (1, 2) or len(output) != len(rows):
        raise AdvattackError(
            f"The model {name} gave shape {output.shape} for {len(rows)} rows. Expected (rows, classes)."
        )
    if not ((output >= 0) & (output <= 1)).all():
        raise AdvattackError(f"The model {name} gave NaN or values outside 0 to 1, not probabilities.")
    return output if output.size > len(rows) else np.column_stack([1 - output, output])


def _is_cloneable(model: FittedModel) -> bool:
    return hasattr(model, "get_params") and hasattr(model, "fit")


def _prepare_input(model: FittedModel, rows: pd.DataFrame) -> object:
    """A copy of `rows`, in the form that `model` was fitted to."""
    if hasattr(model, "feature_names_in_"):
        return rows[list(model.feature_names_in_)].copy()
    return rows.to_numpy(copy=True) if hasattr(model, "n_features_in_") else rows.copy()
