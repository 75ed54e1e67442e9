"""Reads the preprocessing and the class names that Ultralytics stores in an ONNX file's metadata."""

import ast
import dataclasses
from collections.abc import Mapping
from pathlib import Path

from advattack.errors import AdvattackError, wrap_errors
from advattack.models.class_names import ClassNames
from advattack.models.interface import Interface
from advattack.models.published import infer_class_names


def parse_class_names(text: str) -> list[str]:
    """Return the names in label order, from the metadata's `names`: a Python dict by index, or a list."""
    names = ast.literal_eval(text)
    names_by_index = (
        dict(enumerate(names)) if isinstance(names, list) else {int(key): names[key] for key in names}
    )
    return [str(names_by_index[index]) for index in range(len(names))]


def apply_ultralytics_metadata(
    interface: Interface, path: Path, metadata: Mapping[str, str], role: str
) -> tuple[Interface, ClassNames | None]:
    """Fill the settings that the user left unset from the file's metadata.

    Args:
        interface: The user's settings.
        path: The file, for messages.
        metadata: The file's `metadata_props`.
        role: The setting that chose the model, for messages.

    Returns:
        The completed settings and the class names. For another exporter's file, `interface` and None.

    Raises:
        AdvattackError: The model is not a classifier, or its preprocessing is not in the metadata.
    """
    has_geometry = bool(interface.resize or interface.crop)
    if metadata.keys() == {"stride", "names"} and not has_geometry and interface.mean == (0,):
        raise AdvattackError(
            f"{path} is a YOLOv5 export, which does not store its preprocessing. For a classifier, set "
            f"{role}.resize to its input size, {role}.mean=[0.485,0.456,0.406] and {role}.std=[0.229,0.224,0.225]."
        )
    if not {"task", "imgsz", "names"} <= metadata.keys():
        return interface, None
    if metadata["task"] != "classify":
        raise AdvattackError(
            f"{path} is an Ultralytics model with task={metadata['task']}. Give {role}.path a model with "
            "task=classify."
        )
    with wrap_errors(f"Cannot read imgsz and names in the metadata of {path}", "Export the model again."):
        labels = parse_class_names(metadata["names"])
        if not has_geometry:
            height, width = interface.size or ast.literal_eval(metadata["imgsz"])
            resize = height if height == width else (height, width)
            interface = dataclasses.replace(interface, resize=resize, crop=(height, width))
    if interface.outputs == "logits":  # the default; the exported head ends with a softmax
        interface = dataclasses.replace(interface, outputs="probabilities")
    return interface, infer_class_names(labels)
