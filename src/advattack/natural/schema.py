"""The manifest and the summary of a natural run."""

from typing import Any, Protocol

from pydantic import Field, JsonValue

from advattack.storage.records import Record


def omitted_if_none() -> Any:
    """Return the field of a value that only the results of an `InstanceTask` store."""
    return Field(None, exclude_if=lambda value: value is None)


class TaskManifest(Record):
    """Describes an `InstanceTask`, so that a report need not load it."""

    kind: str
    noun: str
    calibration: dict[str, JsonValue]
    legend: str = ""
    score_name: str = ""


class NaturalManifest(Record):
    """The entries that describe the run's images and search."""

    image_count: int = Field(alias="images")
    units_per_seed: int = Field(alias="blocks_a_seed")
    is_labeled: bool = Field(alias="labelled")
    class_names: tuple[str, ...]
    target: int | None
    shape: tuple[int, int, int]  # of the model's view
    perturbation_names: tuple[str, ...] = Field(alias="changes")
    queries_per_image: int = Field(alias="queries_per_photo")
    task: TaskManifest | None = omitted_if_none()

    @property
    def noun(self) -> str:
        """The plural of what has one outcome."""
        return self.task.noun if self.task else "images"


class ControlSummary(Record):
    """Uniform random search beside the run's search, on a sample of the images."""

    image_count: int = Field(alias="images")
    misclassified: int
    misclassified_by_search: int
    queries: int


class AuditSummary(Record):
    """The audit's method, and its control: how often a failure passes for an image of another class."""

    features: str | None
    min_similarity: float | None = Field(alias="least_similarity")
    validators: tuple[str, ...] = Field(alias="judges")
    vetoed: int
    control_count: int = Field(alias="other_photos")
    control_passed: int = Field(alias="other_photos_passed")


class OutcomeCounts(Record):
    """The outcomes of some instances. `failures` leaves out those that the audit rejects."""

    instances: int
    correct: int  # when clean
    failures: int


class InstanceSummary(Record):
    """`foreground` has the instances that count towards accuracy. `breakdowns` divides them by class and attribute."""

    foreground: OutcomeCounts
    background: OutcomeCounts
    failure_types: dict[str, int]
    breakdowns: dict[str, dict[str, OutcomeCounts]]


class Metrics(Record):
    """An `InstanceTask`'s own metrics by name: on the clean images, and under each set of random draws."""

    clean: dict[str, float]
    random: dict[str, float] | None = omitted_if_none()  # from a natural run's ranges
    groups: dict[str, dict[str, float]] | None = omitted_if_none()  # at strength 1
    conditions: dict[str, dict[str, float]] | None = omitted_if_none()


class NaturalSummary(Record):
    """Counts add up over seeds. `attacked_accuracy` is the robust accuracy before the audit."""

    image_count: int = Field(alias="images")
    seed_count: int = Field(alias="seeds")
    is_labeled: bool = Field(alias="labelled")
    clean_accuracy: float
    attacked_accuracy: float
    searched: int
    misclassified: int
    confirmed: int | None
    queries: int
    shrink_queries: int
    outside_budget: int
    median_perturbation_count: float | None = Field(alias="median_changes")
    failure_modes: dict[str, int] = Field(alias="kinds")
    random_control: ControlSummary | None
    audit: AuditSummary | None
    not_audited: str | None
    search_seconds: float
    instances: InstanceSummary | None = omitted_if_none()
    metrics: Metrics | None = omitted_if_none()
    calibration: dict[str, JsonValue] | None = omitted_if_none()

    @property
    def confirmed_accuracy(self) -> float | None:
        """The robust accuracy when only confirmed failures count, or None without an audit."""
        if self.confirmed is None:
            return None
        if self.instances:
            counts = self.instances.foreground
            return (counts.correct - counts.failures) / max(1, counts.instances)
        confirmed_fraction = self.confirmed / max(1, self.misclassified)
        return self.clean_accuracy - confirmed_fraction * (self.clean_accuracy - self.attacked_accuracy)


class OutcomeRow(Protocol):
    """The columns of an outcome, as from `DataFrame.itertuples`, from which its images are rendered."""

    image: int
    source: str
    checksum: int
    changes: str
    # Only the rows of an InstanceTask have these. A box is JSON, or null for the whole view.
    instance: int
    clean_box: str | None
    box: str | None
