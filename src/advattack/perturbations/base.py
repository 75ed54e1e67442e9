"""The definition of one perturbation.

A *magnitude* is in the perturbation's own unit, such as degrees. A *normalized magnitude* is a fraction of
its range, from -1 to 1. The *strength* scales every range.
"""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal, Protocol, Self

import numpy as np

from advattack.errors import AdvattackError

MAX_STRENGTH = 4  # haze then leaves a fifth of the image
REFERENCE_SIDE = 224  # pixels; the view's shorter side at which a `min_limit` perturbation has its `limit`

type PerturbationFunction = Callable[..., np.ndarray]


class Array(Protocol):
    """A NumPy array or a torch tensor."""

    def __abs__(self) -> Self: ...
    def __rmul__(self, factor: float, /) -> Self: ...
    def __rpow__(self, base: float, /) -> Self: ...


@dataclass(frozen=True)
class Perturbation:
    """A named image transformation with one magnitude.

    Attributes:
        name: An identifier. It is the key of the magnitude in results and exports.
        function: `function(image, magnitude, rng)` takes and returns uint8 (height, width, channels). It is not
            called at magnitude 0. `rng` is a `numpy.random.Generator` with the same seed in every call on one
            image. None for the built-in perturbations that the renderers implement themselves.
        limit: The magnitude at strength 1.
        group: The name that selects it together with related perturbations.
        form: `one-sided` magnitudes run from 0 to `limit`, `signed` ones from `-limit`, and a `factor` from
            `1 / limit`. A `position` runs from -1 to 1 at every strength.
        decimals: Of a magnitude, so that a printed one renders the same image. By default it resolves a
            thousandth of `limit`.
        template: Formats a magnitude for people.
        negative_template: Formats the absolute value of a negative magnitude.
        min_limit: If set, `limit` is in pixels and proportional to the view's size, down to this value.
        max_magnitude: Past it the magnitude has no meaning, whatever the strength.
        positions: Searched along with the magnitude, and passed to `function` after `rng`.
    """

    name: str
    function: PerturbationFunction | None
    limit: float = 1.0
    _: KW_ONLY
    group: str = "custom"
    form: Literal["signed", "factor", "one-sided", "position"] = "one-sided"
    decimals: int | None = None
    template: str | None = None
    negative_template: str | None = None
    min_limit: float | None = None
    max_magnitude: float = math.inf
    positions: tuple["Perturbation", ...] = ()

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name.isidentifier()):
            raise AdvattackError(
                f"A perturbation's name must be an identifier such as 'dust', got {self.name!r}."
            )
        if not (isinstance(self.limit, int | float) and 0 < self.limit < math.inf):
            raise AdvattackError(f"The limit of {self.name} must be a positive number, got {self.limit!r}.")

    @property
    def neutral(self) -> float:
        """The magnitude that leaves an image unchanged."""
        return 1.0 if self.form == "factor" else 0.0

    def get_limit(self, side: int) -> float:
        """Return the magnitude at strength 1, for a view whose shorter side has `side` pixels."""
        if self.min_limit is None:
            return self.limit
        return max(self.min_limit, self.limit * side / REFERENCE_SIDE)

    def scale_magnitudes[T: Array](self, strengths: T, side: int) -> T:
        """Convert signed `strengths` to magnitudes, for a view whose shorter side has `side` pixels."""
        if self.form == "factor":
            return self.get_limit(side) ** strengths
        return self.get_limit(side) * (strengths.__abs__() if self.form == "one-sided" else strengths)

    def compute_strengths(self, magnitudes: np.ndarray, side: int) -> np.ndarray:
        """Invert `scale_magnitudes`."""
        if self.form == "factor":
            return np.asarray(np.log(magnitudes) / math.log(self.get_limit(side)))
        return magnitudes / self.get_limit(side)

    def get_bounds(self, strength: float, side: int) -> tuple[float, float]:
        """Return the smallest and the largest magnitude within `strength`."""
        strength = 1 if self.form == "position" else strength
        low, high = self.scale_magnitudes(
            np.array([0 if self.form == "one-sided" else -strength, strength], float), side
        )
        return low, min(high, self.max_magnitude)

    def quantize_magnitudes(self, magnitudes: np.ndarray) -> np.ndarray:
        """Round to `decimals` towards the neutral magnitude, and so never out of range."""
        decimals = 3 - math.floor(math.log10(self.limit)) if self.decimals is None else self.decimals
        steps = np.trunc(np.round((magnitudes - self.neutral) * 10**decimals, 3))
        return (self.neutral + steps / 10**decimals).round(decimals)

    def format_magnitude(self, magnitude: float) -> str:
        """Return text such as "blur 1.1 px"."""
        if magnitude < 0 and self.negative_template:
            return self.negative_template.format(-magnitude)
        return self.template.format(magnitude) if self.template else f"{self.name} {magnitude:.3g}"
