"""Runs a repair: trains a repaired model and its control, and compares both with the original."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from advattack.errors import AdvattackError, wrap_errors
from advattack.evaluation.comparison.adapter import Run
from advattack.evaluation.comparison.config import CompareOptions
from advattack.evaluation.comparison.runner import Comparison, compare_models, require_unchanged
from advattack.evaluation.config import EvaluationConfig
from advattack.experiment.config import ExperimentConfig
from advattack.files import write_text
from advattack.repair.base import create_trainer
from advattack.repair.config import RepairOptions
from advattack.repair.profile import RepairedProfile, compare_profiles
from advattack.repair.targets import resolve_targets
from advattack.settings import describe, flatten
from advattack.storage import ResultStore
from advattack.storage.locks import hold_lock

RECORD_FILE = "repair.json"
TRAINING_DATA_KEY = "training_data"  # in RECORD_FILE


def require_classification(store: ResultStore) -> None:
    """Refuse a result of any other task. It reads only the stored config, so it loads no model or data."""
    task = store.config.get("task", {"kind": "classification"})
    if (kind := task.get("kind") if isinstance(task, dict) else task) != "classification":
        raise AdvattackError(
            f"The losses of repair require task=classification, got task={kind}. Train the model yourself, for "
            "example on the images of `advattack export`."
        )


def repair_run(
    run: Run[ExperimentConfig], options: RepairOptions, tolerances: CompareOptions, output_path: Path
) -> Comparison | RepairedProfile:
    """Write the repaired model to the new file `output_path`, and all else to `<output_path>.repair/`.

    A repeated call resumes.

    Raises:
        AdvattackError: The run cannot be repaired, or either path holds something other than this repair.
    """
    require_unchanged(run)
    if is_evaluation := run.store.family == "evaluation":
        run, options = resolve_targets(cast(Run[EvaluationConfig], run), options)
    elif options.groups is not None or options.conditions is not None:
        raise AdvattackError(
            f"groups and conditions require an evaluation, but {run.store.path} is a {run.store.family} run, "
            "which is repaired for its own search. Leave them out, or repair the output of `advattack evaluate`."
        )
    output_path = output_path.absolute()
    work_directory = output_path.with_name(f"{output_path.name}.repair")
    record = flatten({"run": run.get_provenance("table_sha256", "model_sha256"), "repair": describe(options)})
    del record["repair.control"]  # a control may be added later
    _verify_destination(output_path, work_directory, record)  # before the slow digest
    trainer = create_trainer(run, options, work_directory)
    record[TRAINING_DATA_KEY] = trainer.hash_training_data()
    _verify_destination(output_path, work_directory, record)
    with hold_lock(work_directory, "all", 0):
        write_text(work_directory / RECORD_FILE, json.dumps(record, indent=2))
        try:
            repaired, control = trainer.train_models(output_path)
        except AdvattackError:
            if not output_path.exists() and [path.name for path in work_directory.glob("[!.]*")] == [
                RECORD_FILE
            ]:
                shutil.rmtree(work_directory)  # so that other settings can be tried under the same name
            raise
        candidates = {"control": control, "repaired": repaired} if options.control else {"repaired": repaired}
        training = {"Saved as": str(output_path), **trainer.metadata}
        if is_evaluation:
            trained = [*map(str, options.groups or ()), *(options.conditions or ())]
            return compare_profiles(run, candidates, tolerances, work_directory, training, trained)
        return compare_models(run, "original", candidates, tolerances, work_directory, training)


def _verify_destination(output_path: Path, work_directory: Path, record: Mapping[str, object]) -> None:
    """Refuse paths that exist, unless they hold the repair that `record` describes."""
    record_path = work_directory / RECORD_FILE
    if not record_path.exists():
        for path in (output_path, *work_directory.glob("[!.]*")):
            if path.exists() or path.is_symlink():
                raise AdvattackError(f"{path} exists, and a repair overwrites nothing. Give --to a new file.")
        return
    with wrap_errors(f"{record_path} is damaged", "Give --to a new file."):
        stored = dict(json.loads(record_path.read_bytes()))
    current = json.loads(json.dumps(record))
    for key in current | stored:
        if current.get(key) == stored.get(key):
            continue
        if key != TRAINING_DATA_KEY:
            difference = f"another {key}" if key.startswith("repair.") else "another run"
        elif key in current and key in stored:
            difference = "other training data"
        else:
            continue
        also = f" and {output_path.name}" if output_path.exists() else ""
        raise AdvattackError(
            f"{work_directory} holds a repair with {difference}. Give --to a new file, or delete that directory{also}."
        )
