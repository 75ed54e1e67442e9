"""Queries a second of `advattack run`, Parquet included, beside PyGAD scripts on the same models and cores."""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from pygad_peer import measure_query_rate

from advattack.config.experiments import build_experiment
from advattack.cores import resolve_workers
from advattack.experiment.families import create_runner
from advattack.hardware import limit_torch_threads
from advattack.latent.context import SearchContext

CASES = {
    "mnist": "dataset=mnist",
    "own": "dataset=mnist check=false classifier=torch classifier.factory=benchmark_models:convnet "
    "generator=torch generator.factory=benchmark_models:Dcgan generator.latent_dim=100",
    "cifar10": "dataset=cifar10",
    "ecgan": "dataset=cifar10 check=false generator=torch generator.factory=benchmark_models:full_width_ecgan "
    "generator.latent_dim=80 generator.output_range=[-1,1]",
}
PEERS = {
    "PyGAD, one image a call": (False, False),
    "PyGAD, batched": (True, False),
    "PyGAD, batched, channels last": (True, True),
}


def measure_network_rate(overrides: list[str], seconds: float) -> float:
    """Full batches through the same back end, with no search and no files."""
    with limit_torch_threads(1):
        context = SearchContext(build_experiment(overrides))
        context.warm_up()
        batch = context.space.batch_size * context.batches_per_job
        latents = np.random.default_rng(0).standard_normal((batch, context.space.dimensions), np.float32)
        labels, started = np.arange(batch) % 10, time.perf_counter()

        def count_queries(_: int) -> int:
            queries = 0
            while time.perf_counter() - started < seconds:
                queries += len(context.victim.query(context.space.render(latents, labels)))
            return queries

        with ThreadPoolExecutor(context.workers) as pool:
            return sum(pool.map(count_queries, range(context.workers))) / (time.perf_counter() - started)


def measure_run_rate(overrides: list[str], queries: float, seeds: int | None = None) -> float:
    """About `queries` of the protocol: fewer seeds, and fewer generations if that is still too many."""
    search = build_experiment(overrides).search
    seeds = seeds or min(30, max(1, round(queries / search.queries / 10)))
    population = min(search.population, max(4, int(queries / seeds / 10 / 2)))
    generations = min(search.generations, max(1, round(queries / seeds / 10 / population)))
    size = [f"seeds={seeds}", f"search.generations={generations}", f"search.population={population}"]
    with tempfile.TemporaryDirectory() as directory:
        summary = (
            create_runner(build_experiment([*overrides, *size, "audit=false", f"output={directory}"]))
            .run()
            .summary
        )
    return summary["queries"] / summary["search_seconds"]


def measure_startup_seconds(overrides: list[str]) -> float:
    """From the command to its progress bar, which is drawn just before the first query."""
    with tempfile.TemporaryDirectory() as directory:
        started = time.perf_counter()
        command = [sys.executable, "-m", "advattack", "run", *overrides, f"output={directory}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, cwd=Path(__file__).parent) as process:
            output = b""
            while b"search:" not in output:
                if not (more := process.stderr.read1()):
                    raise RuntimeError(output.decode())
                output += more
            process.kill()
            return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seconds", type=float, default=5, help="for each measurement")
    parser.add_argument("--rounds", type=int, default=3, help="the median of so many is reported")
    arguments = parser.parse_args()
    processes = resolve_workers("auto") if arguments.device == "cpu" else 1
    spawn = multiprocessing.get_context("spawn")
    imported = spawn.Barrier(processes + 1)
    with spawn.Manager() as manager, spawn.Pool(processes, imported.wait) as pool:
        imported.wait()  # or the peers' imports would slow the first measurement
        for case in arguments.cases:
            overrides, seconds = [*CASES[case].split(), f"device={arguments.device}"], arguments.seconds
            measurements = defaultdict(list)
            for _ in range(arguments.rounds):
                limit = measure_network_rate(overrides, seconds)
                measurements["advattack, EA"].append(ea := measure_run_rate(overrides, limit * seconds))
                # By the EA's rate: a GPU runs small networks far faster than any search can ask.
                mils = measure_run_rate([*overrides, "search=mils"], ea * seconds, seeds=30)
                measurements["advattack, MILS at 30 seeds"].append(mils)
                measurements["The networks alone"].append(limit)
                for name, peer in PEERS.items():
                    tasks = [(overrides, *peer, seconds, manager.Barrier(processes))] * processes
                    measurements[name].append(sum(pool.starmap(measure_query_rate, tasks, chunksize=1)))
            rates = {name: np.median(values) for name, values in measurements.items()}
            print(f"\n| {case} | Queries a second | The EA's ratio to it |\n| --- | ---: | ---: |")
            for name, rate in rates.items():
                print(f"| {name} | {rate:,.0f} | {rates['advattack, EA'] / rate:.2f} |")
            print(f"\nFirst query after {measure_startup_seconds(overrides):.1f} s.", flush=True)


if __name__ == "__main__":
    main()
