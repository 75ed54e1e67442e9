"""The failures of a natural run or an evaluation as an explorer. It reads only the run's own files."""

import dataclasses
import json
import shlex
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from advattack.natural import shards
from advattack.natural.config import NaturalConfig
from advattack.natural.schema import NaturalManifest
from advattack.natural.summary import is_shrunk
from advattack.perturbations.registry import drop_positions, format_perturbations, get_failure_mode
from advattack.reporting import explorer
from advattack.reporting.explorer import Box, Case, Explorer, Scores, View
from advattack.settings import is_in_memory
from advattack.storage import EVALUATIONS, ResultStore

FAILURE_TYPE = "Failure"  # a facet
_KEY = ["seed", "image"]
_CAPTIONS = "Original", "Perturbed"
_QUERY_COLUMNS = [
    *_KEY,
    "stage",
    "predicted",
    "label_probability",
    "top_classes",
    "top_probabilities",
    "levels",
]


class CommandFormatter:
    """Formats the shell commands that reproduce a natural run's failures, from any working directory."""

    def __init__(self, store: ResultStore) -> None:
        self.run_path, self.is_in_memory = store.path, is_in_memory(store.config)
        metadata = [*map(store.read_shard_metadata, store.list_shards(shards.EXAMPLES))]
        self.import_directory = metadata[0].get("import_directory") if metadata else None

    def format_command(self, source: str, magnitudes: Mapping[str, float]) -> str | None:
        """Return None if the run used a Python object, which no command can name."""
        if self.is_in_memory:
            return None
        arguments = [f"{name}={magnitude}" for name, magnitude in magnitudes.items()]
        if self.import_directory is None:
            return explorer.format_reproduce_command(self.run_path, source, arguments)
        command = explorer.format_reproduce_command(self.run_path, source, arguments, '"$OLDPWD"/')
        return f"(cd {shlex.quote(self.import_directory)} && {command})"


