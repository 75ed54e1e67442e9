"""The interface between `compare` and a family of experiments."""

import dataclasses
import pkgutil
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

import numpy as np
import pandas as pd

from advattack.experiment.config import ExperimentConfig
from advattack.experiment.families import create_runner
from advattack.reporting.document import Element
from advattack.storage.store import ExperimentMismatchError, ResultStore

ConfigT_co = TypeVar("ConfigT_co", bound=ExperimentConfig, covariant=True)


@dataclasses.dataclass(frozen=True)
class Run(Generic[ConfigT_co]):  # noqa: UP046 (the inferred variance would be invariant)
    """A finished search of one model, with the settings that load that model."""

    store: ResultStore
    experiment: ConfigT_co

    def get_provenance(self, *extra_keys: str) -> dict[str, object]:
        """Return the manifest's entries that identify the run's settings, data and models."""
        return {key: self.store.manifest.get(key) for key in ("identity", "data", "models", *extra_keys)}


@dataclasses.dataclass(frozen=True)
class Outcomes:
    """One model's failures. Higher is worse, and two models are paired by the index.

    Attributes:
        search: For each independent case, its failure rate or, with `Adapter.has_counts`, its failure count.
        clean: For each test input, its error rate without a perturbation. None if that is unknown.
        measure: What `search` measures, as in "Images that fail".
        warnings: Sentences for the report.
        audit_method: Counts can be paired only where this is equal.
        is_labeled: If False, `clean` is the disagreement with the old model's predictions.
        clean_measure: Names 1 minus `clean`, where that is neither accuracy nor agreement.
    """

    search: pd.Series
    clean: pd.Series | None
    measure: str
    warnings: tuple[str, ...] = ()
    audit_method: object = None
    is_labeled: bool = True
    clean_measure: str = ""


class Adapter[ConfigT: ExperimentConfig](ABC):
    """Measures one family's runs. The module `pixel` of this package has `PixelAdapter`, and so on."""

    model_settings: ClassVar[tuple[str, ...]] = ("classifier",)  # what may differ between compared runs
    has_counts: ClassVar[bool] = False  # if so, the last level of `Outcomes.search`'s index is the class
    default_tolerance: ClassVar[float] = 0.2  # of `CompareOptions.search_tolerance`

    @abstractmethod
    def hash_model(self, experiment: ConfigT) -> str:
        """Return a digest of the experiment's model. `experiment.output` is still the old run's directory."""

    @abstractmethod
    def is_model_available(self, run: Run[ConfigT]) -> bool:
        """Return whether `run.experiment` still loads the model that produced `run.store`."""

    @abstractmethod
    def find_changed_input(self, old: Run[ConfigT], new: Run[ConfigT]) -> str | None:
        """Name what differs between two runs of the same settings besides the model, if anything does."""

    @abstractmethod
    def read_outcomes(self, run: Run[ConfigT]) -> Outcomes:
        """Return the outcomes that the run stored."""

    @abstractmethod
    def measure_score_free(
        self, old: Run[ConfigT], runs: Sequence[Run[ConfigT]], output_directory: Path
    ) -> list[Outcomes]:
        """Search each model so that no rescaling, rounding or hiding of its scores changes its outcomes.

        Args:
            old: The first model's run, whose settings and labels apply.
            runs: The finished run of each model to measure.
            output_directory: Receives the searches' result directories.

        Returns:
            The outcomes of each of `runs`.
        """

    @abstractmethod
    def replay_failures(self, old: Run[ConfigT], new: Run[ConfigT]) -> np.ndarray:
        """Return a boolean mask of the old run's failures that reproduce on the new run's model."""

    @abstractmethod
    def build_examples(self, old: Run[ConfigT], new: Run[ConfigT], reproduces: np.ndarray) -> list[Element]:
        """Return unnamed report elements with samples of the fixed, the remaining and the new failures."""

    def find_unsupported_setting(self, experiment: ConfigT) -> str | None:
        """Return an error message if `compare` and `repair` cannot measure this experiment."""
        return None

    def is_score_free(self, run: Run[ConfigT]) -> bool:
        """Return whether the run's stored outcomes depend on predictions alone."""
        return False

    def read_aligned_outcomes(self, old: Run[ConfigT], run: Run[ConfigT]) -> Outcomes:
        """Return the outcomes that `run` stored, under the labels of `old`."""
        return self.read_outcomes(run)

    def read_fallback_outcomes(self, old: Run[ConfigT]) -> Outcomes:
        """Return the outcomes that replace a score-free search when the old model cannot be loaded."""
        return self.read_aligned_outcomes(old, old)

    def aggregate_by_case(self, run: Run[ConfigT], is_failure: np.ndarray) -> pd.Series:
        """Convert a result of `replay_failures(run, ...)` to the index and unit of `Outcomes.search`."""
        return pd.Series(dtype=float)

    def configure_checks(self, old: Run[ConfigT], experiment: ConfigT) -> ConfigT:
        """Return a candidate's experiment without the model checks that would preempt a verdict."""
        return experiment

    def configure_search(self, old: Run[ConfigT], experiment: ConfigT, *, for_examples: bool) -> ConfigT:
        """Return the same search without the work that neither the verdict nor the examples need."""
        return experiment


def create_adapter(store: ResultStore) -> Adapter[ExperimentConfig]:
    """Return the adapter of the result's family, importing only that family."""
    name = "instances" if store.manifest.get("task") else store.family
    return pkgutil.resolve_name(f"advattack.evaluation.comparison.{name}:{name.title()}Adapter")()


def run_search[ConfigT: ExperimentConfig](experiment: ConfigT, output_directory: Path) -> Run[ConfigT]:
    """Run or resume `experiment` inside a comparison, replacing a search of another model or other data."""
    experiment = dataclasses.replace(experiment, unnamed=(), output=output_directory)
    try:
        return Run(create_runner(experiment).run(), experiment)
    except ExperimentMismatchError:
        shutil.rmtree(output_directory)
        return Run(create_runner(experiment).run(), experiment)


def merge_failures(outcomes: Outcomes, failures: pd.Series) -> Outcomes:
    """Return `outcomes` with each case's value raised to at least that in `failures`."""
    lower_bounds = failures.reindex(outcomes.search.index, fill_value=0)
    return dataclasses.replace(outcomes, search=outcomes.search.clip(lower=lower_bounds))
