"""The repair.* settings."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, InstanceOf

from advattack.perturbations.base import Perturbation
from advattack.settings import Count, Index, Positive, UserPath, settings

MAX_MINUTES = 30 * 24 * 60


def _wrap_name(value: object) -> object:
    return [value] if isinstance(value, str | Perturbation) else value


@settings
class RepairOptions:
    """A setting that is None has a default that depends on the run, the model or the training data."""

    control: bool = True
    minutes: Annotated[float, Field(gt=0, le=MAX_MINUTES)] | None = None  # a limit on the training time
    epochs: Positive | None = None
    rounds: Annotated[int, Field(ge=1, le=1000)] | None = None  # of a search that alternates with training
    batch: Annotated[int, Field(ge=2, le=65_536)] | None = None
    learning_rate: Positive | None = None
    share: Annotated[float, Field(gt=0, le=1)] | None = None  # the attacked fraction of a batch or a table
    flip: bool | Literal["auto"] = "auto"  # whether a horizontal flip preserves the class
    path: UserPath | None = None  # training data, where the run's dataset has none
    unlabeled: UserPath | None = None  # further images, for dense targets
    images: Count | None = None  # how many training images; by default all
    seed: Index = 0
    # What to train on, for an evaluation: names, or definitions as `evaluate` takes them, which validates them.
    groups: Annotated[
        tuple[InstanceOf[Perturbation] | str, ...] | dict[str, object] | None, BeforeValidator(_wrap_name)
    ] = None
    conditions: Annotated[tuple[str, ...] | dict[str, object] | None, BeforeValidator(_wrap_name)] = None
