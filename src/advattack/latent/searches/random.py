"""The control: latents drawn from the generator's prior, with no search."""

import numpy as np

from advattack.latent.searches.base import Search, SearchOptions, SearchProblem, draw_latents
from advattack.settings import settings


@settings
class RandomSampling(SearchOptions):
    kind = "random"
    uses_fitness = reads_probabilities = False

    def start(self, task: SearchProblem) -> Search:
        return RandomSearch(self, task)


class RandomSearch(Search):
    def __init__(self, options: RandomSampling, task: SearchProblem) -> None:
        self.options, self.task = options, task

    def ask(self) -> np.ndarray:
        return draw_latents(self.task.rng, self.options.queries_per_ask, self.task.latent_dim)
