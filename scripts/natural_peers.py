"""The two scripts that a competent user would write for natural failures, on advattack's ranges.

Both stop at a photo's first failure, and render only what the crop needs.
"""

import math
from pathlib import Path

import numpy as np
import timm
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image
from torch import Tensor

from advattack.perturbations.ranges import PerturbationRanges

RANGES, SIDE, BATCH = PerturbationRanges(), 224, 32
POSITIONS = torch.linspace(-1, 1, SIDE)
NOISE = torch.randn(3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))


def render_perturbed(image: Tensor, normalized_magnitudes: np.ndarray) -> Tensor:
    """`image` is square, with a reflected border for the warp to draw on."""
    a = {
        name: float(values[0])
        for name, values in RANGES.compute_magnitudes(normalized_magnitudes[None], SIDE).items()
    }
    cos, sin = np.cos(np.radians(a["rotate"])), np.sin(np.radians(a["rotate"]))
    wide, tall, half, centre = (
        a["zoom"] * a["stretch"],
        a["zoom"] / a["stretch"],
        SIDE / 2,
        image.shape[-1] / 2,
    )
    warp = (
        np.array([[1 / wide, a["shear"] / wide, centre], [0, 1 / tall, centre], [0, 0, 1]])
        @ np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        @ np.array([[1, 0, -a["shift_x"] * SIDE], [0, 1, -a["shift_y"] * SIDE], [0, 0, 1]])
        @ np.array([[1, 0, 0], [0, 1, 0], [a["tilt_x"] / half, a["tilt_y"] / half, 1]])
        @ np.array([[1, 0, -centre], [0, 1, -centre], [0, 0, 1]])
    )
    x = TF.center_crop(
        TF.perspective(image, None, None, coefficients=(warp / warp[2, 2]).ravel()[:8].tolist()), [SIDE]
    )
    if a["blur"]:
        x = TF.gaussian_blur(x, [2 * math.ceil(3 * a["blur"]) + 1] * 2, [a["blur"]] * 2)
    x = TF.adjust_hue(
        TF.adjust_saturation(TF.adjust_contrast(x, a["contrast"]), a["saturation"]), a["hue"] / 360
    )
    across, down = POSITIONS, POSITIONS[:, None]
    light = (1 + a["shade_x"] * across) * (1 + a["shade_y"] * down)
    light = light * (1 - a["vignette"] * (1 - (1 - across**2) * (1 - down**2)))
    balance = a["exposure"] * torch.tensor([a["warmth"] ** 0.5, a["tint"], a["warmth"] ** -0.5]).view(3, 1, 1)
    x = TF.adjust_gamma((x * light * balance).clamp_(0, 1), a["gamma"])
    return (x * (1 - a["haze"]) + 0.8 * a["haze"] + a["noise"] * NOISE).clamp_(0, 1)


class Peer:
    def __init__(self, name: str, files: list[Path], device: str) -> None:
        self.model = (
            timm.create_model(name, pretrained=True).eval().to(device, memory_format=torch.channels_last)
        )
        self.config, self.device, self.queries = timm.data.resolve_data_config(model=self.model), device, 0
        classes = timm.data.ImageNetInfo().label_names()
        self.labels = torch.tensor([classes.index(file.parent.name) for file in files], device=device)
        self.images = [self._open_image(file) for file in files]
        margins = self.compute_margins(
            [TF.center_crop(image, [SIDE]) for image in self.images], np.arange(len(files))
        )
        self.correct_indices = np.flatnonzero(margins > 0)

    def _open_image(self, file: Path) -> Tensor:
        side = int(SIDE / self.config["crop_pct"])
        image = TF.resize(Image.open(file).convert("RGB"), [side], TF.InterpolationMode.BICUBIC)
        padded = TF.pad(TF.to_dtype(TF.to_image(image), scale=True), [48], padding_mode="symmetric")
        return TF.center_crop(padded, [SIDE + 96]).contiguous()

    @torch.inference_mode()
    def compute_margins(self, images: list[Tensor], indices: np.ndarray) -> np.ndarray:
        self.queries += len(indices)
        batch = TF.normalize(torch.stack(images).to(self.device), self.config["mean"], self.config["std"])
        logits = torch.cat(
            [
                self.model(batch_images)
                for batch_images in batch.to(memory_format=torch.channels_last).split(BATCH)
            ]
        )
        entry = logits.gather(1, labels := self.labels[indices, None])[:, 0]
        return (entry - logits.scatter(1, labels, -torch.inf).amax(1)).cpu().numpy()

    def search_worst_of_k(self, budget: int) -> int:
        rng, remaining = np.random.default_rng(0), self.correct_indices
        for _ in range(budget):
            if len(remaining):
                normalized_magnitudes = RANGES.sample_uniform(rng, len(remaining))
                images = [
                    render_perturbed(self.images[index], entry)
                    for index, entry in zip(remaining, normalized_magnitudes, strict=True)
                ]
                remaining = remaining[self.compute_margins(images, remaining) > 0]
        return len(self.correct_indices) - len(remaining)

    def search_tpe(self, budget: int) -> int:
        """A study for each photo, in lockstep so that the model gets batches."""
        import optuna

        optuna.logging.set_verbosity(optuna.logging.ERROR)
        ranges = {
            name: optuna.distributions.FloatDistribution(0 if one_sided else -1, 1)
            for name, one_sided in zip(RANGES.names, RANGES.one_sided, strict=True)
        }
        samplers = (
            optuna.samplers.TPESampler(n_startup_trials=5, seed=int(index)) for index in self.correct_indices
        )
        studies = {
            index: optuna.create_study(sampler=sampler)
            for index, sampler in zip(self.correct_indices, samplers, strict=True)
        }
        remaining = self.correct_indices
        for _ in range(budget):
            if len(remaining):
                trials = {index: studies[index].ask(ranges) for index in remaining}
                normalized_magnitudes = {
                    index: np.array([trial.params[name] for name in ranges])
                    for index, trial in trials.items()
                }
                margins = self.compute_margins(
                    [
                        render_perturbed(self.images[index], normalized_magnitudes[index])
                        for index in remaining
                    ],
                    remaining,
                )
                for index, margin in zip(remaining, margins, strict=True):
                    studies[index].tell(trials[index], float(margin))
                remaining = remaining[margins > 0]
        return len(self.correct_indices) - len(remaining)
