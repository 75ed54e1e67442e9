"""Makes a `BatchSearch` of any ask/tell `Search`, by running one instance for each image."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from advattack.errors import AdvattackError, wrap_errors
from advattack.latent.fitness import Fitness
from advattack.latent.searches.base import SearchOptions, SearchProblem
from advattack.natural.margin_model import MarginModel
from advattack.natural.perturbed_images import PerturbationSpace
from advattack.tasks.criterion import Criterion


@dataclass(frozen=True)
class BatchProblem:
    """What a `BatchSearch` on one work unit starts from. The search must feed `model`, which shrinking uses."""

    space: PerturbationSpace
    image_indices: np.ndarray
    model: MarginModel
    fitness: Fitness
    criterion: Criterion
    rng: np.random.Generator


class PerImageSearch:
    """Queries each instance's populations one vector at a time."""

    def __init__(self, options: SearchOptions, problem: BatchProblem) -> None:
        self.options, self.problem = options, problem
        self._probabilities: dict[int, list[np.ndarray]] = {index: [] for index in problem.image_indices}
        self._vectors = {
            index: self._iterate_vectors(index, *problem.rng.spawn(1)) for index in problem.image_indices
        }

    def ask(self, sample_indices: np.ndarray) -> np.ndarray:
        with wrap_errors(f"search={self.options.kind} failed", "Finished work is saved."):
            vectors = np.stack([next(self._vectors[index]) for index in sample_indices])
        return self.problem.space.normalize_vectors(vectors)

    def tell(
        self,
        sample_indices: np.ndarray,
        candidates: np.ndarray,
        margins: np.ndarray,
        probabilities: np.ndarray,
    ) -> None:
        self.problem.model.tell(sample_indices, candidates, margins)
        for index, row in zip(sample_indices, probabilities, strict=True):
            self._probabilities[index].append(row)

    def _iterate_vectors(self, index: int, rng: np.random.Generator) -> Iterator[np.ndarray]:
        space, criterion = self.problem.space, self.problem.criterion
        label = int(space.labels[index])
        problem = SearchProblem(
            label,
            space.dimensions,
            rng,
            lambda z: (space.render(z, index).numpy(), None),
            criterion=criterion,
        )
        search = self.options.start(problem)
        while True:
            vectors = np.asarray(search.ask())
            if vectors.shape[1:] != (space.dimensions,) or not len(vectors) or not np.isfinite(vectors).all():
                raise AdvattackError(
                    f"The search's ask returned shape {vectors.shape}, or NaN. It must return finite vectors of "
                    f"shape (queries, {space.dimensions})."
                )
            self._probabilities[index].clear()
            yield from vectors
            if self.options.reads_probabilities:
                probabilities = merge_acceptable_classes(
                    np.stack(self._probabilities[index]), label, space.alternatives[index]
                )
                search.tell(
                    self.problem.fitness.score(probabilities, np.full(len(vectors), label), criterion),
                    probabilities,
                )


def merge_acceptable_classes(probabilities: np.ndarray, label: int, alternatives: np.ndarray) -> np.ndarray:
    """Return probabilities in which `label` stands for the likeliest acceptable class, and the others are 0.

    A fitness or a search that knows a single label then gains nothing from another acceptable class.

    Args:
        probabilities: (N, classes), of one image's queries.
        label: The image's label.
        alternatives: (K,) further acceptable labels, padded with -1.
    """
    acceptable = [label, *(other for other in alternatives if other >= 0)]
    merged = probabilities.copy()
    merged[:, acceptable] = 0
    merged[:, label] = probabilities[:, acceptable].max(1)
    return merged
