"""`dataset.rules`: conditions that every row satisfies. An equality recomputes the column on its left."""

import ast
import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from pandas.api import types

from advattack.data.table import find_column
from advattack.data.table_labels import suggest_value
from advattack.errors import AdvattackError, wrap_errors
from advattack.tabular.columns import Column, find_differences, to_floats
from advattack.tabular.expressions import evaluate, find_column_nodes, find_compared_literals, parse

_FLOAT64_TOLERANCE = 1e-12  # relative error of arithmetic
_FLOAT32_TOLERANCE = 1e-6  # relative error of numbers stored in 32 bits or as text


@dataclass(frozen=True)
class Rule:
    """One parsed condition."""

    text: str
    condition: ast.expr
    names: tuple[str, ...]  # of its columns
    tolerance: float
    result: Column | None = None  # the column that it recomputes
    decimals: int | None = None  # that the table rounds the result to

    def is_satisfied(self, rows: pd.DataFrame) -> np.ndarray:
        """Return a boolean (rows,) mask. As in SQL, a row with a missing operand is no violation."""
        known = rows[list(self.names)].notna().all(axis=1).to_numpy()
        if self.result is None or self.result.codes is not None:
            is_met = self._evaluate_tree(self.condition, rows, known)
        else:
            exact = self._evaluate_tree(self._formula, rows, known).astype(float)
            tolerance = 0 if self.decimals is None else 0.5 * 10.0**-self.decimals
            tolerance += _FLOAT64_TOLERANCE + np.abs(exact) * (
                _FLOAT64_TOLERANCE if self.result.type == "integer" else _FLOAT32_TOLERANCE
            )
            is_met = np.isfinite(exact) & (
                np.abs(to_floats(rows[self.result.name])[known] - exact) <= tolerance
            )
        satisfied = ~known
        satisfied[known] = is_met
        return satisfied

    def recompute(self, before: pd.DataFrame, after: pd.DataFrame) -> pd.Series:
        """Return the result column, recomputed where an input changed.

        A value that does not fit the dtype is not written, so that row violates the rule.
        """
        assert self.result
        cells = after[self.result.name]
        inputs = [name for name in self.names if name != self.result.name]
        stale = np.any([find_differences(before[name], after[name]) for name in inputs], axis=0)
        stale &= after[inputs].notna().all(axis=1).to_numpy()
        values = self._evaluate_tree(self._formula, after, stale)
        if self.result.codes is None:
            values = values.astype(float)
            decimals = 0 if cells.dtype.kind in "iu" else self.decimals
            values = values if decimals is None else values.round(decimals)
            dtype = getattr(cells.dtype, "numpy_dtype", cells.dtype)
            limits = np.iinfo(dtype) if dtype.kind in "iu" else np.finfo(dtype)
            fits = (values >= limits.min) & (values < limits.max + 1.0)
        else:
            known = {code: code for code in cells.cat.categories} if cells.dtype == "category" else None
            known = known or {code: code for code in self.result.codes}
            values = np.array([known.get(value) for value in values.tolist()], object)
            fits = pd.notna(values)
        cells = cells.copy()
        cells.iloc[np.flatnonzero(stale)[fits]] = pd.Series(values[fits]).astype(cells.dtype).array
        return cells

    def describe(self) -> str:
        if self.result is None:
            return self.text
        precision = "" if self.decimals is None else f" to {self.decimals} decimals"
        return f"{self.text} ({self.result.name} is recomputed{precision})"

    @property
    def _formula(self) -> ast.expr:
        assert isinstance(self.condition, ast.Compare)
        return self.condition.comparators[0]

    def _evaluate_tree(self, tree: ast.expr, rows: pd.DataFrame, mask: np.ndarray) -> np.ndarray:
        columns = {node.id: _to_operand(rows[node.id][mask]) for node in find_column_nodes(tree)}
        with wrap_errors(f"Cannot apply the rule {self.text}", "Check the types of its columns."):
            return np.broadcast_to(evaluate(tree, columns, self.tolerance), int(mask.sum()))


