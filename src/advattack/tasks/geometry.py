"""What a perturbation does to positions in an image. A task moves its annotations with it."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from advattack.perturbations.occlusion import get_occlusion_mask


@dataclass(frozen=True)
class Geometry:
    """The geometry of one perturbed image, which has the size of its clean image.

    A point is (x, y) in pixels from the top left corner, so the first pixel's center is (0.5, 0.5).

    Attributes:
        homography: The (3, 3) map from the clean to the perturbed image.
        size: The image's (height, width).
        view: The (top, left, height, width) of the region that the model sees.
        occlusion: The magnitude, x and y of the perturbation `occlusion`, if it is active.
    """

    homography: np.ndarray
    size: tuple[int, int]
    view: tuple[int, int, int, int]
    occlusion: tuple[float, float, float] | None = None

    def transform_points(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points of the clean image to the perturbed image."""
        projected = points @ self.homography[:, :2].T + self.homography[:, 2]
        return projected[..., :2] / projected[..., 2:]

    def warp_mask(self, mask: np.ndarray, fill: int) -> np.ndarray:
        """Return a (height, width) uint8, uint16 or int32 `mask` of the clean image in the perturbed pose.

        Pixels from beyond the clean image's edge, where the renderer mirrors it, are `fill`.
        """
        to_corner = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # OpenCV's origin is a pixel's center
        homography = np.linalg.inv(to_corner) @ self.homography @ to_corner
        return cv2.warpPerspective(
            mask, homography, self.size[::-1], flags=cv2.INTER_NEAREST, borderValue=(fill,)
        )

    @cached_property
    def is_occluded(self) -> np.ndarray:
        """A boolean (height, width) mask of the pixels that the occlusion covers."""
        if self.occlusion is None:
            return np.zeros(self.size, bool)
        return get_occlusion_mask(*self.size, *self.occlusion)

    @cached_property
    def is_hidden(self) -> np.ndarray:
        """A boolean (height, width) mask of the clean image's pixels that leave the view or are occluded."""
        top, left, height, width = self.view
        is_concealed = np.ones(self.size, np.uint8)
        is_concealed[top : top + height, left : left + width] = 0
        is_concealed |= self.is_occluded
        inverse = Geometry(np.linalg.inv(self.homography), self.size, self.view)
        return inverse.warp_mask(is_concealed, fill=1).astype(bool)

    @cached_property
    def is_synthetic(self) -> np.ndarray:
        """A boolean (height, width) mask of the pixels that are occluded or mirrored."""
        is_mirrored = self.warp_mask(np.zeros(self.size, np.uint8), fill=1).astype(bool)
        return is_mirrored | self.is_occluded
