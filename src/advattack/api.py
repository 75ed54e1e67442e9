"""The public Python API. Imports are deferred so that `advattack --help` loads no heavy library."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from advattack.errors import AdvattackError
from advattack.experiment import families

if TYPE_CHECKING:
    from PIL.Image import Image

    from advattack.evaluation.comparison.evaluations import EvaluationComparison
    from advattack.evaluation.comparison.runner import Comparison
    from advattack.evaluation.sweep import ModelRanking
    from advattack.experiment.config import ExperimentConfig
    from advattack.files import StrPath
    from advattack.repair.profile import RepairedProfile
    from advattack.result import Result
    from advattack.storage import ResultStore


def run(*overrides: str, config_dir: StrPath | None = None, **settings: object) -> Result:
    """Run one experiment, or resume it if its output directory already holds work.

    Args:
        *overrides: Settings in command-line syntax, such as `"search.budget=50"`.
        config_dir: A directory of custom config groups, which take precedence over the bundled ones.
        **settings: The same settings as Python values: an option's name (`dataset="cifar10"`), a dict
            (`search={"kind": "mils", "population": 20}`) or an object (`search=Ea(population=20)`,
            `fitness=function`, `classifier=module`, `dataset=(images, labels)`).

    Returns:
        The result. Its directory also holds report.html.

    Raises:
        AdvattackError: A setting is invalid or is a sweep, a model or dataset cannot be loaded, or the output
            directory is locked or holds another experiment.
    """
    from advattack.config.experiments import build_experiment

    return run_experiment(build_experiment(overrides, settings, config_dir))


def evaluate(
    *overrides: str, config_dir: StrPath | None = None, **settings: object
) -> Result | ModelRanking[Result]:
    """Measure a model's robustness to each group of perturbations, or rank several models. It resumes as `run` does.

    Args:
        *overrides: Settings in command-line syntax. `"classifier.name=a,b"` evaluates two models.
        config_dir: A directory of custom config groups.
        **settings: The same settings as Python values, such as `groups={"mine": [perturbation]}` or
            `require={"light": 1.5}`. `classifier` may be a list of models.

    Returns:
        For one model its result, and for several their ranking. Either has `passed`.

    Raises:
        AdvattackError: As for `run`.
    """
    from advattack.config.evaluations import build_evaluations

    results = [*map(run_experiment, build_evaluations(overrides, settings, config_dir))]
    return results[0] if len(results) == 1 else rank_results(results)


def rank_results(results: list[Result]) -> ModelRanking[Result]:
    """Rank the evaluations of a sweep. If it has an `output`, the report goes there, above the models' directories."""
    from advattack.evaluation.sweep import ModelRanking

    has_output = results[0].config["output"] is not None and "=" in results[0].path.name
    return ModelRanking.from_results(results, results[0].path.parent if has_output else None)


def run_experiment(experiment: ExperimentConfig) -> Result:
    """Run a validated config. A `shared` run leaves the report to a later run over all work units."""
    from advattack.config.stored import apply_persisted_settings
    from advattack.experiment.config import PersistedSettingsError
    from advattack.result import Result

    try:
        store = families.create_runner(experiment).run()
    except PersistedSettingsError as error:
        experiment = apply_persisted_settings(experiment, error.store)
        store = families.create_runner(experiment).run()
    if not experiment.shared:
        _write_report(store)
    return Result(store, experiment)


def load(path: StrPath) -> Result:
    """Open a result directory without loading any model.

    Args:
        path: The output directory of a run, or a `Result`, whose in-memory models and data are carried over.

    Returns:
        The result: `summary` is a dict, and `evaluations()` and `read(table)` return DataFrames.

    Raises:
        AdvattackError: The directory has no valid manifest.json or config.yaml, or has a newer format.
    """
    from advattack.result import Result

    return Result(path, getattr(path, "experiment", None))


