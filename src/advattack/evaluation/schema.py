"""The manifest and the summary of an evaluation."""

from pydantic import JsonValue

from advattack.natural.schema import AuditSummary, Metrics, NaturalManifest, omitted_if_none
from advattack.storage.records import Record

STRENGTHS_TABLE, CONDITIONS_TABLE = "strengths", "conditions"
# The stages of the random draws from a group, and from a condition.
SAMPLE_STAGE, CONDITION_STAGE = "sample", "condition"

type Bounds = tuple[float, float]  # a 95% interval


class EvaluationManifest(NaturalManifest):
    """`queries_per_image` is the search's budget in each group."""

    outcome_table: str = STRENGTHS_TABLE
    groups: dict[str, tuple[str, ...]]  # those that apply to the images, with their perturbations
    max_strength: float
    conditions: tuple[str, ...]


class GroupFigures(Record):
    """`random_direction_strength` is the search's control, and depends on predictions alone."""

    mean_min_strength: float
    mean_min_strength_interval: Bounds
    random_direction_strength: float
    random_direction_strength_interval: Bounds
    sampled_accuracy: float
    sampled_accuracy_interval: Bounds


class GroupSummary(GroupFigures):
    """`failures` counts those of correctly classified images. The audit's figures are None without verdicts."""

    failures: int
    confirmed_fraction: float | None
    confirmed_fraction_interval: Bounds | None
    destroys_subject: bool | None


class ConditionFigures(Record):
    accuracy: float
    accuracy_interval: Bounds
    failure_rate: float
    failure_rate_interval: Bounds


class Profile[Group: GroupFigures](Record):
    """The figures of a set of images."""

    images: int
    clean_accuracy: float
    clean_accuracy_interval: Bounds
    groups: dict[str, Group]
    conditions: dict[str, ConditionFigures]


class Requirement(Record):
    """It passes if `lower_bound`, the lower end of the figure's interval, is at least `limit`."""

    limit: float
    lower_bound: float
    passed: bool


class EvaluationSummary(Profile[GroupSummary]):
    """`passed` is False until every image is evaluated."""

    queries: int
    outside_budget: int
    requirements: dict[str, Requirement]
    passed: bool
    audit: AuditSummary | None
    not_audited: str | None
    search_seconds: float
    classes: dict[str, Profile[GroupFigures]]
    # Of an InstanceTask. `breakdowns` has a profile for each value of each attribute, such as an object's size.
    background: Profile[GroupFigures] | None = omitted_if_none()
    breakdowns: dict[str, dict[str, Profile[GroupFigures]]] | None = omitted_if_none()
    metrics: Metrics | None = omitted_if_none()
    calibration: dict[str, JsonValue] | None = omitted_if_none()