class Rules:
    """All rules of a table, with the derived columns in dependency order."""

    def __init__(self, texts: Sequence[str], rows: pd.DataFrame, columns: Sequence[Column]) -> None:
        """Parse `texts`. The table's `rows` show the rounding, and `columns` may be recomputed."""
        derivable = {column.name: column for column in columns}
        self.all = [_parse_rule(text, rows, derivable) for text in texts]
        column_by_name = {column.name: column for column in columns}
        for rule in self.all:
            _validate_literals(rule, rows, column_by_name)
        self.names = list(dict.fromkeys(name for rule in self.all for name in rule.names))
        by_result = {rule.result.name: rule for rule in self.all if rule.result}
        inputs_by_result = {name: [n for n in rule.names if n != name] for name, rule in by_result.items()}
        try:
            order = list(graphlib.TopologicalSorter(inputs_by_result).static_order())
        except graphlib.CycleError as error:
            raise AdvattackError(
                f"dataset.rules compute {' from '.join(error.args[1])}. Remove one of those equalities."
            ) from None
        self.derived = {name: by_result[name] for name in order if name in by_result}

    def are_satisfied(self, rows: pd.DataFrame) -> np.ndarray:
        """Return a boolean (rows,) mask: the row satisfies every rule."""
        return np.all([np.ones(len(rows), bool), *(rule.is_satisfied(rows) for rule in self.all)], axis=0)

    def recompute(self, before: pd.DataFrame, after: pd.DataFrame) -> None:
        """Bring the derived columns of `after` up to date, in place."""
        for name, rule in self.derived.items():
            after[name] = rule.recompute(before, after)

    def describe_violations(self, rows: pd.DataFrame) -> list[str]:
        """Return a warning for each rule that `rows` violate.

        Raises:
            AdvattackError: More than half of the rows violate a rule.
        """
        notes = []
        for rule in self.all:
            if len(violations := rows[~rule.is_satisfied(rows)]):
                cells = ", ".join(f"{name} = {violations[name].iloc[0]}" for name in rule.names[:6])
                message = (
                    f"{len(violations):,} of the table's {len(rows):,} rows break the rule {rule.text}, "
                    f"first data row {violations.index[0] + 1:,} ({cells:.200})."
                )
                if len(violations) > len(rows) / 2:
                    raise AdvattackError(f"{message} Correct the rule in dataset.rules, or remove it.")
                notes.append(f"{message} evade leaves those rows out.")
        return notes


def _parse_rule(text: str, rows: pd.DataFrame, derivable: dict[str, Column]) -> Rule:
    """Parse one rule. A column's first equality removes it from `derivable`; later ones are only checked."""
    condition = parse(text)
    for node in (nodes := find_column_nodes(condition)):
        node.id = find_column(node.id, rows, f"The rule {text}")
    if not (names := tuple(dict.fromkeys(node.id for node in nodes))):
        raise AdvattackError(f"The rule {text} names no column. Put `backticks`, not quotes, around a name.")
    has_float32 = any(str(rows[name].dtype).lower().startswith("float32") for name in names)
    rule = Rule(text, condition, names, _FLOAT32_TOLERANCE if has_float32 else _FLOAT64_TOLERANCE)
    match condition:
        case ast.Compare(ast.Name(left), [ast.Eq()], [right]) if left in derivable:
            inputs = {node.id for node in find_column_nodes(right)}
            if inputs and left not in inputs:
                exact = replace(rule, result=(column := derivable.pop(left)))
                quantized = replace(exact, decimals=column.decimals)
                return (
                    quantized
                    if quantized.is_satisfied(rows).sum() > exact.is_satisfied(rows).sum()
                    else exact
                )
    return rule


def _validate_literals(rule: Rule, rows: pd.DataFrame, used_columns: Mapping[str, Column]) -> None:
    """Refuse a literal that its column can never hold, since the comparison would be constant.

    A numeric range may reach any number, and a bound on numbers or on ignored text (a date) need not occur.
    """
    for name, literal, is_equality in find_compared_literals(rule.condition):
        column, is_text = used_columns.get(name), isinstance(literal, str)
        declared_values = column.values if column else None
        is_enumerated = declared_values is not None
        if not ((is_text and is_equality) or (is_enumerated and (is_text or is_equality))):
            continue
        known_values = list(dict.fromkeys([*rows[name].dropna().unique().tolist(), *(declared_values or ())]))
        candidates = [value for value in known_values if isinstance(value, str) == is_text]
        if not candidates:  # `evaluate` reports a comparison of text with a number
            continue
        if literal in candidates or (
            not is_text and np.isclose(np.array(candidates, float), float(literal), rule.tolerance, 0).any()
        ):
            continue
        raise AdvattackError(
            f"The rule {rule.text} names {literal!r}, and column {name} has no such value. "
            f"{suggest_value(literal, known_values)} Correct or remove it, or list it in dataset.columns.{name}.values."
        )


def _to_operand(cells: pd.Series) -> np.ndarray:
    values = cells.cat.categories if cells.dtype == "category" else cells
    numeric = types.is_numeric_dtype(values) or types.infer_dtype(values) == "boolean"
    return cells.to_numpy(float if numeric else object)
