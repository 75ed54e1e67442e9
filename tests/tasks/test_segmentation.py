import numpy as np
import pytest
import torch
import toy_scenes as scenes
from PIL import Image
from sklearn.metrics import accuracy_score, jaccard_score

import advattack
from advattack.data.in_memory_images import InMemoryImages
from advattack.errors import AdvattackError
from advattack.models.classifier_sources import InMemoryClassifier, OnnxClassifier, TransformersClassifier
from advattack.models.segmenters import load_segmenter
from advattack.tasks.geometry import Geometry
from advattack.tasks.segmentation import Segmentation

CPU = torch.device("cpu")
MASKS = scenes.generate_masks(6, 40, 56)
IMAGES = scenes.COLORS[MASKS]
PIXELS = IMAGES[1].transpose(2, 0, 1)


def load_problem(model=scenes.segment_images, masks=MASKS, **options):
    source = InMemoryClassifier(model=model, **{"classes": scenes.CLASSES} | options)
    return Segmentation().load_problem(source, InMemoryImages(images=(IMAGES, masks)), CPU)


def score_pixels(images):
    return np.eye(4, dtype=np.float32)[scenes.segment_images(images)].transpose(0, 3, 1, 2)


def shift_left(distance):
    return Geometry(np.array([[1, 0, -distance], [0, 1, 0], [0, 0, 1.0]]), (40, 56), (0, 0, 40, 56))


def test_metrics_match_scikit_learn():
    masks = MASKS.copy()
    masks[:, -4:] = 255
    problem, predicted = load_problem(masks=masks), np.roll(MASKS, (2, -3), (1, 2)).astype(np.int16)
    statistics = [
        problem.compute_statistics(predicted[index], problem.read_target(index)) for index in range(6)
    ]
    truth, predictions = masks[masks != 255], predicted[masks != 255]
    assert Segmentation().compute_metrics(statistics) == pytest.approx(
        {
            "mIoU": jaccard_score(truth, predictions, average="macro"),
            "pixel_accuracy": accuracy_score(truth, predictions),
        }
    )


@pytest.mark.parametrize(("kept_rows", "failure_type"), [(9, ""), (8, "missed")])
def test_failure_is_a_drop_from_the_clean_iou(kept_rows, failure_type):
    problem, clean, output = load_problem(), MASKS[0].astype(np.int16), MASKS[0].astype(np.int16)
    clean[28:], output[16 + kept_rows :] = 0, 0  # of the square's 14 rows, 12 are found when clean
    target = problem.add_baseline(problem.read_target(0), clean)
    assert problem.compute_margins(output, target) == pytest.approx([10 * ((kept_rows - 12) / 14 + 0.25)])
    assert problem.describe_instance(output, target, 0).failure_type == failure_type


def test_segment_that_is_partly_out_of_view_is_not_graded():
    problem = load_problem()
    moved = problem.transform_target(problem.read_target(1), shift_left(1))
    assert [problem.is_gradable(moved, index) for index in range(2)] == [True, False]


def test_mirrored_pixels_are_not_scored():
    problem = load_problem()
    target = problem.add_baseline(problem.read_target(0), MASKS[0].astype(np.int16))
    output = np.roll(MASKS[0], -10, 1).astype(np.int16)
    output[:, -10:] = 1
    assert problem.compute_margins(output, problem.transform_target(target, shift_left(10))) == [2.5]


@pytest.mark.usefixtures("no_figure_encoding")
@pytest.mark.parametrize(("command", "is_labeled"), [("run", True), ("evaluate", True), ("evaluate", False)])
def test_compare_reports_a_lower_clean_iou_of_correct_segments(tmp_path, no_report, command, is_labeled):
    def segment_coarsely(images):  # loses a third of each segment
        labels = scenes.segment_images(images)
        labels[:, ::3] = 0
        return labels

    masks = scenes.generate_masks(16)
    search = ["space=natural", "space.changes=[exposure]", "control=0", "survey=0"]
    old = getattr(advattack, command)(
        *("task=segmentation", "audit=false", "search.budget=4"),
        *(search if command == "run" else ["groups=[exposure]", "max_strength=1", "samples=1"]),
        dataset=(scenes.COLORS[masks], masks) if is_labeled else scenes.COLORS[masks],
        classifier={"model": scenes.segment_images, "classes": scenes.CLASSES},
        output=tmp_path / "old",
    )
    same, coarse = (
        advattack.compare(old, classifier={"model": model, "classes": scenes.CLASSES}, to=tmp_path / name)
        for name, model in (("same", scenes.segment_images), ("coarse", segment_coarsely))
    )
    assert (same.exit_status, coarse.exit_status) == (0, 3)
    assert "IoU" in str(coarse)


