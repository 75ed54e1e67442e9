"""The natural search as a batch transform, for your own training loop."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from advattack.errors import AdvattackError
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import DEFAULT_NAMES, PerturbationReference, normalize_references
from advattack.repair.mix import PerturbationMix

RANGE_TOLERANCE = 0.02  # resizing may overshoot 0..1 a little


class NaturalSearch:
    """Applies adversarial natural perturbations to part of a batch: `images = search(images, labels)`.

    From a random point of the ranges, it follows the gradient of each image's margin to a corner. That costs
    one forward and one backward pass. The model's mode, statistics and gradients stay as they were.

    Args:
        model: Maps a batch to logits.
        strength: Scales the ranges, as `space.strength` does.
        changes: Perturbations or groups, as in `space.changes`. Those without gradients get a random magnitude.
        share: The fraction of each batch to perturb.
        mean: The mean that the batch was normalized with, if it was.
        std: The standard deviation that it was normalized with.
    """

    def __init__(
        self,
        model: Callable[[Tensor], Tensor],
        *,
        strength: float = 1.0,
        changes: Sequence[PerturbationReference] | None = None,
        share: float = 0.5,
        mean: Sequence[float] | float = 0.0,
        std: Sequence[float] | float = 1.0,
    ) -> None:
        if not (strength > 0 and 0 < share <= 1):
            raise AdvattackError(
                f"NaturalSearch requires strength > 0 and 0 < share <= 1, got {strength=} and {share=}."
            )
        self.model, self.fraction = model, share
        try:
            references = normalize_references(changes or DEFAULT_NAMES)
        except ValueError as error:
            raise AdvattackError(f"NaturalSearch got invalid changes: {error}.") from None
        self.ranges = PerturbationRanges.from_references(references, strength)
        self.mean, self.std = (
            torch.tensor(value, dtype=torch.float32).view(-1, 1, 1) for value in (mean, std)
        )
        self._is_validated = False

    def __call__(self, images: Tensor, labels: Tensor) -> Tensor:
        """Return float (N, channels, height, width) `images` with the first `share` of them perturbed."""
        self.mean, self.std = self.mean.to(images.device), self.std.to(images.device)
        if not self._is_validated:  # only once, because it synchronizes with a GPU
            self._validate_batch(images, labels)
        count = max(1, round(self.fraction * len(images)))
        originals = images[:count].detach() * self.std + self.mean
        mix = PerturbationMix.from_space(self.ranges.restrict_to_channels(images.shape[1]))
        with _use_evaluation_mode(self.model):
            perturbed = mix.perturb_batch(
                lambda views: self.model(((views - self.mean) / self.std).to(images.dtype)),
                originals,
                labels[:count],
                search_fraction=1,
            )
        return torch.cat([((perturbed - self.mean) / self.std).to(images.dtype), images[count:]])

    def _validate_batch(self, images: Tensor, labels: Tensor) -> None:
        if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.is_floating_point():
            raise AdvattackError(
                f"NaturalSearch got {images.dtype} of shape {tuple(images.shape)}. "
                "Give it floats, as (batch, 1 or 3 channels, height, width)."
            )
        if labels.shape != images.shape[:1] or labels.is_floating_point():
            raise AdvattackError(
                "NaturalSearch needs a class index for each image. Call it before MixUp or CutMix."
            )
        low, high = torch.aminmax(images * self.std + self.mean)
        if not -RANGE_TOLERANCE <= low <= high <= 1 + RANGE_TOLERANCE:
            raise AdvattackError(
                f"The images run from {low:.3g} to {high:.3g}, not within 0..1. "
                "Give NaturalSearch the mean and std that they were normalized with."
            )
        self._is_validated = True


@contextmanager
def _use_evaluation_mode(model: object) -> Iterator[None]:
    training_modules = (
        [module for module in model.modules() if module.training] if isinstance(model, nn.Module) else []
    )
    for module in training_modules:
        module.training = False
    try:
        yield
    finally:
        for module in training_modules:
            module.training = True
