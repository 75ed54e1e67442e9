"""Runs the pending seeds of a tabular run. scikit-learn and XGBoost are imported only if there are any."""

import importlib.util
import logging
from collections.abc import Iterator

import joblib
from tqdm import tqdm

from advattack.cores import resolve_workers
from advattack.data.table_labels import format_classes
from advattack.errors import AdvattackError
from advattack.experiment.runner import Runner
from advattack.storage import ResultStore
from advattack.tabular.config import TabularConfig
from advattack.tabular.searches import NO_CTGAN, Evade
from advattack.tabular.shards import write_seed
from advattack.tabular.summary import LEAK_THRESHOLD, build_summary, format_leak_warning

log = logging.getLogger(__name__)
_MAX_NOTE_ITEMS = 10
_MIN_PARALLEL_ROWS = 20_000  # summed over seeds; a new process spends seconds on imports


class TabularRunner(Runner[TabularConfig]):
    """Runs each seed as one work unit, in parallel processes if the sample is large."""

    summarizes_partial_results = False
    sample_size: int

    def open_store(self) -> ResultStore:
        config = self.config
        self.sample_size = len(config.draw_sample(config.seeds[0]).rows)
        if config.provenance["ctgan"] and not importlib.util.find_spec("ctgan"):
            raise AdvattackError(f"search.ctgan=false runs SMOTE and the controls without CTGAN. {NO_CTGAN}")
        violations = config.schema.rules.describe_violations(config.table.features)
        for violation in violations:
            log.warning(violation)
        return config.open_store(config.provenance, _build_metadata(config, violations))

    def run_units(self, store: ResultStore) -> None:
        if seeds := self.get_pending_units(store):
            core_count = resolve_workers(self.config.workers)
            # The user's models stay in this process: they need not be picklable.
            is_in_process = self.config.custom_victims or self.sample_size * len(seeds) < _MIN_PARALLEL_ROWS
            process_count = 1 if is_in_process else min(core_count, len(seeds))
            jobs = _generate_jobs(self.config, seeds, core_count // process_count)
            outcomes = joblib.Parallel(process_count, return_as="generator_unordered", batch_size=1)(jobs)
            for seed, outcome in tqdm(outcomes, total=len(seeds), unit="seed", disable=None, leave=False):
                write_seed(store, seed, outcome)

    def write_summary(self, store: ResultStore) -> None:
        store.write_summary(build_summary(store).to_json())


def _generate_jobs(config: TabularConfig, seeds: list[int], threads: int) -> Iterator[object]:
    from advattack.tabular.leaks import score_columns
    from advattack.tabular.seed import run_seed

    warned = set()
    for seed in seeds:
        sample = config.draw_sample(seed)
        scores = score_columns(sample, config.schema)
        for column, score in scores.items():
            if score >= LEAK_THRESHOLD and column not in warned:
                warned.add(column)
                log.warning(format_leak_warning(column, score))
        yield joblib.delayed(run_seed)(
            seed,
            config.threat_model,
            sample,
            config.custom_victims,
            config.search,
            config.criterion,
            scores,
            threads,
        )


def _build_metadata(config: TabularConfig, violations: list[str]) -> dict[str, object]:
    table, schema, criterion = config.table, config.schema, config.criterion
    notes = [*table.notes, *(config.custom_victims.notes if config.custom_victims else ()), *violations]
    if ignored := [f"{c.name} ({c.ignore_reason})" for c in schema.columns if c.type == "ignore"]:
        notes.append(f"Excluded from training and never changed: {', '.join(ignored)}.")
    if similar := [
        f"{format_classes(values)} in {c.name}" for c in schema.used if (values := c.find_similar_values())
    ]:
        notes.append(f"Values that look alike count as different: {'; '.join(similar[:_MAX_NOTE_ITEMS])}.")
    if unseen := [f"{format_classes(c.unseen_values)} in {c.name}" for c in schema.used if c.unseen_values]:
        notes.append(
            f"Declared values that no row has, and attacks may use: {'; '.join(unseen[:_MAX_NOTE_ITEMS])}."
        )
    if dependencies := [dependency.describe() for dependency in schema.dependencies]:
        more = (
            f"; and {len(dependencies) - _MAX_NOTE_ITEMS} more" if len(dependencies) > _MAX_NOTE_ITEMS else ""
        )
        notes.append(
            f"Tied columns, which move as one change: {'; '.join(dependencies[:_MAX_NOTE_ITEMS])}{more}."
        )
    if isinstance(config.search, Evade) and table.mutable is None:
        notes.append(
            "No column is declared mutable, so every feature is mutable, even those that an attacker could "
            "not change. Declare them with dataset.mutable=[a,b]."
        )
    classes = [
        value if isinstance(value, int | float | None) else str(value) for value in table.labels.classes
    ]
    description = {
        "name": table.name,
        "rows": len(table.features),
        "label": table.labels.column,
        "classes": classes,
    }
    if len(classes) > 2:
        source = "every class" if criterion.positive is None else classes[criterion.positive]
        target = "any other" if criterion.target is None else classes[criterion.target]
        description["aim"] = (
            f"{len(classes)} classes of {table.labels.column}, attacked from {source} to {target}"
        )
    return {
        "table": description,
        "rules": [*dependencies, *(rule.describe() for rule in schema.rules.all)],
        "notes": notes,
        "leak_threshold": LEAK_THRESHOLD,
    }
