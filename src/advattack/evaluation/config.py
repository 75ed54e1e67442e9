"""The settings of `advattack evaluate`."""

import dataclasses
from functools import cached_property
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from advattack.errors import suggest_name
from advattack.natural.adaptive import Adaptive
from advattack.natural.config import MAX_BUDGET, ImageSearchConfig
from advattack.natural.space import PerturbationReferences, Strength
from advattack.perturbations.base import MAX_STRENGTH, Perturbation
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import (
    PERTURBATIONS,
    PerturbationReference,
    normalize_references,
    resolve_reference,
)
from advattack.settings import NonNegative, settings

DEFAULT_GROUPS = ("pose", "light", "colour", "camera", "weather", "digital", "occlusion")
CLEAN_ACCURACY = "clean_accuracy"  # a key of `require`
DEFAULT_QUERY_COUNT = 80  # for each image, which the groups share
DEFAULT_SAMPLE_COUNT = 2
MIN_BUDGET, MIN_DEFAULT_BUDGET, MAX_DEFAULT_BUDGET = 4, 9, 40
MAX_SAMPLE_COUNT, MAX_NAME_COUNT = 1_000, 100


@settings
class MinStrength(Adaptive):
    """Searches each group for the smallest strength at which an image fails."""

    kind = "min_strength"
    family: ClassVar[str] = "evaluation"


def _name_groups(value: object) -> object:
    """Let a list stand for one group for each entry, under the entry's name."""
    references = [value] if isinstance(value, str | Perturbation) else value
    if not isinstance(references, list | tuple):
        return value
    return {entry.name if isinstance(entry, Perturbation) else entry: [entry] for entry in references}


def _check_order(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"a range is [low,high], got [{bounds[0]:g},{bounds[1]:g}]")
    return bounds


Bounds = Annotated[
    tuple[float, float],
    BeforeValidator(lambda value: (value, value) if isinstance(value, int | float) else value),
    AfterValidator(_check_order),
]
Condition = Annotated[dict[InstanceOf[Perturbation] | str, Bounds], Field(min_length=1)]


@settings
class EvaluationConfig(ImageSearchConfig):
    family = "evaluation"
    non_identity_settings = (*ImageSearchConfig.non_identity_settings, "require")
    resolution: ClassVar[int] = 10_000  # and a normalized magnitude is a signed strength
    step_dtype: ClassVar[str] = "<i4"

    search: InstanceOf[MinStrength] = MinStrength()
    groups: Annotated[
        dict[str, PerturbationReferences],
        BeforeValidator(_name_groups),
        Field(max_length=MAX_NAME_COUNT, validate_default=True),
    ] = DEFAULT_GROUPS  # type: ignore[assignment]
    max_strength: Strength = float(MAX_STRENGTH)
    conditions: Annotated[dict[str, Condition], Field(max_length=MAX_NAME_COUNT)] = dataclasses.field(
        default_factory=dict
    )
    # The Perturbation objects that `conditions` had as keys. YAML takes only their names there.
    perturbations: tuple[InstanceOf[Perturbation] | str, ...] = ()
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLE_COUNT)] = DEFAULT_SAMPLE_COUNT
    require: dict[str, NonNegative] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.search.budget is None:
            group_share = (DEFAULT_QUERY_COUNT - 1) // max(1, len(self.groups)) - DEFAULT_SAMPLE_COUNT
            budget = min(MAX_DEFAULT_BUDGET, max(MIN_DEFAULT_BUDGET, group_share))
            object.__setattr__(self, "search", dataclasses.replace(self.search, budget=budget))
        if not MIN_BUDGET <= self.search.queries <= MAX_BUDGET:
            raise ValueError(
                f"search.budget must be from {MIN_BUDGET} to {MAX_BUDGET:,}, got {self.search.queries:,}"
            )
        if self.search.shrink is not None:
            raise ValueError(
                "search.shrink is for `run space=natural`. An evaluation always finds the mildest failure"
            )
        self.check_task_settings()
        self._normalize_conditions()
        self._check_requirements()

    def _normalize_conditions(self) -> None:
        """Key each condition by perturbation names, and keep the custom ones' definitions in `perturbations`."""
        keys = [key for condition in self.conditions.values() for key in condition]
        custom = [*self.perturbations, *(key for key in keys if isinstance(key, Perturbation) or ":" in key)]
        grouped = [reference for references in self.groups.values() for reference in references]
        known_names = {
            *PERTURBATIONS,
            *(resolve_reference(entry).name for entry in normalize_references([*grouped, *custom])),
        }
        names = {key: resolve_reference(key).name if key in custom else str(key) for key in keys}
        for name in set(names.values()) - known_names:
            raise ValueError(
                f"conditions: there is no perturbation {name}. {suggest_name(name, known_names).rstrip('.')}"
            )
        conditions = {
            name: {names[key]: bounds for key, bounds in entry.items()}
            for name, entry in self.conditions.items()
        }
        object.__setattr__(self, "conditions", conditions)
        object.__setattr__(self, "perturbations", tuple(dict.fromkeys(custom)))

    def _check_requirements(self) -> None:
        names = [CLEAN_ACCURACY, *self.groups, *self.conditions]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"the name {name} is used twice. Groups and conditions need distinct names")
        for name, limit in self.require.items():
            if name not in names:
                raise ValueError(
                    f"require: there is no group or condition {name}. {suggest_name(name, names).rstrip('.')}"
                )
            max_value = self.max_strength if name in self.groups else 1
            if limit >= max_value:
                raise ValueError(f"require: the limit of {name} must be below {max_value:g}, got {limit:g}")

    @cached_property
    def ranges(self) -> PerturbationRanges:
        references: list[PerturbationReference] = [entry for group in self.groups.values() for entry in group]
        references += [
            str(name) for condition in self.conditions.values() for name in condition if name in PERTURBATIONS
        ]
        # Clean queries need one dimension, even if nothing else is measured.
        return PerturbationRanges.from_references(
            normalize_references([*references, *self.perturbations]) or ["exposure"]
        )

    @property
    def expected_query_count(self) -> float:
        return (
            1 + len(self.groups) * (self.search.queries + self.samples) + len(self.conditions) * self.samples
        )

    def get_name_components(self) -> list[str]:
        return [self.dataset.kind, "evaluation"]
