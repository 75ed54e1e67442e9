"""Seven distortions that destroy the objects in real images: the negative examples of the realism probe.

No generator is involved, so the probe cannot learn one generator's artifacts.
"""

import math

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

LAYER_COUNT = 3  # of a collage
TILES = 4  # along each side of a shuffled image


def distort_images(pixels: Tensor, rng: Generator) -> Tensor:
    """Distort uint8 (N, C, H, W) `pixels` on the CPU, cycling through DISTORTIONS."""
    distorted = pixels.float()
    for index, distortion in enumerate(DISTORTIONS[: len(pixels)]):
        distorted[index :: len(DISTORTIONS)] = distortion(distorted[index :: len(DISTORTIONS)], rng)
    return distorted.clamp(0, 255).round().to(torch.uint8)


def shuffle_patches(images: Tensor, rng: Generator) -> Tensor:
    """Permute a TILES x TILES grid of patches in each float (N, C, H, W) image."""
    size = images.shape[2:]
    tile = (math.ceil(size[0] / TILES), math.ceil(size[1] / TILES))
    tiles = F.unfold(F.interpolate(images, (TILES * tile[0], TILES * tile[1])), tile, stride=tile)
    order = torch.rand(len(images), 1, TILES**2, generator=rng).argsort(2)
    shuffled = F.fold(tiles.take_along_dim(order, 2), (TILES * tile[0], TILES * tile[1]), tile, stride=tile)
    return shuffled[:, :, : size[0], : size[1]]


def _make_collage(images: Tensor, rng: Generator) -> Tensor:
    """Blend regions of several images."""
    return _blend_layers([images.roll(shift, 0) for shift in range(LAYER_COUNT)], rng)


def _scramble_regions(images: Tensor, rng: Generator) -> Tensor:
    """Blend displaced regions of the same image."""
    return _blend_layers([_warp_images(images, 2, 0.3, rng) for _ in range(LAYER_COUNT)], rng)


def _smear_images(images: Tensor, rng: Generator) -> Tensor:
    return _blur_images(_warp_images(images, 4, 0.15, rng), 1 / 32)


def _oversharpen_images(images: Tensor, rng: Generator) -> Tensor:
    """Produce patches of saturated color without detail."""
    smeared = _smear_images(images, rng)
    return smeared + 2.5 * (smeared - _blur_images(smeared, 1.5 / 32))


def _clip_contrast(images: Tensor, rng: Generator) -> Tensor:
    """Raise the contrast until regions saturate."""
    scrambled = _blur_images(_scramble_regions(images, rng), 0.6 / 32)
    std, mean = torch.std_mean(scrambled, (1, 2, 3), keepdim=True)
    gain, offset = torch.randn(2, len(images), 1, 1, 1, generator=rng)
    return 127.5 * (
        1 + torch.tanh((0.4 + 0.6 * gain).exp() * ((scrambled - mean) / (std + 1) + 0.6 * offset))
    )


def _randomize_phase(images: Tensor, rng: Generator) -> Tensor:
    """Keep the colors and the amplitude spectrum, and destroy the edges."""
    mean = images.mean((2, 3), keepdim=True)
    phase = torch.fft.rfft2(torch.randn(images[:, :1].shape, generator=rng)).angle()
    spectrum = torch.fft.rfft2(images - mean) * torch.exp(0.5j * phase)
    return mean + torch.fft.irfft2(spectrum, images.shape[2:])


DISTORTIONS = (
    _scramble_regions,
    _oversharpen_images,
    _smear_images,
    _clip_contrast,
    _make_collage,
    _randomize_phase,
    shuffle_patches,
)


def _sample_noise_field(images: Tensor, channels: int, knots: int, rng: Generator) -> Tensor:
    """Smooth noise of the images' size."""
    values = torch.randn(len(images), channels, knots, knots, generator=rng)
    return F.interpolate(values, images.shape[2:], mode="bicubic", align_corners=True)


def _warp_images(images: Tensor, knots: int, std: float, rng: Generator) -> Tensor:
    """`std` is the standard deviation of a knot's displacement, in coordinates from -1 to 1."""
    grid = F.affine_grid(torch.eye(2, 3).expand(len(images), 2, 3), list(images.shape), align_corners=False)
    moves = std * _sample_noise_field(images, 2, knots, rng).permute(0, 2, 3, 1)
    return F.grid_sample(images, grid + moves, "bicubic", "reflection", align_corners=False)


def _blend_layers(layers: list[Tensor], rng: Generator) -> Tensor:
    masks = (4 * _sample_noise_field(layers[0], len(layers), 4, rng)).softmax(1)
    return (torch.stack(layers, 1) * masks[:, :, None]).sum(1)


def _blur_images(images: Tensor, relative_sigma: float) -> Tensor:
    from torchvision.transforms.v2.functional import gaussian_blur  # slow to import, and rarely needed

    sigma = relative_sigma * min(images.shape[2:])
    return gaussian_blur(images, [2 * int(3 * sigma) + 1] * 2, [sigma])
