"""A dataset's images, resized for one classifier and labelled with its classes."""

import itertools
from collections.abc import Sequence

import numpy as np
import torch
from PIL import ImageOps
from scipy.special import bdtrc

from advattack.data.accepted_labels import is_accepted
from advattack.data.image_collection import ImageCollection, convert_image, to_array
from advattack.data.images import ImageDataset, Split, get_default_class_names
from advattack.errors import AdvattackError, suggest_name, wrap_errors
from advattack.imaging import to_image
from advattack.models.checks import (
    check_classifier,
    check_not_embedding,
    count_classes,
    get_min_agreement,
    is_embedding_width,
    is_near_chance,
    make_agreement_error,
    make_constant_error,
)
from advattack.models.class_names import IMAGENET_CLASSES, WORDNET_ID, ClassNames, sort_naturally
from advattack.models.classifier import Classifier
from advattack.models.common_view import fit_to_common_view, read_resized

MAX_CHECKED_IMAGES = 48
CHECK_BATCH_SIZE = 4
SIGNIFICANCE_LEVEL = 0.05


def load_model_images(
    classifier: Classifier, dataset: ImageDataset, split: Split = "test", hold_out: bool | None = None
) -> ImageCollection:
    """Return resized images whose crops have one shape, with a class name for each of the model's outputs.

    Args:
        classifier: The model that determines the size and the classes.
        dataset: The images.
        split: "train" or "test".
        hold_out: Whether to divide an unsplit dataset. By default all of it is for testing, unless `split` is
            "train" or `advattack train` made the model.

    Raises:
        AdvattackError: The split is empty, or its classes do not map to the model's.
    """
    if hold_out is None:
        hold_out = classifier.trained_here or split == "train"
    images = dataset.open_images(split, hold_out)
    if not len(images):
        raise AdvattackError(f"The dataset has too few images to leave any to {split} on. Add more.")
    images = resize_for_model(images, classifier)
    example = _to_input_tensor(read_crops(classifier, images, [0, len(images) - 1]), classifier)
    return _map_to_model_classes(
        images, classifier, count_classes(classifier, example, len(images.class_names) or None)
    )


def read_crops(
    classifier: Classifier, images: ImageCollection, indices: Sequence[int] | np.ndarray
) -> np.ndarray:
    """Return the network's view of the resized images at `indices`: uint8 (N, channels, height, width)."""
    crops = [image[get_crop_slices(classifier, image)] for image in map(images.read, indices)]
    return np.stack(crops)


def get_crop_slices(classifier: Classifier, image: np.ndarray) -> tuple[slice, slice, slice]:
    """Return the slices that select the network's view from a resized (channels, height, width) `image`."""
    top, left, height, width = classifier.get_crop_box(*image.shape[1:])
    return slice(None), slice(top, top + height), slice(left, left + width)


@torch.no_grad()
def check_on_images(classifier: Classifier, images: ImageCollection, check: bool = True) -> None:
    """Refuse a classifier that is wrongly described, unless `check` is off.

    Queries stop as soon as the predictions rule that out, and after `MAX_CHECKED_IMAGES` images at the latest.
    """
    if not check:
        return
    class_count = len(images.class_names)
    if (dataset_class_count := images.dataset_class_count) and dataset_class_count < class_count:
        raise _make_class_count_error(classifier, class_count, dataset_class_count, images)
    sample = _sample_images(images, MAX_CHECKED_IMAGES)
    first_batch = _to_input_tensor(
        read_crops(classifier, sample, range(min(CHECK_BATCH_SIZE, len(sample)))), classifier
    )
    outputs = check_classifier(classifier, first_batch)
    if images.labels is None and classifier.classes is None and not images.has_model_labels:
        check_not_embedding(classifier, outputs)
    predicted = _decode_predictions(classifier, outputs)
    while len(predicted) < len(sample) and not _is_conclusive(sample, predicted):
        batch = range(len(predicted), min(len(predicted) + CHECK_BATCH_SIZE, len(sample)))
        predicted = np.concatenate([predicted, _predict_classes(classifier, sample, batch)])
    sample = sample.select(range(len(predicted)))
    if sample.labels is not None:
        agreement = _compute_balanced_accuracy(sample, predicted)
        if is_near_chance(agreement, class_count):
            raise make_agreement_error(
                classifier, agreement, class_count, "the test labels", images.label_hint
            )
    if len(np.unique(predicted)) == 1:
        _check_not_constant(classifier, sample, int(predicted[0]), first_batch)
    if images.is_order_assumed:
        raise _make_order_error(classifier, images)


