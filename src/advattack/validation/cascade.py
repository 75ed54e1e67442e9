"""Applies validators in order of cost, so that an expensive one sees only the images that the others passed."""

import hashlib
import json
import timeit
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.models.backend import AcceleratedModel, accelerate_model, is_traceable
from advattack.models.batching import SMALL_IMAGE
from advattack.models.classifier import Classifier
from advattack.models.identity import compute_provenance, compute_signature

THRESHOLD = 0.9
# Few images of a search's batch are attacks, and batches are padded, so these are the smallest efficient sizes.
LARGE_IMAGE_BATCH, SMALL_IMAGE_TRACED_BATCH, SMALL_IMAGE_BATCH = 2, 4, 16


def compute_digest(*values: object) -> str:
    """Return 16 hex digits that identify the JSON-serializable `values`."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


class ValidatorCascade:
    """Requires every validator to accept an image. Thread-safe after `warm_up`.

    Args:
        validators: Classifiers by name.
        example: A float (N, C, H, W) batch of typical images on the device.
    """

    def __init__(self, validators: Mapping[str, Classifier], example: Tensor) -> None:
        self.validators, self.example = validators, example
        self.identities = compute_provenance(validators, example.shape[1:])["models"]
        self.signatures = sorted(
            compute_signature(validator, example.shape[1:]) for validator in validators.values()
        )
        # Equal for cascades that accept the same images.
        self.key = compute_digest(self.signatures, THRESHOLD)
        self._stages: list[AcceleratedModel] | None = None

    def warm_up(self) -> list[AcceleratedModel]:
        """Return the accelerated validators, fastest first. The order affects no verdict."""
        if self._stages is None:
            stages = [self._accelerate_validator(validator) for validator in self.validators.values()]
            self._stages = sorted(stages, key=self._measure_latency) if len(stages) > 1 else stages
        return self._stages

    def validate_images(self, images: Tensor, labels: np.ndarray | int) -> np.ndarray:
        """Return a boolean (N,) mask: every validator gives the label a probability of THRESHOLD or more.

        Args:
            images: Float (N, C, H, W) in [0, 1].
            labels: The (N,) true classes, or one class for all images.
        """
        labels, remaining = np.broadcast_to(labels, len(images)), np.arange(len(images))
        passed = np.zeros(len(images), bool)
        for validator in self.warm_up():
            if len(remaining):
                batch = images if len(remaining) == len(images) else images[torch.from_numpy(remaining)]
                probabilities = validator(batch).cpu().numpy()
                if not np.isfinite(probabilities).all():
                    raise AdvattackError(f"The {validator.name} returned NaN or infinity. Check its weights.")
                confidence = probabilities[np.arange(len(remaining)), labels[remaining]]
                remaining = remaining[confidence >= THRESHOLD]
        passed[remaining] = True
        return passed

    def _accelerate_validator(self, validator: Classifier) -> AcceleratedModel:
        batch, device = self.example, self.example.device
        if device.type == "cpu":
            small = SMALL_IMAGE_TRACED_BATCH if is_traceable(validator, device) else SMALL_IMAGE_BATCH
            batch = batch[: small if batch[0].numel() <= SMALL_IMAGE else LARGE_IMAGE_BATCH]
        return accelerate_model(validator, (batch,), device, is_validator=True)

    def _measure_latency(self, validator: AcceleratedModel) -> float:
        """Return the inference time per image, in seconds."""
        batch = self.example[: validator.pads_to]
        return min(timeit.repeat(lambda: validator(batch).cpu(), number=1, repeat=3)) / len(batch)
