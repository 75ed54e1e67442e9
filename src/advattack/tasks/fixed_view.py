"""The base of the problems whose model is described as a classifier is, with one input shape."""

from __future__ import annotations

from abc import ABC
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from advattack.data.image_collection import ImageCollection
from advattack.errors import AdvattackError, wrap_errors
from advattack.tasks.instances import Problem

if TYPE_CHECKING:
    from torch import Tensor

    from advattack.models.classifier import Classifier

CHECK_BATCH_SIZE = 4
INPUT_FIX = "Check classifier.size, classifier.channels and classifier.layout."


class FixedViewProblem[Output, Target](Problem[Output, Target], ABC):
    """Resizes `images` as `classifier` does, and shows it their crops."""

    def __init__(self, classifier: Classifier, images: ImageCollection) -> None:
        from advattack.models.inputs import resize_for_model

        self.classifier, self.fingerprint = classifier, classifier.fingerprint
        self.images = resize_for_model(images, classifier)

    def get_view(self, height: int, width: int) -> tuple[int, int, int, int]:
        return self.classifier.get_crop_box(height, width)

    def crop_view(self, image: np.ndarray) -> np.ndarray:
        """Return the model's view of a resized (channels, height, width) image."""
        top, left, height, width = self.get_view(*image.shape[1:])
        return image[:, top : top + height, left : left + width]

    def read_views(self, indices: Sequence[int] | np.ndarray) -> list[np.ndarray]:
        """Return the views of the clean images at these dataset indices."""
        return [self.crop_view(self.images.read(int(index))) for index in indices]

    def stack_views(self, views: Sequence[np.ndarray]) -> Tensor:
        """Return uint8 views as a float batch in 0..1, on the model's device."""
        import torch

        return torch.from_numpy(np.stack(views)).to(self.classifier.scale.device) / 255

    def compute_vectors(self, views: Sequence[np.ndarray]) -> np.ndarray:
        """Return the network's finite (N, outputs) values for N views."""
        import torch

        with torch.no_grad(), wrap_errors(f"The classifier failed on {views[0].shape} images", INPUT_FIX):
            outputs = self.classifier.compute_raw_outputs(self.stack_views(views)).cpu().numpy()
        if outputs.ndim != 2 or len(outputs) != len(views):
            raise AdvattackError(
                f"The classifier returned shape {outputs.shape} for {len(views)} images. This task needs a vector "
                "for each image. If the model has several outputs, name one in classifier.output."
            )
        if not np.isfinite(outputs).all():
            raise AdvattackError(
                "The classifier returned NaN or infinity. Check its weights and classifier.std."
            )
        return outputs

    def check_model(self, indices: np.ndarray) -> None:
        from advattack.models.checks import check_repeatable

        check_repeatable(self.classifier, self.stack_views(self.read_views(indices[:CHECK_BATCH_SIZE])))

    def check_separation(
        self, scores: np.ndarray, is_positive: np.ndarray, subject: str, fix: str = ""
    ) -> None:
        """Refuse a model whose (N,) clean `scores` rank the positives barely above the negatives.

        `subject` names both in the message, and `fix` is a further sentence of advice.
        """
        from sklearn.metrics import roc_auc_score

        from advattack.models.checks import describe_mismatch, is_near_chance

        if 0 < is_positive.sum() < len(is_positive) and is_near_chance(
            auc := roc_auc_score(is_positive, scores), 2
        ):
            raise AdvattackError(
                f"The classifier separates {subject} with an AUC of only {auc:.2f}, and chance is 0.5. "
                f"{describe_mismatch(self.classifier)}. {fix}To go on regardless, set check=false."
            )
