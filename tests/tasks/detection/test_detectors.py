"""Each kind of detector gives the boxes of its own library's pipeline."""

import numpy as np
import pytest
import torch
import toy_detection as toy
from PIL import Image

from advattack import AdvattackError
from advattack.data.image_directory import ImageDirectory
from advattack.models.classifier_sources import (
    HubClassifier,
    InMemoryClassifier,
    OnnxClassifier,
    TransformersClassifier,
)
from advattack.models.detectors.loading import load_detector
from advattack.tasks.detection.task import Detection

CPU = torch.device("cpu")
SCENES = toy.draw_scenes(6)
IMAGE = SCENES[0].pixels.transpose(2, 0, 1)  # 80 wide and 60 high


def load_and_detect(source, nms_iou=None):
    detector = load_detector(source, CPU, default_class_count=3, nms_iou=nms_iou)
    return detector, detector.detect_objects([IMAGE])[0]


def write_onnx(path, output, metadata, input_shape=(1, 3, 160, 160)):
    """Its scores are `output` only if the input is letterboxed: padded with 114 above the image, and RGB in 0..1."""
    onnx = pytest.importorskip("onnx")
    helper, to_tensor = onnx.helper, onnx.numpy_helper.from_array
    expected = np.full((1, 3, 160, 160), 114, np.float32)
    expected[0, :, 20:140] = IMAGE.repeat(2, 1).repeat(2, 2)
    nodes = [
        helper.make_node("Sub", ["images", "expected"], ["difference"]),
        helper.make_node("Abs", ["difference"], ["error"]),
        helper.make_node("ReduceMean", ["error"], ["mean_error"], keepdims=0),
        helper.make_node("Less", ["mean_error", "tolerance"], ["is_expected"]),
        helper.make_node("Where", ["is_expected", "rows", "zero"], ["output0"]),
    ]
    constants = {"expected": expected / 255, "tolerance": 0.004, "rows": output[None], "zero": 0}
    graph = helper.make_graph(
        nodes,
        "yolo",
        [helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, input_shape)],
        [helper.make_tensor_value_info("output0", onnx.TensorProto.FLOAT, (1, *output.shape))],
        [to_tensor(np.array(value, np.float32), name) for name, value in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return OnnxClassifier(path=path)


def build_yolo_output(layout, class_count):
    """A box, its near duplicate, another box of the last class, and empty anchors, in letterboxed pixels."""
    centers = np.array([[40, 60, 40, 40], [41, 60, 40, 40], [120, 100, 20, 40], *[[5, 5, 4, 4]] * 9], float)
    scores, labels = np.array([0.9, 0.8, 0.6, *[0] * 9]), np.array([0, 0, class_count - 1, *[0] * 9])
    class_scores = np.eye(class_count)[labels] * scores[:, None]
    if layout == "final":
        corners = np.hstack([centers[:, :2] - centers[:, 2:] / 2, centers[:, :2] + centers[:, 2:] / 2])
        return np.column_stack([corners, scores, labels])[[0, 2, 3, 4]]
    if layout == "objectness":
        return np.column_stack([centers, scores / 0.95, 0.95 * np.eye(class_count)[labels]])
    rows = np.hstack([centers, class_scores + 1e-5])
    return rows.T if layout == "channels first" else rows


@pytest.mark.parametrize("class_count", [1, 2, 3])
@pytest.mark.parametrize("layout", ["channels first", "channels last", "objectness", "final"])
def test_yolo_layouts_are_letterboxed_and_suppressed(tmp_path, layout, class_count):
    metadata = {"names": str(dict(enumerate(toy.NAMES[:class_count])))}
    detector, detections = load_and_detect(
        write_onnx(tmp_path / "m.onnx", build_yolo_output(layout, class_count), metadata)
    )
    confident = detections.select(detections.scores > 0.25)
    assert detector.class_names == toy.NAMES[:class_count]
    assert confident.boxes.tolist() == [[10, 10, 30, 30], [55, 30, 65, 50]]
    assert confident.scores == pytest.approx([0.9, 0.6], abs=1e-4)
    assert confident.labels.tolist() == [0, class_count - 1]


def test_yolo_without_names_or_a_fixed_size(tmp_path):
    output = build_yolo_output("channels first", 3)
    source = write_onnx(tmp_path / "m.onnx", output, {"imgsz": "[160, 160]"}, ("batch", 3, "height", "width"))
    detector, detections = load_and_detect(source, nms_iou=0.99)
    assert detector.class_names is None and detections.labels.tolist() == [0, 0, 2]
    with pytest.raises(AdvattackError, match=r"no YOLO layout for 3 classes\. List the model's classes"):
        load_and_detect(write_onnx(tmp_path / "other.onnx", build_yolo_output("objectness", 5), {}))


def test_transformers_detector_matches_its_pipeline(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], out_indices=[2]
    )
    sizes = {
        "d_model": 16,
        "encoder_ffn_dim": 16,
        "decoder_ffn_dim": 16,
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    config = transformers.DetrConfig(
        backbone_config=backbone, num_queries=5, id2label=dict(enumerate(toy.NAMES)), init_std=0.5, **sizes
    )
    model = transformers.DetrForObjectDetection(config)
    for name, buffer in model.named_buffers():
        buffer.uniform_(0.5, 1.5) if "normalization" in name else None
    model.save_pretrained(tmp_path)
    transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 128}).save_pretrained(tmp_path)
    pipeline = transformers.pipeline("object-detection", str(tmp_path), device="cpu")
    expected = pipeline(Image.fromarray(SCENES[0].pixels), threshold=0)
    for source in (TransformersClassifier(name=str(tmp_path)), InMemoryClassifier(model=pipeline.model)):
        detector, detections = load_and_detect(source)
        assert [detector.class_names[label] for label in detections.labels] == [
            entry["label"] for entry in expected
        ]
        assert detections.scores == pytest.approx([entry["score"] for entry in expected], abs=1e-4)
        assert detections.boxes == pytest.approx(
            np.array([[*entry["box"].values()] for entry in expected]), abs=1
        )
    assert not any("FrozenBatchNorm" in type(module).__name__ for module in detector.network.modules())
    _, resized = load_and_detect(TransformersClassifier(name=str(tmp_path), resize=48))
    assert resized.scores != pytest.approx(detections.scores, abs=1e-4)


