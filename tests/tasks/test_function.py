import sys

import numpy as np
import pytest
import torch
import toy_scenes as scenes

import advattack
from advattack.data.in_memory_images import InMemoryImages
from advattack.errors import AdvattackError
from advattack.models.classifier_sources import InMemoryClassifier
from advattack.tasks.function import FunctionTask

IMAGES, IDENTITIES = scenes.generate_identities(6)
NATURAL = ("space=natural", "space.changes=[exposure,hue]", "audit=false", "control=0", "survey=0")
USER_MODULE = """
def measure_brightness(images):
    return images.mean((1, 2, 3))

def compute_margins(outputs, targets):
    return TOLERANCE - abs(outputs - targets)

TOLERANCE = {}
"""


def compute_clean_margins(function, model, labels):
    source, dataset = InMemoryClassifier(model=model), InMemoryImages(images=(IMAGES, labels))
    problem = FunctionTask(function=function).load_problem(source, dataset, torch.device("cpu"))
    outputs = problem.predict(problem.read_views(range(len(IMAGES))))
    return [
        problem.compute_margins(output, problem.read_target(index))[0] for index, output in enumerate(outputs)
    ]


def test_module_gets_tensors_in_its_own_structure():
    class ColorMeter(torch.nn.Module):
        def forward(self, images):
            return {"color": images.mean((2, 3)), "extra": (images, images)}

    def compute_margins(outputs, targets):
        return 1 - torch.linalg.norm(outputs["color"] - targets, dim=1)

    assert compute_clean_margins(compute_margins, ColorMeter(), IMAGES[:, 0, 0] / 255) == pytest.approx(
        [1] * 6
    )


def test_outputs_and_targets_may_be_text():
    def read_color(images):
        return [scenes.CLASSES[1 + label] for label in scenes.embed_images(images).argmax(1)]

    def compute_margins(outputs, targets):
        return [1 if output == target else -1 for output, target in zip(outputs, targets, strict=True)]

    assert compute_clean_margins(compute_margins, read_color, ["red", "green", "red"] * 2) == [1, 1, -1] * 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda outputs, targets: outputs, "must return one finite number"),
        (lambda outputs, targets: outputs[:, 0] > 0, "must return one finite number"),
        (lambda outputs, targets: np.nan, "must return one finite number"),
        (lambda outputs: 0, r"function failed: TypeError.*function\(outputs, targets\)"),
    ],
)
def test_invalid_function_is_named(function, message):
    with pytest.raises(AdvattackError, match=message):
        compute_clean_margins(function, scenes.embed_images, IDENTITIES)


def test_in_memory_function_is_needed_only_for_margins(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    scenes.save_images(tmp_path / "images", IMAGES)
    settings = {"dataset": {"kind": "images", "path": tmp_path / "images"}, "output": tmp_path / "run"}
    settings["classifier"] = {"kind": "callable", "factory": "toy_scenes:embed_images"}
    advattack.run(*NATURAL, task=lambda outputs, targets: 0.02 - abs(outputs - targets).max(1), **settings)
    assert advattack.export(tmp_path / "run", to=tmp_path / "export") == len(IMAGES)
    with pytest.raises(AdvattackError, match="Pass it again from Python"):
        advattack.compare(tmp_path / "run", "classifier.factory=toy_scenes:tag_images")


def test_edited_function_does_not_resume(tmp_path, monkeypatch, cli, no_report):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    scenes.save_images(tmp_path / "images", IMAGES)
    command = [
        "run",
        *NATURAL,
        "task=meter:compute_margins",
        "dataset=images",
        "dataset.path=images",
        "output=run",
    ]
    command += ["classifier=callable", "classifier.factory=meter:measure_brightness"]
    for tolerance, expected_status in ((0.02, 0), (0.02, 0), (0.05, 1)):
        (tmp_path / "meter.py").write_text(USER_MODULE.format(tolerance))
        monkeypatch.delitem(sys.modules, "meter", raising=False)
        status, _, stderr = cli(*command)
        assert bool(status) == bool(expected_status), stderr
    assert set(advattack.load("run").failures().index["kind"]) == {"exposure"}
