"""summary.json of an evaluation, and the screen that the command prints."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import pandas as pd

from advattack.evaluation.config import CLEAN_ACCURACY
from advattack.evaluation.intervals import compute_mean_intervals
from advattack.evaluation.measurements import Measurements
from advattack.evaluation.schema import (
    CONDITION_STAGE,
    SAMPLE_STAGE,
    Bounds,
    ConditionFigures,
    EvaluationManifest,
    EvaluationSummary,
    GroupFigures,
    GroupSummary,
    Profile,
    Requirement,
)
from advattack.natural import shards
from advattack.natural import summary as natural_summary
from advattack.natural.instances.summary import compute_metrics, expand_attributes, format_metrics
from advattack.natural.schema import Metrics
from advattack.storage import ResultStore
from advattack.tasks.base import Task
from advattack.tasks.instances import InstanceTask

# Below this upper end of the confirmed fraction's interval, a group's failures are mostly unrecognizable.
MIN_CONFIRMED_FRACTION = 0.5
MIN_CLASS_SIZE = 5  # images, from which a class may be called the weakest


def write_summary(store: ResultStore, task: Task | InstanceTask, unaudited_reason: str | None = None) -> None:
    """Summarize the finished work units, if there are any."""
    if not (finished := shards.get_finished_shards(store)):
        return
    measurements = Measurements.read(store)
    manifest = measurements.manifest
    natural_summary.require_foreground(measurements.images, store)
    profile = build_profile(measurements)
    is_audited = shards.is_audited(store)
    failures = shards.read_outcomes(store).query("failed")
    groups = {
        name: _add_verdicts(figures, failures[failures["group"] == name], is_audited)
        for name, figures in profile.groups.items()
    }

    lower_bounds = {CLEAN_ACCURACY: profile.clean_accuracy_interval[0]}
    lower_bounds |= {name: figures.mean_min_strength_interval[0] for name, figures in groups.items()}
    lower_bounds |= {name: figures.accuracy_interval[0] for name, figures in profile.conditions.items()}
    requirements = {
        name: Requirement(limit=limit, lower_bound=lower_bounds[name], passed=lower_bounds[name] >= limit)
        for name, limit in store.config["require"].items()
    }
    costs = [store.read_shard_metadata(shard) for shard in finished.values()]
    query_counts = sum((Counter(unit["spent"]) for unit in costs), Counter[str]())
    by_label = (
        _build_breakdown(store, "label")
        if manifest.task
        else build_profiles(measurements, measurements.images["label"])
    )
    summary = EvaluationSummary(
        **dict(profile.model_copy(update={"groups": groups})),
        queries=query_counts.total(),
        outside_budget=sum(unit["outside_budget"] for unit in costs)
        + query_counts["search"]
        - query_counts.total(),
        requirements=requirements,
        passed=len({unit % manifest.units_per_seed for unit in finished})
        == shards.count_units(manifest.image_count)
        and all(entry.passed for entry in requirements.values()),
        audit=natural_summary.summarize_audit(store) if is_audited else None,
        not_audited=None if is_audited else unaudited_reason or natural_summary.NO_AUDIT,
        search_seconds=sum(unit["seconds"] for unit in costs),
        classes={manifest.class_names[label]: entry for label, entry in by_label.items()},
    )
    if isinstance(task, InstanceTask):
        summary = _add_task_figures(summary, store, task)
    store.write_summary(summary.to_json())


def _add_task_figures(
    summary: EvaluationSummary, store: ResultStore, task: InstanceTask
) -> EvaluationSummary:
    background, metrics = Measurements.read(store, background=True), compute_metrics(store, task)
    attributes = store.read(shards.IMAGES_TABLE, ["attributes"]).drop_duplicates()
    additions = {
        "background": None if background.images.empty else build_profile(background),
        "breakdowns": {name: _build_breakdown(store, name) for name in expand_attributes(attributes)},
        "metrics": Metrics(
            clean=metrics["clean"][""], groups=metrics[SAMPLE_STAGE], conditions=metrics[CONDITION_STAGE]
        ),
        "calibration": store.manifest["task"]["calibration"] or None,
    }
    return summary.model_copy(update=additions)


def _build_breakdown(store: ResultStore, name: str) -> dict[Any, Profile[GroupFigures]]:
    """Return the figures of each `label`, or of each value of another attribute of the instances."""
    measurements = Measurements.read(store, breakdown=name)
    return build_profiles(measurements, measurements.images.index.to_frame()["subset"])


def build_profile(measurements: Measurements) -> Profile[GroupFigures]:
    """Return the figures of all the images."""
    return build_profiles(measurements, pd.Series(0, measurements.images.index))[0]


def build_profiles(measurements: Measurements, keys: pd.Series) -> dict[int, Profile[GroupFigures]]:
    """Return the figures of each subset of the images. `keys` gives each image's subset."""

    def estimate_means(
        name: str, values: pd.DataFrame, max_value: float = 1
    ) -> dict[int, dict[Hashable, dict[str, object]]]:
        """Return {key: {column: the fields `name` and `name_interval`}}."""
        means, lows, highs = (
            frame.to_dict("index") for frame in compute_mean_intervals(values, keys, max_value)
        )
        return {
            key: {
                column: {name: mean, f"{name}_interval": (lows[key][column], highs[key][column])}
                for column, mean in row.items()
            }
            for key, row in means.items()
        }

    max_strength = measurements.manifest.max_strength
    clean = estimate_means(CLEAN_ACCURACY, measurements.images[[CLEAN_ACCURACY]])
    strength = estimate_means("mean_min_strength", measurements.min_strength, max_strength)
    control = estimate_means(
        "random_direction_strength", measurements.random_direction_strength, max_strength
    )
    sampled = estimate_means("sampled_accuracy", measurements.sampled_accuracy)
    accuracy = estimate_means("accuracy", measurements.accuracy)
    failure_rate = estimate_means("failure_rate", 1 - measurements.accuracy)
    return {
        key: Profile[GroupFigures].from_json(
            {
                "images": image_count,
                **clean[key][CLEAN_ACCURACY],
                "groups": {
                    name: strength[key][name] | control[key][name] | sampled[key][name]
                    for name in measurements.min_strength
                },
                "conditions": {
                    name: accuracy[key][name] | failure_rate[key][name] for name in measurements.accuracy
                },
            }
        )
        for key, image_count in keys.value_counts().sort_index().items()
    }