def test_model_for_another_task_is_named_as_such(tmp_path):
    pytest.importorskip("transformers")
    source = TransformersClassifier(name=str(tmp_path))
    (tmp_path / "config.json").write_text('{"architectures": ["DetrForObjectDetection"]}')
    with pytest.raises(
        AdvattackError, match=r"for detection, not classification\. Test it with task=detection"
    ):
        source.load("images", CPU)
    (tmp_path / "config.json").write_text('{"architectures": ["ResNetForImageClassification"]}')
    with pytest.raises(AdvattackError, match="is a model for classification, not detection"):
        load_and_detect(source)
    with pytest.raises(AdvattackError, match="names a timm classifier"):
        load_and_detect(HubClassifier(name="resnet18.a1_in1k"))


def build_faster_rcnn(class_count):
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    pooler, anchors = MultiScaleRoIAlign(["0"], 2, 1), AnchorGenerator(((16,),), ((1.0,),))
    options = {"min_size": 48, "max_size": 96, "rpn_post_nms_top_n_test": 3, "box_score_thresh": 0}
    return FasterRCNN(
        backbone, class_count, rpn_anchor_generator=anchors, box_roi_pool=pooler, **options
    ).eval()


def test_torchvision_detector_keeps_its_boxes_and_its_background_class():
    model = build_faster_rcnn(91)
    detector, detections = load_and_detect(InMemoryClassifier(model=model))
    with torch.no_grad():
        (expected,) = model([torch.tensor(IMAGE) / 255])
    assert detections.boxes == pytest.approx(expected["boxes"].numpy(), abs=1e-3)
    assert detections.labels.tolist() == expected["labels"].tolist()
    assert [detector.class_names[key] for key in (1, 18, 90)] == ["person", "dog", "toothbrush"]
    assert (
        load_and_detect(InMemoryClassifier(model=build_faster_rcnn(2), classes=["weed"]))[0].class_names[1]
        == "weed"
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda boxes, labels: [{"boxes": torch.tensor(boxes), "labels": torch.tensor(labels)}],
        lambda boxes, labels: [(boxes.tolist(), [1.0] * len(labels), labels)],
        lambda boxes, labels: np.column_stack([boxes, np.ones(len(labels)), labels])[None],
        lambda boxes, labels: {
            "boxes": boxes[None],
            "scores": np.ones((1, len(labels))),
            "labels": labels[None],
        },
    ],
)
def test_function_may_return_any_usual_form_at_its_own_size(convert):
    def find_boxes(images):
        assert images.shape == (1, 120, 160, 3) and images.max() > 100
        return convert(*toy.find_shapes(images[0].transpose(2, 0, 1) / 255))

    options = {"resize": 120, "interpolation": "nearest", "layout": "nhwc", "input_range": (0, 255)}
    _, detections = load_and_detect(InMemoryClassifier(model=find_boxes, **options))
    expected_boxes, expected_labels = toy.find_shapes(IMAGE / 255)
    assert np.array_equal(detections.boxes, expected_boxes) and np.array_equal(
        detections.labels, expected_labels
    )


def check_function(tmp_path, convert_boxes, convert_labels, **settings):
    def find_boxes(images):
        boxes, labels = toy.find_shapes(images[0])
        return [{"boxes": convert_boxes(boxes), "labels": convert_labels(labels)}]

    dataset = toy.write_dataset(tmp_path, SCENES)
    dataset = ImageDirectory(path=dataset["path"], annotations=dataset["annotations"])
    problem = Detection().load_problem(InMemoryClassifier(model=find_boxes, **settings), dataset, CPU)
    problem.check_model(np.arange(len(SCENES)))
    return problem.compute_margins(problem.predict([IMAGE])[0], problem.read_target(0))


@pytest.mark.parametrize(
    ("convert_labels", "classes"),
    [
        (np.array(toy.COCO_IDS).take, None),
        (np.array(["RED_BOX", "Green-Disc", "bluebox"]).take, None),
        (lambda labels: 3 - labels, ["other", "Blue Box", "Green Disc", "Red Box"]),
    ],
)
def test_classes_are_matched_by_name_or_else_by_the_files_numbers(tmp_path, convert_labels, classes):
    assert (check_function(tmp_path, np.array, convert_labels, classes=classes) > 0).tolist() == [True] * 3


@pytest.mark.parametrize(
    ("convert_boxes", "convert_labels", "classes", "message"),
    [
        (
            np.array,
            np.array,
            None,
            r"returned the class \d, which is not among the dataset's category numbers",
        ),
        (np.array, lambda labels: (labels + 1) % 3, toy.NAMES, "gives only 0 of them their annotated class"),
        (lambda boxes: boxes / 80, np.array, toy.NAMES, "finds no object"),
        (np.array, np.array, ["cat", "dog", "bird"], "None of the categories"),
        (lambda boxes: boxes[:, :3], np.array, toy.NAMES, "Cannot read the classifier's output"),
    ],
)
def test_wrongly_described_detector_is_refused(tmp_path, convert_boxes, convert_labels, classes, message):
    with pytest.raises(AdvattackError, match=message):
        check_function(tmp_path, convert_boxes, convert_labels, classes=classes)
