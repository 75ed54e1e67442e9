"""The evolutionary algorithm of the latent-search paper's section 3, on PyGAD."""

import logging
from typing import Literal

import numpy as np

from advattack.latent.searches.base import ELITES, Search, SearchOptions, SearchProblem, draw_latents, rounded
from advattack.latent.searches.operators import (
    MutationMode,
    apply_two_point_crossover,
    sample_gaussian_mutation,
    select_by_tournament,
)
from advattack.settings import Count, Probability, settings


@settings
class Ea(SearchOptions):
    kind = "ea"

    crossover: Probability = 0.75  # pR, for each mating
    mutation: Probability = 0.1  # pM, for each gene
    mutation_mode: MutationMode = "replace"
    tournament: Count = 3
    # "elitist": two elites and their offspring. "truncation": the best P of P parents and P offspring.
    replacement: Literal["elitist", "truncation"] = "elitist"

    def get_generations(self, steps: np.ndarray) -> np.ndarray:
        return super().get_generations(steps) if self.replacement == "elitist" else steps // self.individuals

    def start(self, task: SearchProblem) -> Search:
        return EaSearch(self, task)


class EaSearch(Search):
    """Steps PyGAD's `GA.run()` loop between fitness calls, so that many runs can share a batch."""

    saved = ("population", "fitness")

    def __init__(self, options: Ea, task: SearchProblem) -> None:
        import pygad  # slow to import, and `submit` needs only the settings

        self.options, self.rng = options, task.rng
        self.elites = ELITES if options.replacement == "elitist" else 0
        self.population = draw_latents(task.rng, options.individuals, task.latent_dim)
        self.fitness: np.ndarray | None = None
        self.ga = pygad.GA(
            initial_population=self.population,
            num_generations=options.generations,
            num_parents_mating=options.individuals - self.elites,
            parent_selection_type=self._select_parents,
            crossover_type=self._cross_parents,
            mutation_type=self._mutate_offspring,
            keep_elitism=self.elites,
            keep_parents=0,
            gene_type=np.float32,
            fitness_func=lambda ga, latent, index: np.nan,  # required, but fitness arrives through `tell`
            suppress_warnings=True,
            logger=logging.getLogger(__name__),
        )

    def ask(self) -> np.ndarray:
        if self.fitness is None:
            return self.population
        self.ga.population, self.ga.last_generation_fitness = self.population.copy(), self.fitness
        self.ga.run_select_parents()
        self.ga.run_crossover()
        self.ga.run_mutation()
        self.ga.run_update_population()
        return np.asarray(self.ga.population[self.elites :])

    def tell(self, fitness: np.ndarray, probabilities: np.ndarray) -> None:
        if self.fitness is None:
            self.fitness = fitness.copy()
        elif self.elites:
            self.population = self.ga.population
            self.fitness = np.concatenate([self.fitness[self.ga.last_generation_elitism_indices], fitness])
        else:
            pooled = np.concatenate([self.fitness, fitness])
            best = np.argsort(-pooled, kind="stable")[: self.options.individuals]
            self.population = np.concatenate([self.population, self.ga.population])[best]
            self.fitness = pooled[best]

    def _select_parents(self, fitness: np.ndarray, count: int, ga: object) -> tuple[np.ndarray, np.ndarray]:
        winners = select_by_tournament(fitness, count, self.options.tournament, self.rng)
        return self.ga.population[winners], winners

    def _cross_parents(self, parents: np.ndarray, shape: tuple[int, int], ga: object) -> np.ndarray:
        return apply_two_point_crossover(parents, self.options.crossover, self.rng)

    def _mutate_offspring(self, offspring: np.ndarray, ga: object) -> np.ndarray:
        keep_mask, noise = sample_gaussian_mutation(
            offspring.shape, self.options.mutation, self.options.mutation_mode, self.rng
        )
        return rounded(offspring * keep_mask + noise)
