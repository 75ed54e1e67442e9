"""Dispatches to the families of experiments, importing only the module that a command needs.

The package of a family such as `pixel` has `config.PixelConfig`, `runner.PixelRunner`,
`summary.format_summary`, `report.build_report` and, for images, `failures.load_failures`.
"""

from __future__ import annotations

import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, Any

from advattack.errors import AdvattackError

if TYPE_CHECKING:
    import numpy as np

    from advattack.experiment.config import ExperimentConfig
    from advattack.experiment.runner import Runner
    from advattack.reporting.document import Report
    from advattack.storage import ResultStore
    from advattack.storage.failures import Failures

FAMILIES = ("latent", "natural", "pixel", "tabular", "evaluation")


def get_config_class(family: str) -> type[ExperimentConfig]:
    """Return a family's settings class. Its module imports no torch."""
    return _import_member(family, f"config:{family.title()}Config")


def create_runner(config: ExperimentConfig) -> Runner[ExperimentConfig]:
    """Return the runner of the config's family. This imports the family's heavy libraries."""
    return _import_member(config.family, f"runner:{config.family.title()}Runner")(config)


def load_failures(store: ResultStore, config: ExperimentConfig, include_all: bool) -> Failures:
    """Return the run's headline failures, or with `include_all` every misclassified image."""
    if not config.has_images:
        raise AdvattackError(f"{store.path} is a {store.family} run, which has no images. Use export.")
    return _import_member(store.family, "failures:load_failures")(store, config, include_all)


def reproduce_failure(store: ResultStore, config: ExperimentConfig, file: str) -> np.ndarray:
    """Return the uint8 (channels, height, width) image that an export names `file`."""
    if store.family == "latent":  # it finds a stored image without loading the generator
        return _import_member("latent", "failures:reproduce_failure")(store, config, file)
    return load_failures(store, config, include_all=True).read_file(file)


def export_failures(store: ResultStore, config: ExperimentConfig, directory: Path, include_all: bool) -> int:
    """Write the failures and index.csv to the empty `directory`, and return their number."""
    if config.has_images:
        return load_failures(store, config, include_all).save(directory, config.workers)
    return _import_member(store.family, "exporting:export_rows")(store, directory, include_all)


def format_summary(store: ResultStore) -> str:
    """Return the headline figures, as the command line prints them."""
    return _import_member(store.family, "summary:format_summary")(store)


def build_report(stores: list[ResultStore]) -> Report:
    """Return the report of distinct results of one family and one kind of dataset.

    Raises:
        AdvattackError: The results cannot be compared.
    """
    return _import_member(stores[0].family, "report:build_report")(stores)


def _import_member(family: str, path: str) -> Any:
    if family not in FAMILIES:
        raise AdvattackError(f"This advattack does not know the family {family}. Upgrade advattack.")
    return pkgutil.resolve_name(f"advattack.{family}.{path}")
