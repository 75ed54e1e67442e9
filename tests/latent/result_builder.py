"""Builds latent results directly from lists of probabilities."""

import numpy as np
import pyarrow as pa

from advattack.latent.report import build_report
from advattack.storage import ResultStore

SHAPE = (1, 4, 4)
AUDIT_TYPES = {
    **dict.fromkeys(["seed", "label", "step", "predicted"], pa.int32()),
    "probability": pa.float32(),
    **dict.fromkeys(["confirmed", "distinct", "distinct_in_run", "realistic", "sample"], pa.bool_()),
    "pixels": pa.large_binary(),
}


def create_result(
    path,
    runs,
    verdicts=None,
    *,
    search="ea",
    fitness="f2",
    dataset="images",
    names=("a", "b", "c"),
    victim="v",
    key="k",
    control=None,
    **options,
):
    """`runs` maps (seed, label) to rows of probabilities. The population is 4, so generations have 4, 2, 2... rows.

    `verdicts` maps a run to a letter for each misclassified row: x rejected, c confirmed, w distinct within its
    run, d distinct, r distinct and realistic, ? seen by no validator.
    """
    budget = max(map(len, runs.values()))
    config = {
        "dataset": {"kind": dataset},
        "search": {"kind": search, "population": 4, "generations": (budget - 4) // 2} | options,
        "fitness": {"kind": fitness},
        "seeds": sorted({seed for seed, _ in runs}),
        "labels": sorted({label for _, label in runs}),
    }
    manifest = {"family": "latent", "identity": {}, "models": {"classifier": victim, "generator": "g"}}
    metadata = {
        "class_names": list(names),
        "labels_available": len(names),
        "image_shape": SHAPE,
        "device": "cpu",
    }
    metadata |= {"latent_dim": 2, "backend": {}, "chunk": 4}
    store = ResultStore.create(path, config, manifest, metadata | {"queries_per_run": budget})
    for (seed, label), rows in runs.items():
        name, table = f"seed{seed:05d}-label{label:05d}", build_evaluations(seed, label, rows)
        for start, length in ((0, 5), (5, None)):  # cut inside a generation
            if len(shard := table.slice(start, length)):
                store.write_shard("evaluations", f"{name}-step{start:08d}", shard)
        if (seed, label) in (verdicts or {}):
            store.write_shard("audit", name, build_audit(table, verdicts[seed, label]))
    is_validated = verdicts and "?" not in "".join(verdicts.values())
    method = (
        {"judges": {"judge": "j"}, "threshold": 0.9, "realism": True, "key": key} if is_validated else None
    )
    queries = sum(map(len, runs.values()))
    store.write_summary({"queries": queries, "search_seconds": 8, "audit": method, "random_control": control})
    return store


def build_evaluations(seed, label, rows):
    p, step = np.array(rows, np.float32), np.arange(len(rows), dtype=np.int32)
    columns = {"seed": np.full_like(step, seed), "label": np.full_like(step, label), "step": step}
    columns |= {"generation": np.maximum(0, (step - 2) // 2), "fitness": 1 - p.max(axis=1)}
    columns["predicted"] = p.argmax(axis=1).astype(np.int32)
    return pa.table(columns | {f"p{index}": column for index, column in enumerate(p.T)})


def build_audit(table, letters):
    misclassified = [row for row in table.to_pylist() if row["predicted"] != row["label"]]
    rows = []
    for row, letter in zip(misclassified, letters, strict=True):
        verdict = {"confirmed": letter != "x", "distinct": letter in "dr", "distinct_in_run": letter in "wdr"}
        verdict["realistic"] = letter == "r" if letter in "wdr" else None
        probability = row[f"p{row['predicted']}"]
        # An image's grey level is its probability in percent, which tells the tests which image they see.
        extra = {"probability": probability, "sample": True, "pixels": bytes([round(100 * probability)] * 16)}
        rows.append(row | extra | ({} if letter == "?" else verdict))
    return pa.Table.from_pylist(rows, pa.schema(AUDIT_TYPES.items()))


def create_random_runs(rng, seeds=2, classes=3, queries=12, lead=0.3):
    """Runs, and verdicts for them. The larger `lead`, the fewer queries are misclassified."""
    runs, verdicts = {}, {}
    for seed, label in np.ndindex(seeds, classes):
        scores = rng.random((queries, classes)) ** 4
        scores[:, label] += lead
        runs[seed, label] = p = (scores / scores.sum(axis=1, keepdims=True)).astype(np.float32)
        verdicts[seed, label] = "".join(rng.choice(list("xcwdr"), (p.argmax(axis=1) != label).sum()))
    return runs, verdicts


def build_report_elements(*stores):
    """The report, and its elements by name."""
    report = build_report(list(stores))
    return report, {element.name: element for element in report.iter_named_elements()}


def get_cells(table):
    return table.frame.astype(object).where(table.frame.notna(), None).to_numpy().tolist()
