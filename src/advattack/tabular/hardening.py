"""Generates adversarial examples of training rows, for adversarial training."""

from dataclasses import replace

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_predict
from tqdm import tqdm

from advattack.errors import AdvattackError
from advattack.tabular import evasion
from advattack.tabular.evade_attack import attempt_evasion
from advattack.tabular.sample import MIN_PER_CLASS
from advattack.tabular.searches import Evade
from advattack.tabular.seed_context import SeedContext
from advattack.tabular.threat_model import ThreatModel

BUDGET = 40  # queries per row: a near miss is as useful for training as a success
ROUND_FRACTION = 0.25  # of the defended rows, that one round attacks
_MIN_ROUND_SIZE, _MAX_ROUND_SIZE = 50, 20_000  # rows in a round


def find_training_evasions(
    context: SeedContext,
    search: Evade,
    threat_model: ThreatModel,
    fraction: float,
    rounds: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, pd.DataFrame]:
    """Attack training rows in rounds, each against models refitted to the examples so far.

    Args:
        context: The seed, whose sample has the training rows.
        search: The attack's settings. Its budget is capped at `BUDGET`.
        threat_model: The permitted changes.
        fraction: The fraction of the attacked classes' rows to defend.
        rounds: The number of attack rounds.
        rng: The source of row choices and search seeds.

    Returns:
        Indices into the training rows, and one modified row for each.
    """
    rows, labels = context.sample.training
    defended = rng.permutation(_select_defended_rows(context, threat_model, fraction, rng))
    round_size = min(
        len(defended), int(np.clip(ROUND_FRACTION * len(defended), _MIN_ROUND_SIZE, _MAX_ROUND_SIZE))
    )
    search = replace(search, budget=min(search.budget, BUDGET))
    origins, evasions = np.empty(0, int), rows[:0]
    for round_index in tqdm(range(rounds), unit="round", disable=None, leave=False):
        if round_index:
            fitted = pd.concat([rows, evasions]), np.append(labels, labels[origins])
            context = replace(context, victims=context.victims.retrain(*fitted, context.seed))
        chosen = defended.take(round_index * round_size + np.arange(round_size), mode="wrap")
        before = context.score(rows.take(chosen), labels[chosen])
        attempts = attempt_evasion(
            replace(context, seed=int(rng.integers(2**31))), search, threat_model, before, evasion.evade
        )
        is_usable = attempts.validation.valid & (attempts.validation.modification_counts > 0)
        origins = np.append(origins, chosen[is_usable])
        evasions = pd.concat([evasions, attempts.after.rows[is_usable]])
    return origins, evasions


def _select_defended_rows(
    context: SeedContext, threat_model: ThreatModel, fraction: float, rng: np.random.Generator
) -> np.ndarray:
    """Return the `fraction` of attacked rows whose class is best predicted by the immutable columns.

    An adversarial example of any other row is indistinguishable from another class, so training on it only
    costs accuracy.
    """
    rows, labels = context.sample.training
    if np.bincount(labels).min() < MIN_PER_CLASS // 2:
        raise AdvattackError(f"A repair needs {MIN_PER_CLASS // 2} training rows of each class.")
    mutable_names = {column.name for column in threat_model.modifiable_columns}
    is_immutable = [
        column.name not in mutable_names and rows[column.name].notna().any() for column in context.schema.used
    ]
    evidence = rng.random(len(rows))
    if any(is_immutable):
        model = HistGradientBoostingClassifier(max_iter=60, max_depth=4, early_stopping=False, random_state=0)
        probabilities = cross_val_predict(
            model, context.schema.encode(rows)[:, is_immutable], labels, cv=3, method="predict_proba"
        )
        evidence = probabilities[np.arange(len(rows)), labels]
    attacked = np.flatnonzero(context.criterion.applies_to(labels) & context.schema.rules.are_satisfied(rows))
    if not len(attacked):
        raise AdvattackError("No training row of the attacked class satisfies dataset.rules.")
    ranks = pd.Series(evidence[attacked]).groupby(labels[attacked]).rank(method="first", pct=True).to_numpy()
    return np.asarray(attacked[ranks > 1 - fraction])