def _add_verdicts(figures: GroupFigures, failures: pd.DataFrame, is_audited: bool) -> GroupSummary:
    fraction = interval = None
    if is_audited and len(failures):
        verdicts = failures.astype({"confirmed": float}).groupby("image")[["confirmed"]].mean()
        fraction, low, high = (
            frame.iat[0, 0] for frame in compute_mean_intervals(verdicts, 0 * verdicts["confirmed"])
        )
        interval = low, high
    return GroupSummary(
        **dict(figures),
        failures=len(failures),
        confirmed_fraction=fraction,
        confirmed_fraction_interval=interval,
        destroys_subject=interval and interval[1] < MIN_CONFIRMED_FRACTION,
    )


def format_strength(value: float, bounds: Bounds) -> str:
    return f"{value:.2f} ({bounds[0]:.2f} to {bounds[1]:.2f})"


def format_accuracy(value: float, bounds: Bounds) -> str:
    return f"{value:.1%} ({bounds[0]:.1%} to {bounds[1]:.1%})"


def find_weakest_group(profile: Profile[GroupFigures] | EvaluationSummary) -> str | None:
    """Return the group with the lowest mean minimum strength, unless several groups all have the same."""
    strengths = {name: figures.mean_min_strength for name, figures in profile.groups.items()}
    is_tied = len(strengths) > 1 and len(set(strengths.values())) == 1
    return None if is_tied else min(strengths, key=strengths.__getitem__, default=None)


def score_classes(summary: EvaluationSummary) -> dict[str, float]:
    """Return the mean over the groups of `mean_min_strength` for each class of enough images, weakest first.

    It is empty unless those differ.
    """
    scores = {
        name: sum(figures.mean_min_strength for figures in profile.groups.values()) / len(profile.groups)
        for name, profile in summary.classes.items()
        if profile.images >= MIN_CLASS_SIZE and profile.groups
    }
    return dict(sorted(scores.items(), key=lambda item: item[1])) if len({*scores.values()}) > 1 else {}


