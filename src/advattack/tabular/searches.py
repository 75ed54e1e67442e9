"""The settings of the tabular searches."""

import importlib.util
import sys
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from advattack.settings import Index, settings

Layers = Annotated[tuple[Annotated[int, Field(ge=1, le=4096)], ...], Field(min_length=1, max_length=8)]
NO_CTGAN = (
    "CTGAN is an extra. In advattack's source directory, run: pip install '.[ctgan]'"
    if sys.version_info < (3, 15)
    else "ctgan has no release for Python 3.15 or later. With Python 3.14, run: pip install '.[ctgan]'"
)


@settings
class TabularSearch:
    """The settings that both tabular searches share."""

    kind: ClassVar[str]
    family: ClassVar[str] = "tabular"

    threshold: Annotated[float, Field(gt=0, lt=1)] = 0.5  # a model flags a row above this probability


@settings
class CtganSmote(TabularSearch):
    """Synthesizes rows like those that every model misclassifies. CTGAN's defaults are the paper's Table 1."""

    kind = "ctgan_smote"

    ratio: Annotated[float, Field(gt=0, le=100)] = 1.0  # synthetic rows appended for each test row
    ctgan: bool | Literal["if_installed"] = True
    epochs: Annotated[int, Field(ge=1, le=100_000)] = 100
    batch_size: Annotated[int, Field(ge=10, le=100_000, multiple_of=10)] = 500  # CTGAN packs rows in tens
    generator_dim: Layers = (256, 256)
    discriminator_dim: Layers = (256, 256)
    embedding_dim: Annotated[int, Field(ge=1, le=4096)] = 128
    neighbors: Annotated[int, Field(ge=1, le=1000)] = 5  # of SMOTE

    @property
    def uses_ctgan(self) -> bool:
        return self.ctgan is True or (
            self.ctgan == "if_installed" and bool(importlib.util.find_spec("ctgan"))
        )


@settings
class Evade(TabularSearch):
    """Sets a few mutable columns of correctly classified rows to valid values, to evade every model."""

    kind = "evade"

    max_changes: Annotated[int, Field(ge=1, le=64)] = 3
    budget: Annotated[int, Field(ge=1, le=100_000)] = 1000  # queries for one row
    control_rows: Index = 200  # that random search attacks too
    retrain: bool = True  # to measure transfer
