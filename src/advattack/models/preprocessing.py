"""Derives a differentiable equivalent of a library's preprocessing, and verifies it against the library."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from advattack.imaging import to_image
from advattack.models.classifier import Classifier
from advattack.models.interface import Interface, Interpolation
from advattack.models.patches import ImageProcessor, PatchResize, from_patches, is_patch_processor
from advattack.models.resize_crop import Library, ResizeCrop

Settings = dict[str, Any]  # keyword arguments of `Interface`, or timm's data config
Transform = Callable[[Image.Image], Tensor]  # returns (1, channels, height, width)
Geometry = tuple[int | tuple[int, int] | None, tuple[int, int] | None]  # resize and crop
CONVNEXT_WARPS_FROM = 384  # at this size and above, its processor stretches instead of cropping
PROBE_SIZES = ((301, 410), (640, 203))
PROBE_COLORS = ((0, 0, 0), (255, 255, 255), (200, 110, 30))
MAX_PIXEL_ERROR = 2.5 / 255  # Pillow and torch round a resize differently


@dataclass(frozen=True)
class Preprocessing:
    """A library's `transform`, and the settings and geometries that may reproduce it."""

    transform: Transform
    library: Library
    settings: Settings  # all but the geometry
    candidates: Sequence[ResizeCrop]  # candidates for the geometry, in order of preference
    crop: tuple[int, int] | None  # the crop that stays if the user sets only `resize`


def read_timm_preprocessing(config: Settings) -> Preprocessing:
    """Return the preprocessing for a data config from `timm.data.resolve_data_config`."""
    import timm.data

    channels, *crop = config["input_size"]
    # timm's loader averages statistics that are for another channel count.
    statistics = {
        key: config[key]
        if len(config[key]) == channels
        else (sum(config[key]) / len(config[key]),) * channels
        for key in ("mean", "std")
    }
    transform = timm.data.create_transform(**config | statistics)
    height, width = (math.floor(side / config["crop_pct"]) for side in crop)
    resize = height if config["crop_mode"] == "center" and height == width else (height, width)
    resize_crop = ResizeCrop(resize, tuple(crop), config["interpolation"], "torchvision")
    settings = statistics | {"channels": channels, "interpolation": config["interpolation"]}
    return Preprocessing(
        lambda image: transform(image)[None], "torchvision", settings, [resize_crop], resize_crop.crop
    )


def read_processor_preprocessing(processor: ImageProcessor, channels: int) -> Preprocessing:
    """Return the preprocessing of a transformers image processor, for a model with `channels` channels.

    Raises:
        ValueError: The processor does not map pixel values by a scale and an offset.
    """
    if hasattr(processor, "data_config"):  # TimmWrapper
        return read_timm_preprocessing(processor.data_config)
    transform = partial(_run_processor, processor)
    resample = getattr(processor, "resample", Image.Resampling.BILINEAR)
    interpolation = cast(Interpolation, Image.Resampling(resample).name.lower())
    settings = _find_normalization(processor, channels) | {
        "channels": channels,
        "interpolation": interpolation,
    }
    if is_patch_processor(processor):
        resize_crop = PatchResize.from_processor(processor, interpolation)
        return Preprocessing(transform, "transformers", settings, [resize_crop], resize_crop.crop)

    geometries = [_read_declared_geometry(processor), _measure_geometry(processor, channels)]
    candidates = []
    for resize, crop in geometries:
        if resize:
            uncropped = resize if isinstance(resize, tuple) else (resize, resize)
            candidates.append(ResizeCrop(resize, crop or uncropped, interpolation, "transformers"))
    return Preprocessing(transform, "transformers", settings, candidates, crop=geometries[0][1])


def _run_processor(processor: ImageProcessor, image: Image.Image, **options: bool) -> Tensor:
    outputs = processor(image, return_tensors="pt", **options)
    if "pixel_values" not in outputs:
        raise ValueError(f"its processor returns {', '.join(outputs)}, and no pixel_values")
    if is_patch_processor(processor):
        return from_patches(outputs.pixel_values, outputs.spatial_shapes[0].tolist(), processor.patch_size)
    return outputs.pixel_values


