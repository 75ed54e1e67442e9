"""Runs a comparison: searches and replays each model, then writes the paired tests."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from advattack.errors import AdvattackError
from advattack.evaluation.comparison import report
from advattack.evaluation.comparison.adapter import (
    Adapter,
    Outcomes,
    Run,
    create_adapter,
    merge_failures,
    run_search,
)
from advattack.evaluation.comparison.config import CompareOptions
from advattack.evaluation.comparison.result import ComparisonResult, MeasuredModel, ModelPair
from advattack.experiment.analysis import write_report
from advattack.experiment.config import ExperimentConfig, hash_values
from advattack.settings import describe
from advattack.storage.store import ExperimentMismatchError

log = logging.getLogger(__name__)
DEFAULT_OUTPUT_ROOT = Path("results/comparisons")
OLD_MODEL_MISSING_WARNING = (
    "The old model can no longer be loaded, so its stored search is used. That can show a regression, but no "
    "improvement. Restore the model for a test on predictions alone."
)

type AnyRun = Run[ExperimentConfig]


class Comparison(ComparisonResult):
    """What `compare` and `repair` return. Printing it gives the verdict and the figures."""

    @property
    def summary(self) -> dict[str, object]:
        """The contents of comparison.json."""
        return report.build_summary(self)

    def __repr__(self) -> str:
        return report.format_comparison(self)


def compare_run(
    old: AnyRun, experiment: ExperimentConfig, options: CompareOptions, output_directory: Path | None = None
) -> Comparison:
    """Test another model against the model of a finished run.

    Args:
        old: The finished run.
        experiment: `old.experiment` with the other model.
        options: The tolerances.
        output_directory: Receives the report and the searches. By default it is under DEFAULT_OUTPUT_ROOT.
    """
    require_comparable(old)
    adapter = create_adapter(old.store)
    experiment = adapter.configure_checks(old, experiment)
    if output_directory is None:
        output_directory = (
            DEFAULT_OUTPUT_ROOT / f"{old.store.path.name}-{_hash_search(old, experiment, adapter)}"
        )
    return compare_models(old, "old", {"new": experiment}, options, output_directory.absolute(), {})


def compare_models(
    old: AnyRun,
    old_name: str,
    candidates: Mapping[str, ExperimentConfig],
    options: CompareOptions,
    output_directory: Path,
    training: Mapping[str, object],
) -> Comparison:
    """Search each of `candidates`, by name, and test the last against every model before it.

    Raises:
        AdvattackError: The searches differ in their inputs or their audit, or have no case in common.
    """
    report.remove_verdict(output_directory)
    adapter, runs = create_adapter(old.store), []
    for name, experiment in candidates.items():
        log.info("Searching the %s model.", name)
        experiment = adapter.configure_search(old, experiment, for_examples=name == [*candidates][-1])
        run = run_search(
            experiment, output_directory / "runs" / f"{name}-{_hash_search(old, experiment, adapter)}"
        )
        write_report(run.store)
        if changed_input := adapter.find_changed_input(old, run):
            raise AdvattackError(
                f"The {changed_input} changed after {old.store.path} was run, so the cases cannot be paired. "
                "Run the old model again, and compare with that run."
            )
        runs.append(run)
    replays = [adapter.replay_failures(old, run) for run in runs]
    log.info("Searching each model without its scores, for the verdict.")
    outcomes, is_symmetric = _measure_models(adapter, old, runs, replays, output_directory / "runs")
    if any(each.audit_method != outcomes[0].audit_method for each in (*outcomes, adapter.read_outcomes(old))):
        raise AdvattackError(
            f"{old.store.path} and the fresh search were audited differently, so their counts cannot be "
            "compared. Run `advattack audit` on that directory, and repeat this command."
        )
    models = [MeasuredModel(old_name, old, outcomes[0], np.ones_like(replays[0]))]
    models += map(MeasuredModel, candidates, runs, outcomes[1:], replays)
    pairs = [ModelPair(model, models[-1], adapter, options, is_symmetric) for model in models[:-1]]
    if pairs[0].cases.empty:
        raise AdvattackError(
            f"The searches in {old.store.path} and {runs[-1].store.path} have no case in common. Run the old model "
            "again, and compare with that run."
        )
    comparison = Comparison(models, pairs, output_directory, training)
    report.write_comparison(comparison)
    return comparison


def require_comparable(run: AnyRun) -> None:
    """Refuse an unsupported or unfinished run, and settings that would change its search."""
    if message := create_adapter(run.store).find_unsupported_setting(run.experiment):
        raise AdvattackError(message)
    require_unchanged(run)


def require_unchanged(run: AnyRun) -> None:
    """Refuse an unfinished run, and settings that would change its search."""
    experiment, path = run.experiment, run.store.path
    if experiment.output != path:
        raise AdvattackError("compare and repair do not take output=. Give the destination with --to.")
    try:
        experiment.find_store()
    except ExperimentMismatchError as error:
        raise AdvattackError(
            f"Only the model may differ from that of {path}, but {error.differences}."
        ) from None
    if missing := set(experiment.get_units()) - experiment.get_finished_units(
        run.store, describe(experiment)
    ):
        raise AdvattackError(
            f"{path} has not finished {experiment.unit} {min(missing)}. Repeat its run command first."
        )


def _measure_models(
    adapter: Adapter[ExperimentConfig],
    old: AnyRun,
    runs: Sequence[AnyRun],
    replays: Sequence[np.ndarray],
    output_directory: Path,
) -> tuple[list[Outcomes], bool]:
    """Return the outcomes of `old` and of each of `runs`, and whether all were measured in the same way."""
    moved = Run(old.store, runs[-1].experiment)  # the new model may be the old one under another path
    for candidate in (old, moved):
        if adapter.is_score_free(candidate) or adapter.is_model_available(candidate):
            return adapter.measure_score_free(old, [candidate, *runs], output_directory), True

    stored = adapter.read_fallback_outcomes(old)
    outcomes = [dataclasses.replace(stored, warnings=(*stored.warnings, OLD_MODEL_MISSING_WARNING))]
    for run, reproduces in zip(runs, replays, strict=True):
        (score_free,) = adapter.measure_score_free(old, [run], output_directory)
        with_replay = merge_failures(score_free, adapter.aggregate_by_case(old, reproduces))
        # Their union would give the new model more attempts than the old one had, and raise false alarms.
        outcomes.append(
            max(with_replay, adapter.read_aligned_outcomes(old, run), key=lambda each: each.search.mean())
        )
    return outcomes, False


def _hash_search(old: AnyRun, experiment: ExperimentConfig, adapter: Adapter[ExperimentConfig]) -> str:
    """Identify a search of one model, so that an output directory can serve successive sets of weights."""
    candidate = {"new": experiment.get_identity(), "model": adapter.hash_model(experiment)}
    return hash_values(old.get_provenance() | candidate)
