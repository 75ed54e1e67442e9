"""Builds a timm model with the class count, channel count and image size that its checkpoint was trained with."""

import math
from typing import Any

import timm
import timm.data
from timm.layers import PatchEmbed

from advattack.models.weight_files import State, find_tensor

# timm models share no base class that declares `pretrained_cfg` and `num_classes`.
type TimmModel = Any


def create_network(
    name: str, state: State | None, class_count: int | None, crop: tuple[int, int] | None
) -> tuple[TimmModel, int]:
    """Create a timm model that `state` fits, or the pretrained one if `state` is None.

    Args:
        name: As `timm.create_model` takes it.
        state: The checkpoint's tensors. They are inspected and not loaded.
        class_count: The user's class count, for a checkpoint whose head is not recognised.
        crop: The user's input size.

    Returns:
        The model, and the class count that it was published with.
    """
    network: TimmModel = timm.create_model(name, pretrained=state is None)
    arguments: dict[str, Any] = {}
    if state is not None:
        head = find_tensor(state, _get_weight_name(network, "classifier"))
        class_count = class_count if head is None else len(head)
        if class_count and class_count != network.num_classes:
            arguments["num_classes"] = class_count
        if channels := _infer_other_channel_count(network, state):
            arguments["in_chans"] = channels
    if (embedding := _get_patch_embedding(network)) is not None:
        saved_size = _infer_image_size(network, embedding, state or {}, crop)
        size = crop if crop and embedding.strict_img_size else saved_size
        if size != embedding.img_size:
            arguments["img_size"] = size
    published_class_count = network.num_classes
    if arguments:
        network = timm.create_model(name, pretrained=state is None, **arguments)
    if "img_size" in arguments:
        network.pretrained_cfg["input_size"] = (network.pretrained_cfg["input_size"][0], *size)
    return network, published_class_count


def resolve_data_config(network: TimmModel) -> dict[str, Any]:
    """Return timm's data config, with the input size that `network` was built for instead of the published one."""
    config = timm.data.resolve_model_data_config(network)
    channels, *size = config["input_size"]
    if (embedding := _get_patch_embedding(network)) is not None and embedding.strict_img_size:
        size = embedding.img_size
    return config | {"input_size": (getattr(network, "in_chans", channels), *size)}


def _get_weight_name(network: TimmModel, config_key: str) -> str:
    layer = network.pretrained_cfg.get(config_key)
    return f"{layer[0] if isinstance(layer, tuple | list) else layer}.weight"


def _infer_other_channel_count(network: TimmModel, state: State) -> int | None:
    """Return the checkpoint's channel count, if it differs from the network's."""
    name = _get_weight_name(network, "first_conv")
    default, saved = network.state_dict().get(name), find_tensor(state, name)
    if default is None or saved is None or saved.ndim != default.ndim or saved.shape[1] == default.shape[1]:
        return None
    # A stem may fold pixels into channels, so only the ratio counts.
    return getattr(network, "in_chans", 3) * saved.shape[1] // default.shape[1]


def _get_patch_embedding(network: TimmModel) -> PatchEmbed | None:
    """Return the patch embedding of a model that is built for an image size."""
    embedding = getattr(network, "patch_embed", getattr(network, "stem", None))
    return embedding if isinstance(embedding, PatchEmbed) and embedding.img_size else None


def _infer_image_size(
    network: TimmModel, embedding: Any, state: State, crop: tuple[int, int] | None
) -> tuple[int, int]:
    """Return the size that gives the checkpoint's patch count: `crop` if it does, else a square."""
    default_state = network.state_dict()
    name = next((key for key in default_state if key.endswith(("pos_embed", "mlp_tokens.fc1.weight"))), "")
    saved = find_tensor(state, name) if name else None
    if saved is None or saved.shape == default_state[name].shape:
        return embedding.img_size
    patch_height, patch_width = embedding.patch_size
    if saved.ndim not in (2, 3):  # axis 1 is not the patches
        return crop or embedding.img_size
    patch_count = embedding.num_patches + saved.shape[1] - default_state[name].shape[1]
    if crop and (crop[0] // patch_height) * (crop[1] // patch_width) == patch_count:
        return crop
    grid_side = math.isqrt(max(patch_count, 1))
    return (
        (grid_side * patch_height, grid_side * patch_width)
        if grid_side**2 == patch_count
        else embedding.img_size
    )