def _sample_images(images: ImageCollection, count: int) -> ImageCollection:
    """Return up to `count` images, shuffled so that any prefix is spread over the classes."""
    sample = images.select(np.random.RandomState(0).permutation(images.get_balanced_indices(count)))
    return sample.select(np.argsort(sample.get_ranks_in_class(), kind="stable"))


@torch.no_grad()
def _predict_classes(classifier: Classifier, images: ImageCollection, indices: Sequence[int]) -> np.ndarray:
    with wrap_errors(f"The {classifier.name} failed"):
        return (
            classifier(_to_input_tensor(read_crops(classifier, images, indices), classifier))
            .argmax(1)
            .cpu()
            .numpy()
        )


def _decode_predictions(classifier: Classifier, outputs: torch.Tensor) -> np.ndarray:
    """Return the (N,) top classes of (N, outputs) raw outputs, where a single output is a label or class 1's score."""
    if outputs.shape[1] > 1:
        return outputs.argmax(1).cpu().numpy()
    threshold = 0.5 if classifier.interface.outputs == "probabilities" else 0
    return (outputs if classifier.labels_only else outputs > threshold)[:, 0].long().cpu().numpy()


def _is_conclusive(sample: ImageCollection, predicted: np.ndarray) -> bool:
    """Whether predictions for the first images of `sample` vary, and agree significantly with any labels."""
    if len(np.unique(predicted)) == 1:
        return False
    if sample.labels is None:
        return True
    accuracy = _compute_balanced_accuracy(sample.select(range(len(predicted))), predicted)
    min_agreement = get_min_agreement(len(sample.class_names))
    p_value = bdtrc(round(accuracy * len(predicted)) - 1, len(predicted), min_agreement)
    return bool(p_value < SIGNIFICANCE_LEVEL)


def _compute_balanced_accuracy(images: ImageCollection, predicted: np.ndarray) -> float:
    """Return the mean of the classes' accuracies, which a majority class cannot inflate."""
    assert images.labels is not None
    is_correct = is_accepted(predicted, images.labels, images.alternatives)
    return float(np.mean([is_correct[images.labels == label].mean() for label in np.unique(images.labels)]))


def _check_not_constant(
    classifier: Classifier, sample: ImageCollection, predicted: int, example: torch.Tensor
) -> None:
    """All of `sample` may be of one class. A sound model then predicts another for some extreme image."""
    class_name = sample.class_names[predicted] if 0 <= predicted < len(sample.class_names) else str(predicted)
    if sample.labels is not None:
        if _count_correct(sample, np.full(len(sample), predicted)) == len(sample):
            return
        raise make_constant_error(
            classifier, class_name, f"all {len(sample)} checked images of several classes"
        )
    for probes in _make_extreme_images(example[0]).split(CHECK_BATCH_SIZE):
        with wrap_errors(f"The {classifier.name} failed"):
            if (classifier(probes).argmax(1) != predicted).any():
                return
    inputs = f"all {len(sample)} checked images, and for plain colours and noise"
    raise make_constant_error(classifier, class_name, inputs)


