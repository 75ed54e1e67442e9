"""pyribs' CMA-MAE as a search, for comparison with `search=guided`. It is given the same guide.

The objective rewards an image that the victim misclassifies, the guide accepts and that is realistic; the archive's
axes are the image's leading principal components. It cannot resume.
"""

import numpy as np
from ribs.archives import GridArchive
from ribs.emitters import EvolutionStrategyEmitter
from ribs.schedulers import Scheduler
from scipy.special import expit

from advattack.latent.searches.base import Search, SearchOptions, SearchProblem, rounded
from advattack.latent.searches.novelty import NoveltyEstimator
from advattack.settings import settings


@settings
class CmaMae(SearchOptions):
    kind = "cma_mae"
    previews = True
    uses_fitness = False

    emitters: int = 4
    batch: int = 36
    sigma: float = 1.0
    axes: int = 3
    cells: int = 16
    learning_rate: float = 0.1

    @property
    def queries_per_ask(self) -> int:
        return self.emitters * self.batch

    def start(self, task: SearchProblem) -> Search:
        return CmaMaeSearch(self, task)


class CmaMaeSearch(Search):
    def __init__(self, options: CmaMae, task: SearchProblem) -> None:
        self.task, self.estimator = task, NoveltyEstimator(task, samples=1500)
        self.center = self.estimator.baseline.mean(0)
        _, singular_values, axes = np.linalg.svd(self.estimator.baseline - self.center, full_matrices=False)
        self.axes = (
            axes[: options.axes].T / singular_values[: options.axes] * np.sqrt(len(self.estimator.baseline))
        )
        archive = GridArchive(
            solution_dim=task.latent_dim,
            dims=[options.cells] * options.axes,
            ranges=[(-3, 3)] * options.axes,
            learning_rate=options.learning_rate,
            threshold_min=0,
            seed=task.rng.integers(2**31),
        )
        emitters = [
            EvolutionStrategyEmitter(
                archive,
                x0=np.zeros(task.latent_dim),
                sigma0=options.sigma,
                ranker="imp",
                es="sep_cma_es",
                selection_rule="mu",
                restart_rule="basic",
                batch_size=options.batch,
                seed=task.rng.integers(2**31),
            )
            for _ in range(options.emitters)
        ]
        self.scheduler = Scheduler(archive, emitters)

    def ask(self) -> np.ndarray:
        self.latents = rounded(self.scheduler.ask().clip(-1e4, 1e4))
        return self.latents

    def tell(self, fitness: np.ndarray, probabilities: np.ndarray) -> None:
        points, guide, _ = self.estimator.measure_images(self.latents)
        typicality = expit(20 * (1 - self.estimator.compute_outlier_scores(points)))
        victim = self.task.criterion.compute_margins(probabilities, self.task.label)
        objective = expit(-victim - 0.5) * expit(guide - 3.5) * typicality
        self.scheduler.tell(objective.astype(float) ** (1 / 3), (points - self.center) @ self.axes)
