"""ONNX files from Ultralytics and from dynamic quantization."""

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torchvision import transforms

from advattack import AdvattackError
from advattack.imaging import to_image
from advattack.models.checks import check_classifier
from advattack.models.classifier_sources import OnnxClassifier

onnxruntime = pytest.importorskip("onnxruntime")
CPU = torch.device("cpu")
METADATA = {"task": "classify", "imgsz": "[8, 8]", "names": "{1: 'ant', 0: 'wasp', 2: 'bee'}"}


def save_model(path, metadata=None, shape=(1, 3, 8, 8), head="Softmax"):
    weight = np.random.default_rng(0).normal(0, 0.3, (192, 3)).astype(np.float32)
    nodes = [
        helper.make_node("Flatten", ["x"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weight"], ["product"]),
        helper.make_node(head, ["product"], ["y"]),
    ]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info("y", TensorProto.FLOAT, [shape[0], 3])]
    graph = helper.make_graph(nodes, "linear", inputs, outputs, [numpy_helper.from_array(weight, "weight")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("shape", [(1, 3, 8, 8), ("batch", 3, "height", "width")])
def test_ultralytics_metadata_gives_crop_names_and_output_kind(tmp_path, shape):
    path = save_model(tmp_path / "best.onnx", METADATA, shape)
    classifier = OnnxClassifier(path=path).load("images", CPU)
    image = np.random.default_rng(0).integers(0, 256, (3, 20, 47), np.uint8)
    transform = transforms.Compose([transforms.Resize(8), transforms.CenterCrop(8), transforms.ToTensor()])
    (expected,) = onnxruntime.InferenceSession(path).run(
        None, {"x": transform(to_image(image))[None].numpy()}
    )
    actual = classifier(torch.tensor(classifier.resize_image(image))[None] / 255).softmax(1)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert classifier.class_names == ("wasp", "ant", "bee")


def test_settings_override_ultralytics_metadata(tmp_path):
    source = OnnxClassifier(path=save_model(tmp_path / "best.onnx", METADATA), resize=10, classes=[*"abc"])
    classifier = source.load("images", CPU)
    assert (classifier.resize_crop.resize, classifier.resize_crop.crop) == (10, (8, 8))
    assert classifier.class_names == ("a", "b", "c")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (METADATA | {"task": "detect"}, "task=detect"),
        (METADATA | {"names": "{0: "}, "Cannot read imgsz and names"),
        ({"stride": "32", "names": METADATA["names"]}, r"YOLOv5.*classifier\.mean"),
    ],
)
def test_unusable_metadata_names_the_cause(tmp_path, metadata, message):
    with pytest.raises(AdvattackError, match=message):
        OnnxClassifier(path=save_model(tmp_path / "best.onnx", metadata)).load("images", CPU)


@pytest.mark.parametrize("batch_size", ["batch", 3])
def test_dynamic_quantization_is_independent_of_the_batch(tmp_path, batch_size):
    from onnxruntime.quantization import quantize_dynamic

    original = save_model(tmp_path / "float.onnx", shape=(batch_size, 3, 8, 8), head="Identity")
    quantize_dynamic(original, path := tmp_path / "int8.onnx")
    brightness = torch.tensor([0.1, 1.0, 0.5, 0.02]).view(4, 1, 1, 1)
    images = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * brightness
    classifier, session = OnnxClassifier(path=path).load("images", CPU), onnxruntime.InferenceSession(path)
    expected = [session.run(None, {"x": image.repeat(3, 1, 1, 1).numpy()})[0][0] for image in images]
    np.testing.assert_array_equal(classifier(images), expected)
    check_classifier(classifier, images)
