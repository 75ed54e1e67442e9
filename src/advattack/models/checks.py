"""Sanity checks on a few inputs, so that a wrong setting stops a run instead of inflating its success rate."""

import math

import torch
from torch import Tensor

from advattack.data.images import MAX_CLASSES
from advattack.errors import AdvattackError, wrap_errors
from advattack.models.classifier import Classifier
from advattack.models.classifier_sources import ClassifierSource
from advattack.models.generator import Generator
from advattack.models.task_metadata import MULTI_LABEL

CONFIDENT_SCORE = 0.9
MIN_MULTI_LABEL_FRACTION = 0.25  # of the images
MIN_UNIT_EMBEDDING_WIDTH = 8
EMBEDDING_WIDTH_STEP = 32  # feature widths are multiples of it (384, 512, 1280), and class counts seldom are


def count_classes(classifier: Classifier, pixels: Tensor, expected: int | None = None) -> int:
    """Run the classifier once, validate its output shape, and return its class count. check=false needs it too.

    Args:
        classifier: If it returns only labels and declares no classes, its `classes` is set to `expected`.
        pixels: Float (N, channels, height, width) in 0..1.
        expected: The dataset's class count.
    """
    name, shape = classifier.name, "x".join(map(str, pixels.shape[1:]))
    fix = f"Check {name}.size, {name}.channels and {name}.layout."
    with torch.no_grad(), wrap_errors(f"The {name} failed on {shape} images", fix):
        outputs = classifier.compute_raw_outputs(pixels)
    if outputs.ndim != 2 or len(outputs) != len(pixels) or not 1 <= outputs.shape[1] <= MAX_CLASSES:
        raise AdvattackError(
            f"The {name} returned shape {tuple(outputs.shape)} for {len(pixels)} images. It must return one "
            f"score a class, (images, classes), for up to {MAX_CLASSES:,} classes. If it has several outputs, "
            f"name the scores in {name}.output."
        )
    if classifier.labels_only and outputs.shape[1] == 1:
        classifier.classes = classifier.classes or expected
        if (outputs % 1).any():
            raise AdvattackError(
                f"The {name}'s one output is a score, not a label. Set {name}.outputs=logits."
            )
        if classifier.classes is None:
            raise AdvattackError(
                f"The {name} gives only labels. Say how many there are, as in {name}.classes=10."
            )
        return classifier.classes
    classes = max(2, outputs.shape[1])
    if classifier.interface.classes is not None and classifier.classes != classes:
        raise AdvattackError(
            f"The {name} has {classes} classes, and {name}.classes has {classifier.classes}."
        )
    return classes


def check_classifier(classifier: Classifier, pixels: Tensor) -> Tensor:
    """As `check_repeatable`, and verify that the outputs are a single-label head's, of the declared kind."""
    outputs = check_repeatable(classifier, pixels)
    if not classifier.labels_only:
        check_single_label(classifier, outputs)
        _check_output_type(outputs, classifier.interface.outputs, classifier.name)
    return outputs


@torch.no_grad()
def check_repeatable(classifier: Classifier, pixels: Tensor) -> Tensor:
    """Verify that outputs are finite, repeatable and independent of the batch.

    Args:
        pixels: (N, channels, height, width) in 0..1. A sound model is queried with 2N images.

    Returns:
        The (N, outputs) raw outputs for `pixels`.
    """
    name = classifier.name
    # The first half twice over: a repeat and another batch composition in one query.
    repeated = torch.arange(len(pixels), device=pixels.device) % math.ceil(len(pixels) / 2)
    with wrap_errors(f"The {name} failed"):
        outputs = classifier.compute_raw_outputs(pixels)
        regrouped = classifier.compute_raw_outputs(pixels[repeated])
        is_stable = torch.allclose(outputs[repeated], regrouped, rtol=1e-4, atol=1e-5)
        second_outputs = outputs if is_stable else classifier.compute_raw_outputs(pixels)
    if outputs.isnan().any() or outputs.isposinf().any():
        raise AdvattackError(f"The {name} returned NaN or infinity. Check its weights and {name}.std.")
    if not torch.allclose(outputs, second_outputs, rtol=1e-4, atol=1e-5):
        raise AdvattackError(
            f"The {name} gives different outputs for the same images. Switch off its dropout or noise."
        )
    if not torch.allclose(outputs[repeated], regrouped, rtol=1e-2, atol=1e-2):
        raise AdvattackError(
            f"The {name}'s output for an image depends on the rest of the batch. Put its batch norm in evaluation mode."
        )
    return outputs


