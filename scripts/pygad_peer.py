"""The paper's EA as a competent user would write it on PyGAD, with eager torch. It stores nothing."""

import time

import numpy as np
import pygad
import torch

from advattack.config.experiments import build_experiment
from advattack.hardware import resolve_device


def measure_query_rate(
    overrides: list[str], batched: bool, channels_last: bool, seconds: float, barrier
) -> float:
    """Runs the EA on the models that `words` name. All peers pass `barrier` together, after their warm-up."""
    torch.set_num_threads(1)
    experiment = build_experiment(overrides)
    options, device = experiment.search, resolve_device(experiment.device)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    generator = experiment.generator.load(experiment.dataset.kind, device).to(device, memory_format=layout)
    classifier = experiment.classifier.load(experiment.dataset.kind, device).to(device, memory_format=layout)
    rng, label, queries = np.random.default_rng(0), 3, 0

    @torch.inference_mode()
    def compute_fitness(ga, latents, indices):
        nonlocal queries
        z = torch.as_tensor(np.atleast_2d(latents), dtype=torch.float32, device=device)
        images = generator.generate_unrounded(z, torch.full((len(z),), label, device=device))
        p = classifier(images.contiguous(memory_format=layout)).softmax(1)
        top = p.topk(2).values
        f2 = (2 - (top[:, 0] - top[:, 1]) - p[:, label]).tolist()
        queries += len(z)
        return f2 if batched else f2[0]

    def mutate_offspring(offspring, ga):
        return np.where(
            rng.random(offspring.shape) < options.mutation, rng.standard_normal(offspring.shape), offspring
        )

    population = rng.standard_normal((options.population, generator.latent_dim))
    for size in (len(population), len(population) - 2) if batched else (1,):
        compute_fitness(None, population[:size], None)
    ga = pygad.GA(
        initial_population=population,
        num_generations=10**6,
        num_parents_mating=options.population,
        fitness_func=compute_fitness,
        fitness_batch_size=options.population if batched else None,
        parent_selection_type="tournament",
        K_tournament=3,
        crossover_type="two_points",
        crossover_probability=options.crossover,
        mutation_type=mutate_offspring,
        keep_elitism=2,
        on_generation=lambda ga: "stop" if time.perf_counter() - started > seconds else None,
        suppress_warnings=True,
        random_seed=0,
    )
    barrier.wait()
    queries, started = 0, time.perf_counter()
    ga.run()
    return queries / (time.perf_counter() - started)
