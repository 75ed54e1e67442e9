"""Dense targets: on a small perturbed crop, a model learns the feature map that the original gives the clean crop.

A map holds thousands of values where a label holds one, and a crop costs a fraction of an image.
"""

import copy
import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from advattack.models.classifier import Classifier
from advattack.perturbations.ranges import PerturbationRanges
from advattack.perturbations.registry import PERTURBATIONS
from advattack.perturbations.render_parameters import Box
from advattack.repair.mix import PerturbationMix
from advattack.repair.training_images import TrainingImages, use_seed

CROP_SIDE, MIN_VIEW_SIDE = 96, 160
MIN_MAP_SIDE, MAX_MAP_SIDE = CROP_SIDE // 16, CROP_SIDE // 4
CROPS_PER_IMAGE = 16  # each is fixed, so that its target can be cached
CACHE_BYTES = 2**29  # targets beyond this are computed again
_POSE_MIX = PerturbationMix.from_space(
    PerturbationRanges(tuple(entry for entry in PERTURBATIONS.values() if entry.group == "pose"))
)


class _MapReached(Exception):
    pass


class DenseTargets:
    """Serves crops of `sources` with the input of the `original` model's convolution number `call_index`."""

    def __init__(self, original: Classifier, call_index: int, sources: Sequence[TrainingImages]) -> None:
        self.original, self.call_index = original, call_index
        self.entries = [(images, index) for images in sources for index in images.training_indices.tolist()]
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}
        self._free_bytes = CACHE_BYTES

    @classmethod
    def create(cls, original: Classifier, sources: Sequence[TrainingImages]) -> Self | None:
        """Return None unless the model is convolutional, takes any size, and has a view much larger than a crop."""
        if min(sources[0].view[2:]) < MIN_VIEW_SIDE:
            return None
        original = copy.deepcopy(original).float().to(memory_format=torch.channels_last)
        original.input_dtype = torch.float32
        crops = torch.zeros(2, sources[0].shape[0], CROP_SIDE, CROP_SIDE, device=sources[0].device)
        call_index = _find_target_call(original, crops)
        return None if call_index is None else cls(original, call_index, sources)

    def sample_batch(self, count: int, flip: bool) -> tuple[Tensor, Tensor]:
        """Return `count` random clean crops in 0..1, and their targets."""
        keys = torch.randint(CROPS_PER_IMAGE * len(self.entries), (count,)).tolist()
        batch = {key: self._cache[key] for key in keys if key in self._cache}
        if missing := sorted(set(keys) - batch.keys()):
            crops = torch.cat([self._read_crop(key, flip) for key in missing])
            with torch.no_grad():
                targets = self.compute_maps(self.original, crops / 255).bfloat16()
            for key, crop, target in zip(missing, crops, targets, strict=True):
                batch[key] = crop, target
                self._free_bytes -= crop.nbytes + target.nbytes
                if self._free_bytes >= 0:
                    self._cache[key] = crop, target
        crops, targets = (torch.stack(tensors) for tensors in zip(*map(batch.__getitem__, keys), strict=True))
        return crops / 255, targets.float()

    def compute_maps(self, model: Classifier, crops: Tensor) -> Tensor:
        """Return the feature maps of `crops`, without running the layers after them."""
        inputs: list[Tensor] = []

        def record_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            inputs.append(arguments[0])
            if len(inputs) > self.call_index:
                raise _MapReached

        with ExitStack() as stack:
            for layer in _get_convolutions(model):
                stack.enter_context(layer.register_forward_pre_hook(record_input))
            with suppress(_MapReached):
                _run_without_resizing(model, crops)
        return inputs[-1].float()

    def compute_loss(self, model: Classifier, crops: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(self.compute_maps(model, crops), targets) / targets.square().mean()

    def _read_crop(self, key: int, flip: bool) -> Tensor:
        """Return uint8 (1, C, CROP_SIDE, CROP_SIDE), at a position and in a pose that depend only on `key`."""
        images, index = self.entries[key // CROPS_PER_IMAGE]
        with use_seed(key):
            window, _ = images.read_batch(torch.tensor([index]))
            top, left = (int(torch.randint(side - CROP_SIDE + 1, ())) for side in window.shape[2:])
            pose = _POSE_MIX.sample_strengths(*_POSE_MIX.sample_bounds(1), corner_fraction=0)
            crop = _POSE_MIX.render(window, pose, Box(top, left, CROP_SIDE, CROP_SIDE))
        return (255 * (crop.flip(3) if flip and key % 2 else crop)).round().byte()


def keep_aligned_groups(mix: PerturbationMix) -> PerturbationMix:
    """Return `mix` without the perturbations that may move pixels: `pose`, and any custom one."""
    aligned_names = {name for name, entry in PERTURBATIONS.items() if entry.group != "pose"}
    groups = [
        dataclasses.replace(group, bounds={name: group.bounds[name] for name in names})
        for group in mix.groups
        if (names := sorted(group.bounds.keys() & aligned_names))
    ]
    return mix.replace_groups(groups)


def _get_convolutions(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]


def _run_without_resizing(model: Classifier, crops: Tensor) -> None:
    unsized = copy.copy(model)  # it shares the network
    unsized.resize_crop, unsized.interface = None, dataclasses.replace(model.interface, size=None)
    unsized.compute_raw_outputs(crops)


@torch.no_grad()
def _find_target_call(model: Classifier, crops: Tensor) -> int | None:
    """Return the index of the last convolution to read a map of at least MIN_MAP_SIDE, before any smaller map."""
    sides: list[tuple[int, int]] = []

    def record_sides(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        sides.append((arguments[0].shape[-1], output.shape[-1]))

    with ExitStack() as stack:
        for layer in _get_convolutions(model):
            stack.enter_context(layer.register_forward_hook(record_sides))
        try:
            _run_without_resizing(model, crops)
        except Exception:  # a model of a fixed input size may raise anything
            return None
    call_index = None
    for index, (input_side, output_side) in enumerate(sides):
        if MIN_MAP_SIDE <= input_side <= MAX_MAP_SIDE:
            call_index = index
        if 1 < output_side < MIN_MAP_SIDE:  # squeeze-and-excitation has a side of 1 at any depth
            break
    return call_index
