"""The check of a classifier on real images, and the class order that its predictions select."""

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data.readers.reader_image_folder import find_images_and_targets
from torchvision.datasets import ImageFolder

from advattack import AdvattackError
from advattack.data.image_directory import ImageDirectory
from advattack.data.in_memory_images import InMemoryImages
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.models.inputs import check_on_images, load_model_images


def load_classifier(model, **settings):
    return InMemoryClassifier(model=model, **settings).load("images", torch.device("cpu"))


def make_grey_classifier(grey_values, **settings):
    """Return a classifier whose class `i` is the grey level `grey_values[i]`, of 255."""
    return load_classifier(
        lambda images: -np.abs(255 * images.mean((1, 2, 3))[:, None] - grey_values), **settings
    )


def make_grey_images(grey_values, labels=None, **settings):
    return InMemoryImages(
        images=np.tile(np.uint8(grey_values).reshape(-1, 1, 1, 1), (1, 3, 8, 8)), labels=labels, **settings
    )


def save_grey_images(root, grey_values_by_directory, count=4):
    for directory, level in grey_values_by_directory.items():
        (root / directory).mkdir(parents=True)
        for index in range(count):
            Image.new("RGB", (8, 8), (level,) * 3).save(root / directory / f"{index}.png")
    return ImageDirectory(path=root)


def run_check(classifier, dataset):
    images = load_model_images(classifier, dataset)
    check_on_images(classifier, images)
    return images


@pytest.mark.parametrize("labels", [[0] * 32 + [1] * 8, None])
def test_constant_predictions_name_input_range(labels):
    def classify_brightness(images):  # expects 0..255
        return images.mean((1, 2, 3)) - 128

    dataset = make_grey_images([60] * 32 + [200] * 8, labels)
    run_check(load_classifier(classify_brightness, input_range=(0, 255)), dataset)
    with pytest.raises(AdvattackError, match=r"classifier\.input_range \(now \[0,1\]\)"):
        run_check(load_classifier(classify_brightness), dataset)


def test_unlabelled_images_of_one_class_pass():
    assert len(run_check(make_grey_classifier([60, 200]), make_grey_images([60] * 10))) == 10


def test_sound_classifier_needs_few_queries():
    classifier = make_grey_classifier([60, 200])
    run_check(classifier, make_grey_images([60, 200] * 50, [0, 1] * 50))
    assert classifier.query_count.count == 14


def test_multi_label_head_is_refused():
    def score_labels(images):
        return np.tile([0.97, 0.95, 0.02], (len(images), 1))

    for outputs in ("logits", "probabilities"):
        with pytest.raises(AdvattackError, match=r"multi-label head: .* several above"):
            run_check(load_classifier(score_labels, outputs=outputs), make_grey_images([60, 200]))


def test_declared_multi_label_head_is_refused():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    model.config = type("Config", (), {"problem_type": "multi_label_classification"})
    with pytest.raises(AdvattackError, match="multi-label head: its config"):
        run_check(load_classifier(model), make_grey_images([60, 200]))


@pytest.mark.parametrize(("width", "is_normalized"), [(512, False), (100, True)])
def test_embedding_is_refused_unless_its_outputs_are_declared_classes(width, is_normalized):
    def embed_images(images):
        features = -np.abs(images.mean((1, 2, 3))[:, None] - np.linspace(0, 1, width))
        return features / np.linalg.norm(features, axis=1, keepdims=True) if is_normalized else features

    with pytest.raises(AdvattackError, match=rf"embedding model.*dataset\.classes={width}"):
        run_check(load_classifier(embed_images), make_grey_images([60, 200]))
    assert (
        len(run_check(load_classifier(embed_images), make_grey_images([60, 200], classes=width)).class_names)
        == width
    )


@pytest.mark.parametrize("library", ["timm", "torchvision"])
@pytest.mark.parametrize("names", [("bent", "grade2", "grade10"), ("ant", "Bee"), tuple(map(str, range(12)))])
def test_predictions_select_the_class_order(tmp_path, library, names):
    grey_values = {name: 20 * index for index, name in enumerate(names)}
    dataset = save_grey_images(tmp_path, grey_values, count=2)
    indices = (
        find_images_and_targets(str(tmp_path))[1] if library == "timm" else ImageFolder(tmp_path).class_to_idx
    )
    images = run_check(make_grey_classifier([grey_values[name] for name in indices]), dataset)
    assert images.class_names == tuple(indices)
    assert images.labels.tolist() == [indices[source.split("/")[0]] for source in images.sources]


def test_undecided_class_order_is_refused(tmp_path):
    dataset = save_grey_images(tmp_path, {"a": 0, "b": 50, "c": 100, "grade2": 200, "grade10": 200})
    with pytest.raises(AdvattackError, match=r"'grade10' before 'grade2'.*dataset\.classes"):
        run_check(make_grey_classifier([0, 50, 100, 200, 250]), dataset)


@pytest.mark.parametrize(
    ("grey_values", "classes"), [([60, 200], None), ([60, 200, 250], None), ([60, 200, 250], [*"abc"])]
)
def test_year_directories_are_named_as_the_cause(tmp_path, grey_values, classes):
    dataset = save_grey_images(tmp_path, {"2023/a": 60, "2023/b": 200, "2024/a": 60, "2024/b": 200})
    with pytest.raises(AdvattackError, match=r"2023, 2024 were read as the classes.*\(a, b\)") as error:
        run_check(make_grey_classifier(grey_values, classes=classes), dataset)
    assert "preprocessing" not in str(error.value)


def test_alternatives_are_remapped_and_count_as_agreement(tmp_path):
    save_grey_images(tmp_path, {"x": 0, "y": 100}, count=1)
    (tmp_path / "labels.csv").write_text("file,label\nx/0.png,ant;owl\ny/0.png,ant;cat\n")
    classifier = make_grey_classifier([0, 200, 100, 250], classes=["owl", "fox", "cat", "ant"])
    images = run_check(classifier, ImageDirectory(annotations=tmp_path / "labels.csv"))
    assert (images.labels.tolist(), images.alternatives.tolist()) == ([3, 3], [[0], [2]])
