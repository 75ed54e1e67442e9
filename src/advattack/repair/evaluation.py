"""`repair` for evaluations."""

import dataclasses

import numpy as np

from advattack.evaluation.config import EvaluationConfig
from advattack.repair.mix import PerturbationMix, TrainingGroup
from advattack.repair.natural import PerturbationTrainer
from advattack.repair.targets import build_plan


class EvaluationTrainer(PerturbationTrainer[EvaluationConfig]):
    """Each perturbed image gets one group or condition. The options are a result of `resolve_targets`."""

    # Random draws transfer to real images better than the search, which suits a run's fixed ranges.
    defaults = dataclasses.replace(PerturbationTrainer.defaults, search_fraction=0.25)

    def build_mix(self) -> PerturbationMix:
        plan, strength = build_plan(self.run), self.run.experiment.max_strength
        perturbations = {entry.name: entry for entry in plan.ranges.perturbations}
        groups = [
            TrainingGroup.from_ranges(name, plan.groups[name], strength)
            for name in map(str, self.options.groups or ())
        ]
        for name in self.options.conditions or ():
            bounds = {}
            for key, magnitudes in plan.conditions[name].items():
                low, high = (
                    perturbations[str(key)].compute_strengths(np.array(magnitudes), plan.side).tolist()
                )
                bounds[str(key)] = low, high
            groups.append(TrainingGroup(name, bounds, None))
        return PerturbationMix(plan.ranges, groups, is_joint=False)
