"""The ask/tell interface of a search, and the options that all searches share."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field, StrictBool

from advattack.settings import settings
from advattack.tasks.criterion import Criterion

SearchState = dict[str, Any]  # arrays and numbers, by attribute name

ELITES = 2
MAX_POPULATION = 100_000
MAX_GENERATIONS = 20_000
MAX_BUDGET = MAX_POPULATION * MAX_GENERATIONS  # steps are stored as int32
MIN_GENERATIONS = 4  # that a small budget is divided into


@dataclass(frozen=True)
class SearchProblem:
    """The inputs of one run. It gives no access to the attacked classifier or to a validator."""

    label: int
    latent_dim: int
    rng: np.random.Generator  # the search's only source of randomness; saved with each checkpoint
    # Latents to images in 0..1, and to the guide's probabilities for them where there is a guide.
    preview: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray | None]]
    radius: float | None = (
        None  # attacks further apart are distinct; None unless the dataset bundles a radius
    )
    criterion: Criterion = field(default_factory=Criterion)
    labels_only: bool = False  # the probabilities are one-hot
    guide_leads: bool = False  # the guide's target score replaces the classifier's hidden scores


class Search:
    """`ask` and `tell` alternate. The last `ask` is truncated to the budget, and no `tell` follows it."""

    saved: ClassVar[
        tuple[str, ...]
    ] = ()  # the array and number attributes that form a checkpoint after `tell`

    def ask(self) -> np.ndarray:
        """Return (N, latent_dim) latents to query, quantized with `rounded`."""
        raise NotImplementedError

    def tell(self, fitness: np.ndarray, probabilities: np.ndarray) -> None:
        """Receive the results of the last `ask`. The arrays are reused, so copy any that you retain.

        Args:
            fitness: (N,), higher is better.
            probabilities: (N, classes), from the attacked classifier.
        """

    def get_state(self) -> SearchState:
        return {name: getattr(self, name) for name in self.saved}

    def set_state(self, state: SearchState) -> None:
        vars(self).update(state)


@settings
class SearchOptions:
    """The settings of a search. The default `budget` is the query count of an EA of this size."""

    added: ClassVar[tuple[str, ...]] = ("budget", "shrink")
    kind: ClassVar[str]
    family: ClassVar[str] = "latent"
    previews: ClassVar[bool] = False  # whether it calls `SearchProblem.preview`, and so takes a guide
    uses_fitness: ClassVar[bool] = True
    # If false, a natural run neither retains probabilities nor calls `Search.tell`.
    reads_probabilities: ClassVar[bool] = True

    population: Annotated[int, Field(ge=ELITES + 2, le=MAX_POPULATION)] = 50
    generations: Annotated[int, Field(ge=1, le=MAX_GENERATIONS)] = 400
    budget: Annotated[int, Field(ge=1, le=MAX_BUDGET)] | None = None  # queries for each run
    # In the natural space: whether failures are reduced, as they are by default, or with how many queries.
    shrink: StrictBool | Annotated[int, Field(ge=0)] | None = None

    @property
    def queries(self) -> int:
        return self.budget or self.population + self.generations * (self.population - ELITES)

    @property
    def individuals(self) -> int:
        """`population`, unless the budget would end before its first offspring had all been tried."""
        if self.queries >= 2 * self.population - ELITES:
            return self.population
        return max(ELITES + 2, self.queries // MIN_GENERATIONS)

    @property
    def queries_per_ask(self) -> int:
        """The typical size of an `ask`, which determines how many runs fill a batch."""
        return self.individuals - ELITES

    def get_generations(self, steps: np.ndarray) -> np.ndarray:
        """Return the generation of each of the (N,) query indices `steps`."""
        return (steps - ELITES).clip(min=0) // (self.individuals - ELITES)

    def start(self, task: SearchProblem) -> Search:
        """Create the search for one run."""
        raise NotImplementedError


def rounded(latents: np.ndarray) -> np.ndarray:
    """Quantize to float16 and return float32, so that the stored latent equals the evaluated one."""
    return latents.astype(np.float16).astype(np.float32)


def draw_latents(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Return float32 samples of N(0,1) with `shape`, quantized with `rounded`."""
    return rounded(rng.standard_normal(shape, np.float32))
