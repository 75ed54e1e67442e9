"""A task and a perturbation from outside the package, each in one file."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import advattack
from advattack import AdvattackError, Perturbation

pytestmark = pytest.mark.usefixtures("no_report")

TASK_FILE = """
from advattack.settings import settings
from advattack.tasks.base import Task


@settings
class TopK(Task):
    kind = "top_k"
    k: int = 2

    def compute_margins(self, outputs, targets):
        label_logits = outputs.gather(1, targets.labels[:, None])[:, 0]
        return label_logits - outputs.masked_fill(targets.accepted, -1e9).topk(self.k).values[:, -1]
"""
PERTURBATION_FILE = """
import advattack


def add_dust(image, magnitude, rng):
    image[rng.random(image.shape[:2]) < magnitude] = 255
    return image


dust = advattack.Perturbation("dust", add_dust, limit=0.6)
"""
MODEL_FILE = """
import numpy as np

remaining_calls = [10**9]


def classify(images):
    remaining_calls[0] -= 1
    if remaining_calls[0] < 0:
        raise RuntimeError("the service is down")
    return -200 * (images.mean((1, 2, 3))[:, None] - np.array([0.2, 0.35, 0.5])) ** 2
"""


def classify_brightness(images):
    lightness = 30 * (images.mean((1, 2, 3)) - 0.5)
    return np.stack([-lightness, lightness], 1)


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in {"my_task": TASK_FILE, "my_dust": PERTURBATION_FILE, "my_model": MODEL_FILE}.items():
        Path(f"{name}.py").write_text(text)
        monkeypatch.delitem(sys.modules, name, raising=False)
    Path("conf/task").mkdir(parents=True)
    Path("conf/task/top_k.yaml").write_text("_target_: my_task.TopK")
    Path("images").mkdir()
    for index in range(8):
        Image.new("RGB", (16, 16), (45 + index,) * 3).save(f"images/{index}.png")
    return (
        *(
            "space=natural",
            "task=top_k",
            "space.changes=[my_dust:dust,hue]",
            "dataset=images",
            "dataset.path=images",
        ),
        *(
            "classifier=callable",
            "classifier.factory=my_model:classify",
            "audit=false",
            "survey=2",
            "chunk=4",
        ),
    )


def test_custom_task_and_perturbation_run_resume_and_export(overrides):
    expected = advattack.run(*overrides, config_dir="conf", output="uninterrupted")
    model = sys.modules["my_model"]
    call_count = 10**9 - model.remaining_calls[0]
    model.remaining_calls[0] = int(0.7 * call_count)
    with pytest.raises(AdvattackError, match="service is down"):
        advattack.run(*overrides, config_dir="conf", output="resumed")
    model.remaining_calls[0] = int(0.6 * call_count)
    resumed = advattack.run(*overrides, config_dir="conf", output="resumed")
    pd.testing.assert_frame_equal(resumed.evaluations(), expected.evaluations())

    assert advattack.export("resumed", to="export") == 8
    model.remaining_calls[0] = 10**9
    for row in pd.read_csv("export/index.csv").itertuples():
        pixels = np.array(Image.open(f"export/{row.file}"))
        assert list(json.loads(row.changes)) == ["dust"]
        assert model.classify(pixels[None] / 255)[0].argmin() == row.label  # outside the top two
    assert np.array_equal(advattack.reproduce("resumed", row.source, **json.loads(row.changes)), pixels)


def test_edited_perturbation_is_refused(overrides):
    advattack.run(*overrides, config_dir="conf", output="run")
    Path("my_dust.py").write_text(PERTURBATION_FILE.replace("= 255", "= 0"))
    del sys.modules["my_dust"]
    with pytest.raises(AdvattackError, match="custom perturbations"):
        advattack.run(*overrides, config_dir="conf", output="run")
    with pytest.raises(AdvattackError, match="custom perturbations"):
        advattack.export("run", to="export")


def run_on_grey(perturbation, output, **settings):
    space = {"kind": "natural", "changes": [perturbation]}
    images = np.full((4, 3, 8, 8), 0.4)
    return advattack.run(
        "audit=false",
        "check=false",
        space=space,
        dataset=images,
        classifier=classify_brightness,
        output=output,
        **settings,
    )


def test_perturbation_object_is_never_called_at_zero(tmp_path):
    magnitudes = []

    def brighten(image, magnitude, rng):
        magnitudes.append(magnitude)
        return image + np.uint8(magnitude)

    result = run_on_grey(Perturbation("brighten", brighten, limit=100), tmp_path)
    assert [json.loads(text) for text in result.failures().index["changes"]] == [{"brighten": 30}] * 4
    assert min(magnitudes) > 0
    with pytest.raises(AdvattackError, match="Pass it again"):
        advattack.export(tmp_path, to=tmp_path / "export")


@pytest.mark.parametrize(
    ("perturbation", "message"),
    [
        (Perturbation("scale", lambda image, magnitude, rng: image / 255), "must return uint8"),
        (Perturbation("scale", lambda image: image), "function.image, magnitude, rng"),
        (Perturbation("blur", lambda image, magnitude, rng: image), "name blur is taken"),
    ],
)
def test_invalid_perturbation_names_the_fix(tmp_path, perturbation, message):
    with pytest.raises(AdvattackError, match=message):
        run_on_grey(perturbation, tmp_path)


def test_shrinking_preserves_min_confidence(tmp_path):
    result = run_on_grey("light", tmp_path, min_confidence=0.95)
    failures = result.failures()
    assert len(failures) == 4
    for image, _ in failures:
        logits = classify_brightness(image[None].numpy())[0]
        assert 0.95 <= 1 / (1 + np.exp(logits[0] - logits[1])) < 0.999