def check_single_label(classifier: Classifier, outputs: Tensor) -> None:
    """Refuse a multi-label head, by its transformers config or by its (N, outputs) raw `outputs`."""
    configs = (getattr(module, "config", None) for module in classifier.network.modules())
    is_declared = any(getattr(config, "problem_type", None) == MULTI_LABEL for config in configs)
    is_sigmoid = bool(((outputs >= 0) & (outputs <= 1)).all())
    has_several_labels = (outputs > CONFIDENT_SCORE).sum(1) > 1
    if is_declared and outputs.shape[1] > 1:
        evidence = f"its config has problem_type={MULTI_LABEL}"
    elif is_sigmoid and has_several_labels.float().mean() >= MIN_MULTI_LABEL_FRACTION:
        evidence = f"its outputs lie in 0..1, with several above {CONFIDENT_SCORE} for one image"
    else:
        return
    raise AdvattackError(
        f"The {classifier.name} looks like a multi-label head: {evidence}. A change of the top class is no "
        "failure of such a model: use task=multilabel, with `evaluate` or `run space=natural`. To grade its top "
        "class regardless, set task=classification check=false."
    )


def check_not_embedding(classifier: Classifier, outputs: Tensor) -> None:
    """Refuse (N, outputs) raw `outputs` that look like feature vectors. For use where nothing names the classes."""
    width, name = outputs.shape[1], classifier.name
    if classifier.interface.outputs != "logits":
        return
    if width >= MIN_UNIT_EMBEDDING_WIDTH and ((outputs.norm(dim=1) - 1).abs() < 1e-2).all():
        evidence = "have unit length"
    elif is_embedding_width(width):
        evidence = "are as many as a feature layer's"
    else:
        return
    raise AdvattackError(
        f"The {name} looks like an embedding model: its {width:,} outputs {evidence}, and no label shows that "
        f"they are classes. Add the model's head, or use task=verification. If they are class "
        f"scores, set dataset.classes={width}."
    )


def is_embedding_width(width: int) -> bool:
    """Return whether `width` is more typical of a feature layer than of a class count."""
    return width >= 2 * EMBEDDING_WIDTH_STEP and width % EMBEDDING_WIDTH_STEP == 0


def make_constant_error(classifier: Classifier, class_name: str, inputs: str) -> AdvattackError:
    """Return the error for a classifier that predicts `class_name` for all of the described `inputs`."""
    return AdvattackError(
        f"The {classifier.name} predicts the class {class_name!r} for {inputs}, so no attack could change its "
        f"prediction. {describe_mismatch(classifier)}. To go on regardless, set check=false."
    )


def _check_output_type(outputs: Tensor, declared: str, name: str) -> None:
    has_one_output = outputs.shape[1] == 1
    in_range = bool(((outputs >= 0) & (outputs <= 1 + 1e-2)).all())
    if in_range and (has_one_output or ((outputs.sum(1) - 1).abs() < 1e-2).all()):
        actual, reason = "probabilities", "lie in 0..1" if has_one_output else "sum to 1"
    elif has_one_output and (outputs >= 0).all() and not (outputs % 1).any():
        actual, reason = "labels", "are whole numbers"
    else:
        actual, reason = "logits", "are not a distribution"
    if actual != declared:
        raise AdvattackError(
            f"The {name}'s outputs {reason}, so they look like {actual}. Set {name}.outputs={actual}."
        )


