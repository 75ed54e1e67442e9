"""The measured models of a comparison, and their paired differences."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from advattack.evaluation.comparison.adapter import Adapter, Outcomes, Run
from advattack.evaluation.comparison.config import CompareOptions
from advattack.evaluation.paired import Difference, compare_agreement, compare_counts, compare_proportions
from advattack.experiment.config import ExperimentConfig

REGRESSION_EXIT_STATUS = 3
REPORT_FILE = "report.html"
ORIGINAL_CHECKPOINT = "the original"  # a value of `training["Checkpoint"]`
ORIGINAL_KEPT_HEADLINE = (
    "The repair did not help: on the held-out training images, no checkpoint gained robustness and kept the clean "
    "accuracy. The file holds the original's weights."
)


@dataclasses.dataclass(frozen=True)
class MeasuredModel:
    name: str
    run: Run[ExperimentConfig]
    outcomes: Outcomes
    still_failing: np.ndarray  # a boolean for each failure of the first model's run


@dataclasses.dataclass(frozen=True)
class ModelPair:
    """`search` and `clean` are differences in failures, so a positive change is a regression."""

    old: MeasuredModel
    new: MeasuredModel
    adapter: Adapter[ExperimentConfig]
    options: CompareOptions
    is_symmetric: bool = True  # whether both models were searched in the same way

    @cached_property
    def cases(self) -> pd.DataFrame:
        """The `old` and `new` search outcomes of the cases that both models have."""
        return _join_cases(self.old.outcomes.search, self.new.outcomes.search)

    @cached_property
    def search(self) -> Difference:
        old, new, tolerance = self.cases["old"], self.cases["new"], self.options.search_tolerance
        tolerance = self.adapter.default_tolerance if tolerance is None else tolerance
        if self.adapter.has_counts:
            difference = compare_counts(old, new, self.cases.index.get_level_values(-1), tolerance)
        else:
            difference = compare_proportions(old, new, tolerance)
        return dataclasses.replace(difference, detects_improvement=self.is_symmetric)

    @cached_property
    def clean(self) -> Difference | None:
        if self.old.outcomes.clean is None or self.new.outcomes.clean is None:
            return None
        errors = _join_cases(self.old.outcomes.clean, self.new.outcomes.clean)
        if not self.old.outcomes.is_labeled:
            return compare_agreement(errors["new"], self.options.clean_tolerance)
        return compare_proportions(errors["old"], errors["new"], self.options.clean_tolerance)

    @property
    def verdicts(self) -> set[str]:
        return {difference.verdict for difference in (self.search, self.clean) if difference}


@dataclasses.dataclass(frozen=True, repr=False)
class ComparisonResult:
    """The last of `models` against each model before it.

    Attributes:
        models: The old model first, and the new one last.
        pairs: One for each model but the last. The first gives `search`, `clean` and `worse`.
        path: The output directory.
        training: How `repair` trained the models, by caption. It is empty for `compare`.
    """

    models: Sequence[MeasuredModel]
    pairs: Sequence[ModelPair]
    path: Path
    training: Mapping[str, object]

    @property
    def search(self) -> Difference:
        return self.pairs[0].search

    @property
    def clean(self) -> Difference | None:
        return self.pairs[0].clean

    @property
    def worse(self) -> bool:
        """Whether the new model is significantly worse, under the fresh search or on clean inputs."""
        return "worse" in self.pairs[0].verdicts

    @property
    def exit_status(self) -> int:
        return REGRESSION_EXIT_STATUS if self.worse else 0

    @property
    def report(self) -> Path:
        return self.path / REPORT_FILE


def _join_cases(old: pd.Series, new: pd.Series) -> pd.DataFrame:
    return pd.concat({"old": old, "new": new}, axis=1, join="inner").astype(float)
