"""Reads the task that a model's own metadata names, without loading the model or importing torch."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

from advattack.errors import AdvattackError
from advattack.models.classifier_options import is_timm_name
from advattack.settings import JsonObject

log = logging.getLogger(__name__)
MULTI_LABEL = "multi_label_classification"  # transformers' `problem_type`
_TASKS_BY_ARCHITECTURE_SUFFIX = {
    "ForObjectDetection": "detection",
    "ForSemanticSegmentation": "segmentation",
    "ForUniversalSegmentation": "segmentation",
    "MaskFormerForInstanceSegmentation": "segmentation",
}
_TASKS_BY_PACKAGE = {
    "torchvision.models.detection": "detection",
    "torchvision.models.segmentation": "segmentation",
}


def infer_task(kind: str, options: Mapping[str, object]) -> str | None:
    """Return the name of a task other than classification, or None if the metadata names none or is unreadable.

    Args:
        kind: The option of `classifier=`.
        options: Its settings, which are not yet validated.
    """
    try:
        match kind:
            case "transformers" | "hub" if kind != "hub" or not is_timm_name(str(options["name"])):
                config = read_transformers_config(str(options["name"]))
                return _match_transformers(config.get("architectures") or [], config.get("problem_type"))
            case "onnx":
                return _read_onnx_task(Path(str(options["path"])).expanduser())
            case "torch":
                return _match_package(str(options.get("factory")))
            case "live":
                model = options["model"]
                classes = type(model).__mro__
                problem_type = getattr(getattr(model, "config", None), "problem_type", None)
                packages = (_match_package(cls.__module__) for cls in classes)
                names = [cls.__name__ for cls in classes]
                return _match_transformers(names, problem_type) or next(filter(None, packages), None)
    except Exception as error:  # loading the model reports it, with the fix
        log.debug("Cannot read the task of classifier=%s: %s", kind, error)
    return None


def check_architecture(name: str, auto_class: str, setting: str) -> None:
    """Raise AdvattackError if the transformers model `name` was made for another task than `auto_class` loads."""
    try:
        architectures = read_transformers_config(name).get("architectures") or []
    except Exception:  # loading the model reports it, with the fix
        return
    actual, expected = (_match_output(names) for names in (architectures, [auto_class]))
    if actual and expected and actual != expected:
        usage = f"with task={actual}" + (
            "" if actual == "classification" else ", in `evaluate` or `run space=natural`"
        )
        raise AdvattackError(
            f"{name} is a model for {actual}, not {expected}. Test it {usage}, or give {setting}.name a model for "
            f"{expected}."
        )


def _match_output(architectures: list[str]) -> str | None:
    is_classifier = any(name.endswith("ForImageClassification") for name in architectures)
    return "classification" if is_classifier else _match_transformers(architectures, None)


def read_transformers_config(name: str) -> JsonObject:
    """Return the config.json of a directory, or of a model on the hub, from the cache if it is there."""
    if not (path := Path(name).expanduser() / "config.json").parent.is_dir():
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(name, "config.json")
        path = Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json"))
    return dict(json.loads(path.read_bytes()))


def _match_transformers(architectures: list[str], problem_type: object) -> str | None:
    for suffix, task in _TASKS_BY_ARCHITECTURE_SUFFIX.items():
        if any(name.endswith(suffix) for name in architectures):
            return task
    return "multilabel" if problem_type == MULTI_LABEL else None


def _match_package(module: str) -> str | None:
    return next((task for package, task in _TASKS_BY_PACKAGE.items() if module.startswith(package)), None)


def _read_onnx_task(path: Path) -> str | None:
    """Ultralytics stores its task in the metadata."""
    import onnx

    metadata = onnx.load(path, "protobuf", load_external_data=False).metadata_props
    return "detection" if any((entry.key, entry.value) == ("task", "detect") for entry in metadata) else None
