"""The settings, input and output that all pixel attacks share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from advattack.models.logits import compute_log_odds, compute_margins
from advattack.settings import NonNegative, as_list, settings

if TYPE_CHECKING:  # `status` and `submit` read these settings without torch
    from torch import Tensor

    from advattack.pixel.surrogate import Surrogate

Mask = Literal["gradcam", "random", "gradient", "none"]
MASKS: tuple[Mask, ...] = get_args(Mask)
Norm = Literal["linf", "l2"]
METHODS = (None, "apgd-ce", "apgd-dlr", "square")  # None stands for the attack's `kind`
# In logits. A smaller margin could be lost to the rounding errors of another batch size or device.
MARGIN_TOLERANCE = 1e-3


def parse_epsilon(value: object) -> object:
    """Convert 8, "8/255" or 8 / 255 to 8. A fraction of the pixel range is rounded down to 8-bit levels."""
    if isinstance(value, str) and value.removesuffix("/255").isdecimal():
        value = int(value.removesuffix("/255"))
    elif isinstance(value, float) and 1 / 255 - 1e-7 <= value < 1:
        value = math.floor(value * 255 + 1e-4)
    if isinstance(value, bool) or value not in range(256):
        raise ValueError(
            "give 8-bit levels from 0 to 255, as in 8 or 8/255, or a fraction from 0.004 to 0.999"
        )
    return value


def _reject_float(layer: object) -> object:
    if isinstance(layer, float):  # 1.10 would arrive as 1.1, another layer
        raise ValueError("""quote a name that looks like a number, as in search.layer="'1.10'\"""")
    return layer


Layer = Annotated[str, BeforeValidator(_reject_float)]
Epsilon = Annotated[int, BeforeValidator(parse_epsilon)]
Sweep = Annotated[
    tuple[Epsilon, ...], BeforeValidator(as_list), AfterValidator(lambda values: tuple(sorted({*values})))
]
Fraction = Annotated[float, Field(gt=0, le=1)]
Steps = Annotated[int, Field(ge=1, le=1_000_000)]


@dataclass(frozen=True)
class AttackBatch:
    """One row for each (image, mask, epsilon). Pixels are float32 (N, C, H, W) in [0, 1]."""

    image: Tensor  # (N,) indices; rows with the same index have the same `clean`, `label` and `target`
    clean: Tensor
    lower: Tensor  # the bounds encode the pixel range, epsilon and the mask, outside which both equal `clean`
    upper: Tensor
    noise: Tensor  # uniform in [-1, 1]
    epsilon: Tensor  # (N, 1, 1, 1)
    label: Tensor  # (N,), or (N, K) acceptable labels, padded with the first
    target: Tensor  # (N,)

    @classmethod
    def from_clean_images(
        cls,
        image: Tensor,
        clean: Tensor,
        mask: Tensor,
        epsilon_255: Tensor,
        noise: Tensor,
        label: Tensor,
        target: Tensor,
    ) -> AttackBatch:
        """Derive the bounds from a boolean (N, H, W) `mask` and the (N,) `epsilon_255`, in 8-bit levels."""
        epsilon = epsilon_255.view(-1, 1, 1, 1) / 255
        radius = epsilon * mask[:, None]
        lower, upper = (clean - radius).clamp_(min=0), (clean + radius).clamp_(max=1)
        return cls(image, clean, lower, upper, noise, epsilon, label, target)

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, indices: Tensor) -> AttackBatch:
        return AttackBatch(**{name: tensor[indices] for name, tensor in vars(self).items()})


@dataclass(frozen=True)
class AttackResult:
    """One row for each row of an `AttackBatch`."""

    images: Tensor  # quantized to 8 bits, these are the adversarial candidates
    unrounded: Tensor  # the method's real-valued result, which other libraries would return
    steps: Tensor  # (N,) gradient steps used
    queries: Tensor  # (N,) gradient-free queries used
    methods: Tensor  # (N,) indices into METHODS: what produced each image

    @classmethod
    def from_gradient_steps(cls, images: Tensor, unrounded: Tensor, steps: Tensor) -> AttackResult:
        """Return the result of an attack that has one method and makes no gradient-free query."""
        return cls(images, unrounded, steps, steps.new_zeros(len(steps)), steps.new_zeros(len(steps)))

    def __getitem__(self, indices: Tensor) -> AttackResult:
        return AttackResult(**{name: tensor[indices] for name, tensor in vars(self).items()})

    def replace_rows(self, indices: Tensor, other: AttackResult) -> AttackResult:
        """Return a copy whose rows at `indices` are the rows of `other`."""
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return AttackResult(*(old.index_copy(0, indices, new) for old, new in pairs))


def quantize_pixels(images: Tensor) -> Tensor:
    """Round images in [0, 1] to the nearest 8-bit level."""
    return (images * 255).round() / 255