def _make_extreme_images(image: torch.Tensor) -> torch.Tensor:
    """Return the corners of the colour cube, noise, and the negative and flips of a (channels, height, width) image."""
    corners = torch.tensor(list(itertools.product((0.0, 1.0), repeat=len(image))))
    uniform = corners[:, :, None, None].expand(-1, *image.shape)
    noise = torch.rand(image.shape, generator=torch.Generator().manual_seed(0)).round()
    others = torch.stack([noise.to(image.device), 1 - image, image.flip(1), image.flip(2)])
    return torch.cat([uniform.to(image.device), others])


def _to_input_tensor(pixels: np.ndarray, classifier: Classifier) -> torch.Tensor:
    return torch.from_numpy(pixels).to(classifier.scale.device) / 255


def resize_for_model(images: ImageCollection, classifier: Classifier) -> ImageCollection:
    """Return `images` at the size at which `classifier` is attacked. Their crops have one shape."""
    if classifier.resize_crop and classifier.resize_crop.has_variable_view:
        return fit_to_common_view(images, classifier)
    channels: int | None = classifier.interface.channels
    size = None
    # A benchmark's small images are attacked as they are, and a model that only has a size stretches them.
    keeps_size = images.has_uniform_size and not classifier.resize_crop
    has_size = classifier.resize_crop or classifier.interface.size
    if keeps_size or not (channels and has_size):
        dataset_channels, *sides = images.infer_shape()
        channels = dataset_channels if keeps_size else channels or dataset_channels
        size = None if keeps_size or has_size else (sides[1], sides[0])

    def read_image(index: int) -> np.ndarray:
        if size:  # the model declares no size, so the file must be exactly its input
            return to_array(ImageOps.fit(to_image(convert_image(images.read(index), channels)), size))
        if keeps_size:
            return convert_image(images.read(index), channels)
        return read_resized(images, index, classifier, channels)

    return images.replace(read=read_image)


def _map_to_model_classes(
    images: ImageCollection, classifier: Classifier, class_count: int
) -> ImageCollection:
    """Return `images` with the model's class indices as labels, matched by name where both sides have names."""
    dataset_names, model_names = images.class_names, classifier.names
    default_names = get_default_class_names(class_count)
    has_equal_count = len(dataset_names) == class_count
    has_wordnet_ids = dataset_names and all(map(WORDNET_ID.match, dataset_names))
    if model_names is None and class_count == IMAGENET_CLASSES and has_wordnet_ids:
        model_names = ClassNames.from_imagenet()
    if images.labels is None:
        fallback_names = model_names.names if model_names else default_names
        return images.replace(class_names=dataset_names if has_equal_count else fallback_names)
    if model_names and not (images.has_model_labels and has_equal_count):
        present_names = {label: dataset_names[label] for label in images.get_present_classes()}
        if model_indices := _match_by_name(
            present_names, model_names, has_equal_count, classifier.name, images.label_hint
        ):
            new_indices = np.zeros(len(dataset_names), np.int64)
            new_indices[list(present_names)] = model_indices
            return images.remap_labels(new_indices, model_names.names)
    if len(dataset_names) > class_count:
        raise _make_class_count_error(classifier, class_count, len(dataset_names), images)
    if images.has_model_labels and model_names and dataset_names == default_names:
        return images.replace(class_names=model_names.names)
    if has_equal_count and images.is_order_assumed:
        images = _choose_class_order(images, classifier)
    return images.replace(
        class_names=images.class_names + default_names[len(dataset_names) :],
        dataset_class_count=len(dataset_names),
    )


