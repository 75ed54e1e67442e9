"""Models from timm and transformers, with the preprocessing and class names that they were published with."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from advattack.data.images import get_default_class_names
from advattack.errors import AdvattackError, import_extra, wrap_errors
from advattack.files import require_file
from advattack.models.class_names import IMAGENET_CLASSES, ClassNames
from advattack.models.classifier import Classifier
from advattack.models.classifier_options import PublishedOptions, is_timm_name
from advattack.models.hub_errors import wrap_hub_errors
from advattack.models.loading import hash_module
from advattack.models.patches import ImageProcessor, is_patch_processor, register_patch_input
from advattack.models.preprocessing import (
    Preprocessing,
    is_equivalent,
    read_processor_preprocessing,
    read_timm_preprocessing,
)
from advattack.models.resize_crop import ResizeCrop
from advattack.models.task_metadata import check_architecture
from advattack.models.weight_files import State, rank_prefix, read_state, set_state

log = logging.getLogger(__name__)


def load_hub(source: PublishedOptions, name: str) -> Classifier:
    """Load `source.name` with timm, or with transformers if it is OWNER/MODEL and the owner is not timm."""
    return load_timm(source, name) if is_timm_name(source.name) else load_transformers(source, name)


def load_timm(source: PublishedOptions, name: str, keep_head: bool = True) -> Classifier:
    """Load a timm model. Without its head, it returns the pooled features."""
    from advattack.models.timm_networks import create_network, resolve_data_config  # slow to import

    if isinstance(source.classes, int) and source.weights is None:
        raise AdvattackError(f"{name}.classes without {name}.weights would attack a random head. Give both.")
    state = _read_weights(source, name, is_timm_model=True)
    class_count = len(get_default_class_names(source.classes)) if source.classes else None
    with (
        wrap_hub_errors(source.name, "timm", f"Check {name}.name."),
        torch.random.fork_rng([]),
    ):
        network, published_class_count = create_network(
            source.name.removeprefix("timm/"), state, class_count, source.crop
        )
    if state is not None:
        set_state(network, state, f"{source.weights} does not fit {source.name}")
    if not keep_head:
        network.reset_classifier(0)
    elif not network.num_classes:
        raise AdvattackError(
            f"{source.name} gives features and has no classes. Give {name}.weights with a head, or use "
            "task=verification."
        )
    has_published_head = keep_head and network.num_classes == published_class_count
    names = _read_timm_class_names(network) if has_published_head else None
    with wrap_errors(
        f"Cannot reproduce the preprocessing of {source.name}", f"Describe it with {name}=torch."
    ):
        preprocessing = read_timm_preprocessing(resolve_data_config(network))
    return _create_classifier(network, source, preprocessing, name, names)


def _read_weights(source: PublishedOptions, name: str, is_timm_model: bool) -> State | None:
    if source.weights is None:
        return None
    return read_state(require_file(source.weights, f"{name}.weights"), name, source.ema, is_timm_model)


def _read_timm_class_names(network: Any) -> ClassNames | None:
    from timm.data import infer_imagenet_subset

    if label_names := network.pretrained_cfg.get("label_names"):
        described = network.pretrained_cfg.get("label_descriptions") or {}
        ids = list(map(str, label_names))
        return ClassNames.from_descriptions([described.get(key, key) for key in ids], ids)
    return ClassNames.from_imagenet(subset) if (subset := infer_imagenet_subset(network)) else None


def load_transformers(source: PublishedOptions, name: str) -> Classifier:
    """Load a transformers image classifier and its processor."""
    network, processor = load_pretrained(source, name, "AutoModelForImageClassification")
    return wrap_pretrained(network, processor, source, name, read_class_names(network))


def load_pretrained(
    source: PublishedOptions, name: str, auto_class: str, optional_prefix: str | None = None
) -> tuple[Any, ImageProcessor]:
    """Return a transformers model with trained weights and its image processor, without running remote code.

    Args:
        source: Names the model, and any weights that replace its own.
        name: The setting that chose the model, for messages.
        auto_class: The class of transformers that loads it.
        optional_prefix: A submodule that is set to None if the checkpoint lacks it.
    """
    transformers = import_extra("transformers", "transformers")
    location = str(Path(source.name).expanduser())
    fix = f"Give {name}.name the name of a model for this task, or a directory with its model and its image processor."
    check_architecture(source.name, auto_class, name)
    with wrap_hub_errors(source.name, "transformers", fix), torch.random.fork_rng([]), _defer_load_report():
        processor = transformers.AutoImageProcessor.from_pretrained(location, trust_remote_code=False)
        network, loading_info = getattr(transformers, auto_class).from_pretrained(
            location, trust_remote_code=False, output_loading_info=True, dtype=torch.float32
        )
    missing = sorted(loading_info["missing_keys"])
    if unused := sorted(
        key for key in loading_info["unexpected_keys"] if not key.endswith(".num_batches_tracked")
    ):
        log.info("%d tensors of %s are unused, such as %s.", len(unused), source.name, unused[0])
    if state := _read_weights(source, name, is_timm_model=False):
        network = _load_transformers_state(network, state, f"{source.weights} does not fit {source.name}")
    elif optional_prefix and missing and all(key.startswith(f"{optional_prefix}.") for key in missing):
        setattr(network, optional_prefix, None)
    elif missing:
        raise AdvattackError(
            f"{source.name} has no trained {missing[0]}, so its predictions would be random. Name a fine-tuned model."
        )
    return network, processor


@contextmanager
def _defer_load_report() -> Iterator[None]:
    """Show transformers' table of missing and unused tensors only if loading fails, as its errors refer to it."""
    logger, reports = logging.getLogger("transformers.modeling_utils"), list[logging.LogRecord]()

    def hold_report(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            reports.append(record)
        return not is_report

    logger.addFilter(hold_report)
    try:
        yield
        reports.clear()
    finally:
        logger.removeFilter(hold_report)
        for record in reports:
            logger.handle(record)


def read_class_names(network: Any) -> ClassNames | None:
    """Return the class names in a transformers model's config."""
    return infer_class_names([network.config.id2label[index] for index in range(network.config.num_labels)])


def wrap_pretrained(
    network: Any, processor: ImageProcessor, source: PublishedOptions, name: str, names: ClassNames | None
) -> Classifier:
    """Return the result of `load_pretrained` as a `Classifier` that reproduces the processor."""
    with wrap_errors(
        f"Cannot reproduce the preprocessing of {source.name}", f"Wrap it, and pass it as {name}=callable."
    ):
        preprocessing = read_processor_preprocessing(processor, _get_channel_count(network.config))
    if is_patch_processor(processor):
        register_patch_input(network, processor.patch_size)
    return _create_classifier(network, source, preprocessing, name, names)


def _get_channel_count(config: object) -> int:
    return getattr(getattr(config, "vision_config", config), "num_channels", 3)


def _load_transformers_state(network: Any, state: State, error_prefix: str) -> Any:
    """Return `network` with the weights `state`. transformers loads them, as it renames the keys of its files."""
    config = network.config
    heads = [match for key in state if (match := re.fullmatch(r"(.*\.)?classifier\.(\d\.)?weight", key))]
    if head := min(heads, key=lambda match: rank_prefix(match[0]), default=None):
        # A different count resets the class names.
        config.num_labels, wrapper = len(state[head[0]]), head[1] or ""
        state = {key.removeprefix(wrapper): value for key, value in state.items() if key.startswith(wrapper)}
    with wrap_errors(error_prefix, "Check that both are the same architecture."):
        network, loading_info = type(network).from_pretrained(
            None, config=config, state_dict=state, output_loading_info=True, dtype=torch.float32
        )
        if missing := sorted(loading_info["missing_keys"]):
            raise ValueError(f"it lacks {len(missing)} tensors, such as {missing[0]}")
        if unused := sorted(loading_info["unexpected_keys"]):
            raise ValueError(
                f"the model has no parameter for {len(unused)} of its tensors, such as {unused[0]}"
            )
    return network


def infer_class_names(labels: list[str]) -> ClassNames | None:
    """Return the class names for a model's own `labels`: ImageNet's if they are, None for placeholders."""
    if len(labels) < 2 or all(re.fullmatch(r"LABEL_\d+", label) for label in labels):
        return None
    if len(labels) == IMAGENET_CLASSES:
        imagenet = ClassNames.from_imagenet()
        pairs = zip(labels, imagenet.synonyms, strict=True)
        if sum(label.replace("_", " ") in synonyms for label, synonyms in pairs) > 900:
            return imagenet
    return ClassNames.from_descriptions(labels)


def _create_classifier(
    network: nn.Module,
    source: PublishedOptions,
    preprocessing: Preprocessing,
    name: str,
    names: ClassNames | None,
) -> Classifier:
    """Use the user's `resize` and `crop` if either is set, else the geometry that reproduces the library's."""
    default_size = preprocessing.crop if source.resize and not source.crop else None
    with wrap_errors(
        f"Cannot apply the {name}'s settings to {source.name}", f"Check {name}.resize and {name}.crop."
    ):
        interface = source.build_interface(**preprocessing.settings, size=default_size)
    classifier = Classifier(network, interface, hash_module(network), name, names)
    if geometry := interface.infer_geometry():
        classifier.resize_crop = ResizeCrop(*geometry, interface.interpolation, preprocessing.library)
        return classifier
    for resize_crop in preprocessing.candidates:
        classifier.resize_crop = resize_crop
        if is_equivalent(classifier, preprocessing.transform):
            return classifier
    raise AdvattackError(
        f"Cannot reproduce the preprocessing of {source.name}: its geometry is more than resize and center crop. "
        f"Set {name}.resize and {name}.crop to replace the geometry, or pass your own pipeline as {name}=callable."
    )
