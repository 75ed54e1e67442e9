"""The outcome of evaluating several models: their results, and one ranking."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pandas as pd

from advattack.evaluation.ranking import pair_models
from advattack.evaluation.report.ranking import RANKING_NOTE, build_ranking_frame, format_ranking_headline
from advattack.experiment.analysis import analyze
from advattack.storage import ResultStore


@dataclass(frozen=True)
class ModelRanking[Store: ResultStore]:
    """Printing it gives the command's ranking.

    Attributes:
        results: Each model's result under its name, in the order of the sweep.
        table: A row for each model, the best first. Tied models share a `Rank`.
        report: The path of the HTML report.
    """

    results: dict[str, Store]
    table: pd.DataFrame
    report: Path

    @classmethod
    def from_results(cls, results: Sequence[Store], output_directory: Path | None) -> Self:
        """Rank finished evaluations, and write their report to `output_directory` or else a default one."""
        models = pair_models(list(results))
        report = analyze([result.path for result in results], output_directory)
        return cls(
            {model.name: result for model, result in zip(models, results, strict=True)},
            build_ranking_frame(models),
            report,
        )

    @property
    def passed(self) -> bool:
        """Whether every model meets the `require` limits."""
        return all(result.summary["passed"] for result in self.results.values())

    def __str__(self) -> str:
        overall = self.table[["Rank", "Model", "Score", "Tied with"]].to_string(index=False)
        return f"{format_ranking_headline(self.table)}\n\n{overall}\n{RANKING_NOTE}"
