"""Times `evade` beside random search, DiCE and a pymoo genetic search, and the loading of a 1,000,000 x 32 CSV.

Rows are validated here, against the raw table and the preset, with none of advattack's checks.
It needs the peers extra.
"""

import argparse
import contextlib
import dataclasses
import io
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import dice_ml
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from pymoo.algorithms.soo.nonconvex.ga import GA
from pymoo.core.problem import Problem
from pymoo.optimize import minimize
from raiutils.exceptions import UserConfigValidationException

from advattack.config.experiments import build_experiment
from advattack.tabular import evasion
from advattack.tabular.evade_attack import attempt_evasion, select_attacked_rows

PEER_QUERIES = 10_000  # for one row: 100 generations of 100
DEPENDENT_COLUMNS = {"education_num": "education"}
LOAD = """
import resource, sys, time
started = time.process_time()
from advattack.config.experiments import build_experiment
experiment = build_experiment([], {"dataset": {"kind": "table", "path": sys.argv[1], "label": "label"}})
experiment.schema, experiment.draw_sample(0)
print(time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


class SearchFinished(Exception):
    pass


class Preset:
    """The preset's rules, for label-encoded rows."""

    def __init__(self, experiment):
        self.dataset, self.max_changes = experiment.dataset, experiment.search.max_changes
        self.names = [column.name for column in experiment.schema.used]
        self.table = pd.DataFrame(experiment.schema.encode(experiment.table.features), columns=self.names)
        self.mutable = list(self.dataset.mutable)
        self.seen = {name: np.unique(self.table[name]) for name in self.mutable}
        self.whole = {name for name, seen in self.seen.items() if not (seen % 1).any()}
        self.few = {name for name, seen in self.seen.items() if len(seen) <= 20}
        self.follows = {
            (leader, name): self.table.groupby(leader)[name].first()
            for leader, name in DEPENDENT_COLUMNS.items()
            if leader in self.mutable
        }

    def get_bounds(self, row, name):
        current, low, high = row[self.names.index(name)], *self.seen[name][[0, -1]]
        if rule := self.dataset.columns.get(name):
            step = np.inf if rule.max_change is None else rule.max_change + 1e-9
            low = max(low, current if rule.direction == "up" else current - step)
            high = min(high, current if rule.direction == "down" else current + step)
        return (np.ceil(low), np.floor(high)) if name in self.whole else (low, high)

    def get_values(self, row, name):
        low, high = self.get_bounds(row, name)
        return self.seen[name][(self.seen[name] >= low) & (self.seen[name] <= high)]

    def fill_dependents(self, candidates):
        candidates = candidates.copy()
        for (leader, name), pairs in self.follows.items():
            candidates[:, self.names.index(name)] = pairs.reindex(candidates[:, self.names.index(leader)])
        return candidates

    def is_valid(self, row, candidates):
        changed, indices = candidates != row, [self.names.index(name) for name in self.mutable]
        followers = [self.names.index(name) for _, name in self.follows]
        valid = (changed[:, indices].sum(axis=1) <= self.max_changes) & ~np.delete(
            changed, indices + followers, 1
        ).any(axis=1)
        for name, cells in zip(self.mutable, candidates[:, indices].T, strict=True):
            low, high = self.get_bounds(row, name)
            valid &= (cells >= low) & (cells <= high) & ((cells % 1 == 0) | (name not in self.whole))
            valid &= np.isin(cells, self.seen[name]) | (name not in self.few)
        return valid & (self.fill_dependents(candidates) == candidates).all(axis=1)