def test_exported_masks_follow_the_pixels(tmp_path, no_report):
    def segment_unless_moved(images):
        labels = scenes.segment_images(images)
        return labels * np.isin((labels > 0).sum(), (14 * 14, 14 * 14 + 8 * 8))

    result = advattack.run(
        *("space=natural", "space.changes=[pose,occlusion]", "space.strength=2", "search.shrink=false"),
        *("task=segmentation", "audit=false", "control=0"),
        dataset=(IMAGES, MASKS),
        classifier=segment_unless_moved,
        output=tmp_path / "run",
    )
    assert advattack.export(result, to=tmp_path / "export") >= len(IMAGES)
    for path in (tmp_path / "export/images").iterdir():
        mask = np.array(Image.open(tmp_path / "export/masks" / path.name))
        labels = scenes.segment_images(np.array(Image.open(path)).transpose(2, 0, 1)[None] / 255)[0]
        assert jaccard_score(mask[mask != 255] > 0, labels[mask != 255] > 0) > 0.93


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (score_pixels, {}),
        (lambda images: {"aux": 0, "out": score_pixels(images)}, {}),
        (lambda images: score_pixels(images).transpose(0, 2, 3, 1), {"classes": 4}),
        (lambda images: score_pixels(images.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1), {"layout": "nhwc"}),
        (lambda images: list(scenes.segment_images(images)), {}),
        (lambda images: scenes.segment_images(images).astype(float), {}),
        (score_pixels, {"size": (80, 112)}),
    ],
)
def test_output_forms_give_the_same_labels(model, options):
    labels = load_segmenter(InMemoryClassifier(model=model, **options), "images", CPU).segment_image(PIXELS)
    assert (labels != MASKS[1]).sum() <= (8 if "size" in options else 0)


@pytest.mark.parametrize("convert", [lambda mask: 0.2 + 0.6 * mask, lambda mask: 0.4 * mask - 0.2])
def test_one_channel_is_the_foreground_score(convert):
    source = InMemoryClassifier(model=lambda images: convert(scenes.segment_images(images) > 0)[:, None])
    np.testing.assert_array_equal(load_segmenter(source, "images", CPU).segment_image(PIXELS), MASKS[1] > 0)


def test_onnx_file_with_a_fixed_size(tmp_path):
    onnx = pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    graph = """<ir_version: 10, opset_import: ["" : 18]>
        segment (float[1,3,20,28] x) => (float[1,4,20,28] y) {
            w = Constant <value = float[4,3,1,1] {0,0,0, 1,-1,-1, -1,1,-1, -1,-1,1}> ()
            y = Conv(x, w)
        }"""
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    labels = load_segmenter(OnnxClassifier(path=tmp_path / "model.onnx"), "images", CPU).segment_image(PIXELS)
    assert (labels == MASKS[1]).mean() > 0.97
    assert set(labels.ravel()) == {0, 2, 3}


def test_transformers_model_matches_its_pipeline(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.SegformerConfig(
        hidden_sizes=[4] * 4,
        depths=[1] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=8,
        initializer_range=1.0,
        id2label=dict(enumerate(scenes.CLASSES)),
    )
    transformers.SegformerForSemanticSegmentation(config).save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size=64, do_reduce_labels=True).save_pretrained(tmp_path)
    segmenter = load_segmenter(TransformersClassifier(name=str(tmp_path)), "images", CPU)
    segments = transformers.pipeline("image-segmentation", str(tmp_path))(Image.fromarray(IMAGES[1]))
    assert len(segments) > 1
    for segment in segments:
        is_class = segmenter.segment_image(PIXELS) == segmenter.names.names.index(segment["label"])
        np.testing.assert_array_equal(is_class, np.array(segment["mask"]) > 0)
    assert segmenter.reduces_labels


def test_torchvision_module_gets_its_normalization():
    from torchvision.models import segmentation

    torch.manual_seed(0)
    model = segmentation.lraspp_mobilenet_v3_large(weights_backbone=None, num_classes=4).eval()
    transform = segmentation.LRASPP_MobileNet_V3_Large_Weights.DEFAULT.transforms(resize_size=None)
    model.classifier.low_classifier.bias.data.zero_()
    model.classifier.high_classifier.bias.data.zero_()
    with torch.no_grad():
        expected = model(transform(torch.tensor(PIXELS))[None])["out"][0].argmax(0)
    assert len(expected.unique()) > 1
    labels = load_segmenter(InMemoryClassifier(model=model), "images", CPU).segment_image(PIXELS)
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": lambda images: scenes.segment_images(images) % 3 + 1}, "mean IoU of only"),
        ({"model": scenes.tag_images}, r"returned shape \(1, 3\)"),
        ({"model": score_pixels, "classes": 5}, "4 channels, and 5 classes"),
        ({"masks": MASKS.transpose(0, 2, 1)}, "is 40x56, and its upright image 56x40"),
        ({"crop": 32}, "sees the whole image"),
    ],
)
def test_wrongly_described_model_is_refused(options, message):
    with pytest.raises(AdvattackError, match=message):
        load_problem(**options).check_model(np.arange(6))
