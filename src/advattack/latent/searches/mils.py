"""Multistart iterated local search, the baseline of the latent-search paper's section 5.5."""

import numpy as np

from advattack.latent.searches.base import Search, SearchOptions, SearchProblem, draw_latents, rounded
from advattack.latent.searches.operators import MutationMode, sample_gaussian_mutation
from advattack.settings import Count, Probability, settings

MUTATION_BATCH_SIZE = 64  # mutations; drawing them singly would cost more than a small model's query


@settings
class Mils(SearchOptions):
    kind = "mils"

    mutation: Probability = 0.1
    mutation_mode: MutationMode = "replace"
    patience: Count = 1000  # queries without an improvement before a restart

    @property
    def queries_per_ask(self) -> int:
        return 1

    def start(self, task: SearchProblem) -> Search:
        return MilsSearch(self, task)


class MilsSearch(Search):
    """`kept` and `drawn` hold the keep masks and the noise of mutations that were sampled in advance."""

    saved = ("current", "fitness", "stalled", "kept", "drawn")

    def __init__(self, options: Mils, task: SearchProblem) -> None:
        self.options, self.rng = options, task.rng
        self.current = self.candidate = np.zeros((1, task.latent_dim), np.float32)
        self.fitness, self.stalled = -np.inf, options.patience
        self.kept = self.drawn = self.current[:0]

    def ask(self) -> np.ndarray:
        if self.stalled >= self.options.patience:
            self.fitness, self.candidate = -np.inf, draw_latents(self.rng, *self.current.shape)
            return self.candidate
        if not len(self.kept):
            shape, options = (MUTATION_BATCH_SIZE, self.current.shape[1]), self.options
            self.kept, self.drawn = sample_gaussian_mutation(
                shape, options.mutation, options.mutation_mode, self.rng
            )
        self.candidate = rounded(self.current * self.kept[:1] + self.drawn[:1])
        self.kept, self.drawn = self.kept[1:], self.drawn[1:]
        return self.candidate

    def tell(self, fitness: np.ndarray, probabilities: np.ndarray) -> None:
        if (candidate_fitness := fitness.item()) > self.fitness:
            self.current, self.fitness, self.stalled = self.candidate, candidate_fitness, 0
        else:
            self.stalled += 1
