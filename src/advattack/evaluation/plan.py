"""An evaluation's groups and conditions, resolved against the model's view of the images."""

from collections.abc import Sequence

import numpy as np

from advattack.errors import AdvattackError
from advattack.evaluation.config import EvaluationConfig
from advattack.perturbations.ranges import PerturbationRanges

MAX_CONDITION_STRENGTH = 12  # a rotation of 180 degrees


class EvaluationPlan:
    """Validates the conditions' ranges, some of which depend on the view's size.

    Args:
        config: The evaluation's settings.
        ranges: Every perturbation of the evaluation that applies to the images.
        shape: (channels, height, width) of the model's view.

    Attributes:
        groups: The perturbations of each group. Grey images have no group that is all `colour`.
    """

    def __init__(
        self, config: EvaluationConfig, ranges: PerturbationRanges, shape: tuple[int, int, int]
    ) -> None:
        self.ranges, self.side, self.conditions = ranges, min(shape[1:]), config.conditions
        applicable = {
            name: PerturbationRanges.from_references(references).restrict_to_channels(shape[0])
            for name, references in config.groups.items()
        }
        self.groups = {name: group for name, group in applicable.items() if group.names}
        for name in config.require.keys() & applicable.keys() - self.groups.keys():
            raise AdvattackError(
                f"require names {name}, which needs 3-channel images, got {shape[0]}. Remove it."
            )
        for condition, bounds_by_name in self.conditions.items():
            for reference, bounds in bounds_by_name.items():
                self._check_bounds(condition, str(reference), bounds)

    def sample_condition(self, condition: str, rng: np.random.Generator, sides: Sequence[int]) -> np.ndarray:
        """Return (N, D) signed strengths whose magnitudes are uniform over the ranges of `condition`.

        `sides` has the shorter side of each of the N images' views.
        """
        count = len(sides)
        strengths = np.zeros((count, len(self.ranges.names)))
        for dimension, perturbation in enumerate(self.ranges.perturbations):
            if bounds := self.conditions[condition].get(perturbation.name):
                magnitudes = map(np.asarray, rng.uniform(*bounds, count))
                strengths[:, dimension] = [*map(perturbation.compute_strengths, magnitudes, sides)]
                for position in perturbation.positions:
                    strengths[:, self.ranges.names.index(position.name)] = rng.uniform(-1, 1, count)
        return strengths

    def _check_bounds(self, condition: str, name: str, bounds: tuple[float, float]) -> None:
        if name not in self.ranges.names:
            raise AdvattackError(f"conditions.{condition}.{name} needs 3-channel images, got 1. Remove it.")
        low, high = self.ranges.perturbations[self.ranges.names.index(name)].get_bounds(
            MAX_CONDITION_STRENGTH, self.side
        )
        if not low <= bounds[0] <= bounds[1] <= high:
            raise AdvattackError(
                f"conditions.{condition}.{name} must lie within [{low:.3g},{high:.3g}], got "
                f"[{bounds[0]:g},{bounds[1]:g}]. "
                "Give magnitudes in the perturbation's own unit."
            )
