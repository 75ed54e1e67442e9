"""A model's features: the input of its last linear or convolutional layer."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import Tensor, nn


def forward_with_features(
    forward: Callable[[Tensor], Tensor], model: nn.Module, images: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `forward(images)`, which must call `model`, and float (N, D) features.

    A feature map is averaged over its positions. If no layer takes a vector or a map for each image, the
    features are the outputs.
    """
    last_inputs: list[Tensor] = []

    def record_input(layer: nn.Module, inputs: tuple[object, ...]) -> None:
        layer_input = inputs[0] if inputs else None
        if isinstance(layer_input, Tensor) and layer_input.ndim in (2, 4) and len(layer_input) == len(images):
            last_inputs[:] = [layer_input]

    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d):
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
        outputs = forward(images)
    features = (last_inputs or [outputs])[0].float()
    return outputs, features if features.ndim == 2 else features.mean((2, 3))
