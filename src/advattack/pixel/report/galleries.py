"""The paper's Figure 2 and Table 6, from the samples that a run stored."""

import math

import matplotlib
import numpy as np

from advattack.pixel.report.run_data import RunData
from advattack.reporting.document import Gallery, GalleryImage
from advattack.reporting.explorer import get_image_credit
from advattack.storage.records import Record

MAX_SAMPLES = 4


class Sample(Record):
    """A row of the samples table. Images are the bytes of uint8 (C, H, W) arrays."""

    image: int
    label: int
    predicted_before: int
    predicted: int
    original: bytes
    pixels: bytes
    heat: bytes | None
    mask_pixels: bytes
    mistaken_for: bytes | None


def build_galleries(run: RunData) -> list[Gallery]:
    """Return a gallery of masks, if the attack has one, and one of adversarial examples, if it found any."""
    first_samples, adversarial_samples = _select_samples(run)

    def decode_image(data: bytes) -> np.ndarray:
        return np.frombuffer(data, np.uint8).reshape(-1, *run.manifest.shape[1:])

    def show_mask(sample: Sample) -> list[GalleryImage]:
        original, mask = decode_image(sample.original), decode_image(sample.mask_pixels)
        images = [GalleryImage(original, {"true": run.get_class_name(sample.label)})]
        if sample.heat is not None:
            colors = matplotlib.colormaps["inferno"](decode_image(sample.heat)[0], bytes=True)[..., :3]
            blend = 0.65 * colors.transpose(2, 0, 1) + 0.35 * original
            images.append(GalleryImage(blend.astype(np.uint8), {"shows": "heat map"}))
        dimmed = original // 6
        return [*images, GalleryImage(np.where(mask, original, dimmed), {"mask": f"{mask.mean():.0%}"})]

    def show_attack(sample: Sample) -> list[GalleryImage]:
        label, predicted = run.get_class_name(sample.label), run.get_class_name(sample.predicted)
        original = decode_image(sample.original)
        reference = GalleryImage(np.full_like(original, 255), {"no example of": predicted})
        if sample.mistaken_for is not None:
            reference = GalleryImage(decode_image(sample.mistaken_for), {"true": predicted})
        return [
            GalleryImage(original, {"true": label, "before": run.get_class_name(sample.predicted_before)}),
            GalleryImage(decode_image(sample.pixels), {"true": label, "after": predicted}),
            reference,
        ]

    def create_gallery(name: str, title: str, groups: list[list[GalleryImage]], note: str) -> Gallery:
        images = [image for group in groups for image in group]
        return Gallery(
            run.prefix + name, title, images, note + get_image_credit(run.dataset), 2 * len(groups[0])
        )

    galleries = []
    if run.masks[0] != "none":
        note = "Test images, each with its mask: only the bright pixels may be perturbed."
        galleries.append(create_gallery("heat_maps", "Attack masks", [*map(show_mask, first_samples)], note))
    if adversarial_samples:
        note = (
            f"Adversarial examples at epsilon {run.attack.format_epsilon()}: the clean image, the perturbed image, "
            "and a real image of the predicted class."
        )
        galleries.append(
            create_gallery("mistakes", "Before and after", [*map(show_attack, adversarial_samples)], note)
        )
    return galleries


def _select_samples(run: RunData) -> tuple[list[Sample], list[Sample]]:
    """Return the first samples and the first adversarial ones, of different classes where there are enough."""
    first: dict[int, Sample] = {}
    adversarial: dict[int, Sample] = {}
    max_per_class = math.ceil(MAX_SAMPLES / run.rows["label"].nunique())
    for shard in run.store.list_shards("samples"):
        for row in run.store.read_shard(shard).to_pylist():
            sample = Sample.from_json(row)
            for selected in (first, adversarial) if row["fooled"] else (first,):
                if sum(other.label == sample.label for other in selected.values()) < max_per_class:
                    selected.setdefault(sample.image, sample)
        if len(adversarial) >= MAX_SAMPLES:
            break
    return [*first.values()][:MAX_SAMPLES], [*adversarial.values()][:MAX_SAMPLES]
