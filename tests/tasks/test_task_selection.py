import json

import pytest
import torch

from advattack.config.experiments import build_experiment
from advattack.errors import AdvattackError

MULTI_LABEL_CONFIG = {
    "architectures": ["ViTForImageClassification"],
    "problem_type": "multi_label_classification",
}


def build_natural(directory, config, *overrides):
    (directory / "config.json").write_text(json.dumps(config))
    return build_experiment(
        ["space=natural", "classifier=transformers", f"classifier.name={directory}", *overrides]
    )


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (MULTI_LABEL_CONFIG, "multilabel"),
        ({"architectures": ["SegformerForSemanticSegmentation"]}, "segmentation"),
        ({"architectures": ["DetrForObjectDetection"]}, "detection"),
        ({"architectures": ["ViTForImageClassification"]}, "classification"),
        ("not an object", "classification"),
    ],
)
def test_default_task_is_the_one_in_the_config(tmp_path, config, expected):
    assert build_natural(tmp_path, config).task.kind == expected


def test_settings_apply_to_the_default_task_and_an_explicit_one_wins(tmp_path):
    assert build_natural(tmp_path, MULTI_LABEL_CONFIG, "task.threshold=0.3").task.threshold == 0.3
    assert build_natural(tmp_path, MULTI_LABEL_CONFIG, "task=classification").task.kind == "classification"


def test_default_task_of_a_torchvision_module():
    from torchvision.models.segmentation import FCN

    model = FCN(torch.nn.Identity(), torch.nn.Identity())
    assert build_experiment(["space=natural"], {"classifier": model}).task.kind == "segmentation"


def test_default_task_of_an_ultralytics_file(tmp_path):
    onnx = pytest.importorskip("onnx")
    model = onnx.ModelProto()
    onnx.helper.set_model_props(model, {"task": "detect"})
    onnx.save(model, tmp_path / "yolo.onnx")
    overrides = ["space=natural", "classifier=onnx", f"classifier.path={tmp_path}/yolo.onnx"]
    assert build_experiment(overrides).task.kind == "detection"


@pytest.mark.parametrize("search", ["pgd", "ea"])
def test_other_families_take_only_classification(search):
    build_experiment([f"search={search}", "task=classification"])
    with pytest.raises(AdvattackError, match="task=segmentation needs `advattack evaluate`"):
        build_experiment([f"search={search}", "task=segmentation"])
