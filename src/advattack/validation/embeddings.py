"""DINOv2-small features of 8-bit images. The model is self-supervised, and independent of those in a search."""

import threading
from collections.abc import Iterable
from functools import cache
from itertools import batched
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from advattack.errors import AdvattackError
from advattack.hardware import get_fastest_dtype
from advattack.validation.distances import UNIT

MODEL = "vit_small_patch14_dinov2.lvd142m"
PATCH = 14
WIDTH = 384
CPU = torch.device("cpu")
CPU_TOKENS = 2048  # in a batch
CUDA_TOKENS = 65_536
_loading = threading.Lock()


class ValidatorUnavailableError(AdvattackError):
    """The weights are not in the Hugging Face cache and cannot be downloaded."""


class Embedder:
    """A thread-safe feature extractor. Use `load_embedder` to share instances."""

    def __init__(self, side: int, device: torch.device) -> None:
        import timm

        if side < PATCH or side % PATCH:
            raise ValueError(f"side must be a multiple of {PATCH}, not {side}")
        self.side, self.device, self.dtype = side, device, get_fastest_dtype(device)
        weights = {"file": _fetch_weights()}
        with torch.random.fork_rng([]):
            network: Any = timm.create_model(
                MODEL, pretrained=True, pretrained_cfg_overlay=weights, img_size=side, weight_init="skip"
            )
        self.mean, self.std = (
            255 * torch.tensor(network.pretrained_cfg[name], device=device).view(3, 1, 1)
            for name in ("mean", "std")
        )
        # Only the class token is read, so the last block's MLP skips the other tokens.
        network.blocks[-1].norm2.register_forward_pre_hook(lambda _, tokens: tokens[0][:, :1])
        self.network = network.eval().requires_grad_(False).to(device, self.dtype)
        self.batch_size = max(
            1, (CUDA_TOKENS if device.type == "cuda" else CPU_TOKENS) // (side // PATCH) ** 2
        )

    @torch.no_grad()
    def __call__(self, images: Iterable[np.ndarray | Tensor]) -> Tensor:
        """Unit vectors, float32 (images, WIDTH) on the CPU, so a dot product is a cosine similarity.

        Each image is uint8 (1 or 3 channels, height, width), of any size, and is resized whole to a square.
        """
        features = [torch.zeros(0, WIDTH)]
        for batch in batched(images, self.batch_size):
            pixels = (torch.stack([self._resize_image(image) for image in batch]) - self.mean) / self.std
            features.append(F.normalize(self.network(pixels.to(self.dtype)).float()).cpu())
        return torch.cat(features)

    def _resize_image(self, image: np.ndarray | Tensor) -> Tensor:
        pixels = image if isinstance(image, Tensor) else torch.from_numpy(image.copy())
        pixels = pixels.to(self.device).float()[None]
        pixels = F.interpolate(pixels, (self.side, self.side), mode="bicubic", antialias=True)
        return pixels[0].clamp(0, 255).expand(3, -1, -1)


def quantize_features(features: Tensor) -> Tensor:
    """Convert unit vectors to int16 points, whose distances in pixel units equal those of the vectors."""
    return (features * UNIT).round().short()


def load_embedder(side: int, device: torch.device = CPU) -> Embedder:
    """Return the cached `Embedder` for inputs of `side` pixels, a multiple of PATCH, on `device`.

    Raises:
        ValidatorUnavailableError: The weights are not cached and cannot be downloaded.
    """
    with _loading:
        return _get_cached_embedder(side, device)


_get_cached_embedder = cache(Embedder)


def _fetch_weights() -> str:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    repository, file = f"timm/{MODEL}", "model.safetensors"
    if isinstance(cached := try_to_load_from_cache(repository, file), str):
        return cached  # without asking the hub for a newer one: the bundled probe was fitted to these
    try:
        return hf_hub_download(repository, file)
    except Exception as error:
        raise ValidatorUnavailableError(
            f"DINOv2-small is not in the Hugging Face cache and could not be downloaded ({type(error).__name__}). "
            f"With a network, run `hf download {repository} {file}` (88 MB), then `advattack audit` on the result."
        ) from error