def check_agreement(
    classifier: Classifier, predicted: Tensor, labels: Tensor, classes: int, inputs: str
) -> None:
    """Refuse near-chance accuracy on clean inputs, which would make any attack look successful.

    Args:
        classifier: The model, for the message.
        predicted: (N,) predicted classes.
        labels: (N,) true classes.
        classes: The class count.
        inputs: Describes the images in the message.
    """
    agreement = float((predicted == labels).float().mean())
    if is_near_chance(agreement, classes):
        cause = f"{describe_mismatch(classifier)}, and generator.output_range if you set a generator."
        raise make_agreement_error(classifier, agreement, classes, inputs, cause)


def make_agreement_error(
    classifier: Classifier, agreement: float, class_count: int, inputs: str, cause: str = ""
) -> AdvattackError:
    """Return the error for an `agreement` near chance on `inputs`. `cause` replaces the default advice."""
    cause = cause or (
        f"{describe_mismatch(classifier)}. If the classes are in another order, list them in the model's "
        "order in dataset.classes."
    )
    return AdvattackError(
        f"The {classifier.name} agrees with only {agreement:.0%} of {inputs}, and chance is {1 / class_count:.0%}. "
        f"{cause} To go on regardless, set check=false."
    )


def describe_mismatch(classifier: Classifier) -> str:
    """Return a sentence, without its period, on why a model may disagree with the ground truth."""
    if not isinstance(classifier.interface, ClassifierSource):
        return (
            "It brings its own preprocessing, so check that it was trained on such images, with these classes"
        )
    low, high = classifier.interface.input_range
    return (
        f"The preprocessing or label order is probably wrong: check {classifier.name}.input_range "
        f"(now [{low:g},{high:g}]), .mean, .std, .bgr and .layout"
    )


def is_near_chance(agreement: float, classes: int) -> bool:
    """Return whether the accuracy `agreement` is below `get_min_agreement(classes)`."""
    return agreement < get_min_agreement(classes)


def get_min_agreement(class_count: int) -> float:
    """Return the accuracy that is 30% of the way from chance to perfect."""
    return 1 / class_count + 0.3 * (1 - 1 / class_count)


@torch.no_grad()
def sample_images(generator: Generator, z: Tensor, labels: Tensor) -> Tensor:
    """Return `generator.generate_unrounded(z, labels)` after validating its shape. check=false needs it too."""
    with wrap_errors(
        "The generator failed", "It is called as g(z, labels). Check generator.latent_dim and .classes."
    ):
        images = generator.generate_unrounded(z, labels)
    if images.ndim != 4 or len(images) != len(z) or images.shape[1] not in (1, 3):
        raise AdvattackError(
            f"The generator returned shape {tuple(images.shape)} for {len(z)} latents. It must return "
            "(images, 1 or 3 channels, height, width), or channels last with generator.layout=nhwc."
        )
    return images


def check_generator(generator: Generator, z: Tensor, labels: Tensor) -> None:
    """Verify that the images for `z` and `labels` are finite, repeatable, and within `output_range`."""
    images = sample_images(generator, z, labels)
    if not images.isfinite().all():
        raise AdvattackError("The generator returned NaN or infinity. Check its weights.")
    if not torch.allclose(images, sample_images(generator, z, labels), atol=1e-4):
        raise AdvattackError(
            "The generator makes different images from the same latent. Switch off its noise."
        )
    low, high = generator.output_range
    min_value, max_value = (float(bound) * (high - low) + low for bound in images.aminmax())
    outside_fraction = float(((images < -0.05) | (images > 1.05)).float().mean())
    is_compressed = max_value - min_value < 0.02 * (high - low)
    lacks_negative_values = low < 0 <= min_value and max_value - min_value > high / 2
    if outside_fraction > 0.02 or is_compressed or lacks_negative_values:
        raise AdvattackError(
            f"The generator's pixels run from {min_value:.3g} to {max_value:.3g}, but generator.output_range is "
            f"[{low:g},{high:g}]. Set it to the range that the generator was trained for."
        )
