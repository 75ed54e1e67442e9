"""A search for adversarial examples that keep their class, are realistic and differ from each other.

Each round mutates earlier attacks, improves the children on a surrogate network trained during the run, previews
their images with the guide, and queries the highest-scoring ones.
"""

import dataclasses
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from advattack.latent.searches.base import Search, SearchOptions, SearchProblem, SearchState, rounded
from advattack.settings import Index, NonNegative, Positive, Probability, settings

ROUNDS = 64  # that a short run is divided into, since the network learns only between them
ROUND_QUERIES = (16, 128)  # fewer would not fill a batch; more would produce near-duplicate siblings
BASELINE_SAMPLES = (200, 1500)  # an eighth of the queries, within these bounds
MAX_ATTACKS = 20_000  # that new ones are compared with, which bounds a round's time
MIN_PARENTS = 32  # with fewer, the whole run would descend from its first few attacks
RANDOM_CHILD_FRACTION = 0.03  # of children have no parent, to keep exploring
FAILURE_DECAY = 0.7  # the fraction by which a new attack reduces its parent's failure count
# Attacks slightly outside the search's constraints are archived too, because the audit often accepts them.
GUIDE_SLACK = 2.0
OUTLIER_SLACK = 0.05
LEAD_UNTIL_PARENT_COUNT = 32  # with fewer successes, labels alone are too sparse to train the network
LEAD_MIN_MARGIN = 1.0  # log odds recorded for a miss that the guide reads as the target
LEAD_HIT_MARGIN = 4.0  # log odds, negated, recorded for a success


