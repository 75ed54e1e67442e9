"""The tutorial of docs/repair.md on ants and bees: the original, the control and the repair under a fresh search.

The search is the default one. It skips the shrinking and the audit, which do not change which images fail.
"""

import argparse
import re
from contextlib import chdir
from pathlib import Path

from repair_baselines import prepare_trainer, print_summary, record_scores

import advattack
from advattack.evaluation.paired import compare_proportions
from advattack.natural.shards import read_outcomes
from advattack.repair.config import RepairOptions

MANUAL_PATH = Path(__file__).absolute().parents[1] / "docs/repair.md"
SEARCH = ["space=natural", "search.shrink=false", "control=0", "survey=0", "audit=false", "dataset=images"]
SEARCH += ["classifier=hub", "classifier.name=resnet18.a1_in1k", "classifier.classes=2"]


def train_original(directory, data_directory):
    """Run the tutorial's first block, which writes model.pt."""
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "photos").unlink(missing_ok=True)
    (directory / "photos").symlink_to(data_directory.absolute())
    code = re.search(r"^```python\n(.*?)^```", MANUAL_PATH.read_text(), re.MULTILINE | re.DOTALL)[1]
    with chdir(directory):
        exec(code, {})


def measure_seed(arguments):
    directory, original_path = arguments.to / f"seed{arguments.seed}", arguments.to / "model.pt"
    if not original_path.exists():
        train_original(arguments.to, arguments.data)

    def search_model(weights, output):
        hardware = f"device={arguments.device}", f"workers={arguments.workers}"
        inputs = f"dataset.path={arguments.data}", f"classifier.weights={weights}"
        return advattack.run(*SEARCH, *hardware, *inputs, output=output)

    original = search_model(original_path, arguments.to / "original")
    options = RepairOptions(seed=arguments.seed, minutes=arguments.minutes, unlabeled=arguments.unlabeled)
    trainer, failures = prepare_trainer(original, options, directory / "work"), {}
    trainer.work_directory.mkdir(parents=True, exist_ok=True)
    repaired, control = trainer.train_models(directory / "repaired.pt")
    print(trainer.metadata)
    for row, experiment in (("repair", repaired), ("control", control), ("none", None)):
        result = search_model(experiment.classifier.weights, directory / row) if experiment else original
        outcomes = read_outcomes(result).sort_values("image")
        failures[row] = (outcomes["failed"] | ~outcomes["right"]).to_numpy()
        scores = {"failing": 100 * failures[row].mean(), "clean": 100 * outcomes["right"].mean()}
        p = compare_proportions(failures[row], failures["repair"], 0).p
        record_scores(directory, row, {**scores, "p against the repair": p})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("to", type=Path, help="a new directory, which several seeds may share")
    parser.add_argument("--seed", type=int, help="without it, print the table of the seeds so far")
    parser.add_argument("--data", type=Path, help="the ants_and_bees directory")
    parser.add_argument("--minutes", type=float, default=15, help="of training, for each model")
    parser.add_argument("--unlabeled", type=Path, help="a directory of further photos, for dense targets")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--workers", default="auto")
    arguments = parser.parse_args()
    print_summary(arguments.to) if arguments.seed is None else measure_seed(arguments)