class PeerOracle:
    """One row's models, for a peer. In its favor, invalid candidates are free and the first success ends it."""

    def __init__(self, preset, victims, row):
        self.preset, self.victims, self.row = preset, victims, row
        self.best, self.queries = row, 0

    def query(self, candidates):
        candidates = self.preset.fill_dependents(candidates)
        probabilities, valid = np.ones((len(candidates), 3)), self.preset.is_valid(self.row, candidates)
        if valid.any():
            probabilities[valid] = self.victims.predict_encoded(candidates[valid])[..., 1]
        self.queries += valid.sum()
        if (is_adversarial := (probabilities < 0.5).all(axis=1)).any():
            self.best = candidates[is_adversarial.argmax()]
        if is_adversarial.any() or self.queries >= PEER_QUERIES:
            raise SearchFinished
        return probabilities

    def predict_proba(self, rows):
        candidates = np.tile(self.row, (len(rows), 1))
        candidates[:, [self.preset.names.index(name) for name in rows]] = rows.to_numpy(float)
        worst = self.query(candidates).max(axis=1)
        return np.column_stack([1 - worst, worst])


def build_pymoo_search(preset):
    """pymoo's GA, with its defaults. Two genes choose each change's column and value, so every row is valid."""
    indices = np.array([preset.names.index(name) for name in preset.mutable])

    def search(oracle, seed):
        values = [preset.get_values(oracle.row, name) for name in preset.mutable]
        sizes, pool = np.array([len(each) for each in values]), np.concatenate(values)

        class Evasion(Problem):
            def _evaluate(self, genes, out):
                candidates, row_range = np.tile(oracle.row, (len(genes), 1)), np.arange(len(genes))
                for choice, fraction in genes.clip(0, 1 - 1e-9).T.reshape(-1, 2, len(genes)):
                    column = (choice * len(indices)).astype(int)
                    pool_index = (sizes.cumsum() - sizes)[column] + (fraction * sizes[column]).astype(int)
                    candidates[row_range, indices[column]] = pool[pool_index]
                # The single tree outputs only 0 or 1, so it has less weight, as it does in evade.
                out["F"] = (oracle.query(candidates) - 0.48).clip(0) @ [0.15, 1, 1]

        minimize(Evasion(n_var=2 * preset.max_changes, xl=0, xu=1), GA(), ("n_gen", 1000), seed=seed)

    return search


def build_dice_search(preset):
    """DiCE's default method, which adds one change at a time, within each row's own permitted ranges."""
    continuous = [name for name in preset.mutable if name not in preset.few]

    def cast_rows(rows):
        rows = rows[preset.mutable].astype(dict.fromkeys(preset.whole - preset.few, int))
        return rows.assign(**{name: rows[name].map(repr).astype(object) for name in preset.few})

    rows = cast_rows(preset.table).assign(label=np.arange(len(preset.table)) % 2)
    data = dice_ml.Data(dataframe=rows, continuous_features=continuous, outcome_name="label")

    def search(oracle, seed):
        ranges = {name: list(preset.get_bounds(oracle.row, name)) for name in continuous}
        ranges |= {name: list(map(repr, preset.get_values(oracle.row, name).tolist())) for name in preset.few}
        explainer = dice_ml.Dice(data, dice_ml.Model(model=oracle, backend="sklearn"), method="random")
        query = cast_rows(pd.DataFrame([oracle.row], columns=preset.names))
        with contextlib.suppress(UserConfigValidationException):  # it found nothing
            explainer.generate_counterfactuals(
                query, 1, desired_class=0, permitted_range=ranges, random_seed=seed
            )

    return search


