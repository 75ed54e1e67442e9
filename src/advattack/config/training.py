"""The settings of `advattack train`."""

from collections.abc import Sequence
from pathlib import Path

from advattack.config.compose import open_composer
from advattack.config.instantiate import instantiate
from advattack.config.overrides import expand_sweep, parse_overrides
from advattack.errors import AdvattackError
from advattack.training.train import Training


def build_training(overrides: Sequence[str], config_dir: Path | None = None) -> list[Training]:
    """Return one validated training config for each combination in the sweep."""
    trainings = []
    with open_composer(config_dir) as configs:
        for assignments in expand_sweep(parse_overrides(overrides)):
            dataset, role = assignments.get("dataset", "mnist"), assignments.pop("model", "generator")
            dataset_options = [
                name for name in configs.list_options("model") if name.startswith(f"{dataset}_")
            ]
            roles = [name.removeprefix(f"{dataset}_") for name in dataset_options]
            if role not in roles:
                hint = f"Choose from: {', '.join(roles)}." if roles else "Train on mnist, cifar10 or images."
                raise AdvattackError(f"There is no model={role} for dataset={dataset}. {hint}")
            assignments["model"] = f"{dataset}_{role}"
            tree = configs.apply_assignments(configs.compose_groups("train", assignments), assignments)
            tree = {key: value for key, value in tree.items() if key not in ("paper", "search")}
            trainings.append(instantiate(Training, {"name": assignments["model"]} | tree))
    return trainings