def _read_declared_geometry(processor: ImageProcessor) -> Geometry:
    size = getattr(processor, "size", None) or {}
    resize = size.get("shortest_edge") or (size.get("height") and (size["height"], size["width"]))
    has_crop = getattr(processor, "do_center_crop", False)
    crop = (processor.crop_size["height"], processor.crop_size["width"]) if has_crop else None
    if getattr(processor, "crop_pct", None) and isinstance(resize, int):
        crop = crop or (resize, resize)
        resize = int(resize / processor.crop_pct) if resize < CONVNEXT_WARPS_FROM else crop
    return resize, crop


def _measure_geometry(processor: ImageProcessor, channels: int) -> Geometry:
    """Read the resize off the output shapes with the crop disabled. Some processors resize by their own rule."""
    images = [to_image(_create_probe(channels, size).numpy()) for size in PROBE_SIZES]
    wide, tall = (_run_processor(processor, image, do_center_crop=False).shape for image in images)
    crop = _run_processor(processor, images[0]).shape
    return (wide[-2], wide[-1]) if wide == tall else min(wide[-2:]), (crop[-2], crop[-1])


def _find_normalization(processor: ImageProcessor, channels: int) -> Settings:
    """Return the `Interface` settings that give the processor's output for uniform images."""
    colors = torch.tensor(PROBE_COLORS, dtype=torch.uint8)[:, :channels]
    images = [to_image(color[:, None, None].repeat(1, 64, 64).numpy()) for color in colors]
    outputs = torch.cat([_run_processor(processor, image) for image in images]).float()
    expected = outputs[:, :, outputs.shape[2] // 2, outputs.shape[3] // 2]
    black, scale = expected[0], expected[1] - expected[0]
    if (scale > 0).all():
        measured = {"mean": (-black / scale).tolist(), "std": (1 / scale).tolist()}
        # The declared values come first, as measured ones differ from them in the last bits.
        for settings in (_read_declared_normalization(processor), measured, measured | {"bgr": True}):
            actual = _normalize_colors(colors, Interface(**settings))
            if actual.shape == expected.shape and ((actual - expected) / scale).abs().max() < 0.1 / 255:
                return settings
    raise ValueError("its processor does not map pixel values by a scale and an offset")


def _read_declared_normalization(processor: ImageProcessor) -> Settings:
    rescale_factor = processor.rescale_factor if getattr(processor, "do_rescale", False) else 1
    settings = {
        "bgr": bool(getattr(processor, "do_flip_channel_order", False)),
        "input_range": (0, 255 * rescale_factor),
    }
    if getattr(processor, "do_normalize", False):
        settings |= {"mean": processor.image_mean, "std": processor.image_std}
    return settings


def _normalize_colors(colors: Tensor, interface: Interface) -> Tensor:
    values = (colors.flip(1) if interface.bgr else colors) / 255 * interface.input_range[1]
    return (values - torch.tensor(interface.mean)) / torch.tensor(interface.std)


def is_equivalent(classifier: Classifier, transform: Transform) -> bool:
    """Return whether `classifier` gives its network what `transform` does, for a wide and a tall image."""
    for size in PROBE_SIZES:
        probe = _create_probe(classifier.interface.channels or 3, size).numpy()
        expected = transform(to_image(probe))
        resized = torch.tensor(classifier.resize_image(probe))[None] / 255
        top, left, height, width = classifier.get_crop_box(*resized.shape[2:])
        for pixels in (resized, resized[..., top : top + height, left : left + width]):
            actual = classifier.preprocess(pixels)
            if actual.shape != expected.shape:
                return False
            if ((actual - expected) / classifier.scale).abs().max() > MAX_PIXEL_ERROR:
                return False
    return True


def _create_probe(channels: int, size: tuple[int, int]) -> Tensor:
    """Return a smooth uint8 (channels, height, width) image."""
    coarse = torch.rand(1, channels, 6, 8, generator=torch.Generator().manual_seed(0))
    return (F.interpolate(coarse, size, mode="bilinear")[0] * 255).byte()
