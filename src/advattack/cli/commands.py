"""The handlers of the subcommands. Each returns an exit status, or None for 0."""

from __future__ import annotations

import shlex
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

from advattack import api
from advattack.errors import AdvattackError, wrap_errors
from advattack.files import write_atomically

if TYPE_CHECKING:
    from advattack.experiment.config import ExperimentConfig
    from advattack.result import Result

REQUIREMENT_FAILED = 3
INTERRUPTED = 130  # the shell's exit status for SIGINT


def run_experiments(arguments: Namespace) -> None:
    """Run one experiment or a sweep."""
    from advattack.config.experiments import build_experiments

    experiments = build_experiments(arguments.overrides, config_dir=arguments.config_dir)
    if arguments.cfg:
        return _print_settings(experiments)
    _run_sweep(experiments)


def evaluate_models(arguments: Namespace) -> int | None:
    """Evaluate one model, or rank several. The status is REQUIREMENT_FAILED unless each meets `require`."""
    from advattack.config.evaluations import build_evaluations

    experiments = build_evaluations(arguments.overrides, {}, arguments.config_dir)
    if arguments.cfg:
        _print_settings(experiments)
        return None
    return _conclude_evaluations(_run_sweep(experiments))


def _conclude_evaluations(results: list[Result]) -> int:
    if len(results) > 1:
        ranking = api.rank_results(results)
        print(f"\n{ranking}\nReport:  {ranking.report}")
    return 0 if all(result.passed for result in results) else REQUIREMENT_FAILED


def _run_sweep(experiments: Sequence[ExperimentConfig]) -> list[Result]:
    """Run and print each experiment. After a failed one the sweep continues, and fails at the end."""
    if len(experiments) == 1:
        result = api.run_experiment(experiments[0])
        _print_result(result)
        return [result]
    errors, results = [], []
    for number, experiment in enumerate(experiments, 1):
        name = experiment.get_output_directory().name
        print(f"[{number}/{len(experiments)}] {name}", file=sys.stderr)
        try:
            results.append(api.run_experiment(experiment))
            _print_result(results[-1])
        except AdvattackError as error:
            print(f"advattack: {error}", file=sys.stderr)
            errors.append(f"{name}: {error}")
    if errors:
        raise AdvattackError(
            "\n  ".join([f"{len(errors)} of {len(experiments)} experiments failed:", *errors])
        )
    return results


def audit_result(arguments: Namespace) -> None:
    from advattack.validation.ratings_report import format_ratings

    result = api.audit(arguments.directory, *arguments.overrides)
    _print_result(result)
    if sentence := format_ratings(result):
        print(sentence)


def analyze_results(arguments: Namespace) -> None:
    print(f"Report: {api.analyze(*arguments.directories, to=arguments.to)}")


def export_failures(arguments: Namespace) -> None:
    count = api.export(
        arguments.directory,
        *arguments.overrides,
        to=arguments.to,
        everything=arguments.all,
        split=arguments.split,
        partial=arguments.partial,
    )
    print(f"{count:,} attacks and index.csv are in {arguments.to}")


def reproduce_failure(arguments: Namespace) -> None:
    magnitudes = {}
    for argument in arguments.overrides:
        name, _, magnitude = argument.partition("=")
        with wrap_errors(f"Cannot read {argument}", "Write a perturbation as in blur=1.1."):
            magnitudes[name] = float(magnitude)
    if arguments.to.suffix.lower() != ".png":
        raise AdvattackError(
            f"--to must end in .png, got {arguments.to}. Compression could undo the failure."
        )
    image = api.reproduce(arguments.directory, arguments.image, **magnitudes)
    with write_atomically(arguments.to) as temporary:
        image.save(temporary, "png")
    print(f"Saved: {arguments.to}")


def compare_models(arguments: Namespace) -> int:
    comparison = api.compare(
        arguments.directory, *arguments.overrides, to=arguments.to, config_dir=arguments.config_dir
    )
    print(f"{comparison}\nReport:  {comparison.report}")
    return comparison.exit_status