@settings
class Guided(SearchOptions):
    kind = "guided"
    previews = True
    uses_fitness = False

    candidates: Annotated[float, Field(ge=1, le=32)] = 1.5  # previewed images per query
    litter: Annotated[int, Field(ge=1, le=64)] = 4  # offspring per candidate; the surrogate selects one
    spread: Positive | Literal["auto"] = (
        "auto"  # standard deviation of the latents; the generator's prior has 1
    )
    noise: Probability = 0.4
    ascent: Index = 2  # gradient ascent steps on the surrogate
    fertility: NonNegative = 3.0  # selection pressure toward parents whose children were new attacks
    strangeness: Positive = 0.88  # maximum outlier score; see NoveltyEstimator.compute_outlier_scores
    guide_margin: float = 3.5  # the log odds that the guide should give the class
    novelty: bool = True
    use_guide: bool = True

    @property
    def queries_per_ask(self) -> int:
        return int(np.clip(self.queries // ROUNDS, *ROUND_QUERIES))

    def start(self, task: SearchProblem) -> Search:
        if not self.use_guide:
            preview = task.preview
            task = dataclasses.replace(task, preview=lambda latents: (preview(latents)[0], None))
        return GuidedSearch(self, task)


class GuidedSearch(Search):
    """Latents are stored in units of `latent_std`, so that mutation preserves N(0,1)."""

    saved = ("attacks", "parents", "barren")

    def __init__(self, options: Guided, task: SearchProblem) -> None:
        from advattack.latent.searches.acquisition import AcquisitionModel
        from advattack.latent.searches.novelty import NoveltyEstimator  # these two import torch

        self.options, self.task, self.rng = options, task, task.rng
        self.estimator = NoveltyEstimator(task, samples=int(np.clip(options.queries // 8, *BASELINE_SAMPLES)))
        self.latent_std = self.estimator.estimate_latent_std() if options.spread == "auto" else options.spread
        self.acquisition = AcquisitionModel(
            task, self.estimator.baseline, options.guide_margin, options.strangeness
        )
        self.attacks = self.estimator.baseline[:0]  # as points
        self.parents = np.zeros((0, task.latent_dim), np.float32)  # the attacks that are also realistic
        self.barren = np.zeros(0)  # each parent's decayed count of failed offspring

    def ask(self) -> np.ndarray:
        queries = self.options.queries_per_ask
        self.is_led = self.task.guide_leads and len(self.parents) < LEAD_UNTIL_PARENT_COUNT
        self.acquisition.set_labels_only(self.task.labels_only and not self.is_led)
        children, parent_indices = self._breed_children(round(queries * self.options.candidates))
        best, self.children = self.acquisition.improve_children(
            children,
            self.parents if self.options.novelty else self.parents[:0],
            self.options.litter,
            self.options.ascent,
        )
        self.parent_indices = parent_indices[best]
        latents = rounded(self.children * self.latent_std)
        self._measure_children(latents)
        self.queried_indices = np.argsort(-self.acquisition.score_candidates(self.measures), kind="stable")[
            :queries
        ]
        return latents[self.queried_indices]

    def tell(self, fitness: np.ndarray, probabilities: np.ndarray) -> None:
        criterion, label = self.task.criterion, self.task.label
        is_adversarial = criterion.is_met(probabilities.argmax(1), label)
        self._archive_attacks(self.queried_indices[is_adversarial])
        margins = criterion.compute_margins(probabilities, label)
        if self.is_led:  # the classifier's label gives the sign, and the guide the size of a miss
            miss_margins = self.measures.victim[self.queried_indices].clip(min=LEAD_MIN_MARGIN)
            margins = np.where(is_adversarial, -LEAD_HIT_MARGIN, miss_margins)
        self.measures.victim[:] = np.nan  # discard predictions: the surrogate trains on query results only
        self.measures.victim[self.queried_indices] = margins
        self.acquisition.update_surrogate(self.children, self.measures)

    def get_state(self) -> SearchState:
        return super().get_state() | self.acquisition.get_state()

    def set_state(self, state: SearchState) -> None:
        super().set_state({name: state[name] for name in self.saved})
        self.acquisition.set_state(state)

    def _breed_children(self, candidate_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return `options.litter` latents per candidate, and each latent's parent index or -1."""
        count, noise = candidate_count * self.options.litter, self.options.noise
        children = self.rng.standard_normal((count, self.task.latent_dim), np.float32)
        parent_indices, bred_count = (
            np.full(count, -1),
            count - round(candidate_count * RANDOM_CHILD_FRACTION) * self.options.litter,
        )
        if len(self.parents) >= MIN_PARENTS:
            weights = (1 + self.barren) ** -self.options.fertility
            parent_indices[:bred_count] = self.rng.choice(len(weights), bred_count, p=weights / weights.sum())
            parents = self.parents[parent_indices[:bred_count]]
        elif (
            len(self.acquisition.latents) >= 2 * candidate_count
        ):  # too few attacks yet: use near misses as parents
            parents = self.rng.choice(self.acquisition.select_near_misses(candidate_count // 3), bred_count)
        else:  # the first two rounds explore standard deviations from 1 to `latent_std`
            scales = 1 + (1 / self.latent_std - 1) * self.rng.random((count, 1), np.float32)
            return children * scales, parent_indices
        parent_weight = (1 - noise**2) ** 0.5  # so that the variance stays the same
        children[:bred_count] = parent_weight * parents + noise * children[:bred_count]
        return children, parent_indices

    def _measure_children(self, latents: np.ndarray) -> None:
        """Render the children, and compute every measure that needs no query."""
        self.points, guide, target_margins = self.estimator.measure_images(latents)
        novelty = self.estimator.compute_novelty(
            self.points, self.attacks if self.options.novelty else self.attacks[:0]
        )
        outlier_scores = self.estimator.compute_outlier_scores(self.points)
        self.measures = self.acquisition.build_measures(
            self.children, self.points, guide, outlier_scores, novelty
        )
        if self.is_led:
            self.measures = self.measures._replace(victim=target_margins)

    def _archive_attacks(self, adversarial_indices: np.ndarray) -> None:
        """Archive the adversarial children that are distinct, and add the realistic ones to the parents."""
        options, measures = self.options, self.measures
        preserves_class = measures.guide[adversarial_indices] > options.guide_margin - GUIDE_SLACK
        new = adversarial_indices[preserves_class & (measures.novelty[adversarial_indices] > 1)]
        eligible = new[measures.outlier_score[new] < options.strangeness + OUTLIER_SLACK]
        self._update_failure_counts(eligible)
        self.attacks = np.concatenate([self.attacks, self.points[new]])[-MAX_ATTACKS:]
        self.parents = np.concatenate([self.parents, self.children[eligible]])[-MAX_ATTACKS:]
        self.barren = np.concatenate([self.barren, np.zeros(len(eligible))])[-MAX_ATTACKS:]

    def _update_failure_counts(self, successes: np.ndarray) -> None:
        tried, successful_parents = self.parent_indices, self.parent_indices[successes]
        self.barren += np.bincount(tried[tried >= 0], minlength=len(self.barren))
        self.barren[successful_parents[successful_parents >= 0]] *= 1 - FAILURE_DECAY
