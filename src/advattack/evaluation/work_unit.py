"""Measures one work unit: clean predictions, each group's search and random draws, and each condition."""

import zlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from advattack.evaluation.config import EvaluationConfig
from advattack.evaluation.min_strength import MinStrengthSearch
from advattack.evaluation.plan import EvaluationPlan
from advattack.evaluation.schema import CONDITION_STAGE, CONDITIONS_TABLE, SAMPLE_STAGE, STRENGTHS_TABLE
from advattack.natural.oracle import Oracle, QueryResult
from advattack.natural.shards import IMAGES_TABLE, format_shard_name
from advattack.natural.work_unit import build_sample_columns, encode_perturbations
from advattack.perturbations.ranges import PerturbationRanges
from advattack.storage import ResultStore


def evaluate_work_unit(
    config: EvaluationConfig, plan: EvaluationPlan, unit: int, oracle: Oracle, store: ResultStore
) -> None:
    """Query `oracle`, and write the unit's shards to `store`."""
    seed, unit_index = divmod(unit, config.units_per_seed)
    clean = oracle.query_clean()
    images = pa.table(build_sample_columns(oracle, seed, clean))

    def spawn_generators(name: str) -> list[np.random.Generator]:
        """The draws depend on neither the model nor the other groups, so that two evaluations are paired."""
        return np.random.default_rng([seed, unit_index, zlib.crc32(name.encode(errors="replace"))]).spawn(2)

    def build_rows(columns: Mapping[str, object]) -> pa.Table:
        return pa.table({**dict(zip(images.column_names, images.columns, strict=True)), **columns})

    group_tables, condition_tables = [], []
    for name, ranges in plan.groups.items():
        search_rng, sample_rng = spawn_generators(name)
        columns = _search_group(config, ranges, oracle, clean, search_rng)
        draws = [
            plan.ranges.embed(ranges, ranges.sample_uniform(sample_rng, len(oracle.dataset_indices)))
            for _ in range(config.samples)
        ]
        columns["sampled_accuracy"] = _measure_accuracy(oracle, draws, SAMPLE_STAGE, name)
        group_tables.append(build_rows({"group": [name] * len(images), **columns}))
    for name in plan.conditions:
        sample_rng = spawn_generators(name)[0]
        draws = [plan.sample_condition(name, sample_rng, oracle.get_sides()) for _ in range(config.samples)]
        accuracy = _measure_accuracy(oracle, draws, CONDITION_STAGE, name)
        condition_tables.append(build_rows({"condition": [name] * len(images), "accuracy": accuracy}))

    shard_name = format_shard_name(unit)
    oracle.write_queries(store, unit, seed)
    store.write_shard(IMAGES_TABLE, shard_name, images)
    if condition_tables:
        store.write_shard(CONDITIONS_TABLE, shard_name, pa.concat_tables(condition_tables))
    # Last, because this shard marks the unit as finished.
    strengths = (
        pa.concat_tables(group_tables)
        if group_tables
        else images.slice(0, 0).append_column("failed", pa.array([], pa.bool_()))
    )
    store.write_shard(STRENGTHS_TABLE, shard_name, strengths, oracle.collect_costs())


def _search_group(
    config: EvaluationConfig,
    ranges: PerturbationRanges,
    oracle: Oracle,
    clean: QueryResult,
    rng: np.random.Generator,
) -> dict[str, object]:
    """Return the columns of each sample's mildest failure within `ranges`."""
    sample_count, indices = len(clean.margins), np.flatnonzero(clean.is_correct)
    search = MinStrengthSearch(
        clean.margins, ranges, config.max_strength, config.search.queries, rng, oracle.image_indices
    )
    failures = np.zeros((sample_count, oracle.space.dimensions), np.float32)
    predicted, margins = np.full(sample_count, -1, np.int32), clean.margins.copy()
    lead_counts, dimensions = np.zeros(sample_count, int), oracle.space.ranges.find_dimensions(ranges)
    for _ in range(config.search.queries if len(indices) else 0):
        asked, previous_strengths = (
            oracle.space.ranges.embed(ranges, search.ask(indices)),
            search.strengths[indices],
        )
        if search.is_bisecting:  # the samples of an image bisect one ray, so most of their queries coincide
            candidates = oracle.constrain_candidates(indices, asked)
        else:  # they take turns to choose their image's query
            leads = oracle.select_leads(indices, lead_counts)
            lead_counts[leads] += 1
            lead_candidates = oracle.constrain_candidates(leads, asked[indices.searchsorted(leads)])
            candidates = lead_candidates[oracle.find_leads(leads, indices)]
        queried = oracle.query(indices, candidates, "search")
        search.tell(indices, candidates[:, dimensions], queried.margins, queried.probabilities)
        is_milder = search.strengths[indices] < previous_strengths
        improved = indices[is_milder]
        failures[improved] = queried.normalized_magnitudes[is_milder]
        predicted[improved], margins[improved] = queried.predicted[is_milder], queried.margins[is_milder]
    has_failed = np.isfinite(search.strengths)
    return {
        "min_strength": np.where(clean.is_correct, search.strengths.clip(max=config.max_strength), 0),
        "failed": has_failed | ~clean.is_correct,
        "random_direction_strength": np.where(clean.is_correct, search.random_direction_strengths, 0),
        "predicted": np.where(clean.is_correct, predicted, clean.predicted),
        "margin": margins,
        "changes": encode_perturbations(oracle, failures, np.abs(failures), has_failed),
        **oracle.describe_failures(failures, has_failed | ~clean.is_correct),
    }


def _measure_accuracy(oracle: Oracle, draws: list[np.ndarray], stage: str, name: str) -> np.ndarray:
    """Return each sample's fraction of `draws`, each (images, D), under which the model does not fail."""
    is_correct = [~oracle.query_draws(draw, stage, name).failed for draw in draws]
    return np.asarray(np.mean(is_correct, 0))