def _choose_class_order(images: ImageCollection, classifier: Classifier) -> ImageCollection:
    """Label the images in torchvision's class order or in timm's, whichever the model's predictions follow.

    The model is queried only if the orders differ. If it follows neither, `is_order_assumed` stays set.
    """
    assert images.labels is not None
    timm_names = sort_naturally(images.class_names)
    timm_indices = {name: index for index, name in enumerate(timm_names)}
    reordered = images.remap_labels(np.array([timm_indices[name] for name in images.class_names]), timm_names)
    differing = np.flatnonzero(reordered.labels != images.labels)
    if not len(differing):
        return images.replace(is_order_assumed=False)
    indices = differing[
        np.random.RandomState(0).permutation(
            images.select(differing).get_balanced_indices(MAX_CHECKED_IMAGES)
        )
    ]
    candidates, correct_counts = (images.replace(is_order_assumed=False), reordered), np.zeros(2, np.int64)
    for batch in itertools.batched(indices.tolist(), 2 * CHECK_BATCH_SIZE):
        predicted = _predict_classes(classifier, images, batch)
        for candidate_index, candidate in enumerate(candidates):
            correct_counts[candidate_index] += _count_correct(candidate.select(batch), predicted)
        if bdtrc(correct_counts.max() - 1, correct_counts.sum(), 0.5) < SIGNIFICANCE_LEVEL / 10:
            break
    is_decided = correct_counts.max() > 2 * correct_counts.min()
    return candidates[correct_counts.argmax()] if is_decided else images


def _count_correct(images: ImageCollection, predicted: np.ndarray) -> int:
    assert images.labels is not None
    return int(is_accepted(predicted, images.labels, images.alternatives).sum())


def _make_order_error(classifier: Classifier, images: ImageCollection) -> AdvattackError:
    pairs = zip(images.class_names, sort_naturally(images.class_names), strict=True)
    first, second = next(pair for pair in pairs if pair[0] != pair[1])
    return AdvattackError(
        f"torchvision numbers the class {first!r} before {second!r} and timm after it, and the {classifier.name}'s "
        "predictions follow neither order. List the classes in the model's order in dataset.classes."
    )


def _match_by_name(
    present_names: dict[int, str], model_names: ClassNames, has_equal_count: bool, role: str, label_hint: str
) -> list[int] | None:
    """Return the model's index for each of `present_names`, or None if the dataset's order is the model's."""
    matches_by_label = {label: model_names.match_name(name) for label, name in present_names.items()}
    if all(len(matches) == 1 for matches in matches_by_label.values()):
        return [matches[0] for matches in matches_by_label.values()]
    if all(name.isdecimal() and int(name) < len(model_names.names) for name in present_names.values()):
        return [int(name) for name in present_names.values()]
    if has_equal_count and all(label in matches for label, matches in matches_by_label.items() if matches):
        return None
    label, matches = next(
        (label, matches) for label, matches in matches_by_label.items() if len(matches) != 1
    )
    if matches:
        hint = (
            f"could be the {role}'s {' or '.join(repr(model_names.names[index]) for index in matches[:4])}."
        )
    else:
        hint = suggest_name(present_names[label], model_names.names)
        hint = f"is not one of the {role}'s {len(model_names.names):,} classes. {hint if len(hint) < 200 else ''}"
    raise AdvattackError(
        f"The class {present_names[label]!r} {hint.strip()} Name it as the model does, or by its number or WordNet id; "
        f"or list the model's classes in order in dataset.classes. {label_hint}".strip()
    )


def _make_class_count_error(
    classifier: Classifier, class_count: int, dataset_class_count: int, images: ImageCollection
) -> AdvattackError:
    are_indices = dataset_class_count < class_count and all(name.isdecimal() for name in images.class_names)
    fix = (
        f"If the labels are the model's class indices, set dataset.classes={class_count}."
        if are_indices
        else "For your own images, list the model's classes in order in dataset.classes."
    )
    if class_count > dataset_class_count and is_embedding_width(class_count):
        fix += " If the outputs are an embedding, add the model's classification head."
    cause = images.label_hint or f"Check {classifier.name}= and dataset=. {fix}"
    return AdvattackError(
        f"The {classifier.name} has {class_count} classes, and the images have {dataset_class_count}. {cause}"
    )
