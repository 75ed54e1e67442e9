"""Small, varied CNNs for two datasets that hold a real distribution shift, with their data splits."""

import itertools
import math
import re
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from advattack.data.image_collection import to_array

STEP_COUNT, BATCH_SIZE, LEARNING_RATE = 400, 32, 4e-3


@dataclass(frozen=True)
class ModelSpec:
    width: int
    normalization: str
    augmentation: str
    label_smoothing: float

    @property
    def name(self):
        return f"{self.width}-{self.normalization}-{self.augmentation}-{self.label_smoothing}"


MODEL_SPECS = [
    ModelSpec(width, normalization, augmentation, 0.1 * (index % 3 == 0))
    for index, (width, normalization, augmentation) in enumerate(
        itertools.product((8, 16), ("none", "batch", "instance"), ("none", "pose", "light", "both"))
    )
]


def assign_face_split(path, index):
    """Lights within 25 degrees of frontal are unshifted, and those from 35 to 77 degrees are shifted."""
    azimuth, elevation = map(math.radians, map(int, re.search(r"A([+-]\d+)E([+-]\d+)", path.name).groups()))
    angle = round(math.degrees(math.acos(math.cos(azimuth) * math.cos(elevation))))
    if angle <= 25:
        return "held_out" if index % 3 == 0 else "train"
    return "shifted" if 35 <= angle <= 77 else None


def assign_object_split(path, index):
    """Views from the side are unshifted, and those from 24 degrees above are shifted."""
    if path.stem.split("-")[1] != "090":
        return "shifted"
    return "held_out" if index % 9 == 0 else "train"


SPLITTERS = {"yale_b": assign_face_split, "eth80": assign_object_split}


def load_splits(root):
    """Return {split: (images in 0..1, labels)} for `train`, `held_out` and `shifted`."""
    splits = {"train": [], "held_out": [], "shifted": []}
    for label, directory in enumerate(sorted(path for path in root.iterdir() if path.is_dir())):
        for index, path in enumerate(sorted(directory.glob("*.jpg"))):
            if split := SPLITTERS[root.name](path, index):
                splits[split].append((to_array(Image.open(path)), label))
    return {
        split: (
            torch.from_numpy(np.stack([image for image, _ in pairs])) / 255,
            torch.tensor([label for _, label in pairs]),
        )
        for split, pairs in splits.items()
    }


def build_model(spec, channel_count, class_count):
    widths = [channel_count, spec.width, 2 * spec.width, 4 * spec.width]
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        normalizations = {
            "none": nn.Identity(),
            "batch": nn.BatchNorm2d(outputs),
            "instance": nn.GroupNorm(outputs, outputs),
        }
        layers += [nn.Conv2d(inputs, outputs, 3, 2, 1), normalizations[spec.normalization], nn.ReLU()]
    head = nn.AvgPool2d(2, ceil_mode=True), nn.Flatten(), nn.Linear(16 * widths[-1], class_count)
    return nn.Sequential(*layers, *head)


def augment_batch(images, augmentation):
    def draw_uniform(limit, *shape):
        return limit * (2 * torch.rand(len(images), *shape) - 1)

    if augmentation in ("pose", "both"):
        grid = F.affine_grid(torch.eye(2, 3) + draw_uniform(0.15, 2, 3), images.shape, align_corners=False)
        images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)
    if augmentation in ("light", "both"):
        gain = F.interpolate(draw_uniform(0.8, 1, 2, 2), images.shape[2:], mode="bilinear").exp()
        images = (images * gain).clamp(0, 1) ** draw_uniform(0.4, 1, 1, 1).exp()
    return images


def load_or_train(spec, images, labels, weights_path, seed=0):
    """Return the model of `spec`, trained on (images, labels) unless `weights_path` has it."""
    torch.manual_seed(MODEL_SPECS.index(spec) + seed * len(MODEL_SPECS))
    model = build_model(spec, images.shape[1], int(labels.max()) + 1)
    if weights_path.exists():
        model.load_state_dict(load_file(weights_path))
        return model.eval()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, total_steps=STEP_COUNT)
    for indices in torch.randint(len(images), (STEP_COUNT, BATCH_SIZE)):
        logits = model(augment_batch(images[indices], spec.augmentation))
        optimizer.zero_grad()
        F.cross_entropy(logits, labels[indices], label_smoothing=spec.label_smoothing).backward()
        optimizer.step()
        schedule.step()
    weights_path.parent.mkdir(parents=True, exist_ok=True)
    save_file(model.state_dict(), weights_path)
    return model.eval()
