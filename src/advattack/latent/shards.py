"""The shards under evaluations/. Each holds consecutive steps of one (seed, label) run."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from advattack.latent.schema import LatentManifest
from advattack.latent.searches.base import SearchState
from advattack.latent.shard_names import AUDIT, RunKey, format_run_name, parse_step_name
from advattack.storage import EVALUATIONS, ResultStore
from advattack.tasks.criterion import Criterion

ShardMetadata = dict[str, Any]  # parsed JSON
CHECKPOINT_KEYS = {"rng", "search"}  # in an unfinished run's metadata, beside the fields of `Shard`


@dataclass(frozen=True)
class Shard:
    """An evaluation shard with steps `start` to `stop`, exclusive. The fields from `stop` on are stored keys."""

    path: Path
    start: int
    stop: int
    misclassified: int
    seconds: float  # search wall time attributed to this shard
    judging_seconds: float = 0.0  # validation time attributed to this shard
    outside_budget: int | None = None  # unbudgeted classifier queries; missing in the oldest results
    funnel: str | None = None  # `ValidatorCascade.key` of the validators that ran during the search
    passed: str = ""  # base64, one bit per attack: every validator accepted it


def list_shards(store: ResultStore, seeds: Sequence[int] | None = None) -> dict[RunKey, list[Shard]]:
    """Return each run's shards in step order, with the runs in (seed, label) order."""
    runs = defaultdict(list)
    requested_seeds = None if seeds is None else set(seeds)
    for path in store.list_shards(EVALUATIONS):
        key, start = parse_step_name(path)
        if requested_seeds is None or key[0] in requested_seeds:
            metadata = store.read_shard_metadata(path)
            runs[key].append(
                Shard(path, start, **{name: metadata[name] for name in metadata.keys() - CHECKPOINT_KEYS})
            )
    return {key: sorted(runs[key], key=lambda shard: shard.start) for key in sorted(runs)}


def get_contiguous_shards(shards: Sequence[Shard]) -> list[Shard]:
    """Return the shards from step 0 up to the first gap, such as a deleted file leaves."""
    chain: list[Shard] = []
    for shard in shards:
        if shard.start != count_steps(chain):
            break
        chain.append(shard)
    return chain


def count_steps(chain: Sequence[Shard]) -> int:
    return chain[-1].stop if chain else 0


def is_finished(store: ResultStore, shards: Sequence[Shard]) -> bool:
    return (
        count_steps(get_contiguous_shards(shards)) == LatentManifest.from_json(store.manifest).queries_per_run
    )


def get_finished_runs(store: ResultStore) -> dict[RunKey, list[Shard]]:
    return {key: shards for key, shards in list_shards(store).items() if is_finished(store, shards)}


def get_finished_seeds(store: ResultStore, labels: Sequence[int] | None) -> set[int]:
    """Return the seeds whose runs are finished for all `labels`; by default, all attackable labels."""
    finished, manifest = get_finished_runs(store), LatentManifest.from_json(store.manifest)
    all_labels = np.arange(manifest.label_count)
    labels = labels or all_labels[Criterion(manifest.target).applies_to(all_labels)].tolist()
    return {
        seed for seed in {key[0] for key in finished} if all((seed, label) in finished for label in labels)
    }


def get_audit_shards(store: ResultStore, runs: Iterable[RunKey]) -> dict[RunKey, tuple[Path, ShardMetadata]]:
    """Return the audit shard's path and metadata for each of `runs` that has one."""
    paths = {path.stem: path for path in store.list_shards(AUDIT)}
    run_paths = {key: paths[format_run_name(key)] for key in runs if format_run_name(key) in paths}
    return {key: (path, store.read_shard_metadata(path)) for key, path in run_paths.items()}


def read_attacks(
    store: ResultStore, shard: Shard, cascade_key: str | None = None, latents: bool = True
) -> dict[str, np.ndarray]:
    """Read the N queries of `shard` that met the criterion.

    Returns:
        (N,) arrays `step`, `predicted` and `probability` (of the predicted class), and with `latents` the float16
        (N, D) `latent`. The mask `screened` is true if the search ran the validators with `cascade_key`, and
        `passed` then holds their verdicts.
    """
    rows = store.read_shard(shard.path, ["label", "step", "predicted"])
    manifest = LatentManifest.from_json(store.manifest)
    predicted = rows["predicted"].to_numpy()
    is_adversarial = Criterion(manifest.target).is_met(predicted, rows["label"].to_numpy())
    columns = {"step": rows["step"].to_numpy()[is_adversarial], "predicted": predicted[is_adversarial]}
    predicted_classes, count = np.unique(columns["predicted"]), len(columns["step"])
    rows = store.read_shard(
        shard.path,
        [*(f"p{predicted_class}" for predicted_class in predicted_classes), *(["latent"] if latents else [])],
    )
    columns["probability"] = np.zeros(count, np.float32)
    for predicted_class in predicted_classes:
        np.copyto(
            columns["probability"],
            rows[f"p{predicted_class}"].to_numpy()[is_adversarial],
            where=columns["predicted"] == predicted_class,
        )
    if latents:
        values = rows["latent"].filter(is_adversarial).combine_chunks().flatten().to_numpy()
        columns["latent"] = values.reshape(-1, manifest.latent_dim)
    screened = cascade_key is not None and shard.funnel == cascade_key
    bits = np.frombuffer(base64.b64decode(shard.passed), np.uint8)
    passed = np.unpackbits(bits, count=count).astype(bool) if screened else np.zeros(count, bool)
    return columns | {"screened": np.full(count, screened), "passed": passed}


def encode_bits(flags: np.ndarray) -> str:
    return base64.b64encode(np.packbits(flags).tobytes()).decode()


def build_latent_column(latents: np.ndarray, stored: np.ndarray) -> pa.Array:
    """Return (N, D) `latents` as float16 lists, null where the (N,) mask `stored` is false."""
    offsets = np.concatenate([[0], np.cumsum(stored)]).astype(np.int32) * latents.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(latents[stored].ravel()), mask=pa.array(~stored))


def encode_state(state: SearchState) -> str:
    """Serialize a search's checkpoint as a base64 .npz archive."""
    buffer = io.BytesIO()
    np.savez(buffer, **state)
    return base64.b64encode(buffer.getvalue()).decode()


def decode_state(text: str) -> SearchState:
    with np.load(io.BytesIO(base64.b64decode(text)), allow_pickle=False) as arrays:
        return {name: array if array.ndim else array.item() for name, array in arrays.items()}
