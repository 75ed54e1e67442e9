"""Images resized, cropped and labelled for one model."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch import nn
from torchvision import transforms

from advattack import AdvattackError
from advattack.data.image_directory import ImageDirectory
from advattack.data.in_memory_images import InMemoryImages
from advattack.imaging import to_image
from advattack.models.classifier_sources import HubClassifier, InMemoryClassifier, TransformersClassifier
from advattack.models.inputs import check_on_images, get_crop_slices, load_model_images, read_crops

CPU = torch.device("cpu")


def create_noise(height, width, channels=3):
    return np.random.default_rng(height).integers(0, 256, (channels, height, width), np.uint8)


def load_pooling_classifier(outputs=3, **settings):
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs))
    return InMemoryClassifier(model=model, **settings).load("images", CPU)


def save_class_directories(root, *names, sizes=((16, 16),)):
    for name in names:
        (root / name).mkdir(exist_ok=True)
        for number, size in enumerate(sizes):
            to_image(create_noise(*size)).save(root / name / f"{number}.png")
    return ImageDirectory(path=root)


@given(st.integers(9, 90), st.integers(9, 90), st.integers(16, 23), st.sampled_from(["bilinear", "bicubic"]))
def test_declared_resize_and_crop_match_torchvision_and_are_idempotent(height, width, side, mode):
    classifier, image = (
        load_pooling_classifier(resize=side, crop=16, interpolation=mode),
        create_noise(height, width),
    )
    steps = [transforms.Resize(side, transforms.InterpolationMode(mode)), transforms.CenterCrop(16)]
    reference, resized = (
        transforms.Compose([*steps, transforms.PILToTensor()]),
        classifier.resize_image(image),
    )
    assert min(resized.shape[1:]) == side
    assert abs(resized.shape[1] / resized.shape[2] / (height / width) - 1) < 1 / 15
    for saved in (image, resized):
        assert np.array_equal(reference(to_image(saved)), resized[get_crop_slices(classifier, resized)])
    whole, crop = (
        torch.tensor(x)[None] / 255 for x in (resized, resized[get_crop_slices(classifier, resized)])
    )
    assert torch.equal(classifier.preprocess(whole), classifier.preprocess(crop))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("side", [12, 32, 75])
def test_generated_image_is_resized_as_its_exported_file_would_be(mode, side):
    classifier, image = (
        load_pooling_classifier(resize=side, crop=10, interpolation=mode),
        create_noise(16, 20),
    )
    pixels = (torch.tensor(image)[None] / 255).requires_grad_()
    actual, saved = classifier.resize_crop(pixels), classifier.resize_image(image)
    pixel_errors = (actual[0] * 255 - torch.tensor(saved[get_crop_slices(classifier, saved)])).abs()
    assert pixel_errors.max() < 1.01
    assert pixel_errors.mean() < 0.01
    assert torch.autograd.grad(actual.sum(), pixels)[0].any()


def test_timm_model_gets_its_published_preprocessing_and_the_head_of_its_weights(tmp_path):
    import timm

    network = timm.create_model("test_resnet", num_classes=3).eval()
    torch.save(
        {"state_dict": {f"model.{k}": v for k, v in network.state_dict().items()}}, tmp_path / "a.ckpt"
    )
    classifier = HubClassifier(name="timm/test_resnet", weights=tmp_path / "a.ckpt").load("images", CPU)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    for image in (create_noise(200, 301), create_noise(99, 70, 1)):
        reference, resized = (
            transform(to_image(image).convert("RGB"))[None],
            torch.tensor(classifier.resize_image(image))[None],
        )
        assert torch.allclose(classifier.preprocess(resized / 255), reference, atol=1e-5)
        assert torch.allclose(classifier(resized / 255), network(reference), atol=1e-5)
    assert classifier.class_names is None


def test_preprocessing_that_pads_is_refused_unless_the_user_sets_another(tmp_path):
    import timm

    network = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": "border"})
    timm.models.save_for_hf(network, tmp_path, safe_serialization=True)
    with pytest.raises(AdvattackError, match=r"more than resize.*Set classifier\.resize"):
        HubClassifier(name=f"local-dir:{tmp_path}").load("images", CPU)
    assert HubClassifier(name=f"local-dir:{tmp_path}", crop=32).load("images", CPU).resize_crop.crop == (
        32,
        32,
    )


def test_transformers_directory_provides_processor_and_names(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(**sizes, id2label={0: "dog, hound", 1: "cat"})
    network = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32}, crop_pct=0.9)
    for layer in (network, processor):
        layer.save_pretrained(tmp_path / "model")
    classifier, image = (
        TransformersClassifier(name=str(tmp_path / "model")).load("images", CPU),
        create_noise(50, 77),
    )
    expected = network(**processor(images=to_image(image), return_tensors="pt")).logits
    assert torch.allclose(
        classifier(torch.tensor(classifier.resize_image(image))[None] / 255), expected, atol=1e-5
    )
    assert load_model_images(
        classifier, save_class_directories(tmp_path, "Cats", "hound")
    ).labels.tolist() == [1, 0]
    network.resnet.save_pretrained(tmp_path / "model")
    with pytest.raises(AdvattackError, match="no trained classifier"):
        HubClassifier(name=str(tmp_path / "model")).load("images", CPU)


def test_transformers_model_takes_weights_as_it_saves_them_or_as_a_checkpoint_with_a_new_head(tmp_path):
    transformers = pytest.importorskip("transformers")

    def create_vit(**labels):
        sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
        config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes, **labels)
        return transformers.ViTForImageClassification(config).eval()

    def load_with_weights(weights):
        return HubClassifier(name=str(tmp_path / "base"), weights=tmp_path / weights).load("images", CPU)

    for layer in (create_vit(id2label={0: "dog", 1: "cat"}), transformers.ViTImageProcessor(size=16)):
        layer.save_pretrained(tmp_path / "base")
    tuned, wider, images = create_vit(num_labels=2), create_vit(num_labels=3), torch.rand(2, 3, 16, 16)
    tuned.save_pretrained(tmp_path / "tuned")
    state = {f"model.{key}": value for key, value in wider.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "a.ckpt")
    for file, network, names in [("tuned/model.safetensors", tuned, ("dog", "cat")), ("a.ckpt", wider, None)]:
        classifier = load_with_weights(file)
        assert torch.allclose(classifier(images), network(2 * images - 1).logits, atol=1e-6)
        assert classifier.class_names == names
    torch.save(dict(list(state.items())[1:]), tmp_path / "a.ckpt")
    with pytest.raises(AdvattackError, match=r"does not fit.*lacks 1 tensors"):
        load_with_weights("a.ckpt")


@pytest.mark.usefixtures("hub", "no_report")
def test_exports_are_adversarial_in_timm_pipeline(tmp_path, data_directory):
    for directory in sorted((data_directory / "photos/imagenet").iterdir())[::125]:
        (tmp_path / "photos").mkdir(exist_ok=True)
        (tmp_path / "photos" / directory.name).symlink_to(directory)
    check_model = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check_pipelines.py"))["check_model"]
    actual = check_model(tmp_path / "photos", "resnet18.a1_in1k", 4, 4, tmp_path)
    assert actual["same input"] == actual["same prediction"] == 4
    assert actual["adversarial in the pipeline"] == actual["exported"] > 0


def test_model_without_size_gets_cropped_images(tmp_path):
    for name, size in [("a", (60, 20)), ("b", (20, 40)), ("c", (30, 30))]:
        (tmp_path / name).mkdir()
        square = Image.new("RGB", size)
        square.paste("white", (size[0] // 2 - 5, size[1] // 2 - 5, size[0] // 2 + 5, size[1] // 2 + 5))
        square.save(tmp_path / name / "0.png")
    white = (
        read_crops(
            classifier := load_pooling_classifier(),
            load_model_images(classifier, ImageDirectory(path=tmp_path)),
            [0, 1],
        )[:, 0]
        > 127
    )
    assert white.shape == (2, 20, 20)
    assert white.any(1).sum(1).tolist() == white.any(2).sum(1).tolist() == [10, 10]


def test_model_size_applies_to_user_images_but_not_to_benchmarks(tmp_path):
    classifier = load_pooling_classifier(size=24)
    assert load_model_images(classifier, save_class_directories(tmp_path, *"abc", sizes=[(30, 50)])).read(
        0
    ).shape == (
        3,
        24,
        24,
    )
    assert load_model_images(classifier, InMemoryImages(images=torch.rand(2, 3, 8, 8))).read(0).shape == (
        3,
        8,
        8,
    )


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["ship"], [2]),
        (["Fire_Trucks", "cat"], [0, 1]),
        (["0", "2"], [0, 2]),
        (["a", "b", "c"], [0, 1, 2]),  # no name is known, so they keep their order
        (["cat", "fire truck", "ship"], [1, 0, 2]),
    ],
)
def test_directories_map_to_model_classes(tmp_path, names, labels):
    images = load_model_images(
        load_pooling_classifier(classes=["fire truck", "cat", "ship"]),
        save_class_directories(tmp_path, *names),
    )
    assert images.labels.tolist() == labels


def test_wordnet_ids_map_onto_any_imagenet_model(tmp_path):
    images = load_model_images(
        load_pooling_classifier(1000), save_class_directories(tmp_path, "n01443537", "n02012849-crane")
    )
    assert images.labels.tolist() == [1, 134]
    assert [images.class_names[label] for label in images.labels] == ["goldfish", "crane (n02012849)"]
    assert len(set(images.class_names)) == 1000


@pytest.mark.parametrize(
    ("classes", "names", "message"),
    [
        (["dog", "cat", "ship"], ["cat", "shipp"], "'shipp' is not one of.*Did you mean ship"),
        (["dog", "cat", "ship"], ["cat", "dog", "x"], "'x' is not one of"),
        (["Cat", "CAT", "ship"], ["cat"], "could be the classifier's 'Cat' or 'CAT'"),
        (None, ["a", "b"], "has 3 classes, and the images have 2"),
    ],
)
def test_unmatched_directories_raise(tmp_path, classes, names, message):
    classifier = load_pooling_classifier(classes=classes)
    with pytest.raises(AdvattackError, match=message):
        check_on_images(classifier, load_model_images(classifier, save_class_directories(tmp_path, *names)))


def test_flat_directory_is_unlabelled_with_model_names(tmp_path):
    save_class_directories(tmp_path, "loose", sizes=[(16, 16), (16, 20)])
    images = load_model_images(
        load_pooling_classifier(classes=[*"xyz"], crop=8), ImageDirectory(path=tmp_path / "loose")
    )
    assert (images.labels, images.class_names, images.get_source(1)) == (None, ("x", "y", "z"), "1.png")
    assert images.read(1).shape == (3, 8, 10)


def test_decomposed_unicode_directory_matches_its_class(tmp_path):
    dataset, names = save_class_directories(tmp_path, "cafe\u0301"), ["bar", "caf\u00e9", "inn"]
    assert load_model_images(load_pooling_classifier(classes=names), dataset).labels.tolist() == [1]
    assert load_model_images(
        load_pooling_classifier(), ImageDirectory(path=tmp_path, classes=names)
    ).labels.tolist() == [1]
