"""`space=natural`: a vector holds the magnitudes of the perturbations of a real image."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from advattack.latent.spaces.base import SpaceOptions
from advattack.perturbations.base import MAX_STRENGTH, Perturbation
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import DEFAULT_NAMES, normalize_references
from advattack.settings import settings

Strength = Annotated[float, Field(gt=0, le=MAX_STRENGTH)]
PerturbationReferences = Annotated[
    tuple[InstanceOf[Perturbation] | str, ...],
    BeforeValidator(lambda value: [value] if isinstance(value, str | Perturbation) else value),
    Field(min_length=1),
    AfterValidator(normalize_references),
]


@settings
class Natural(SpaceOptions):
    kind = "natural"
    family = "natural"
    strength: Strength = 1.0  # a factor on every range
    changes: PerturbationReferences = DEFAULT_NAMES

    @property
    def ranges(self) -> PerturbationRanges:
        return PerturbationRanges.from_references(self.changes, self.strength)
