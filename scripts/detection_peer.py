"""The script that a competent user would write to make a detector lose objects: worst of k, with torchvision.

It has advattack's ranges and its rule that 90% of an object stays in view. Each query scores every object of its
image, and an image stops once all of them are lost.
"""

import math
from pathlib import Path

import numpy as np
import torch
import torchvision.transforms.v2.functional as TF
import transformers
from PIL import Image
from torch import Tensor
from torchvision.ops import box_area, box_iou, clip_boxes_to_image

from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.render_parameters import RenderParameters

RANGES, BATCH_SIZE, PADDING = PerturbationRanges(), 4, 160
THRESHOLD, MIN_IOU, MIN_VISIBILITY = 0.5, 0.5, 0.9


def render_perturbed(image: Tensor, boxes: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return a float (3, height, width) `image` under a uniform draw, and the boxes around the moved (K, 4) `boxes`."""
    _, height, width = image.shape
    magnitudes = RANGES.compute_magnitudes(RANGES.sample_uniform(rng, 1), min(height, width))
    values = {name: float(magnitude[0]) for name, magnitude in magnitudes.items()}
    warp = RenderParameters.from_arrays(magnitudes, height, width, 3).warp[0]

    def translate_warp(padding: int) -> np.ndarray:
        from_center = np.array([[1, 0, width / 2 + padding], [0, 1, height / 2 + padding], [0, 0, 1]])
        translated = from_center @ warp @ np.linalg.inv(from_center)
        return translated / translated[2, 2]

    padded = TF.pad(image, [PADDING], padding_mode="symmetric")
    warped = TF.perspective(padded, None, None, coefficients=translate_warp(PADDING).ravel()[:8].tolist())
    pixels = TF.center_crop(warped, [height, width])
    if values["blur"]:
        pixels = TF.gaussian_blur(pixels, [2 * math.ceil(3 * values["blur"]) + 1] * 2, [values["blur"]] * 2)
    pixels = TF.adjust_saturation(TF.adjust_contrast(pixels, values["contrast"]), values["saturation"])
    pixels = TF.adjust_hue(pixels, values["hue"] / 360)
    x, y = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)[:, None]
    light = (1 + values["shade_x"] * x) * (1 + values["shade_y"] * y)
    light = light * (1 - values["vignette"] * (1 - (1 - x**2) * (1 - y**2)))
    balance = torch.tensor([values["warmth"] ** 0.5, values["tint"], values["warmth"] ** -0.5]).view(3, 1, 1)
    pixels = TF.adjust_gamma((pixels * light * balance * values["exposure"]).clamp_(0, 1), values["gamma"])
    pixels = pixels * (1 - values["haze"]) + 0.8 * values["haze"] + values["noise"] * torch.randn_like(pixels)

    corners = torch.cat([boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]], torch.ones(len(boxes), 4, 1)], 2)
    projected = corners @ torch.tensor(np.linalg.inv(translate_warp(0)), dtype=torch.float32).T
    points = projected[..., :2] / projected[..., 2:]
    return pixels.clamp_(0, 1), torch.cat([points.amin(1), points.amax(1)], 1)


class DetectionPeer:
    def __init__(self, name: str, size: dict[str, int]) -> None:
        self.processor = transformers.AutoImageProcessor.from_pretrained(name, size=size)
        self.model = transformers.AutoModelForObjectDetection.from_pretrained(name).eval()
        self.query_count = 0

    @torch.inference_mode()
    def find_objects(self, images: list[Tensor], boxes: list[Tensor], labels: Tensor) -> Tensor:
        """Return (N, K): whether each object is found in each of N images of one size."""
        self.query_count += len(images)
        outputs = self.model(**self.processor(images, do_rescale=False, return_tensors="pt"))
        results = self.processor.post_process_object_detection(
            outputs, THRESHOLD, [images[0].shape[1:]] * len(images)
        )
        return torch.stack(
            [
                ((box_iou(expected, result["boxes"]) >= MIN_IOU) & (labels[:, None] == result["labels"])).any(
                    1
                )
                for expected, result in zip(boxes, results, strict=True)
            ]
        )

    def search_image(
        self, path: Path, boxes: Tensor, labels: Tensor, budget: int, rng: np.random.Generator
    ) -> Tensor:
        """Return the (K,) mask of the objects that are found when clean, and lost in one of `budget` draws."""
        image = TF.to_dtype(TF.to_image(Image.open(path).convert("RGB")), scale=True)
        is_found = self.find_objects([image], [boxes], labels)[0]
        is_lost = torch.zeros_like(is_found)
        for _ in range(budget // BATCH_SIZE):
            if torch.equal(is_lost, is_found):
                break
            images, moved = zip(
                *(render_perturbed(image, boxes, rng) for _ in range(BATCH_SIZE)), strict=True
            )
            clipped = [clip_boxes_to_image(each, image.shape[1:]) for each in moved]
            visibility = torch.stack(
                [box_area(part) / box_area(whole) for part, whole in zip(clipped, moved, strict=True)]
            )
            is_lost |= is_found & (
                ~self.find_objects(list(images), clipped, labels) & (visibility >= MIN_VISIBILITY)
            ).any(0)
        return is_lost
