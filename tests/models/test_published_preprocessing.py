"""timm and transformers models get the input that their own libraries give them."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from advattack import AdvattackError
from advattack.data.image_directory import ImageDirectory
from advattack.imaging import to_image
from advattack.models.classifier_sources import HubClassifier, TransformersClassifier
from advattack.models.inputs import load_model_images, read_crops

CPU = torch.device("cpu")
IMAGE_SIZES = [(50, 77), (91, 40), (45, 47)]
TINY_ENCODER = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
SQUARE = {"height": 32, "width": 32}


@pytest.fixture
def transformers():
    torch.manual_seed(0)
    return pytest.importorskip("transformers")


def create_noise(size, channels=3):
    return np.random.default_rng(size).integers(0, 256, (channels, *size), np.uint8)


def resize_image(classifier, image):
    return torch.tensor(classifier.resize_image(image))[None] / 255


def assert_same_input(classifier, transform, channels=3):
    """On an original image, on its fitted file and on its crop; and gradients reach the pixels."""
    for size in IMAGE_SIZES:
        image = create_noise(size, channels)
        pixels = resize_image(classifier, image).requires_grad_()
        top, left, height, width = classifier.get_crop_box(*pixels.shape[2:])
        actual = classifier.preprocess(pixels)
        assert torch.equal(
            actual, classifier.preprocess(pixels[..., top : top + height, left : left + width])
        )
        for saved in (image, classifier.resize_image(image)):
            torch.testing.assert_close(actual, transform(to_image(saved)), atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(classifier(pixels)[0, 0], pixels)[0].any()


def save_with_resnet(transformers, processor, directory):
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetForImageClassification(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return lambda image: processor(image, return_tensors="pt").pixel_values


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("EfficientNet", {"size": SQUARE}),
        (
            "EfficientNet",
            {"size": SQUARE, "rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0},
        ),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 27}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("PoolFormer", {"size": SQUARE, "crop_size": SQUARE}),
        ("ConvNext", {"size": {"shortest_edge": 32}}),
        ("CLIP", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
    ],
)
def test_processor_input_is_reproduced(transformers, tmp_path, name, options):
    transform = save_with_resnet(
        transformers, getattr(transformers, f"{name}ImageProcessor")(**options), tmp_path
    )
    assert_same_input(TransformersClassifier(name=str(tmp_path)).load("images", CPU), transform)


def test_geometry_override_keeps_normalization(transformers, tmp_path):
    processor = transformers.EfficientNetImageProcessor(size=SQUARE)
    save_with_resnet(transformers, processor, tmp_path)
    classifier = TransformersClassifier(name=str(tmp_path), resize=(24, 24), crop=24).load("images", CPU)
    size = {"height": 24, "width": 24}
    assert_same_input(classifier, lambda image: processor(image, size=size, return_tensors="pt").pixel_values)


def test_resize_below_crop_is_a_user_error(transformers, tmp_path):
    save_with_resnet(transformers, transformers.ViTImageProcessor(size=SQUARE), tmp_path)
    with pytest.raises(AdvattackError, match="crop must fit inside resize"):
        TransformersClassifier(name=str(tmp_path), resize=16, crop=24).load("images", CPU)


def test_siglip2_keeps_aspect_ratio_and_gradients(transformers, tmp_path):
    config = transformers.Siglip2Config(
        vision_config=TINY_ENCODER | {"patch_size": 4, "num_patches": 16}, text_config=TINY_ENCODER
    )
    network = transformers.Siglip2ForImageClassification(config).eval()
    processor = transformers.Siglip2ImageProcessor(patch_size=4, max_num_patches=30)
    for component in (network, processor):
        component.save_pretrained(tmp_path)
    classifier = TransformersClassifier(name=str(tmp_path)).load("images", CPU)
    for image in map(create_noise, IMAGE_SIZES):
        pixels = resize_image(classifier, image).requires_grad_()
        for saved in (image, classifier.resize_image(image)):
            expected = network(**processor(to_image(saved), return_tensors="pt")).logits
            torch.testing.assert_close(classifier(pixels), expected)
        assert torch.autograd.grad(classifier(pixels)[0, 0], pixels)[0].any()


def save_timm_model(directory, **config):
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay=config)
    timm.models.save_for_hf(network, directory, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return lambda image: transform(image)[None]


@pytest.mark.parametrize("crop_mode", ["center", "squash"])
def test_crop_pct_above_one_pads(tmp_path, crop_mode):
    transform = save_timm_model(tmp_path, crop_pct=1.15, crop_mode=crop_mode, input_size=(3, 32, 32))
    assert_same_input(HubClassifier(name=f"local-dir:{tmp_path}").load("images", CPU), transform)


def test_mixed_aspect_ratios_share_one_view_that_survives_export(tmp_path):
    transform = save_timm_model(tmp_path / "model", crop_pct=1.15, input_size=(3, 32, 32))
    classifier = HubClassifier(name=f"local-dir:{tmp_path / 'model'}").load("images", CPU)
    (tmp_path / "images").mkdir()
    for index, size in enumerate([(50, 77), (40, 90), (91, 40)]):
        to_image(create_noise(size)).save(tmp_path / "images" / f"{index}.png")
    images = load_model_images(classifier, ImageDirectory(path=tmp_path / "images"))
    inputs = classifier.preprocess(torch.tensor(read_crops(classifier, images, range(3))) / 255)
    torch.testing.assert_close(
        inputs, torch.cat([transform(to_image(images.read(index))) for index in range(3)])
    )
    originals = [transform(Image.open(tmp_path / "images" / f"{index}.png")) for index in range(2)]
    torch.testing.assert_close(inputs[:2], torch.cat(originals))


def test_timm_wrapper_uses_timms_transform(transformers, tmp_path):
    transform = save_timm_model(tmp_path, input_size=(3, 32, 32))
    assert_same_input(TransformersClassifier(name=str(tmp_path)).load("images", CPU), transform)


@pytest.mark.parametrize(
    ("name", "arguments", "settings"),
    [
        ("test_resnet", {"in_chans": 1}, {}),
        ("test_vit", {"img_size": 32}, {}),
        ("vit_tiny_patch16_224", {"img_size": 32}, {}),
        ("test_vit", {"img_size": 48, "in_chans": 1}, {}),
        ("test_vit", {"img_size": (32, 48)}, {"resize": (32, 48), "crop": (32, 48)}),
    ],
)
def test_checkpoint_sets_channels_and_image_size(tmp_path, name, arguments, settings):
    network = timm.create_model(name, num_classes=3, **arguments).eval()
    torch.save({"state_dict": network.state_dict()}, tmp_path / "last.pth")
    classifier = HubClassifier(name=name, weights=tmp_path / "last.pth", **settings).load("images", CPU)
    pixels = resize_image(classifier, create_noise((50, 77)))
    inputs = classifier.preprocess(pixels)
    assert inputs.shape[1:] == (
        arguments.get("in_chans", 3),
        *np.broadcast_to(arguments.get("img_size", 160), 2),
    )
    torch.testing.assert_close(classifier(pixels), network(inputs))


@pytest.mark.parametrize("name", ["test_resnet.r160_in1k", "microsoft/resnet-18"])
def test_offline_cache_miss_names_the_variable(transformers, tmp_path, monkeypatch, name):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(AdvattackError, match=r"not in the cache.*HF_HUB_OFFLINE") as raised:
        HubClassifier(name=name).load("images", CPU)
    assert "connect" not in str(raised.value)
