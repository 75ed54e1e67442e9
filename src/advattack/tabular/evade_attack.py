"""`search=evade`: runs the search and its control on correctly classified rows, and validates the results."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pydantic import JsonValue

from advattack.errors import AdvattackError
from advattack.tabular import evasion
from advattack.tabular.dependencies import format_names
from advattack.tabular.moves import Moves, RowEditor
from advattack.tabular.oracle import Oracle
from advattack.tabular.sample import MIN_PER_CLASS
from advattack.tabular.searches import Evade
from advattack.tabular.seed_context import ScoredRows, SeedContext, get_accuracies
from advattack.tabular.shards import SeedOutcome
from advattack.tabular.threat_model import RowValidation, ThreatModel

Search = Callable[[Oracle, np.random.Generator], None]
_BATCH_CELLS = 3_000_000  # rows searched together, times their queries or moves: this bounds memory
_RETRAIN_FRACTION = 0.8


@dataclass(frozen=True)
class EvasionAttempts:
    """The best candidate for each row, validated independently of the search."""

    after: ScoredRows
    validation: RowValidation
    success: np.ndarray
    queries: np.ndarray
    seconds: float


def run_evasion(context: SeedContext, search: Evade, threat_model: ThreatModel, outcome: SeedOutcome) -> None:
    """Attack one seed's correctly classified test rows, and add the results to `outcome`."""
    test = context.test
    correct = select_attacked_rows(context, test)
    outcome.figures |= {
        "positives": int(context.criterion.applies_to(test.labels).sum()),
        "caught": len(correct),
    }
    if not len(correct):
        outcome.notes.append(
            "A seed made no attack: no positive test row is correctly classified by every model."
        )
        return
    before = test.take(correct)
    attempts = attempt_evasion(context, search, threat_model, before, evasion.evade)
    outcome.rows |= {"original": before.rows, "evade": attempts.after.rows}
    outcome.changed_cells += _list_changed_cells(before.rows, attempts)
    _record_attempts(context, search, "evade", attempts, outcome)
    if len(controls := correct[: search.control_rows]):
        control = attempt_evasion(context, search, threat_model, test.take(controls), evasion.search_randomly)
        _record_attempts(context, search, "random", control, outcome)

    probabilities = test.probabilities.copy()
    probabilities[correct[attempts.success]] = attempts.after.probabilities[attempts.success]
    attacked = context.compute_metrics("evade", "replaced", ScoredRows(test.rows, test.labels, probabilities))
    outcome.metrics += attacked
    outcome.figures["attacked_accuracy"] = get_accuracies(attacked)
    if len(successes := np.flatnonzero(attempts.success)):
        changed = attempts.validation.changed[attempts.success]
        outcome.figures["columns"] = {
            format_names(feature_group.names): float(changed[feature_group.names].any(axis=1).mean())
            for feature_group in threat_model.feature_groups
        }
        if search.retrain:
            try:
                outcome.figures["transfer"] = _measure_transfer(
                    context, before.take(successes), attempts.after.take(successes)
                )
            except AdvattackError as error:
                outcome.notes.append(f"Transfer was not measured. {error}")


def select_attacked_rows(context: SeedContext, scored: ScoredRows) -> np.ndarray:
    """Return the indices of the rows that every model classifies correctly and that satisfy the rules."""
    correct = context.criterion.is_correct(scored.probabilities, scored.labels).all(axis=1)
    return np.flatnonzero(correct & context.schema.rules.are_satisfied(scored.rows))


