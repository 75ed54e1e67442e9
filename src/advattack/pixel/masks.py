"""The pixels that an attack may perturb. A mask is boolean (N, H, W) and applies to every channel."""

import torch
from torch import Tensor

from advattack.pixel.attacks.base import AttackBatch, PixelAttack
from advattack.pixel.surrogate import Surrogate


def create_masks(
    attack: PixelAttack, model: Surrogate, batch: AttackBatch, heat_maps: Tensor | None, random_scores: Tensor
) -> Tensor:
    """Return boolean (N, masks, H, W) masks, in the order of `attack.get_masks()`.

    Args:
        batch: One row for each image.
        heat_maps: (N, H, W) Grad-CAM values in [0, 1], or None if the attack needs none.
        random_scores: (N, H, W) uniform values that rank the pixels for the random mask.
    """
    masks = {"none": torch.ones_like(random_scores, dtype=torch.bool)}
    if heat_maps is not None:
        masks["gradcam"] = heat_maps >= attack.threshold
        areas = masks["gradcam"].sum((1, 2))
    else:
        areas = (masks["none"].sum((1, 2)) * (attack.area or 1.0)).round().clamp(min=1)
    if "random" in attack.get_masks():
        masks["random"] = select_top_pixels(random_scores, areas)
    if "gradient" in attack.get_masks():
        _, gradient = model.compute_gradient(batch.clean, attack.compute_loss, batch.label, batch.target)
        masks["gradient"] = select_top_pixels(gradient.abs().sum(1), areas)
    return torch.stack([masks[name] for name in attack.get_masks()], 1)


def select_top_pixels(scores: Tensor, areas: Tensor) -> Tensor:
    """Return a mask of exactly `areas[i]` pixels of image i: those with the highest (N, H, W) `scores`."""
    ranks = scores.flatten(1).argsort(dim=1, descending=True, stable=True).argsort(1)
    return (ranks < areas[:, None]).view_as(scores)
