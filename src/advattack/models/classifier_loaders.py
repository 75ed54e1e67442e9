"""Builds a `Classifier` from a file, a factory or an object. `name` is always the setting that chose it."""

import dataclasses
import hashlib
import inspect
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from advattack.errors import AdvattackError, wrap_errors
from advattack.files import hash_file, require_file
from advattack.models.architectures.resnet import ResNet
from advattack.models.black_box import NumpyFunction, OnnxModel
from advattack.models.class_names import ClassNames
from advattack.models.classifier import Classifier
from advattack.models.classifier_options import PretrainedOptions
from advattack.models.interface import Interface
from advattack.models.loading import build_module, copy_frozen, fetch_file, hash_module, import_factory
from advattack.models.trained import get_bundled_path, load_trained
from advattack.models.ultralytics import apply_ultralytics_metadata
from advattack.models.weight_files import load_weights, read_state, set_state


def load_bundled(dataset: str, role: str, options: PretrainedOptions, name: str) -> Classifier:
    """Load the model that the package includes for `dataset` and `role`."""
    return _load_safetensors(get_bundled_path(dataset, role, name), options, name)


def load_trained_file(path: Path, options: PretrainedOptions, name: str) -> Classifier:
    """Load a file that `advattack train` wrote."""
    classifier = _load_safetensors(require_file(path, f"{name}.path"), options, name)
    classifier.trained_here = True
    return classifier


def _load_safetensors(path: Path, options: PretrainedOptions, name: str) -> Classifier:
    network, architecture_spec = load_trained(path)
    if "latent_dim" in architecture_spec.arguments:
        raise AdvattackError(f"{path} is a generator. Give {name}.path a classifier.")
    channels, *size = architecture_spec.shape
    interface = options.build_interface(
        input_range=(-1, 1), channels=channels, size=size, interpolation="bicubic"
    )
    names = ClassNames(tuple(architecture_spec.class_names))
    return Classifier(network, interface, _override_weights(network, options, path, name), name, names)


def load_public_resnet56(url: str, options: PretrainedOptions, name: str) -> Classifier:
    """Load the public CIFAR-10 ResNet56, downloading `url` if it is not cached."""
    path = fetch_file(url)
    with torch.random.fork_rng([]):
        network = ResNet((3, 32, 32), 10, blocks=9)
    set_state(network, read_state(path), f"{path} is not the public ResNet56")
    interface = options.build_interface(
        channels=3, size=(32, 32), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)
    )
    return Classifier(network, interface, _override_weights(network, options, path, name), name)


def _override_weights(network: nn.Module, options: PretrainedOptions, original_path: Path, name: str) -> str:
    """Load `options.weights` into `network` if it is set, and return the model's fingerprint."""
    if options.weights is None:
        return hash_file(original_path)
    load_weights(network, options.weights, name, options.ema)
    return hash_module(network)


def load_torch(
    factory: str | None, weights: Path | None, ema: bool | None, interface: Interface, name: str
) -> Classifier:
    """Load the module that `factory` returns or, without one, the .pt2 file `weights`."""
    network = build_module(factory, weights, name, ema)
    interface = apply_declared_shape(interface, getattr(network, "declared_shape", []), weights, name)
    return Classifier(network, interface, hash_module(network), name)


def load_onnx(path: Path, device: torch.device, interface: Interface, name: str) -> Classifier:
    """Load an ONNX file, and complete `interface` from its input shape and its metadata."""
    network = OnnxModel(require_file(path, f"{name}.path"), device)
    if len(network.inputs) != 1:
        raise AdvattackError(f"{path} has {len(network.inputs)} inputs. A classifier has one: the images.")
    metadata = network.session.get_modelmeta().custom_metadata_map
    interface, names = apply_ultralytics_metadata(interface, path, metadata, name)
    network.select_output(interface.output, interface.outputs, name)
    interface = apply_declared_shape(interface, network.inputs[0].shape, path, name)
    return Classifier(network, interface, network.fingerprint, name, names)


def apply_declared_shape(
    interface: Interface, shape: Sequence[int | str | None], path: Path | None, name: str
) -> Interface:
    """Fill the unset `channels` and `size` from the static axes of a file's input `shape`."""
    if len(shape) != 4:
        return interface
    channels, height, width = shape[1:] if interface.layout == "nchw" else [shape[3], *shape[1:3]]
    if isinstance(channels, int) and channels not in (1, 3):
        other_layout = "nhwc" if interface.layout == "nchw" else "nchw"
        raise AdvattackError(
            f"{path} takes {shape}, which is not {interface.layout}. Set {name}.layout={other_layout}."
        )
    size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    return dataclasses.replace(
        interface,
        channels=interface.channels or (channels if isinstance(channels, int) else None),  # type: ignore[arg-type]
        size=interface.size or size,
    )


def load_callable(factory: str, interface: Interface, name: str) -> Classifier:
    """Load the NumPy function `factory`, or its return value if it has no required parameter."""
    target = import_factory(factory, f"{name}.factory")
    with wrap_errors(f"{factory} failed"):
        parameters = inspect.signature(target).parameters.values()
        is_builder = all(parameter.default is not parameter.empty for parameter in parameters)
        function = target() if is_builder else target
    return _wrap_function(function, interface, factory, name)


def load_in_memory(
    model: object, weights: Path | None, ema: bool | None, interface: Interface, name: str
) -> Classifier:
    """Wrap a NumPy function, or a frozen copy of a torch module."""
    if isinstance(model, nn.Module):
        network = copy_frozen(model)
        if weights is not None:
            load_weights(network, weights, name, ema)
        return Classifier(network, interface, hash_module(network), name)
    if weights is not None:
        raise AdvattackError(f"A function takes no {name}.weights. Pass a torch module.")
    return _wrap_function(model, interface, getattr(model, "__qualname__", type(model).__name__), name)


def _wrap_function(function: object, interface: Interface, function_name: str, name: str) -> Classifier:
    if not callable(function):
        raise AdvattackError(
            f"The {name} ({function!s:.60}) is not a module or a function. Pass it from Python."
        )
    class_names = interface.classes if isinstance(interface.classes, tuple) else ()
    fingerprint = hashlib.sha256(function_name.encode()).hexdigest()
    return Classifier(NumpyFunction(function, class_names), interface, fingerprint, name)