def attempt_evasion(
    context: SeedContext, search: Evade, threat_model: ThreatModel, before: ScoredRows, method: Search
) -> EvasionAttempts:
    """Search for an adversarial example of each row, then validate it.

    Args:
        context: The seed and its models.
        search: The query budget and the maximum number of changes.
        threat_model: The permitted changes.
        before: The rows to attack. It must not be empty.
        method: `evasion.evade` or `evasion.search_randomly`.

    Returns:
        One attempt for each row of `before`, in the same order.
    """
    started = time.perf_counter()
    rng = np.random.default_rng([context.seed, 1])
    moves = Moves(threat_model, context.sample.rows)
    width = min(search.max_changes, len(threat_model.feature_groups))
    batch_size = max(1, _BATCH_CELLS // max(search.budget, len(moves), 1000))
    best_rows, queries = [], []
    for indices in np.array_split(np.arange(len(before.rows)), math.ceil(len(before.rows) / batch_size)):
        batch = before.take(indices)
        editor = RowEditor(batch.rows, moves)
        oracle = Oracle(context.victims, context.criterion, editor, batch, search.budget, width)
        method(oracle, rng)
        best_rows.append(editor.apply_moves(np.arange(len(indices)), oracle.best))
        queries.append(oracle.queries)
    seconds = time.perf_counter() - started
    after = context.score(pd.concat(best_rows).set_axis(before.rows.index), before.labels)
    validation = threat_model.validate_rows(before.rows, after.rows, search.max_changes)
    return EvasionAttempts(
        after, validation, validation.valid & context.is_adversarial(after), np.concatenate(queries), seconds
    )


def _record_attempts(
    context: SeedContext, search: Evade, name: str, attempts: EvasionAttempts, outcome: SeedOutcome
) -> None:
    modification_counts, valid = attempts.validation.modification_counts, attempts.validation.valid
    counts = {
        "changes": pd.array(modification_counts, "Int64"),
        "queries": pd.array(attempts.queries, "Int64"),
    }
    outcome.evaluations.append(context.build_evaluations(name, attempts.after, valid, **counts))
    outcome.figures[name] = {
        "rows": len(modification_counts),
        "evaded": float(attempts.success.mean()),
        "evaded_by_changes": {
            str(k): float((attempts.success & (modification_counts <= k)).mean())
            for k in range(1, search.max_changes + 1)
        },
        "queries_per_row": float(attempts.queries.mean()),
        "seconds_per_row": attempts.seconds / len(modification_counts),
        "invalid": float(1 - valid.mean()),
    }


def _list_changed_cells(before: pd.DataFrame, attempts: EvasionAttempts) -> list[dict[str, object]]:
    """Return the modified cells of the successful attempts, as text."""
    old, new = (rows.astype(object).to_numpy() for rows in (before, attempts.after.rows))
    return [
        {
            "row": before.index[i],
            "column": before.columns[j],
            "before": str(old[i, j]),
            "after": str(new[i, j]),
        }
        for i, j in np.argwhere(attempts.validation.changed.to_numpy() & attempts.success[:, None])
    ]


def _measure_transfer(context: SeedContext, before: ScoredRows, after: ScoredRows) -> dict[str, JsonValue]:
    """Return the fraction of successes that evade retrained models which classify the original correctly.

    No model is evaluated on a row that it was retrained on. Custom models have no training split here, so
    they are cross-validated on two halves of the sample.
    """
    sample, rng = context.sample, np.random.default_rng([context.seed, 2])
    if sample.in_test.all():
        half = rng.random(len(sample.rows)) < 0.5
        folds = [
            (sample.rows[is_training], sample.labels[is_training], ~is_training)
            for is_training in (half, ~half)
        ]
    else:
        rows, labels = sample.training
        is_training = rng.random(len(rows)) < _RETRAIN_FRACTION
        folds = [(rows[is_training], labels[is_training], sample.in_test)]
    correct, evaded = [], []
    for rows, labels, is_held_out in folds:
        if np.bincount(labels, minlength=before.probabilities.shape[2]).min() < MIN_PER_CLASS // 2:
            raise AdvattackError("The table has too few rows of one class to retrain on.")
        victims = context.victims.retrain(rows, labels, int(rng.integers(2**31)))
        if (in_fold := before.rows.index.isin(sample.rows.index[is_held_out])).any():
            true_labels = before.labels[in_fold]
            correct.append(
                context.criterion.is_correct(victims.predict_probabilities(before.rows[in_fold]), true_labels)
            )
            evaded.append(
                context.criterion.compute_margins(
                    victims.predict_probabilities(after.rows[in_fold]), true_labels
                )
                < 0
            )
    was_correct, is_evaded = np.concatenate(correct), np.concatenate(evaded)
    rates: dict[str, JsonValue] = {
        name: float(is_evaded[mask, index].mean())
        for index, (name, mask) in enumerate(zip(victims.names, was_correct.T, strict=True))
        if mask.any()
    }
    if not (all_correct := was_correct.all(axis=1)).any():
        return {"models": rates}
    return {"models": rates, "every_model": float(is_evaded[all_correct].all(axis=1).mean())}
