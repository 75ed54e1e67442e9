"""`search=ctgan_smote`: synthetic rows fitted to the test rows that every model misclassifies."""

import numpy as np
import pandas as pd

from advattack.tabular import synthesis
from advattack.tabular.searches import NO_CTGAN, CtganSmote
from advattack.tabular.seed_context import SeedContext, get_accuracies
from advattack.tabular.shards import SeedOutcome
from advattack.tabular.synthesis import EncodedRows

MIN_BOUNDARY_ROWS = 30  # fewer give a warning


def run_synthesis(context: SeedContext, search: CtganSmote, outcome: SeedOutcome) -> None:
    """Score the synthetic sets and two controls for one seed, and add the results to `outcome`."""
    is_boundary = context.is_adversarial(context.test)
    rows = context.test.rows[is_boundary]
    boundary = EncodedRows(context.schema.encode(rows), context.test.labels[is_boundary])
    sets: dict[str, dict[str, object]] = {}
    outcome.figures |= {
        "boundary_rows": len(rows),
        "boundary_positives": int(np.sum(boundary.labels == context.criterion.positive)),
        "sets": sets,
    }
    if not boundary.group_by_class(min_rows=2):
        outcome.notes.append(
            f"A seed made no attack: it has {len(rows)} boundary rows (test rows that every model misclassifies), "
            "and synthesis needs two of one class. Use more rows, or search=evade."
        )
        return
    outcome.notes += _collect_warnings(boundary, search)
    rng = np.random.default_rng([context.seed, 1])
    count = max(2, round(search.ratio * len(context.test.rows)))
    for name, synthetic in _synthesize_sets(context, boundary, count, search, rng).items():
        template = rows.take(rng.integers(len(rows), size=len(synthetic.labels)))
        scored = context.score(context.schema.decode(synthetic.matrix, template), synthetic.labels)
        valid = context.schema.allows(scored.rows)
        alone = context.compute_metrics(name, "alone", scored)
        appended = context.compute_metrics(name, "appended", context.test, scored)
        outcome.evaluations.append(context.build_evaluations(name, scored, valid))
        outcome.rows[name] = scored.rows
        outcome.metrics += alone + appended
        sets[name] = {
            "appended": get_accuracies(appended),
            "alone": get_accuracies(alone),
            "invalid": float(1 - valid.mean()),
        }
    outcome.figures["attacked_accuracy"] = sets["ctgan_smote" if search.uses_ctgan else "smote"]["appended"]


def _synthesize_sets(
    context: SeedContext, boundary: EncodedRows, count: int, search: CtganSmote, rng: np.random.Generator
) -> dict[str, EncodedRows]:
    discrete = [index for index, column in enumerate(context.schema.used) if column.values is not None]
    sets = {
        "shuffled": synthesis.sample_marginals(boundary, count, rng),
        "resampled": synthesis.resample_rows(boundary, count, rng),
    }
    if np.isnan(boundary.matrix).any():  # CTGAN and SMOTE refuse missing numbers
        medians = (
            pd.DataFrame(context.schema.encode(context.sample.rows)).quantile(interpolation="lower").fillna(0)
        )
        boundary = EncodedRows(np.where(np.isnan(boundary.matrix), medians, boundary.matrix), boundary.labels)
    sets = {"smote": synthesis.sample_smote(boundary, discrete, count, search.neighbors, context.seed)} | sets
    if not search.uses_ctgan:
        return sets
    synthetic = synthesis.sample_ctgan(boundary, discrete, count, search, context.seed)
    return {
        "ctgan_smote": synthesis.balance_classes(synthetic, discrete, search.neighbors, context.seed),
        "ctgan": synthetic,
    } | sets


def _collect_warnings(boundary: EncodedRows, search: CtganSmote) -> list[str]:
    conditions = {
        f"With fewer than {MIN_BOUNDARY_ROWS} boundary rows, the synthetic sets have little to learn from.": (
            len(boundary.labels) < MIN_BOUNDARY_ROWS
        ),
        "Only one class has two or more boundary rows, so SMOTE makes rows of that class alone.": (
            len(boundary.group_by_class(min_rows=2)) == 1
        ),
        "For CTGAN and SMOTE, missing numbers in the boundary rows became their column's median.": (
            np.isnan(boundary.matrix).any()
        ),
        "CTGAN did not run, so the attack is SMOTE alone. "
        + (NO_CTGAN if search.ctgan else "search.ctgan=true adds it."): not search.uses_ctgan,
    }
    return [warning for warning, applies in conditions.items() if applies]
