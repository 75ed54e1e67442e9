"""Settings of the attacks that take `norm=linf` or `norm=l2`."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from advattack.pixel.attacks.base import Norm, PixelAttack, Steps, parse_epsilon
from advattack.settings import as_list, settings

DEFAULT_EPSILONS = {"linf": 8, "l2": 0.5}
MAX_L2_EPSILON = 1000


def _parse_epsilon(value: object, info: ValidationInfo) -> object:
    """Return integer 8-bit levels for linf, and for l2 a distance between images in 0..1."""
    norm = info.data.get("norm", "linf")
    if value is None:
        return DEFAULT_EPSILONS[norm]
    if norm == "linf":
        return parse_epsilon(value)
    if isinstance(value, str) and value.removesuffix("/255").isdecimal():
        value = int(value.removesuffix("/255")) / (255 if value.endswith("/255") else 1)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= MAX_L2_EPSILON:
        raise ValueError(
            f"with norm=l2, give a distance from 0 to {MAX_L2_EPSILON} for pixels in 0..1, as in 0.5"
        )
    return round(float(value), 6)


Radius = Annotated[int | float, BeforeValidator(_parse_epsilon)]
Radii = Annotated[
    tuple[Radius, ...], BeforeValidator(as_list), AfterValidator(lambda radii: tuple(sorted(set(radii))))
]


@settings
class NormSetting:
    """As the last base class, it has `norm` validated before `epsilon`, whose unit depends on it."""

    norm: Norm = "linf"


@settings
class NormedAttack(PixelAttack, NormSetting):
    needs_gradients = False
    batches_per_unit = 4  # few rows reach the long runs, and a partly filled batch is slow

    epsilon: Radius = Field(None, validate_default=True, kw_only=True)  # type: ignore[assignment]
    sweep: Radii = ()  # type: ignore[assignment]
    queries: Steps = 5000  # Square's budget for each image
    prune: bool = True  # Square stops on an image whose progress is far too slow for that budget

    def get_norm(self) -> Norm:
        return self.norm
