"""The explorer of a comparison: sampled failures, each with both models' outputs side by side."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from advattack.natural.report.explorer import CommandFormatter
from advattack.reporting import explorer
from advattack.reporting.document import Element, Table
from advattack.reporting.explorer import Case, Explorer, Scores, View
from advattack.storage import ResultStore
from advattack.storage.failures import Failures

SAMPLE_SIZE = 24  # of each group. Each sampled image costs a query of both models
OUTCOME = "Outcome"


@dataclass(frozen=True)
class ComparedModel:
    """`compute_probabilities` maps uint8 images to (N, classes). It is None if the model is no longer available."""

    title: str
    store: ResultStore
    class_names: Sequence[str]
    compute_probabilities: Callable[[Sequence[np.ndarray]], np.ndarray] | None


@dataclass(frozen=True)
class FailureGroup:
    """Failures that the search of the model `origin` found."""

    title: str
    description: str
    origin: ComparedModel
    failures: Failures


def build_example_elements(groups: Sequence[FailureGroup], models: Sequence[ComparedModel]) -> list[Element]:
    """Return a table of the groups' sizes, and an explorer of a sample of each."""
    summaries = [
        (group.title, len(group.failures), [*_build_cases(group, number, models)], group.description)
        for number, group in enumerate(groups)
    ]
    return build_group_elements(
        summaries, "They are chosen across classes. Open one to see both models' outputs."
    )


def build_group_elements(
    groups: Sequence[tuple[str, int, list[Case], str]], explorer_note: str
) -> list[Element]:
    """Return the table and the explorer of `groups`, each a title, a size, sampled cases and a description."""
    rows = [(title, size, len(cases), description) for title, size, cases, description in groups]
    frame = pd.DataFrame(rows, columns=[OUTCOME, "Inputs", "Shown below", "Origin"])
    note = (
        "These count perturbed or generated inputs. They are not the verdict's cases, and do not affect it."
    )
    elements: list[Element] = [Table(None, "Examples of failures", frame, note)]
    if cases := [case for _, _, group_cases, _ in groups for case in group_cases]:
        elements.append(Explorer(explorer.ANCHOR, "", cases, int(frame["Inputs"].sum()), explorer_note))
    return elements


def _build_cases(group: FailureGroup, group_number: int, models: Sequence[ComparedModel]) -> Iterator[Case]:
    if not len(group.failures):
        return
    indices = explorer.interleave_groups(group.failures.index["label"])[:SAMPLE_SIZE]
    sample = group.failures.select(np.sort(indices))
    images = [sample.read(index) for index in range(len(sample))]
    scores_by_model = [_compute_scores(model, images, group, sample.index) for model in models]
    store, commands = group.origin.store, CommandFormatter(group.origin.store)
    for index, row in enumerate(sample.index.to_dict("records")):
        label = group.origin.class_names[row["label"]]
        scores = [model_scores[index] for model_scores in scores_by_model if model_scores]
        if store.family == "natural":
            command = commands.format_command(row["source"], json.loads(row["changes"]))
        else:
            command = explorer.format_reproduce_command(store.path, row["file"])
        yield Case(
            id=f"{group_number}-{index}",
            title=label,
            facets={OUTCOME: [group.title], explorer.CLASS: [label]},
            views=[View(row.get("words", "Failing input"), explorer.encode_view(images[index]))],
            scores=scores,
            description=". ".join(f"{panel.title}: {panel.entries[0][0]}" for panel in scores),
            source=row.get("source", row["file"]),
            command=command,
        )


def _compute_scores(
    model: ComparedModel, images: Sequence[np.ndarray], group: FailureGroup, rows: pd.DataFrame
) -> list[Scores]:
    """Return the model's output on each image. An unavailable model has only its stored predictions."""
    if model.compute_probabilities is None:
        predictions = rows["predicted"].tolist() if model is group.origin else []
    elif model.store.config["classifier"].get("outputs") == "labels":
        predictions = model.compute_probabilities(images).argmax(1).tolist()
    else:
        probabilities = model.compute_probabilities(images)
        return [Scores.from_probabilities(model.title, row, model.class_names) for row in probabilities]
    return [Scores(model.title, [(model.class_names[predicted], None)]) for predicted in predictions]
