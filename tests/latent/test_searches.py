import numpy as np
import pytest
from scipy.spatial.distance import pdist
from toy_models import GUIDE, MODELS, SMALL, VALIDATOR

import advattack
from advattack.latent.searches.base import SearchProblem
from advattack.latent.searches.ea import Ea
from advattack.latent.searches.guided import Guided
from advattack.latent.searches.mils import Mils
from advattack.latent.searches.novelty import NoveltyEstimator

pytestmark = pytest.mark.usefixtures("no_report")


def preview(latents):
    images = 1 / (1 + np.exp(-np.repeat(latents, 4, 1).reshape(-1, 1, 8, 8)))
    return images, to_probabilities(latents[:, 1] + 5)


def to_probabilities(margin):
    first = 1 / (1 + np.exp(-margin))
    return np.stack([first, 1 - first], 1).astype(np.float32)


def start_search(options, rng=None):
    return options.start(SearchProblem(0, 16, rng or np.random.default_rng(0), preview))


def compute_fitness(latents):
    return -np.square(latents - 1).sum(1)


def run_rounds(search, rounds):
    asked = []
    for _ in range(rounds):
        asked.append(search.ask().copy())
        search.tell(compute_fitness(asked[-1]), to_probabilities(asked[-1][:, 0] + 1))
    return np.concatenate(asked)


def test_stepping_equals_pygads_loop():
    options = Ea(population=20, generations=15)
    stepped, whole = start_search(options), start_search(options).ga
    run_rounds(stepped, 1 + options.generations)
    whole.fitness_func = lambda ga, latent, index: compute_fitness(latent[None])[0]
    whole.run()
    assert np.array_equal(whole.population, stepped.population)
    assert np.array_equal(whole.last_generation_fitness, stepped.fitness)


@pytest.mark.parametrize(("replacement", "survivors"), [("elitist", 2), ("truncation", 20)])
def test_best_survive(replacement, survivors):
    search = start_search(Ea(population=20, replacement=replacement))
    best = np.sort(compute_fitness(run_rounds(search, 1)))[-survivors:]
    run_rounds(search, 1)
    assert (np.sort(search.fitness)[-survivors:] >= best).all()
    assert np.array_equal(search.fitness, compute_fitness(search.population))


def test_mils_restarts_after_1000_queries_without_a_strict_improvement():
    search, asked = start_search(Mils()), []
    for _ in range(2100):
        asked.append(search.ask()[0])
        search.tell(np.zeros(1), np.ones((1, 2)))
    starts = [0]
    for step, latent in enumerate(asked):
        if (latent != asked[starts[-1]]).all():
            starts.append(step)
    assert starts == [0, 1001, 2002]


def test_mils_climbs():
    search = start_search(Mils())
    assert compute_fitness(run_rounds(search, 500)).max() == search.fitness > -3


def test_searches_get_equal_queries_and_the_ea_beats_random(tmp_path):
    rows = {
        name: advattack.run(*MODELS, *SMALL, *overrides, output=tmp_path / name, audit=False).evaluations()
        for name, overrides in {
            "ea": [],
            "truncation": ["search.replacement=truncation"],
            "mils": ["search=mils"],
            "random": ["search=random"],
            "guided": ["search=guided", *GUIDE],
        }.items()
    }
    for frame in rows.values():
        assert frame.groupby(["seed", "label"]).step.apply(list).tolist() == [list(range(20 + 10 * 18))] * 6
    assert rows["ea"].groupby("generation").size().tolist() == [6 * 20] + [6 * 18] * 10
    late = {name: frame[frame.generation >= 8].fitness.mean() for name, frame in rows.items()}
    assert late["ea"] > late["random"] + 0.5


def test_guided_finds_more_distinct_confirmed_attacks_than_the_ea_and_needs_its_guide(tmp_path, caplog):
    overrides = [*MODELS, *VALIDATOR, "seeds=1", "search.generations=40"]
    ea = advattack.run(*overrides, output=tmp_path / "ea").summary
    guided = advattack.run(*overrides, "search=guided", *GUIDE, output=tmp_path / "guided").summary
    assert "no guide" not in caplog.text
    unguided = advattack.run(*overrides, "search=guided", output=tmp_path / "unguided").summary
    assert "no guide" in caplog.text
    assert guided["distinct"] > 3 * ea["distinct"] > 0
    assert guided["confirmed"] > 1.1 * unguided["confirmed"]


def test_embedding_of_large_images_preserves_distances():
    images = np.random.default_rng(0).random((200, 3, 64, 64), np.float32)
    waiting = iter(images)

    def next_images(latents):
        return np.stack([next(waiting) for _ in latents]), None

    task = SearchProblem(0, 4, np.random.default_rng(0), next_images, radius=1.0)
    points = NoveltyEstimator(task, samples=200).baseline
    pooled = images.reshape(200, 3, 32, 2, 32, 2).mean((3, 5)).reshape(200, -1)
    assert points.shape == (200, 1024)
    assert np.allclose(pdist(points), pdist(pooled), rtol=0.12)


@pytest.mark.parametrize(
    ("draw", "expected"), [(np.sign, 2.5), (lambda z: np.sign(z) * abs(z) ** 0.367, 1.75), (lambda z: z, 1)]
)
def test_latent_std_decreases_when_contrast_increases(draw, expected):
    def images(latents):
        return np.repeat(draw(latents), 4, 1).reshape(-1, 1, 2, 128) / 100, None

    search = Guided().start(SearchProblem(0, 64, np.random.default_rng(0), images))
    assert search.latent_std == pytest.approx(expected, abs=0.15)


def test_latent_std_below_one_narrows_the_latents():
    assert start_search(Guided(spread=0.5)).ask().std() < 0.9 < start_search(Guided(spread=2)).ask().std()
