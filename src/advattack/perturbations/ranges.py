"""The box of magnitudes that a search may choose from."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from advattack.perturbations.base import Perturbation
from advattack.perturbations.builtin import FUSED_PERTURBATIONS
from advattack.perturbations.registry import PerturbationReference, resolve_reference

if TYPE_CHECKING:
    from torch import Tensor

type Magnitudes = Mapping[str, np.ndarray]  # a perturbation's name, to its (N,) magnitudes


@dataclass(frozen=True)
class PerturbationRanges:
    """`perturbations` has an entry for each dimension of a search's vectors, and `strength` scales their ranges."""

    perturbations: tuple[Perturbation, ...] = FUSED_PERTURBATIONS
    strength: float = 1.0

    @classmethod
    def from_references(cls, references: Iterable[PerturbationReference], strength: float = 1.0) -> Self:
        """Build the ranges of normalized references. A perturbation's positions follow it as dimensions."""
        perturbations = map(resolve_reference, references)
        return cls(
            tuple(entry for parent in perturbations for entry in (parent, *parent.positions)), strength
        )

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(perturbation.name for perturbation in self.perturbations)

    @cached_property
    def one_sided(self) -> np.ndarray:
        """A boolean (D,) mask of the dimensions that have no negative side."""
        return np.array([perturbation.form == "one-sided" for perturbation in self.perturbations], bool)

    @cached_property
    def is_position(self) -> np.ndarray:
        """A boolean (D,) mask of the dimensions that the strength does not scale."""
        return np.array([perturbation.form == "position" for perturbation in self.perturbations], bool)

    @cached_property
    def functions(self) -> tuple[Perturbation, ...]:
        """The perturbations that run after the fused pass. They have no gradients, and run on the CPU."""
        return tuple(perturbation for perturbation in self.perturbations if perturbation.function)

    def restrict_to_channels(self, channel_count: int) -> PerturbationRanges:
        """Return these ranges without the `colour` group if the images are grey."""
        applicable = (entry for entry in self.perturbations if channel_count == 3 or entry.group != "colour")
        return PerturbationRanges(tuple(applicable), self.strength)

    def embed(self, subset: PerturbationRanges, normalized_magnitudes: np.ndarray) -> np.ndarray:
        """Return (N, D) vectors that hold the (N, len(subset.names)) `normalized_magnitudes`, and zeros elsewhere."""
        embedded = np.zeros((len(normalized_magnitudes), len(self.names)))
        embedded[:, self.find_dimensions(subset)] = normalized_magnitudes
        return embedded

    def find_dimensions(self, subset: PerturbationRanges) -> list[int]:
        """Return the index among these ranges of each perturbation of `subset`."""
        return [self.names.index(name) for name in subset.names]

    def sample_uniform(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return (count, D) normalized magnitudes that are uniform over the ranges."""
        return self.fold_one_sided(rng.uniform(-1, 1, (count, len(self.names))))

    def fold_one_sided(self, normalized_magnitudes: np.ndarray) -> np.ndarray:
        """Return (N, D) normalized magnitudes with the one-sided dimensions made non-negative."""
        return np.where(self.one_sided, np.abs(normalized_magnitudes), normalized_magnitudes)

    def compute_exact_magnitudes[T: (np.ndarray, Tensor)](
        self, normalized_magnitudes: T, side: int
    ) -> dict[str, T]:
        """Convert to each perturbation's own unit. Gradients flow back to a tensor.

        Args:
            normalized_magnitudes: (N, D).
            side: The shorter side of the model's view, in pixels.

        Returns:
            (N,) magnitudes by name. The fused perturbations that are not in these ranges are neutral.
        """
        zeros = 0 * normalized_magnitudes[:, 0]
        magnitudes = {entry.name: zeros + entry.neutral for entry in FUSED_PERTURBATIONS}
        for index, entry in enumerate(self.perturbations):
            strength = 1 if entry.form == "position" else self.strength
            magnitudes[entry.name] = entry.scale_magnitudes(strength * normalized_magnitudes[:, index], side)
        return magnitudes

    def compute_magnitudes(self, normalized_magnitudes: np.ndarray, side: int) -> Magnitudes:
        """As `compute_exact_magnitudes`, quantized to the values that are printed and stored."""
        exact = self.compute_exact_magnitudes(np.asarray(normalized_magnitudes, np.float64), side)
        return exact | {
            entry.name: entry.quantize_magnitudes(exact[entry.name]) for entry in self.perturbations
        }

    def get_active_perturbations(self, magnitudes: Magnitudes, image_index: int) -> dict[str, float]:
        """Return {name: magnitude} at `image_index`, omitting neutral magnitudes and their positions."""
        active: dict[str, float] = {}
        for entry in self.perturbations:
            if entry.form != "position" and magnitudes[entry.name][image_index] != entry.neutral:
                names = [entry.name, *(position.name for position in entry.positions)]
                active |= {name: float(magnitudes[name][image_index]) for name in names}
        return active

    def expand_magnitudes(self, active: Mapping[str, float]) -> Magnitudes:
        """Invert `get_active_perturbations` for a single image."""
        entries = (*FUSED_PERTURBATIONS, *self.perturbations)
        return {
            entry.name: np.array([active.get(entry.name, entry.neutral)], np.float64) for entry in entries
        }