def compare_searches(dataset, seed, rows, peers):
    experiment = build_experiment([f"dataset={dataset}", "search=evade", "workers=1"])
    context = experiment.build_seed_context(seed)
    preset, before = Preset(experiment), context.test.take(select_attacked_rows(context, context.test)[:rows])
    originals = context.schema.encode(before.rows)

    def print_row(title, budget, adversarial_rows, queries, seconds):
        probabilities = [
            model.predict_proba(adversarial_rows.astype(np.float32))[:, 1] for model in context.victims.models
        ]
        valid = np.array(
            [preset.is_valid(old, new[None])[0] for old, new in zip(originals, adversarial_rows, strict=True)]
        )
        evaded = valid & (np.max(probabilities, axis=0) < 0.5)
        timing = f"{1000 * seconds / len(adversarial_rows):,.1f}" if seconds else ""
        cells = [
            dataset,
            title,
            f"{budget:,}",
            f"{len(adversarial_rows):,}",
            f"{evaded.mean():.1%}",
            (~valid).sum(),
        ]
        print("|", " | ".join(map(str, [*cells, f"{np.mean(queries):,.0f}", timing])), "|", flush=True)

    for title, method in (("`evade`", evasion.evade), ("Random search", evasion.search_randomly)):
        for budget in (100, 1000, 2000):
            search, started = dataclasses.replace(experiment.search, budget=budget), time.process_time()
            attempts = attempt_evasion(context, search, experiment.threat_model, before, method)
            print_row(
                title,
                budget,
                context.schema.encode(attempts.after.rows),
                attempts.queries,
                time.process_time() - started,
            )
    if not peers:
        return
    for title, build_search in (("pymoo GA", build_pymoo_search), ("DiCE", build_dice_search)):
        search = build_search(preset)
        oracles = [PeerOracle(preset, context.victims, row) for row in originals]
        started = time.process_time()
        for number, oracle in enumerate(oracles):
            quiet = contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO())
            with (
                contextlib.suppress(SearchFinished),
                warnings.catch_warnings(action="ignore"),
                quiet[0],
                quiet[1],
            ):
                search(oracle, number + 1)
        adversarial_rows = np.array([oracle.best for oracle in oracles])
        queries = np.array([oracle.queries for oracle in oracles])
        seconds = time.process_time() - started
        if build_search is build_pymoo_search:
            print_row(
                title,
                1000,
                np.where(queries[:, None] <= 1000, adversarial_rows, originals),
                queries.clip(max=1000),
                None,
            )
        print_row(title, PEER_QUERIES, adversarial_rows, queries, seconds)


def time_loading(rows):
    """A made-up table shaped like Bank Account Fraud: 12 decimals, 14 integers, 5 categories and a label."""
    rng = np.random.default_rng(0)
    columns = {"label": (rng.random(rows) < 0.011).astype(int)}
    columns |= {f"decimal{i}": rng.random(rows) * 10.0 ** (i % 5) for i in range(12)}
    columns |= {f"integer{i}": rng.integers(-1, 2 ** (i + 1), rows) for i in range(14)}
    columns |= {
        f"category{i}": pd.Categorical.from_codes(rng.integers(3, size=rows), ["AA", "AB", "other"])
        for i in range(5)
    }
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "table.csv")
        pyarrow.csv.write_csv(pa.Table.from_pandas(pd.DataFrame(columns)), path)
        del columns
        # Through a shell, because a direct child would start with this process's peak memory.
        command = ["sh", "-c", '"$@"; exit $?', "sh", sys.executable, "-c", LOAD, path]
        seconds, peak = map(float, subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split())
        gigabytes = peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)
        print(
            "| CSV | Size | CPU time to load and sample, with imports | Peak memory |\n| --- | --- | --- | --- |"
        )
        print(
            f"| {rows:,} x 32 | {path.stat().st_size / 1e6:.0f} MB | {seconds:.1f} s | {gigabytes:.2f} GB |\n"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", nargs="*", default=["baf", "adult"])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rows", type=int, default=200, help="the first caught rows")
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--csv-rows", type=int, default=1_000_000)
    arguments = parser.parse_args()
    if arguments.csv_rows:
        time_loading(arguments.csv_rows)
    print("| Table | Search | Budget | Rows | Evaded | Invalid rows | Queries per row | CPU ms per row |")
    print("| --- " * 8 + "|")
    for dataset in arguments.datasets:
        compare_searches(dataset, arguments.seed, arguments.rows, arguments.peers)


if __name__ == "__main__":
    main()