def repair_model(arguments: Namespace) -> int:
    comparison = api.repair(
        arguments.directory, *arguments.overrides, to=arguments.to, config_dir=arguments.config_dir
    )
    print(f"{comparison}\nSaved:   {arguments.to}\nReport:  {comparison.report}")
    return comparison.exit_status


def train_models(arguments: Namespace) -> None:
    from advattack.config.training import build_training
    from advattack.training.train import train

    trainings = build_training(arguments.overrides, arguments.config_dir)
    if arguments.cfg:
        return _print_settings(trainings)
    for training in trainings:
        for name, value in train(training).items():
            print(f"{name}: {value}")


def submit_jobs(arguments: Namespace) -> int:
    from advattack.cluster.plan import Plan
    from advattack.cluster.slurm import require_sbatch
    from advattack.cluster.submit import submit_experiments
    from advattack.config.cluster import build_cluster
    from advattack.config.evaluations import build_evaluations
    from advattack.config.experiments import build_experiments
    from advattack.config.stored import apply_persisted_settings

    if not (arguments.dry_run or arguments.cfg):
        require_sbatch()
    cluster, overrides = build_cluster(arguments.overrides, arguments.config_dir)
    if "evaluate" in overrides:
        overrides.remove("evaluate")
        experiments = build_evaluations(overrides, {}, arguments.config_dir)
    else:
        experiments = build_experiments(overrides, config_dir=arguments.config_dir)
    if arguments.cfg:
        _print_settings([{"cluster": cluster}, *experiments])
        return 0
    experiments = [
        apply_persisted_settings(experiment, experiment.find_store()) for experiment in experiments
    ]
    if arguments.dry_run:
        plan = Plan(experiments, cluster, dry_run=True)
        print("\n".join(array.render_script() for array in [*plan.searches, *plan.reports]), end="")
        print(f"{plan.format_summary()} Nothing was submitted.", file=sys.stderr)
        return 0
    plan, queued = submit_experiments(experiments, cluster)
    print(plan.format_summary())
    for job_id, array in queued.items():
        print(f"Submitted job {job_id}: {array.stage}, --array=0-{len(array.tasks) - 1}")
    print(f"Progress: advattack status {shlex.quote(str(plan.root_directory))}", flush=True)
    return _wait_for_results(plan.experiments) if arguments.wait else 0


def print_status(arguments: Namespace) -> None:
    from advattack.cluster.status import find_experiments, format_status

    directories = [directory for path in arguments.directories for directory in find_experiments(path)]
    print(format_status(list(dict.fromkeys(directories))))


def run_cluster_task(arguments: Namespace) -> None:
    from advattack.cluster.task import run_task
    from advattack.config.cluster import read_experiment

    run_task(lambda: read_experiment(sys.stdin.buffer.read(), arguments.units), api.run_experiment)


def _wait_for_results(experiments: Sequence[ExperimentConfig]) -> int:
    from advattack.cluster.status import format_status, list_unfinished, wait_for_tasks

    directories = [experiment.get_output_directory() for experiment in experiments]
    try:
        wait_for_tasks(directories)
    except KeyboardInterrupt:
        print("advattack: stopped waiting. The jobs keep running; scancel stops them.", file=sys.stderr)
        return INTERRUPTED
    unfinished = list_unfinished(experiments)
    for directory in directories:
        if directory not in unfinished:
            _print_result(api.load(directory))
    if unfinished:
        raise AdvattackError(f"Some tasks failed.\n{format_status(unfinished)}")
    if experiments[0].family == "evaluation":
        return _conclude_evaluations([api.load(directory) for directory in directories])
    return 0


def _print_settings(configs: Sequence[object]) -> None:
    import yaml

    from advattack.settings import describe

    print(yaml.safe_dump_all(map(describe, configs), sort_keys=False, default_flow_style=None), end="")


def _print_result(result: Result) -> None:
    print(result.format_summary())
    print(f"Results: {result.path}")
    if (report := result.path / "report.html").exists():
        print(f"Report:  {report}", flush=True)
