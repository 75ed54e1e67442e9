"""One work unit from start to end: clean queries, the search, shrinking, the control and the sensitivity analysis."""

import json

import numpy as np
import pyarrow as pa

from advattack.latent.searches.random import RandomSampling
from advattack.natural.config import NaturalConfig
from advattack.natural.oracle import Oracle, QueryResult
from advattack.natural.searching import Searcher, SearchResult
from advattack.natural.sensitivity import analyze_sensitivity
from advattack.natural.shards import IMAGES_TABLE, RANDOM_STAGE, SENSITIVITY_TABLE, format_shard_name
from advattack.natural.shrinking import Shrinker
from advattack.storage import ResultStore
from advattack.tasks.instances import InstanceTask

# With `auto`, a sample is a tenth of the images, within these bounds.
CONTROL_SIZES, SENSITIVITY_SIZES = (20, 200), (20, 50)


def run_work_unit(config: NaturalConfig, unit: int, oracle: Oracle, store: ResultStore) -> None:
    """Attack the images of `oracle`, and write the unit's shards to `store`."""
    context = oracle.context
    seed, unit_index = divmod(unit, config.units_per_seed)
    generators = np.random.default_rng([seed, unit_index]).spawn(5)
    search_rng, shrink_rng, control_rng, sensitivity_rng, draw_rng = generators

    clean = oracle.query_clean()
    dataset_indices = oracle.dataset_indices[oracle.image_indices]
    attacked = np.flatnonzero(
        clean.is_correct & context.criterion.applies_to(oracle.space.labels, oracle.space.alternatives)
    )
    searcher = Searcher(config.search, config.fitness, oracle, clean.margins)
    result = searcher.find_failures(attacked, search_rng, "search")
    first_failures = {
        "first_predicted": result.predicted.copy(),
        "first_changes": _encode_failures(oracle, result),
    }
    shrinker = Shrinker(result, oracle, shrink_rng)
    shrinker.shrink_failures(config.shrink_budget)

    def select_sample(size: int | str, bounds: tuple[int, int]) -> np.ndarray:
        count = size if isinstance(size, int) else np.clip(len(context.indices) // 10, *bounds)
        is_sampled = np.isin(dataset_indices, context.indices[:count])
        return np.intersect1d(attacked, is_sampled.nonzero())

    control_indices = select_sample(0 if config.search.kind == "random" else config.control, CONTROL_SIZES)
    uniform_searcher = Searcher(
        RandomSampling(budget=config.search.queries), config.fitness, oracle, clean.margins
    )
    control = uniform_searcher.find_failures(control_indices, control_rng, "control")

    skips_sensitivity = config.survey == "auto" and not config.shrink_budget
    sensitivity_indices = select_sample(0 if skips_sensitivity else config.survey, SENSITIVITY_SIZES)
    if len(sensitivity_indices):
        rows = analyze_sensitivity(searcher, result, sensitivity_indices, sensitivity_rng)
        rows = rows.assign(image=dataset_indices[rows["image"]], seed=seed)
        store.write_shard(
            SENSITIVITY_TABLE, format_shard_name(unit), pa.Table.from_pandas(rows).replace_schema_metadata()
        )

    if isinstance(config.task, InstanceTask):  # for its metrics
        draws = oracle.space.ranges.sample_uniform(draw_rng, len(oracle.dataset_indices))
        oracle.query_draws(draws, RANDOM_STAGE, "")

    outcomes = {
        **build_sample_columns(oracle, seed, clean),
        "failed": result.failed,
        "queries": result.query_counts,
        "shrink_queries": shrinker.query_counts,
        "predicted": result.predicted,
        "margin": result.margins,
        "changes": _encode_failures(oracle, result),
        **first_failures,
        **oracle.describe_failures(result.normalized_magnitudes, result.failed),
        "control_failed": pa.array(
            control.failed, mask=~np.isin(np.arange(len(dataset_indices)), control_indices)
        ),
    }
    metadata = {"surveyed": len(sensitivity_indices), **oracle.collect_costs()}
    oracle.write_queries(store, unit, seed)
    store.write_shard(IMAGES_TABLE, format_shard_name(unit), pa.table(outcomes), metadata)


def build_sample_columns(oracle: Oracle, seed: int, clean: QueryResult) -> dict[str, object]:
    """Return the columns that identify the unit's samples and hold their `clean` outcomes."""
    space, dataset_indices = oracle.space, oracle.dataset_indices[oracle.image_indices]
    checksums = np.array(oracle.get_checksums(), np.uint32)
    columns: dict[str, object] = {
        "seed": np.full(len(dataset_indices), seed, np.int32),
        "image": dataset_indices,
        "source": pa.array(
            [oracle.context.images.get_source(index) for index in dataset_indices], pa.string()
        ),
        "checksum": checksums[oracle.image_indices],
        "label": space.labels,
        "clean_predicted": clean.predicted,
        "right": clean.is_correct,
        **oracle.describe_samples(),
    }
    if space.alternatives.size:
        columns["alternatives"] = pa.array(space.alternatives.tolist(), pa.list_(pa.int32()))
    return columns


def encode_perturbations(
    oracle: Oracle, normalized_magnitudes: np.ndarray, attributions: np.ndarray, failed: np.ndarray
) -> pa.Array:
    """Return each failure's magnitudes as a JSON object, the largest attribution first, and null for other samples.

    Args:
        oracle: It made the queries.
        normalized_magnitudes: (N, D), as queried.
        attributions: (N, D).
        failed: Boolean (N,).
    """
    space, resolution = oracle.space, oracle.config.resolution
    rounded = np.round(normalized_magnitudes * resolution).astype(np.float64) / resolution
    magnitudes_by_side = {
        side: space.ranges.compute_magnitudes(rounded, side) for side in {*space.sides.tolist()}
    }
    texts: list[str | None] = [None] * len(failed)
    for index in np.flatnonzero(failed):
        active = space.ranges.get_active_perturbations(magnitudes_by_side[space.sides[index]], int(index))
        ordered_names = (
            space.ranges.names[dimension] for dimension in np.argsort(-attributions[index], kind="stable")
        )
        texts[index] = json.dumps({name: active[name] for name in ordered_names if name in active})
    return pa.array(texts, pa.string())


def _encode_failures(oracle: Oracle, result: SearchResult) -> pa.Array:
    posterior = result.model.get_posterior(np.arange(len(result.failed)))
    attributions = posterior.compute_attributions(result.normalized_magnitudes)
    return encode_perturbations(oracle, result.normalized_magnitudes, attributions, result.failed)
