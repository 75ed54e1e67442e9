"""The natural search space of one work unit's images."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from scipy.special import erf
from torch import Tensor

from advattack.latent.spaces.base import Space
from advattack.perturbations.opencv_renderer import Parameters, SourceImage
from advattack.perturbations.ranges import Magnitudes, PerturbationRanges
from advattack.perturbations.render_parameters import RenderParameters
from advattack.perturbations.torch_renderer import render_views


class PerturbationSpace(Space):
    """The perturbations of N *samples*: the images of a work unit or, for an `InstanceTask`, their instances.

    Args:
        labels: (N,) class indices, -1 until an unlabelled image has its clean prediction.
        ranges: The perturbations that the vectors' dimensions stand for.
        sides: (N,) shorter sides of the samples' views, in pixels.
        alternatives: (N, K) further acceptable labels, padded with -1.
    """

    def __init__(
        self,
        labels: np.ndarray,
        ranges: PerturbationRanges,
        sides: np.ndarray,
        alternatives: np.ndarray | None = None,
    ) -> None:
        self.labels, self.ranges, self.sides, self.dimensions = labels, ranges, sides, len(ranges.names)
        self.alternatives = np.empty((len(labels), 0), int) if alternatives is None else alternatives

    def normalize_vectors(self, vectors: np.ndarray) -> np.ndarray:
        """Return (N, D) normalized magnitudes. A draw from N(0,1) becomes uniform over the ranges."""
        return self.ranges.fold_one_sided(erf(vectors / np.sqrt(2)))


class PerturbedImages(PerturbationSpace):
    """Renders perturbed views of a few images. The images may differ in size, and their views may not.

    Args:
        images: The N clean images.
        device: The model's device. The other arguments are those of `PerturbationSpace`.
    """

    def __init__(
        self,
        images: Sequence[SourceImage],
        labels: np.ndarray,
        ranges: PerturbationRanges,
        device: torch.device,
        alternatives: np.ndarray | None = None,
    ) -> None:
        self.images, self.device = images, device
        self.shape = images[0].view.height, images[0].view.width, images[0].channels
        super().__init__(labels, ranges, np.full(len(images), min(self.shape[:2])), alternatives)

    def compute_magnitudes(self, normalized_magnitudes: np.ndarray) -> Magnitudes:
        return self.ranges.compute_magnitudes(normalized_magnitudes, min(self.shape[:2]))

    def build_parameters(self, normalized_magnitudes: np.ndarray) -> Parameters:
        magnitudes = self.compute_magnitudes(normalized_magnitudes)
        return RenderParameters.from_arrays(magnitudes, *self.shape, self.ranges.functions)

    def render(self, vectors: np.ndarray, cases: np.ndarray | int) -> Tensor:
        parameters = self.build_parameters(self.normalize_vectors(vectors))
        return self.render_exact(parameters, np.broadcast_to(cases, len(vectors)), range(len(vectors))) / 255

    def render_exact(
        self, parameters: Parameters, image_indices: np.ndarray, indices: Sequence[int]
    ) -> Tensor:
        """Return uint8 views on the CPU, exactly as exported, for `indices` into the other two arguments."""
        views = np.empty((len(indices), self.shape[2], *self.shape[:2]), np.uint8)
        for view, index in zip(views, indices, strict=True):
            view[:] = self.images[image_indices[index]].render_view(parameters, index)
        return torch.from_numpy(views)

    def render_on_device(self, normalized_magnitudes: np.ndarray, image_indices: np.ndarray) -> Tensor:
        """Return 8-bit views in 0..1, which may be a few intensity steps from those of `render_exact`."""
        images = [self.images[index] for index in image_indices]
        views = render_views(
            self._padded_images[torch.from_numpy(image_indices)],
            self.compute_magnitudes(normalized_magnitudes),
            [image.view for image in images],
            sizes=np.array([(image.height, image.width) for image in images]),
        )
        return (views * 255).round() / 255

    @cached_property
    def _padded_images(self) -> Tensor:
        """They stay on the device from one query to the next."""
        height, width = np.max([(image.height, image.width) for image in self.images], 0)
        padded = np.zeros((len(self.images), height, width, self.shape[2]), np.uint8)
        for canvas, image in zip(padded, self.images, strict=True):
            canvas[: image.height, : image.width] = image.interleaved
        return torch.from_numpy(padded).to(self.device).permute(0, 3, 1, 2).contiguous()
