"""Runs one seed, from its sample to its outcome. Seeds are independent, so each may run in its own process."""

from threadpoolctl import threadpool_limits

from advattack.tabular import evade_attack
from advattack.tabular.criterion import TabularCriterion
from advattack.tabular.row_schema import RowSchema
from advattack.tabular.sample import Sample
from advattack.tabular.searches import CtganSmote, Evade
from advattack.tabular.seed_context import ScoredRows, SeedContext, get_accuracies
from advattack.tabular.shards import SeedOutcome
from advattack.tabular.threat_model import ThreatModel
from advattack.tabular.victims import PaperVictims, Victims


def build_seed_context(
    seed: int,
    schema: RowSchema,
    sample: Sample,
    custom_victims: Victims | None,
    criterion: TabularCriterion,
    threads: int,
) -> SeedContext:
    """Fit the default models unless there are `custom_victims`, and score the test rows."""
    victims = custom_victims or PaperVictims(schema, *sample.training, seed, threads)
    rows = sample.rows[sample.in_test]
    test = ScoredRows(rows, sample.labels[sample.in_test], victims.predict_probabilities(rows))
    return SeedContext(seed, schema, sample, victims, criterion, test)


def run_seed(
    seed: int,
    threat_model: ThreatModel,
    sample: Sample,
    custom_victims: Victims | None,
    search: CtganSmote | Evade,
    criterion: TabularCriterion,
    leaks: dict[str, float],
    threads: int,
) -> tuple[int, SeedOutcome]:
    """Run `search` on `sample`. Return `seed` with the outcome, since parallel jobs finish in any order."""
    context = build_seed_context(seed, threat_model.schema, sample, custom_victims, criterion, threads)
    clean_metrics = context.compute_metrics("test", "alone", context.test)
    outcome = SeedOutcome(
        evaluations=[context.build_evaluations("test", context.test, True).assign(success=False)],
        metrics=clean_metrics,
        figures={"test_rows": len(context.test.rows), "clean_accuracy": get_accuracies(clean_metrics)},
        leaks=leaks,
    )
    outcome.notes += [
        f"The model {metrics['model']} ranks the rows worse than chance. If its classes mean other values of the "
        "label than they say, list those in dataset.model_classes."
        for metrics in clean_metrics
        if custom_victims and float(metrics["auc"]) < 0.4
    ]
    if isinstance(search, Evade):
        evade_attack.run_evasion(context, search, threat_model, outcome)
    else:
        from advattack.tabular import boundary_attack

        with threadpool_limits(1):  # the number of threads would change the last bits of CTGAN's mixtures
            boundary_attack.run_synthesis(context, search, outcome)
    return seed, outcome
