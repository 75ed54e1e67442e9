"""The interface of a search space: a generator's latents, or the perturbations of real images."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from advattack.settings import settings

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor


@settings
class SpaceOptions:
    kind: ClassVar[str]
    family: ClassVar[str]  # whose experiment runs a search in this space


class Space:
    """Maps vectors to images of a *case*: a class to generate, or an image to perturb.

    The prior of a vector is N(0,1), and every finite vector is valid, so a search is independent of its space.
    """

    dimensions: int  # of a vector
    labels: np.ndarray  # (cases,): the true class of each case

    def render(self, vectors: np.ndarray, cases: np.ndarray | int) -> Tensor:
        """Return (N, C, H, W) float images in [0, 1], quantized to 8 bits, for (N, dimensions) `vectors`.

        `cases` is one case for all vectors, or an (N,) array. Thread-safe; each image depends on its own row only.
        """
        raise NotImplementedError
