"""The loss of Deng et al., "Generative Modeling via Drifting", in a frozen classifier's features."""

import torch
import torch.nn.functional as F
from torch import Tensor

TEMPERATURES = (0.02, 0.05, 0.2)


def extract_feature_sets(images: Tensor, stages: list[Tensor]) -> list[Tensor]:
    """Return features at several scales, each (N, locations, features). Each location has its own drift.

    Args:
        images: (N, channels, height, width).
        stages: The teacher's feature maps for `images`.
    """
    sets = [F.avg_pool2d(images, 2).flatten(1)[:, None]]
    for stage in stages:
        stage = stage.float()
        cell = (stage.shape[2] // 4, stage.shape[3] // 4)
        mean = F.avg_pool2d(stage, cell)
        deviation = ((F.avg_pool2d(stage * stage, cell) - mean * mean).relu() + 1e-4).sqrt()
        local = torch.cat([mean, deviation], 1).flatten(2).mT
        sets += [local, local.mean(1, keepdim=True), mean.flatten(1)[:, None]]
    return sets


def compute_drifting_loss(fake: Tensor, real: Tensor, group_count: int) -> Tensor:
    """Return a scalar loss whose gradient moves each generated sample along the drifting field.

    Args:
        fake: (N, locations, features) of the generated images, with each class's images consecutive.
        real: The same for real images.
        group_count: The number of classes in the batch.
    """
    fake, real = (
        features.float().unflatten(0, (group_count, -1)).transpose(1, 2) for features in (fake, real)
    )
    with torch.no_grad():
        center = real.mean(2, keepdim=True)
        queries, references = fake - center, torch.cat([real, fake], 2) - center
        squares = queries.square().sum(-1, keepdim=True) + references.square().sum(-1)[:, :, None]
        distances = (squares - 2 * queries @ references.mT).relu().sqrt()
        scale = distances.mean() + 1e-8
        real_count, fake_count = real.shape[2], fake.shape[2]
        self_mask = F.pad(torch.eye(fake_count, device=fake.device), (real_count, 0))
        distances = distances / scale + 100 * self_mask
        field = torch.zeros_like(queries)
        for temperature in TEMPERATURES:
            logits = -distances / temperature
            affinity = (logits.softmax(-1) * logits.softmax(-2)).sqrt()
            attraction, repulsion = affinity.split([real_count, fake_count], -1)
            weights = torch.cat(
                [attraction * repulsion.sum(-1, keepdim=True), -repulsion * attraction.sum(-1, keepdim=True)],
                -1,
            )
            drift = weights @ references
            field += drift / (drift.square().sum(-1).mean().sqrt() + 1e-12)
    return -(fake / scale * field).sum(-1).mean()