def merge_labels(logits: Tensor, label: Tensor) -> tuple[Tensor, Tensor]:
    """Reduce several acceptable labels to the leading one, so that the others don't count as errors.

    Args:
        logits: (N, classes).
        label: `AttackBatch.label`.

    Returns:
        The logits, with -inf for the other acceptable labels, and the (N,) leading labels.
    """
    if label.ndim == 1:
        return logits, label
    leading = label.gather(1, logits.gather(1, label).argmax(1, keepdim=True))
    masked = logits.scatter(1, label, -math.inf).scatter(1, leading, logits.gather(1, leading))
    return masked, leading[:, 0]


@settings
class PixelAttack(ABC):
    """The threat model of a pixel attack. A subclass adds its method."""

    kind: ClassVar[str]
    family: ClassVar[str] = "pixel"
    needs_gradients: ClassVar[bool] = True
    batches_per_unit: ClassVar[int] = 0  # a work unit may grow to this many of the model's batches

    epsilon: Epsilon = 8  # the headline L-infinity bound, in 8-bit levels
    sweep: Sweep = (0, 1, 2, 4, 8, 12, 16, 24, 32)  # further bounds
    targeted: bool = False
    mask: Mask = "none"
    controls: bool = True  # run a masked attack under the other masks too
    layer: Layer | None = None  # for Grad-CAM; by default the last block
    threshold: Fraction = 0.4  # of an image's maximum Grad-CAM value
    area: Fraction | None = None  # of the random and gradient masks; by default that of the Grad-CAM mask

    @model_validator(mode="after")
    def _validate_area(self) -> Self:
        if self.area is not None and self.mask not in ("random", "gradient"):
            raise ValueError("area is for search.mask=random or gradient; threshold sets Grad-CAM's area")
        return self

    def get_norm(self) -> Norm:
        return "linf"

    def to_gradient_free(self) -> PixelAttack:
        """Return the attack to run on a model that gives only scores. It applies unless `needs_gradients`."""
        return self

    def get_epsilons(self) -> list[float]:
        """Return `epsilon` and the values of `sweep`, ascending."""
        return sorted({self.epsilon, *self.sweep})

    def get_masks(self) -> list[Mask]:
        """Return `mask`, then the control masks."""
        if self.mask == "none" or not self.controls:
            return [self.mask]
        others = [mask for mask in MASKS if mask != self.mask and (mask != "gradcam" or self.area is None)]
        return [self.mask, *others]

    def needs_gradcam(self) -> bool:
        return self.mask != "none" and self.area is None

    def compute_loss(self, logits: Tensor, label: Tensor, target: Tensor) -> Tensor:
        """Return the (N,) loss that a gradient step minimizes."""
        if self.targeted:
            return -compute_log_odds(logits, target)
        return compute_log_odds(*merge_labels(logits, label))

    def compute_margin(self, logits: Tensor, label: Tensor, target: Tensor) -> Tensor:
        """Return the (N,) adversarial margin in logits, which is positive where the attack has succeeded."""
        if self.targeted:
            return compute_margins(logits, target)
        return -compute_margins(*merge_labels(logits, label))

    @abstractmethod
    def perturb(self, model: Surrogate, batch: AttackBatch) -> AttackResult:
        """Attack every row of `batch`. The grader clips the result to the batch's bounds."""


@settings
class GradientAttack(PixelAttack):
    """An attack whose survivors are checked for masked gradients."""

    added: ClassVar[tuple[str, ...]] = ("check_queries",)

    # The check's maximum queries for each survivor. See `PixelConfig.get_check_queries` for the default.
    check_queries: Annotated[int, Field(ge=0, le=1_000_000)] | None = None


@settings
class IterativeAttack(GradientAttack):
    """An attack that takes several gradient steps, and stops each row separately."""

    steps: Steps
    confidence: NonNegative = 0.0  # kappa: the margin in logits that counts as success
    patience: Steps | None = None  # stop a row after this many steps without a lower loss

    def is_successful(self, logits: Tensor, label: Tensor, target: Tensor) -> Tensor:
        """Return a boolean (N,) mask: the margin exceeds `confidence`."""
        return self.compute_margin(logits, label, target) > self.confidence + MARGIN_TOLERANCE

    def verify_quantized(self, model: Surrogate, images: Tensor, label: Tensor, target: Tensor) -> Tensor:
        """Return a boolean (N,) mask: `images` are successful when rounded to 8 bits."""
        return self.is_successful(model.compute_logits(quantize_pixels(images)), label, target)

    def detect_plateau(
        self, loss: Tensor, min_loss: Tensor, stalled_steps: Tensor, min_improvement: Tensor | float
    ) -> Tensor:
        """Return a boolean (N,) mask: `loss` has not fallen by `min_improvement` for `patience` steps.

        Updates `min_loss` and `stalled_steps` in place.
        """
        has_improved = loss < min_loss - min_improvement
        min_loss.copy_(loss.where(has_improved, min_loss))
        stalled_steps.add_(1).masked_fill_(has_improved, 0)
        return stalled_steps >= (self.patience or self.steps + 1)
