"""Attacks one work unit: a batch of images under every mask and epsilon."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.models.classifier import Classifier
from advattack.pixel.attacks.base import AttackBatch, AttackResult, PixelAttack
from advattack.pixel.gradcam import GradCam
from advattack.pixel.grading import Grader
from advattack.pixel.masks import create_masks
from advattack.pixel.optimizers.masking_check import check_survivors
from advattack.pixel.surrogate import Surrogate
from advattack.tasks.criterion import Criterion

# By device type: the maximum rows and pixel values attacked together, and the maximum images in a work unit.
UNIT_LIMITS = {"cpu": (256, 2**21, 32), "cuda": (8192, 2**26, 2048)}
MISCLASSIFICATION = Criterion()


@dataclass(frozen=True)
class WorkUnitResult:
    """`columns` has a row for each (image, mask, epsilon). The other arrays have one for each image."""

    columns: dict[str, np.ndarray]
    labels: np.ndarray
    originals: np.ndarray
    masks: np.ndarray  # the attack's mask, without the controls
    heat_maps: np.ndarray | None


@dataclass(frozen=True)
class AttackRunner:
    """Attacks and grades work units. It is thread-safe."""

    attack: PixelAttack
    model: Surrogate
    grader: Grader
    gradcam: GradCam | None
    shape: tuple[int, ...]
    device: torch.device
    criterion: Criterion
    check_queries: int = 0  # the budget of the check for masked gradients

    @property
    def max_batch_rows(self) -> int:
        max_rows, max_values, _ = UNIT_LIMITS[self.device.type]
        return max(1, min(max_rows, max_values // math.prod(self.shape)))

    @property
    def unit_size(self) -> int:
        """The number of images in a work unit."""
        rows_per_image = len(self.attack.get_masks()) * len(self.attack.get_epsilons())
        max_images = max(
            UNIT_LIMITS[self.device.type][2], self.attack.batches_per_unit * self.model.batch_size
        )
        return max(1, min(max_images, self.max_batch_rows // rows_per_image))

    def __call__(
        self,
        seed: int,
        indices: np.ndarray,
        pixels: np.ndarray,
        labels: np.ndarray,
        alternatives: np.ndarray | None = None,
    ) -> WorkUnitResult:
        """Attack N images.

        Args:
            indices: (N,) indices into the test set. With `seed`, they determine every random draw.
            pixels: uint8 (N, C, H, W).
            labels: (N,).
            alternatives: (N, K) further acceptable labels, padded with -1.
        """
        clean = torch.from_numpy(pixels).to(self.device) / 255
        label = torch.from_numpy(labels).to(self.device)
        probabilities = self.grader.compute_probabilities(clean)
        class_count = probabilities.shape[1]
        target_offset, noise, random_scores = self._draw_random_values(seed, indices, class_count)
        target = (label + target_offset) % class_count
        accepted = label
        if alternatives is not None:
            accepted = torch.column_stack([label, torch.tensor(alternatives, device=self.device)])
            accepted = accepted.where(accepted >= 0, label[:, None])
            target = _skip_accepted_targets(target, accepted, class_count)
        if self.criterion.target is not None:
            target.fill_(self.criterion.target)
        image_indices = torch.arange(len(clean), device=self.device)
        zero_epsilon = torch.zeros_like(clean[:, :1, :1, :1])
        images = AttackBatch(image_indices, clean, clean, clean, noise, zero_epsilon, accepted, target)
        heat_maps = self._compute_heat_maps(clean, label)
        masks = create_masks(self.attack, self.model, images, heat_maps, random_scores)

        scale = 255 if self.attack.get_norm() == "l2" else 1
        epsilons_255 = torch.from_numpy(scale * np.array(self.attack.get_epsilons())).to(self.device)
        grid_shape = (len(clean), masks.shape[1], len(epsilons_255))
        grid = torch.cartesian_prod(*(torch.arange(size, device=self.device) for size in grid_shape))
        graded = [
            self._attack_rows(
                images[image], masks[image, mask], epsilons_255[epsilon].float(), probabilities[image]
            )
            for image, mask, epsilon in (rows.unbind(1) for rows in grid.split(self.max_batch_rows))
        ]
        image, mask, epsilon = grid.unbind(1)
        tensors = {name: torch.cat([batch[name] for batch in graded]) for name in graded[0]} | {
            "image_index": image,
            "mask": mask,
            "epsilon_index": epsilon,
            "epsilon_255": epsilons_255[epsilon],
            "mask_area": (masks.sum((2, 3)).double() / random_scores[0].numel())[image, mask],
            "label": label[image],
            "target": target[image],
            "probabilities_before": probabilities[image],
        }
        columns = {name: tensor.cpu().numpy() for name, tensor in tensors.items()}
        heat_arrays = None if heat_maps is None else heat_maps.cpu().numpy()
        return WorkUnitResult(columns, labels, pixels, masks[:, 0].cpu().numpy(), heat_arrays)

    def _attack_rows(
        self, rows: AttackBatch, mask: Tensor, epsilon: Tensor, probabilities: Tensor
    ) -> dict[str, Tensor]:
        # A misclassified image is not perturbed: its error would not be the attack's success.
        is_correct = (probabilities.argmax(1, keepdim=True) == rows.label.view(len(rows), -1)).any(1)
        epsilon = epsilon * is_correct
        batch = AttackBatch.from_clean_images(
            rows.image, rows.clean, mask, epsilon, rows.noise, rows.label, rows.target
        )
        result = AttackResult.from_gradient_steps(batch.clean, batch.clean, torch.zeros_like(batch.target))
        indices = ((epsilon > 0) & mask.flatten(1).any(1)).nonzero()[:, 0]
        if len(indices):
            selected = batch[indices]
            attacked = self.attack.perturb(self.model, selected)
            if self.check_queries:
                attacked = check_survivors(self.attack, self.model, selected, attacked, self.check_queries)
            result = result.replace_rows(indices, attacked)
        return self.grader.grade(batch, result, probabilities)

    def _compute_heat_maps(self, clean: Tensor, label: Tensor) -> Tensor | None:
        if self.gradcam is None:
            return None
        batch_size = self.model.batch_size
        return torch.cat(list(map(self.gradcam, clean.split(batch_size), label.split(batch_size))))

    def _draw_random_values(self, seed: int, indices: np.ndarray, class_count: int) -> list[Tensor]:
        """Return the (N,) offsets from label to target, (N, C, H, W) noise in [-1, 1] and (N, H, W) scores."""
        draws = [
            (
                rng.integers(1, class_count),
                rng.random(self.shape, np.float32) * 2 - 1,
                rng.random(self.shape[1:], np.float32),
            )
            for rng in (np.random.default_rng([seed, index]) for index in indices)
        ]
        return [torch.from_numpy(np.stack(column)).to(self.device) for column in zip(*draws, strict=True)]


def build_attack_runner(
    attack: PixelAttack, victim: Classifier, example: Tensor, criterion: Criterion = MISCLASSIFICATION
) -> AttackRunner:
    """Prepare `victim` for `attack`. `example` is a few real (N, C, H, W) images in [0, 1], on its device.

    Raises:
        AdvattackError: `attack` or its mask needs gradients or scores that `victim` does not give.
    """
    if victim.labels_only:
        raise AdvattackError(
            "Pixel attacks need gradients or scores, which classifier.outputs=labels hides. Remove that setting, "
            "or use space=natural, which needs neither."
        )
    try:
        model = Surrogate(victim, example)
    except AdvattackError:
        if attack.needs_gradients:
            raise
        attack, model = attack.to_gradient_free(), Surrogate(victim, example, use_gradients=False)
        if attack.needs_gradcam() or "gradient" in attack.get_masks():
            raise AdvattackError(
                f"search.mask={attack.mask} needs gradients, and the classifier gives none. "
                "Use search.mask=none, or search.mask=random with search.area."
            ) from None
    gradcam = GradCam(victim, attack.layer, example) if attack.needs_gradcam() else None
    grader = Grader(victim, model.batch_size, attack.get_norm())
    return AttackRunner(attack, model, grader, gradcam, example.shape[1:], example.device, criterion)


def _skip_accepted_targets(target: Tensor, accepted: Tensor, class_count: int) -> Tensor:
    """Advance each of the (N,) targets to the next class that is not among its (N, K) `accepted` labels."""
    for _ in range(accepted.shape[1]):
        target = (target + (target[:, None] == accepted).any(1)) % class_count
    return target
