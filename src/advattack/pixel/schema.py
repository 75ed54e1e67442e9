"""The manifest, the summary and the stored attack settings of a pixel run."""

from pydantic import Field

from advattack.storage.records import Record


class PixelManifest(Record):
    """The entries that describe the run's classifier, images and masks."""

    models: dict[str, str]  # role -> sha256
    data_fingerprint: str = Field(alias="data")
    class_names: tuple[str, ...]
    is_labeled: bool = Field(True, alias="labelled")
    target: int | None = None
    class_counts: tuple[int, ...] = Field(alias="images_of_class")
    shape: tuple[int, int, int]  # of the model's view
    masks: tuple[str, ...]  # the attack's mask, then the control masks
    gradcam_layer: str | None
    attack_kind: str | None = Field(None, alias="attack")  # what ran: `auto` is `square` without gradients
    check_queries: int | None = None  # None in a result that predates the check for masked gradients


class StoredAttack(Record):
    """The `search` section of config.yaml, readable without the attack's class."""

    kind: str = "custom"
    norm: str = "linf"
    epsilon: int | float
    sweep: tuple[int | float, ...]
    targeted: bool
    threshold: float

    @property
    def epsilon_column(self) -> str:
        """The column of the evaluations that has the unit of `epsilon`: 8-bit levels, except in L2."""
        return "epsilon" if self.norm == "l2" else "epsilon_255"

    @property
    def epsilon_label(self) -> str:
        return "Epsilon (L2)" if self.norm == "l2" else "Epsilon (/255)"

    def format_epsilon(self) -> str:
        return f"{self.epsilon:g} in L2" if self.norm == "l2" else f"{self.epsilon}/255"


class PixelSummary(Record):
    """Figures at the headline mask and epsilon. `attacked_accuracy` is the robust accuracy."""

    image_count: int = Field(alias="images")
    seed_count: int = Field(alias="seeds")
    norm: str = "linf"
    epsilon: float
    epsilon_255: int | float
    mask: str
    clean_accuracy: float
    attacked_accuracy: float
    broken_by: dict[str, float] = Field(default_factory=dict)  # method -> fraction of all images
    gradients_masked: bool | None = None  # None without a check
    unrounded_accuracy: float
    noise_accuracy: float
    control_accuracy: dict[str, float]
    success_rate: float | None = Field(alias="fooled_rate")
    target_hit_rate: float | None
    median_l2: float | None
    mask_area: float
    empty_mask_count: int = Field(alias="empty_masks")
