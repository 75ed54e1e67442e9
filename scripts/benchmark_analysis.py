"""Times `advattack analyze` on synthetic results the size of the MNIST protocol: 4 searches, 24 M rows."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
from process_cost import measure_process

from advattack.latent.shard_names import AUDIT, format_run_name, format_step_name
from advattack.storage import EVALUATIONS, ResultStore

# Search, fitness, and the fraction of its queries that are misclassified.
SEARCHES = [("ea", "f1", 0.4), ("ea", "f2", 0.6), ("mils", "f2", 0.3), ("random", "f2", 0.01)]
CLASSES, POPULATION, GENERATIONS, LATENT_DIM, SHAPE = 10, 50, 416, 100, (1, 28, 28)
QUERIES = POPULATION + GENERATIONS * (POPULATION - 2)
READ_WITH_PANDAS = """import sys, pandas
frames = [pandas.read_parquet(f"{path}/evaluations", columns=sys.argv[1].split()) for path in sys.argv[2:]]"""


def build_evaluations(rng: np.random.Generator, seed: int, label: int, rate: float) -> pa.Table:
    step = np.arange(QUERIES, dtype=np.int32)
    scores = rng.random((CLASSES, QUERIES), np.float32) ** 8
    scores[label] += rng.random(QUERIES) > rate / 0.9
    p = scores / scores.sum(axis=0)
    predicted = p.argmax(axis=0).astype(np.int32)
    wrong = predicted != label
    offsets = np.concatenate([[0], np.cumsum(wrong)]).astype(np.int32) * LATENT_DIM
    latents = pa.array(np.zeros(offsets[-1], np.float16))  # never read, so not worth the disk
    columns = {
        "seed": np.full_like(step, seed),
        "label": np.full_like(step, label),
        "step": step,
        "generation": np.maximum(0, (step - 2) // (POPULATION - 2)),
        "fitness": 1 - p.max(axis=0),
        "predicted": predicted,
        **{f"p{index}": column for index, column in enumerate(p)},
        "latent": pa.ListArray.from_arrays(offsets, latents, mask=pa.array(~wrong)),
    }
    return pa.table(columns)


def build_audit(rng: np.random.Generator, queries: pa.Table) -> pa.Table:
    rows = queries.filter(queries["predicted"].to_numpy() != queries["label"].to_numpy())
    draw = rng.random(len(rows))
    sample, distinct, in_run = np.arange(len(rows)) < 10, draw < 0.01, draw < 0.02
    columns = {name: rows[name] for name in ("seed", "label", "step", "predicted")} | {
        "probability": 1 - rows["fitness"].to_numpy(),
        "confirmed": draw < 0.05,
        "distinct": distinct,
        "distinct_in_run": in_run,
        "realistic": pa.array(rng.random(len(rows)) < 0.7, mask=~in_run),
        "sample": sample,
        "pixels": pa.array(
            [rng.bytes(int(np.prod(SHAPE))) if has_pixels else None for has_pixels in sample | distinct],
            pa.binary(),
        ),
    }
    return pa.table(columns)


def create_result(path: Path, search: str, fitness: str, rate: float, seeds: int) -> Path:
    config = {
        "dataset": {"kind": "mnist"},
        "search": {"kind": search, "population": POPULATION, "generations": GENERATIONS},
        "fitness": {"kind": fitness},
        "seeds": list(range(seeds)),
    }
    metadata = {"class_names": list("0123456789"), "labels_available": CLASSES, "image_shape": SHAPE}
    metadata |= {"latent_dim": LATENT_DIM, "device": "cpu", "backend": {}, "chunk": 64}
    manifest = {"family": "latent", "models": {}, "queries_per_run": QUERIES}
    store, rng = (
        ResultStore.create(path, config, manifest, metadata),
        np.random.default_rng(list(path.name.encode())),
    )
    for seed, label in np.ndindex(seeds, CLASSES):
        key, rows = (seed, label), build_evaluations(rng, seed, label, rate)
        store.write_shard(EVALUATIONS, format_step_name(key, 0), rows, use_dictionary=False)
        store.write_shard(
            AUDIT, format_run_name(key), build_audit(rng, rows), use_dictionary=False, compression="zstd"
        )
    store.write_summary({"audit": {"judges": {"synthetic": "0"}, "key": "0", "realism": True}})
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=30)
    seeds = parser.parse_args().seeds
    with tempfile.TemporaryDirectory() as scratch:
        root, rows = Path(scratch), seeds * CLASSES * QUERIES
        directories = [create_result(root / f"{s}-{f}", s, f, rate, seeds) for s, f, rate in SEARCHES]
        small = create_result(root / "small", *SEARCHES[1], seeds=2)
        report = (
            "import sys, advattack; from advattack.experiment.analysis import write_report; "
            "write_report(advattack.load(sys.argv[1]))"
        )
        needed = " ".join(["step", "generation", "fitness", "predicted", *(f"p{i}" for i in range(CLASSES))])
        jobs = [
            (
                "`analyze`, four searches",
                4 * rows,
                ["-m", "advattack", "analyze", *directories, "--to", root / "all"],
            ),
            (
                "`pandas.read_parquet` of the same columns, and nothing else",
                4 * rows,
                ["-c", READ_WITH_PANDAS, needed, *directories],
            ),
            (
                "`analyze`, one search",
                rows,
                ["-m", "advattack", "analyze", directories[1], "--to", root / "one"],
            ),
            ("The report after a run of two seeds", 2 * CLASSES * QUERIES, ["-c", report, small]),
        ]
        print("| Job | Rows | Seconds | Peak memory (GB) |\n| --- | ---: | ---: | ---: |")
        for title, count, arguments in jobs:
            print(f"| {title} | {count:,} | {measure_process(*arguments)} |", flush=True)


if __name__ == "__main__":
    main()