def prioritize_failures(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the failures among the outcomes `rows`, ordered so that any prefix spans classes and causes."""
    failures = rows[rows["failed"] & rows["right"]]
    causes = failures.get("group")
    if causes is None:
        causes = [get_failure_mode(json.loads(text)) for text in failures["changes"]]
    return failures.iloc[explorer.interleave_groups(failures["label"], causes)]


def build_explorer(store: ResultStore, rows: pd.DataFrame, prefix: str = "") -> Explorer | str:
    """Return the failures up to the explorer's limit, or a sentence if there are none.

    Those with stored images come first, and among them the rejected ones last.

    Args:
        store: A natural run or an evaluation.
        rows: Its outcomes. Those of an evaluation have `group` and `min_strength`.
        prefix: Of the anchor, in a report of several runs.
    """
    if (failures := prioritize_failures(rows)).empty:
        return "The search found no failure."
    total_count, key = len(failures), [*failures.columns.intersection(explorer.PAIR_KEY)]
    failures = failures.merge(store.read(shards.EXAMPLES, [*key, "before", "after"]), "left", key)
    ranks = 2 * failures["after"].isna() + ~failures["confirmed"].fillna(True)
    failures = failures.loc[ranks.sort_values(kind="stable").index[: explorer.MAX_CASES]]
    builder = (
        _InstanceCaseBuilder(store) if "instance" in failures else _ClassifierCaseBuilder(store, failures)
    )
    cases = [builder.build_case(index, row) for index, row in failures.to_dict("index").items()]
    note = (
        "Images are cropped as the model sees them, compressed, and chosen across classes and causes. Strength is "
        "that of the strongest perturbation."
    )
    if (task := NaturalManifest.from_json(store.manifest).task) and task.legend:
        note = f"{task.legend} {note}"
    if builder.commands.is_in_memory:
        note += (
            " The run's model or data was a Python object, so call advattack.reproduce on the run's result."
        )
    note += explorer.get_image_credit(store.config["dataset"]["kind"])
    return Explorer(prefix + explorer.ANCHOR, "", cases, total_count, note)


def _read_queries(store: ResultStore, failures: pd.DataFrame) -> dict[int, tuple[pd.Series, pd.Series]]:
    """Return the clean query and the failing query of each failure, by its index in `failures`."""
    queries: dict[int, tuple[pd.Series, pd.Series]] = {}
    expected = failures[[*_KEY, "margin"]].assign(expected=failures["predicted"], failure=failures.index)
    for shard in store.list_shards(EVALUATIONS):
        rows = store.read_shard(shard, _QUERY_COLUMNS).to_pandas().merge(expected, on=_KEY)
        clean_queries = rows[rows["stage"] == "clean"].set_index("failure").to_dict("index")
        rows = rows[rows["stage"].isin(["search", "shrink"]) & (rows["predicted"] == rows["expected"])]
        if len(rows):
            # Shrinking adopts each later failure except a near tie, so the result is the last with its margin.
            rows = rows.iloc[np.argsort(_has_stored_margin(rows), kind="stable")]
            failing_queries = (
                rows.drop_duplicates("failure", keep="last").set_index("failure").to_dict("index")
            )
            queries |= {index: (clean_queries[index], query) for index, query in failing_queries.items()}
    return queries


def _has_stored_margin(queries: pd.DataFrame) -> np.ndarray:
    """Return whether `margin` is the log ratio of some class's probability to that of the top class."""
    probabilities = np.column_stack([np.stack(queries["top_probabilities"]), queries["label_probability"]])
    expected = probabilities[:, :1] * np.exp(queries[["margin"]].to_numpy())
    return np.asarray(np.isclose(probabilities[:, 1:], expected, rtol=1e-4, atol=1e-29).any(axis=1))


class _CaseBuilder:
    def __init__(self, store: ResultStore) -> None:
        self.store, self.manifest = store, NaturalManifest.from_json(store.manifest)
        self.has_causes = is_shrunk(store)
        self.commands = CommandFormatter(store)

    def build_case(self, index: int, row: pd.Series) -> Case:
        """Return the case of the failure `row`, without the model's scores."""
        label, predicted = (self.manifest.class_names[row[column]] for column in ("label", "predicted"))
        magnitudes = json.loads(row["changes"])
        facets = {explorer.CLASS: [label], explorer.PREDICTED: [predicted]}
        if "group" in row:  # its search moves every member, so only the group is known to be a cause
            facets[explorer.GROUP] = [row["group"]]
        elif self.has_causes:
            facets[explorer.CAUSE] = [*drop_positions(magnitudes)]
        verdict = explorer.format_verdict(row["confirmed"])
        facets[explorer.VERDICT] = [verdict]
        images = (row["before"], row["after"]) if isinstance(row["after"], bytes) else ()
        return Case(
            id="-".join(str(row[column]) for column in explorer.PAIR_KEY if column in row),
            title=explorer.format_mistake(
                label, predicted, is_rejected=verdict == explorer.format_verdict(False)
            ),
            facets=facets,
            views=[*map(View, _CAPTIONS, images)],
            description=format_perturbations(magnitudes),
            source=row["source"],
            command=self.commands.format_command(row["source"], magnitudes),
        )


class _InstanceCaseBuilder(_CaseBuilder):
    def build_case(self, index: int, row: pd.Series) -> Case:
        case = super().build_case(index, row)
        attributes = {name.capitalize(): [value] for name, value in json.loads(row["attributes"]).items()}
        views = [
            dataclasses.replace(view, boxes=self._build_boxes(row, prefix))
            for view, prefix in zip(case.views, ("clean_", ""), strict=False)
        ]
        scores = " to ".join(
            f"{row[name]:.3g}" for name in ("clean_score", "score") if not pd.isna(row[name])
        )
        return dataclasses.replace(
            case,
            facets={**case.facets, FAILURE_TYPE: [row["failure_type"]], **attributes},
            measures={explorer.STRENGTH: row["strength"]},
            views=views,
            description=f"{case.description}; score {scores}" if scores else case.description,
        )

    def _build_boxes(self, row: pd.Series, prefix: str) -> list[Box]:
        """Return the instance's box and the model's, from the columns that start with `prefix`."""
        top, left, height, width = json.loads(row["view"])

        def to_fractions(corners: Sequence[float]) -> tuple[float, float, float, float]:
            fractions = (np.reshape(corners, (2, 2)) - (left, top)) / (width, height)
            x0, y0, x1, y1 = fractions.clip(0, 1).round(4).ravel().tolist()
            return x0, y0, x1, y1

        boxes = [
            Box(to_fractions(corners), caption)
            for corners, caption in json.loads(row[f"{prefix}predictions"])
        ]
        if not row["is_background"] and isinstance(corners := row[f"{prefix}box"], str):
            label = self.manifest.class_names[row["label"]]
            boxes.insert(0, Box(to_fractions(json.loads(corners)), label, is_expected=True))
        return boxes


class _ClassifierCaseBuilder(_CaseBuilder):
    def __init__(self, store: ResultStore, failures: pd.DataFrame) -> None:
        super().__init__(store)
        self.has_probabilities = store.config["classifier"].get("outputs") != "labels"
        self.queries = _read_queries(store, failures)

    def build_case(self, index: int, row: pd.Series) -> Case:
        (clean_query, failing_query), measures = self.queries[index], {}
        if self.has_probabilities:
            measures[explorer.CONFIDENCE] = float(failing_query["top_probabilities"][0])
        measures[explorer.STRENGTH] = (
            row["min_strength"] if "group" in row else self._compute_strength(failing_query)
        )
        scores = [*map(self._build_scores, _CAPTIONS, (clean_query, failing_query))]
        return dataclasses.replace(super().build_case(index, row), measures=measures, scores=scores)

    def _compute_strength(self, query: pd.Series) -> float:
        steps = dict(zip(self.manifest.perturbation_names, query["levels"].tolist(), strict=True))
        max_steps = max(map(abs, drop_positions(steps).values()))
        return float(self.store.config["space"]["strength"] * max_steps / NaturalConfig.resolution)

    def _build_scores(self, title: str, query: pd.Series) -> Scores:
        if not self.has_probabilities:
            return Scores(title, [(self.manifest.class_names[query["predicted"]], None)])
        names = [
            self.manifest.class_names[index] for index in query["top_classes"][: explorer.TOP_SCORE_COUNT]
        ]
        return Scores(title, [*zip(names, query["top_probabilities"].tolist(), strict=False)])
