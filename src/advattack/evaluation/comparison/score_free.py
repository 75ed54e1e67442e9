"""Classifier sources whose outputs do not depend on how a model scales, rounds or hides its scores."""

from collections.abc import Callable

import torch
from torch import Tensor

from advattack.models.classifier import Classifier
from advattack.models.classifier_sources import ClassifierSource
from advattack.settings import settings

REFERENCE_MARGIN = 5.0  # in logits; typical of a trained classifier on clean images


class _LabelsOnly(Classifier):
    """Takes over a loaded classifier, and behaves as it would under `classifier.outputs=labels`."""

    def __init__(self, classifier: Classifier) -> None:
        vars(self).update(vars(classifier))
        self.labels_only, self.may_hide_gradient = True, False

    def compute_raw_outputs(self, pixels: Tensor) -> Tensor:
        outputs = super().compute_raw_outputs(pixels)
        if outputs.shape[1] > 1:
            return outputs
        # A binary model's single score would be read as a label.
        threshold = 0.5 if self.interface.outputs == "probabilities" else 0.0
        return torch.cat([torch.full_like(outputs, threshold), outputs], 1)


@settings
class PredictionsOnlyClassifier(ClassifierSource):
    """Hides all but the top class of the model that `load_model` returns."""

    kind = "predictions_only"

    load_model: Callable[[], Classifier]

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        classifier = self.load_model()
        return classifier if classifier.labels_only else _LabelsOnly(classifier)


@settings
class RescaledClassifier(ClassifierSource):
    """Multiplies the logits of the model that `load_model` returns by `factor`."""

    kind = "rescaled"

    load_model: Callable[[], Classifier]
    factor: float

    def load(self, dataset: str, device: torch.device, name: str = "classifier") -> Classifier:
        classifier = self.load_model()
        classifier.register_forward_hook(lambda module, inputs, logits: logits * self.factor)
        return classifier


def compute_rescaling_factor(classifier: Classifier, images: Tensor) -> float:
    """Return the factor that brings the median gap between the top two logits to REFERENCE_MARGIN.

    Args:
        classifier: A differentiable model.
        images: (N, C, H, W) clean images in 0..1.
    """
    # With gradients enabled, the classifier returns the logits behind a final softmax.
    with torch.inference_mode(False), torch.enable_grad():
        top_two = classifier(images.clone()).detach().topk(2).values
    median_gap = float((top_two[:, 0] - top_two[:, 1]).median())
    return REFERENCE_MARGIN / median_gap if median_gap > 0 else 1.0
