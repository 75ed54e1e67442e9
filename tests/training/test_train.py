import json

import numpy as np
import pytest
import torch
import toy_models
from PIL import Image

import advattack
from advattack.models.trained import load_trained
from advattack.training.classifier import ClassifierTrainer
from advattack.training.generator import GeneratorTrainer

GENERATOR = [
    "model=generator",
    "model.arguments.widths=[16,16,8]",
    "model.discriminator=[8,8]",
    "teacher.epochs=20",
]
GENERATOR += ["teacher.arguments.width=8", "model.per_class=4", "model.steps=60", "model.learning_rate=3e-3"]
CLASSIFIER = ["model=judge1", "model.arguments.widths=[8]", "model.epochs=10", "model.batch=16"]


@pytest.fixture(scope="module")
def dataset_overrides(tmp_path_factory):
    """Reddish and bluish noise, 16 high and 20 wide."""
    root, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for name, color in (("blue", (30, 60, 200)), ("red", (200, 60, 30))):
        (root / name).mkdir()
        for index in range(20):
            Image.fromarray((color + rng.integers(50, size=(16, 20, 3))).astype(np.uint8)).save(
                root / name / f"{index}.png"
            )
    return ["dataset=images", f"dataset.path={root}", "workers=1"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_models_trained_on_a_users_images_can_be_attacked(
    cli, tmp_path, dataset_overrides, no_report, eager_backend, monkeypatch, device
):
    monkeypatch.setattr(
        "advattack.validation.embeddings._get_cached_embedder", lambda *_: toy_models.embed_images
    )
    monkeypatch.setattr("torch.compile", lambda function, **options: function)  # minutes, for these few steps
    for overrides in (CLASSIFIER, GENERATOR):
        code, _, message = cli(
            "train", *dataset_overrides, *overrides, f"device={device}", f"output={tmp_path}"
        )
        assert code == 0, message
    assert json.loads((tmp_path / "images_judge1.json").read_text())["test_accuracy"] == 1
    store = advattack.run(
        *dataset_overrides,
        "search=random",
        "experiment=quick",
        classifier={"kind": "trained", "path": tmp_path / "images_judge1.safetensors"},
        generator={"kind": "trained", "path": tmp_path / "images_generator.safetensors"},
        output=tmp_path / "run",
    )
    assert (store.manifest["class_names"], store.manifest["image_shape"]) == (["blue", "red"], [3, 16, 20])
    assert store.summary["misclassified"] < 0.1 * store.summary["queries"]


def test_emphasis_and_truncation_apply_without_retraining(cli, tmp_path, dataset_overrides, monkeypatch):
    overrides = [
        "train",
        *dataset_overrides,
        *GENERATOR[:3],
        "model.drifting=[0,0]",
        "model.agreement=0",
        "model.steps=2",
    ]
    overrides += ["device=cpu", f"output={tmp_path}"]
    assert cli(*overrides)[0] == 0
    before = load_trained(tmp_path / "images_generator.safetensors")[0].state_dict()
    monkeypatch.delattr(GeneratorTrainer, "step")
    assert cli(*overrides, "model.emphasis=0.5", "model.truncation=0.7")[0] == 0
    network, architecture_spec = load_trained(tmp_path / "images_generator.safetensors")
    after = network.state_dict()
    assert architecture_spec.truncation == 0.7
    assert [name for name in before if not torch.equal(before[name], after[name])] == ["shared.weight"]
    old, new = before["shared.weight"], after["shared.weight"]
    assert torch.allclose(new.mean(0), old.mean(0), atol=5e-3)
    assert torch.allclose(new[0] - new[1], 1.5 * (old[0] - old[1]), atol=1e-2)


def test_interrupted_training_resumes_to_same_weights(cli, tmp_path, dataset_overrides, monkeypatch):
    overrides = ["train", *dataset_overrides, *CLASSIFIER, "device=cpu"]
    assert cli(*overrides, f"output={tmp_path / 'whole'}")[0] == 0
    prepare, steps = ClassifierTrainer.prepare_step, []

    def stop_once(trainer, step):
        steps.append(step)
        if len(steps) == 8:
            raise KeyboardInterrupt
        prepare(trainer, step)

    monkeypatch.setattr(ClassifierTrainer, "prepare_step", stop_once)
    monkeypatch.setattr("advattack.training.loop.CHECKPOINT_SECONDS", 0)
    assert [cli(*overrides, f"output={tmp_path / 'cut'}")[0] for _ in range(2)] == [130, 0]
    assert steps == [*range(8), *range(7, 20)]
    whole, cut = ((tmp_path / name / "images_judge1.safetensors").read_bytes() for name in ("whole", "cut"))
    assert whole == cut
    assert (
        "made with another model.epochs"
        in cli(*overrides, "model.epochs=11", f"output={tmp_path / 'cut'}")[2]
    )
