"""The manifest and the summary of a tabular run."""

from pydantic import Field, JsonValue

from advattack.storage.records import Record

type MeanCount = int | float  # a mean over seeds, stored as an integer if it is one


class TableDescription(Record):
    """The attacked table. Two `classes` are ordered (negative, positive)."""

    name: str
    row_count: int = Field(alias="rows")
    label: str
    classes: tuple[JsonValue, ...]
    multiclass_criterion: str | None = Field(None, alias="aim")

    def describe_criterion(self) -> str:
        """Return which classes are attacked, as a phrase."""
        return self.multiclass_criterion or f"positive class {self.label} = {self.classes[1]}"


class TabularManifest(Record):
    """The entries that describe the run's table and models. `model_sha256` is empty for the default models."""

    table: TableDescription
    model_sha256: dict[str, str]
    uses_ctgan: bool = Field(alias="ctgan")
    columns: list[dict[str, str | bool]]
    rules: tuple[str, ...] = ()
    notes: tuple[str, ...]
    leak_threshold: float


class EvasionSummary(Record):
    """The result of `evade`, or of its random-search control."""

    row_count: MeanCount = Field(alias="rows")
    success_rate: float = Field(alias="evaded")
    success_rate_by_max_changes: dict[str, float] = Field(alias="evaded_by_changes")
    queries_per_row: float
    seconds_per_row: float
    invalid_fraction: float = Field(alias="invalid")


class TransferSummary(Record):
    """The fraction of adversarial examples that evade each retrained model, and all of them."""

    models: dict[str, float]
    every_model: float | None = None


class SyntheticSetSummary(Record):
    """Accuracy by model on one synthetic set: appended to the test rows, and alone."""

    appended: dict[str, float]
    alone: dict[str, float]
    invalid_fraction: float = Field(alias="invalid")


class TabularSummary(Record):
    """Means over seeds. A field is None if the run's search did not measure it."""

    table_name: str = Field(alias="table")
    seed_count: int = Field(alias="seeds")
    attacked_seeds: int
    attacked_accuracy: dict[str, float]
    test_rows: MeanCount
    clean_accuracy: dict[str, float]
    positives: MeanCount | None = None
    correctly_classified: MeanCount | None = Field(None, alias="caught")
    evade: EvasionSummary | None = None
    random: EvasionSummary | None = None
    modified_fraction_by_column: dict[str, float] | None = Field(None, alias="columns")
    transfer: TransferSummary | None = None
    boundary_rows: MeanCount | None = None
    boundary_positives: MeanCount | None = None
    sets: dict[str, SyntheticSetSummary] | None = None
    leaks: dict[str, float]
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, JsonValue]:
        """Return the stored form, which omits what was not measured."""
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)
