"""The manifest and the summary of a latent run. Defaults cover the keys that older results lack."""

from pydantic import Field, JsonValue

from advattack.storage.records import Record


class LatentManifest(Record):
    """The entries that describe the run's classes, images and inference backend."""

    class_names: tuple[str, ...]
    label_count: int = Field(alias="labels_available")  # classes that the generator supports
    target: int | None = None
    guide_leads: bool = False
    image_shape: tuple[int, ...]
    latent_dim: int
    queries_per_run: int
    device: str
    backend: dict[str, str]  # by model role
    batch_size: int = Field(alias="chunk")


class AttackCounts(Record):
    """The number of images at each stage of the audit. None means not measured."""

    queries: int = 0
    misclassified: int = 0
    confirmed: int | None = None
    distinct: int | None = None
    realistic: int | None = None
    mode_count: int | None = Field(None, alias="kinds")

    def to_stage_counts(self) -> dict[str, int]:
        """Return {stored key: count} for the measured stages."""
        return self.model_dump(include=set(AttackCounts.model_fields), by_alias=True, exclude_none=True)


class ClassName(Record):
    label: int
    name: str


class ClassSummary(AttackCounts, ClassName):
    """The counts of one class, summed over seeds."""


class BaselineCounts(Record):
    """The verdicts on images that no search selected."""

    images: int
    confirmed: int
    realistic: int | None
    both: int | None


class ProbeSummary(Record, extra="allow"):
    """The DINOv2 probe's results on held-out real images."""

    images: int
    accuracy: float
    confirmed_fraction: float = Field(alias="confirmed_share")
    realistic_fraction: float = Field(alias="realistic_share")


class AuditSummary(Record, extra="allow"):
    """The audit's method. Counts are comparable between audits with the same `key`."""

    validators: dict[str, str] = Field({}, alias="judges")  # fingerprints by name
    threshold: float | None = None
    distance_space: str | None = Field(None, alias="kind")  # "pixels" or "features"
    radius_source: str | None = None
    realism: bool = False
    unconfirmed: str | None = None  # the reason why no attack could be validated
    probe: ProbeSummary | None = None
    key: str | None = None


class LatentSummary(AttackCounts):
    """Totals over all classes and seeds. Every field has a default, because summary.json may not exist yet."""

    outside_budget: int | None = None
    search_seconds: float = 0
    audit_seconds: float | None = None
    finished_runs: int = 0
    audit: AuditSummary | None = None
    random_control: AttackCounts | None = None
    baseline: dict[str, BaselineCounts] = Field({}, alias="ordinary")  # "unsearched" and "real"
    generator_limit: str | None = None
    classes: tuple[ClassSummary, ...] = ()

    def to_json(self) -> dict[str, JsonValue]:
        """Omit unset fields, so that an audit's method keeps exactly the keys that it was stored with."""
        return self.model_dump(mode="json", by_alias=True, exclude_unset=True)