def audit(path: StrPath, *overrides: str, ratings: str | Path | None = None, **settings: object) -> Result:
    """Audit a stored run, replacing any earlier verdicts, and rewrite its report.

    Args:
        path: The run's output directory, or its `Result`.
        *overrides: Validators (`judges`), or new locations of the run's models and data, as `key=value`.
        ratings: A CSV file saved by the run's rate.html. Without other settings, it is added to the report
            and no audit runs.
        **settings: As `overrides`, with Python values, such as `judges={"second": module}`.

    Returns:
        The updated result.

    Raises:
        AdvattackError: The run's family has no audit, or a setting, model or dataset differs from the run's.
    """
    from advattack.config.stored import reopen_runner
    from advattack.validation.ratings import add_ratings

    rating_files: list[str | Path] = [
        override.removeprefix("ratings=") for override in overrides if override.startswith("ratings=")
    ]
    rating_files += [ratings] if ratings else []
    overrides = tuple(override for override in overrides if not override.startswith("ratings="))
    result = load(path)
    # The settings are verified before any rating is stored.
    runner = reopen_runner(result, overrides, settings) if overrides or settings or not rating_files else None
    for file in rating_files:
        add_ratings(result, Path(file).expanduser())
    if runner:
        runner.audit_store(result)
        result.experiment = runner.config
        if isinstance(path, type(result)):
            path.config, path.experiment = result.config, runner.config
    _write_report(result)
    return result


def analyze(*paths: StrPath | list[StrPath], to: StrPath | None = None) -> Path:
    """Write tables, statistics, figures and a report for one or more results.

    Args:
        *paths: Output directories or `Result`s, or lists of them.
        to: The directory to write to.

    Returns:
        The path of the HTML report.

    Raises:
        AdvattackError: A path holds no result, or the results cannot be compared.
    """
    from advattack.experiment.analysis import analyze

    groups = [entry if isinstance(entry, list | tuple) else [entry] for entry in paths]
    directories = [Path(path).expanduser() for group in groups for path in group]
    return analyze(directories, Path(to).expanduser() if to else None)


def export(
    path: StrPath,
    *overrides: str,
    to: StrPath,
    everything: bool = False,
    split: float | None = None,
    partial: bool = False,
    **settings: object,
) -> int:
    """Save a run's failures as files, with `index.csv`.

    Args:
        path: The run's output directory, or its `Result`.
        *overrides: New locations of the run's models and data, as `key=value`.
        to: A new or empty directory. An interrupted export to it is completed.
        everything: Export every misclassified image, or every generated row, instead of the headline failures.
        split: Write train/CLASS and val/CLASS, with about this fraction of the source images in val.
        partial: Export the finished work units of an unfinished run.
        **settings: As `overrides`, with Python values.

    Returns:
        The number of exported failures.

    Raises:
        AdvattackError: The run is unfinished and `partial` is false, `to` holds other files, `split` is
            outside [0, 1), or a setting, model or dataset differs from the run's.
    """
    from advattack.cluster.progress import require_finished
    from advattack.config.stored import reopen_experiment
    from advattack.storage.exporting import stage_export

    result = load(path)
    if not partial:
        require_finished(result)
    experiment = reopen_experiment(result, overrides, settings, verify_dataset=split is None)
    if split is not None and not 0 <= split < 1:
        raise AdvattackError(
            f"split is the fraction of source images in val: expected 0 <= split < 1, got {split}."
        )
    if split is not None and (task := result.manifest.get("task")):
        raise AdvattackError(
            f"split writes class directories, which task={task['kind']} does not have. Leave it out: the export "
            "has annotations, and index.csv names each file's source."
        )
    with stage_export(Path(to).expanduser()) as staging_directory:
        if split is None:
            return families.export_failures(result, experiment, staging_directory, everything)
        from advattack.data.source_hashes import hash_sources
        from advattack.storage.split_export import save_split

        failures = families.load_failures(result, experiment, everything)
        source_hashes = hash_sources(failures.index, experiment.dataset)
        class_names = result.manifest["class_names"]
        return save_split(failures, source_hashes, class_names, split, staging_directory, experiment.workers)


