"""Samples and renders the perturbations of a training batch: random draws, mixed with a gradient search."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.models.logits import compute_log_odds
from advattack.perturbations.base import Perturbation
from advattack.perturbations.opencv_renderer import SourceImage
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import DEFAULT_NAMES
from advattack.perturbations.render_parameters import Box, RenderParameters
from advattack.perturbations.torch_renderer import render_views

NOISE_FIELD_COUNT = 4  # so that a model cannot memorize one. They exclude field 0, which the runs use
PATCH_GRID_SIDE, PATCH_SHARPNESS = 6, 6

type LogitsFunction = Callable[[Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class TrainingGroup:
    """Perturbations whose ranges are lowered together.

    Attributes:
        name: The group's or the condition's name.
        bounds: The lowest and the highest signed strength of each perturbation, by name.
        strength: The requested strength, or None for a condition.
        scale: The factor on `bounds` that is in use, from 0 to 1.
    """

    name: str
    bounds: Mapping[str, tuple[float, float]]
    strength: float | None
    scale: float = 1.0

    @classmethod
    def from_ranges(cls, name: str, ranges: PerturbationRanges, strength: float) -> Self:
        bounds = {
            entry.name: (0 if entry.form == "one-sided" else -strength, strength)
            for entry in ranges.perturbations
            if entry.form != "position"
        }
        return cls(name, bounds, strength)

    def format_strength(self) -> str:
        """Return text such as "strength 1, lowered from 4"."""
        if self.strength is None:
            return "its ranges" if self.scale == 1 else f"its ranges, lowered to {self.scale:.0%}"
        lowered = "" if self.scale == 1 else f", lowered from {self.strength:g}"
        return f"strength {self.scale * self.strength:.2g}{lowered}"


@dataclasses.dataclass(frozen=True)
class PerturbationMix:
    """A distribution over perturbed images. Its random numbers come from torch's default CPU generator.

    Attributes:
        ranges: Every perturbation of `groups`, at strength 1.
        groups: What to train on.
        is_joint: Whether each image gets all the groups, which must then be disjoint, or a random one.
    """

    ranges: PerturbationRanges
    groups: Sequence[TrainingGroup]
    is_joint: bool

    @classmethod
    def from_space(cls, ranges: PerturbationRanges) -> Self:
        """Return the mix of a natural run's space. A custom perturbation is a group of its own."""
        members: dict[str, list[Perturbation]] = {}
        for entry in ranges.perturbations:
            members.setdefault(entry.name if entry.group == "custom" else entry.group, []).append(entry)
        groups = [
            TrainingGroup.from_ranges(name, PerturbationRanges(tuple(entries)), ranges.strength)
            for name, entries in members.items()
        ]
        if not groups:
            raise AdvattackError(
                "The changes need 3-channel images, got 1. Add a perturbation such as 'blur'."
            )
        return cls(PerturbationRanges(ranges.perturbations), groups, is_joint=True)

    def replace_groups(self, groups: Sequence[TrainingGroup]) -> Self:
        return dataclasses.replace(self, groups=groups)

    def sample_bounds(self, count: int) -> tuple[Tensor, Tensor]:
        """Return the (count, D) lowest and highest signed strengths of the groups that each image gets."""
        boxes = torch.tensor(
            [
                [[group.scale * end for end in group.bounds.get(name, (0, 0))] for name in self.ranges.names]
                for group in self.groups
            ],
            dtype=torch.float32,
        )
        chosen = (
            boxes.sum(0).repeat(count, 1, 1) if self.is_joint else boxes[torch.randint(len(boxes), (count,))]
        )
        chosen[:, torch.from_numpy(self.ranges.is_position)] = torch.tensor([-1.0, 1.0])
        return chosen[..., 0], chosen[..., 1]

    def sample_strengths(self, lower: Tensor, upper: Tensor, corner_fraction: float) -> Tensor:
        """Return (N, D) signed strengths: random corners for `corner_fraction` of the rows, else uniform draws."""
        weights = torch.rand(lower.shape)
        is_corner = (torch.rand(len(lower), 1) < corner_fraction) & torch.from_numpy(~self.ranges.is_position)
        return lower.lerp(upper, torch.where(is_corner, weights.round(), weights))

    def perturb_batch(
        self,
        model: LogitsFunction,
        images: Tensor,
        labels: Tensor,
        view: Box | None = None,
        *,
        search_fraction: float,
        corner_fraction: float = 0,
        has_uneven_light: bool = False,
    ) -> Tensor:
        """Return the `view` of each of the (N, C, H, W) `images` in 0..1, perturbed.

        The first `search_fraction` of them follow the margin's gradient from their random draw to a corner.
        Perturbations without gradients keep their draw. With `has_uneven_light`, each of the other images has a
        second draw of the `light` group in random patches, because real light leaves shadows and highlights.
        """
        lower, upper = self.sample_bounds(len(images))
        strengths = self.sample_strengths(lower, upper, corner_fraction)
        has_gradient = torch.tensor([name in DEFAULT_NAMES for name in self.ranges.names])
        is_searchable = ((upper > lower) & has_gradient).any(1)
        search_count = round(search_fraction * len(images))
        indices = is_searchable[:search_count].nonzero()[:, 0]
        if len(indices):
            gradient = self._compute_gradient(
                model, images[indices], labels[indices], strengths[indices], view
            )
            corners = torch.where(gradient < 0, upper[indices], lower[indices])
            strengths[indices] = torch.where(has_gradient, corners, strengths[indices])
        if not has_uneven_light:
            return self.render(images, strengths, view)
        is_light = torch.tensor([entry.group == "light" for entry in self.ranges.perturbations])
        is_redrawn = is_light & (torch.arange(len(images)) >= search_count)[:, None]
        patch_strengths = torch.where(
            is_redrawn, self.sample_strengths(lower, upper, corner_fraction), strengths
        )
        return self.render(images, strengths, view, patch_strengths=patch_strengths)

    def render(
        self,
        images: Tensor,
        strengths: Tensor,
        view: Box | None = None,
        *,
        side: int = 0,
        patch_strengths: Tensor | None = None,
    ) -> Tensor:
        """Return the `view` of each of the (N, C, H, W) `images`, perturbed.

        Args:
            images: In 0..1.
            strengths: (N, D) signed strengths, on the CPU.
            view: By default the whole image.
            side: The shorter side of the model's view, if `images` are smaller crops of it.
            patch_strengths: Replace `strengths` in random patches, which cover half of an image on average.
        """
        side = side or min(images.shape[2:] if view is None else view[2:])
        views = self._render_fused(images, strengths, view, side)
        if patch_strengths is not None and len(
            indices := (patch_strengths != strengths).any(1).nonzero()[:, 0]
        ):
            patches = self._render_fused(images[indices], patch_strengths[indices], view, side)
            lattice = torch.randn(len(indices), 1, PATCH_GRID_SIDE, PATCH_GRID_SIDE).to(views.device)
            field = F.interpolate(lattice, views.shape[2:], mode="bicubic", align_corners=True)
            views[indices] = views[indices].lerp(patches, (PATCH_SHARPNESS * field).sigmoid())
        return self._apply_functions(views, strengths, side) if self.ranges.functions else views

    def _compute_gradient(
        self, model: LogitsFunction, images: Tensor, labels: Tensor, strengths: Tensor, view: Box | None
    ) -> Tensor:
        side = min(images.shape[2:] if view is None else view[2:])
        with torch.enable_grad():
            logits = model(self._render_fused(images, strengths.requires_grad_(), view, side))
            if not logits.requires_grad:
                raise AdvattackError(
                    "The model's outputs have no gradient. Call it without no_grad or detach."
                )
            return torch.autograd.grad(compute_log_odds(logits.float(), labels.long()).sum(), strengths)[0]

    def _render_fused(self, images: Tensor, strengths: Tensor, view: Box | None, side: int) -> Tensor:
        magnitudes = self.ranges.compute_exact_magnitudes(strengths, side)
        seed = 1 + int(torch.randint(NOISE_FIELD_COUNT, ()))
        return render_views(images, magnitudes, view, noise_seed=seed)

    def _apply_functions(self, views: Tensor, strengths: Tensor, side: int) -> Tensor:
        """Apply the perturbations that have no gradients, on the CPU, to the views that have any."""
        function_names = {entry.name for entry in self.ranges.functions}
        is_function = np.array([name in function_names for name in self.ranges.names])
        remaining = strengths.numpy() * (is_function | self.ranges.is_position)
        indices = np.flatnonzero(remaining[:, is_function].any(1)).tolist()
        if not indices:
            return views
        channels, height, width = views.shape[1:]
        magnitudes = self.ranges.compute_magnitudes(remaining[indices], side)
        parameters = RenderParameters.from_arrays(magnitudes, height, width, channels, self.ranges.functions)
        sources = (views[indices] * 255).round().byte().cpu().numpy()
        rendered = [
            SourceImage(pixels, Box(0, 0, height, width)).render_full(parameters, index)
            for index, pixels in enumerate(sources)
        ]
        views[indices] = torch.from_numpy(np.stack(rendered)).to(views.device) / 255
        return views