def format_headline(summary: EvaluationSummary, manifest: EvaluationManifest) -> str:
    """Return the clean accuracy, the weakest group and the weakest class."""
    sentences = [f"{summary.images:,} unlabelled images."]
    if manifest.is_labeled:
        sentences = [
            f"Clean accuracy on {f'the {manifest.noun} of ' if manifest.task else ''}{summary.images:,} images: "
            f"{format_accuracy(summary.clean_accuracy, summary.clean_accuracy_interval)}."
        ]
    if len(summary.groups) > 1:
        for title, profile in (
            ("Weakest group", summary),
            ("Weakest group for backgrounds", summary.background),
        ):
            if weakest := profile and find_weakest_group(profile):
                sentences.append(f"{title}: {weakest}.")
    if scores := score_classes(summary):
        sentences.append(f"Weakest class: {next(iter(scores))}.")
    return " ".join(sentences)


def build_group_frame(summary: EvaluationSummary) -> pd.DataFrame:
    """Return the profile as text, with a row for each group."""
    rows = [
        {
            "Group": name,
            "Mean min. strength": format_strength(
                figures.mean_min_strength, figures.mean_min_strength_interval
            ),
            "Random direction": format_strength(
                figures.random_direction_strength, figures.random_direction_strength_interval
            ),
            "Accuracy at strength 1": format_accuracy(
                figures.sampled_accuracy, figures.sampled_accuracy_interval
            ),
            "Confirmed": "-"
            if figures.confirmed_fraction is None
            else f"{figures.confirmed_fraction:.0%} of {figures.failures:,}",
        }
        for name, figures in summary.groups.items()
    ]
    frame = pd.DataFrame(rows)
    if summary.background:
        frame["Backgrounds"] = [
            format_strength(figures.mean_min_strength, figures.mean_min_strength_interval)
            for figures in summary.background.groups.values()
        ]
    return frame


def build_condition_frame(conditions: dict[str, ConditionFigures]) -> pd.DataFrame:
    """Return a row of text for each condition."""
    rows = [
        {
            "Condition": name,
            "Accuracy": format_accuracy(figures.accuracy, figures.accuracy_interval),
            "Failure rate": format_accuracy(figures.failure_rate, figures.failure_rate_interval),
        }
        for name, figures in conditions.items()
    ]
    return pd.DataFrame(rows)


def format_requirements(summary: EvaluationSummary) -> list[str]:
    return [
        f"{'Passed' if entry.passed else 'FAILED'}: {name} must be at least {entry.limit:g}, and its interval "
        f"starts at {entry.lower_bound:.3f}."
        for name, entry in summary.requirements.items()
    ]


def format_scale(manifest: EvaluationManifest) -> str:
    wrong_when_clean = (
        f"{manifest.noun} that are wrong when clean" if manifest.task else "a misclassified clean image"
    )
    return (
        f"Strength 1 is an everyday amount, and the scale ends at {manifest.max_strength:g}. The minimum is "
        "that of a search "
        f"of {manifest.queries_per_image:,} queries, and 0 for {wrong_when_clean}. Intervals are 95%."
    )


def collect_warnings(store: ResultStore, summary: EvaluationSummary) -> list[str]:
    """Return what a reader must know before trusting the figures."""
    flagged = [name for name, figures in summary.groups.items() if figures.destroys_subject]
    warning = (
        f"The audit rejects most failures of {', '.join(flagged)}. Those perturbations may destroy the subject "
        "before the model fails, and then understate its robustness: look at the failures in the report."
    )
    return ([warning] if flagged else []) + natural_summary.collect_warnings(store)


def format_summary(store: ResultStore) -> str:
    """Return the screen that the command prints."""
    if not store.summary:
        return "The summary is written by a run of all the blocks."
    summary, manifest = (
        EvaluationSummary.from_json(store.summary),
        EvaluationManifest.from_json(store.manifest),
    )
    paragraphs = [format_headline(summary, manifest)]
    if summary.groups:
        paragraphs.append(f"{build_group_frame(summary).to_string(index=False)}\n{format_scale(manifest)}")
    if summary.conditions:
        paragraphs.append(build_condition_frame(summary.conditions).to_string(index=False))
    paragraphs += format_metrics(summary.metrics)
    costs = f"Queries: {summary.queries:,}, or {summary.queries / summary.images:.0f} for each image."
    paragraphs.append("\n".join([costs, *collect_warnings(store, summary), *format_requirements(summary)]))
    return "\n\n".join(paragraphs)