def compare(
    path: StrPath,
    *overrides: str | StrPath,
    to: StrPath | None = None,
    config_dir: StrPath | None = None,
    **settings: object,
) -> Comparison | EvaluationComparison:
    """Test a new model against a run's model, as in `compare(result, classifier=module).worse`.

    The run's failures are replayed on the new model, which is then attacked by a new search. For an
    evaluation, the new model is evaluated, and each group gets a verdict.

    Args:
        path: The run's output directory, or its `Result`.
        *overrides: The new model, such as `"classifier.weights=new.pt"`, and `compare.*` settings. After an
            evaluation, a second finished evaluation may stand for the new model.
        to: The directory for the report and the new search.
        config_dir: The directory of custom config groups, if the run used one.
        **settings: As `overrides`, with Python values, such as `compare={"clean_tolerance": 0.01}`.

    Returns:
        The comparison, with `worse`, `exit_status` and the path of its `report`.

    Raises:
        AdvattackError: A setting is invalid, or the two models cannot be compared on the run's data.
    """
    from advattack.config.repair import Overrides
    from advattack.evaluation.comparison.adapter import Run, create_adapter
    from advattack.evaluation.comparison.config import CompareOptions
    from advattack.evaluation.comparison.evaluations import compare_evaluations, compare_with_model
    from advattack.evaluation.comparison.report import remove_verdict
    from advattack.evaluation.comparison.runner import compare_run

    output_directory = Path(to).expanduser() if to else None
    if output_directory:
        remove_verdict(output_directory)
    strings = [entry for entry in overrides if isinstance(entry, str) and not _is_result_directory(entry)]
    other_results = [load(entry) for entry in overrides if entry not in strings]
    result, arguments = load(path), Overrides(strings, settings)
    options = arguments.build_options("compare", CompareOptions)
    arguments = arguments.drop_groups("compare")
    if other_results:
        if len(other_results) > 1 or arguments.strings or arguments.keywords:
            raise AdvattackError(
                "compare takes either a second evaluation or a new model's settings, not more."
            )
        return compare_evaluations(result, other_results[0], options, output_directory)
    is_evaluation = result.family == "evaluation"
    model_settings = ("classifier",) if is_evaluation else create_adapter(result).model_settings
    old = arguments.drop_groups(*model_settings).build_experiment(result, config_dir)
    new = arguments.build_experiment(result, config_dir)
    if is_evaluation:
        return compare_with_model(Run(result, old), new, options, output_directory)
    return compare_run(Run(result, old), new, options, output_directory)


def repair(
    path: StrPath, *overrides: str, to: StrPath, config_dir: StrPath | None = None, **settings: object
) -> Comparison | RepairedProfile:
    """Fine-tune a run's model on failures found in its training data, and save the weights.

    Args:
        path: The output directory of a run or an evaluation, or its `Result`.
        *overrides: `repair.*` and `compare.*` settings, or new locations of the run's model and data. For an
            evaluation, `groups` and `conditions` name what to train on: by default its weakest groups.
        to: A new file for the repaired weights.
        config_dir: The directory of custom config groups, if the run used one.
        **settings: As `overrides`, with Python values, such as `repair={"minutes": 10}`.

    Returns:
        The comparison of the repaired model with the original and with a control.

    Raises:
        AdvattackError: A setting is invalid, the model cannot be trained, or `to` holds another file.
    """
    from advattack.config.repair import Overrides
    from advattack.evaluation.comparison.adapter import Run
    from advattack.evaluation.comparison.config import CompareOptions
    from advattack.repair.config import RepairOptions
    from advattack.repair.runner import repair_run, require_classification

    result = load(path)
    require_classification(result)
    arguments = Overrides(overrides, settings).nest_settings("repair", "groups", "conditions")
    options = arguments.build_options("repair", RepairOptions)
    tolerances = arguments.build_options("compare", CompareOptions)
    experiment = arguments.drop_groups("repair", "compare").build_experiment(result, config_dir)
    return repair_run(Run(result, experiment), options, tolerances, Path(to).expanduser())


def reproduce(path: StrPath, source: str, /, **perturbations: float) -> Image:
    """Return the image of one failure. In a natural run, the perturbations may be any others.

    Args:
        path: The run's output directory, or its `Result`.
        source: In a natural run, the image's `source`. In a latent or pixel run, the failure's `file`.
        **perturbations: In a natural run, the magnitude of each perturbation, such as `blur=1.1, rotate=9`.

    Returns:
        The image, as `export` would save it.

    Raises:
        AdvattackError: The run has no images, or `source` or a perturbation is unknown.
    """
    from advattack.config.stored import reopen_experiment
    from advattack.experiment import families
    from advattack.imaging import to_image
    from advattack.natural.config import ImageSearchConfig

    result = load(path)
    if isinstance(experiment := reopen_experiment(result), ImageSearchConfig):
        from advattack.natural.failures import reproduce_failure  # it imports torch

        return to_image(reproduce_failure(result, experiment, source, perturbations))
    if perturbations:
        raise AdvattackError(
            f"{result.path} is not a run of space=natural, so it takes no {min(perturbations)}=."
        )
    return to_image(families.reproduce_failure(result, experiment, source))


def _is_result_directory(argument: str) -> bool:
    """The directories of a sweep have "=" in their names, as settings do."""
    return "=" not in argument or os.path.isfile(Path(argument, "manifest.json"))  # noqa: PTH113 (it never raises)


def _write_report(store: ResultStore) -> None:
    from advattack.experiment.analysis import write_report

    write_report(store)
