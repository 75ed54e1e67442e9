"""Model identity, for every role and source."""

import copy
import shutil
import sys
from pathlib import Path

import pytest
import torch
import toy_models
from snapshots import snapshot_directory
from torch import nn
from toy_models import GENERATOR, MODELS, VALIDATOR

import advattack
from advattack import AdvattackError
from advattack.latent.report.compatibility import ranks_classifiers
from advattack.latent.spaces.generator import GeneratorSpace
from advattack.models.classifier_sources import InMemoryClassifier, OnnxClassifier
from advattack.models.generator_sources import InMemoryGenerator
from advattack.models.identity import compute_provenance, compute_signature
from advattack.storage.model_records import find_model_differences

pytestmark = pytest.mark.usefixtures("no_report")
CPU, SHAPE = torch.device("cpu"), (1, 8, 8)
TINY_OVERRIDES = ["seeds=1", "search=random", "search.population=20", "search.generations=2", "device=cpu"]


class EditedModel(nn.Module):
    """The same layers and weights, whatever `edit` does to the input."""

    def __init__(self, inner, edit=lambda x: x):
        super().__init__()
        self.inner, self.edit = inner, edit

    def forward(self, x, *rest):
        return self.inner(self.edit(x), *rest)


def compute_record(model, **settings):
    return compute_provenance(
        {"classifier": InMemoryClassifier(model=model, **settings).load("images", CPU)}, SHAPE
    )


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (lambda x: x, []),
        (lambda x: (x > 0.5).float(), ["the classifier's outputs on fixed inputs differ"]),
        (lambda x: x.clamp(max=5), ["the classifier's operations differ"]),  # no probe sets this off
    ],
)
def test_forward_edit_is_detected(edit, expected):
    before, after = (
        compute_record(EditedModel(toy_models.classifier())),
        compute_record(EditedModel(toy_models.classifier(), edit)),
    )
    assert before["models"] == after["models"]
    assert find_model_differences(before, after) == expected
    # A result that predates behavior records.
    assert find_model_differences({"models": before["models"]}, after) == []


def test_generator_is_identified_by_its_images():
    def generator(edit):
        model = InMemoryGenerator(model=EditedModel(toy_models.Generator(), edit), latent_dim=12).load(
            "images", CPU
        )
        return compute_provenance({"generator": model}, SHAPE)

    assert find_model_differences(generator(lambda z: z), generator(lambda z: 0.9 * z))


def test_other_hardware_and_libraries_are_tolerated():
    def function(error):
        return compute_record(lambda images: toy_models.function(images) * (1 + error))

    assert not find_model_differences(function(0), function(2e-4))
    assert find_model_differences(function(0), function(2e-2))
    before = compute_record(toy_models.classifier())
    after = copy.deepcopy(before)
    after["behaviour"]["classifier"] |= {"calls": "others", "runtime": "torch 9.0, cuda"}
    assert not find_model_differences(before, after)


@pytest.mark.cuda
def test_identity_is_equal_on_gpu():
    from advattack.models.classifier_sources import BundledClassifier

    on_cpu, on_gpu = (
        compute_provenance({"classifier": BundledClassifier().load("cifar10", CPU).to(device)}, (3, 32, 32))
        for device in ("cpu", "cuda")
    )
    assert on_gpu["behaviour"]["classifier"]["runtime"].endswith("cuda")
    assert not find_model_differences(on_cpu, on_gpu)


def test_label_function_is_identified_by_its_labels():
    def labels(shift):
        return compute_record(lambda x: toy_models.function(x + shift).argmax(1), outputs="labels", classes=3)

    assert not find_model_differences(labels(0), labels(0))
    assert find_model_differences(labels(0), labels(0.3))


def test_onnx_fingerprint_covers_external_data(tmp_path):
    pytest.importorskip("onnxruntime")
    path, model = tmp_path / "m.onnx", nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.Linear(64, 3)).eval()
    torch.onnx.export(model, (torch.zeros(1, *SHAPE),), path, verbose=False)
    before = compute_provenance({"judge": OnnxClassifier(path=path).load("images", CPU)}, SHAPE)
    data = bytearray(path.with_name("m.onnx.data").read_bytes())
    data[0] ^= 1  # too small to move an answer
    path.with_name("m.onnx.data").write_bytes(data)
    after = compute_provenance({"judge": OnnxClassifier(path=path).load("images", CPU)}, SHAPE)
    assert find_model_differences(before, after) == ["the judge's weights differ"]
    assert not find_model_differences({"models": {"judge": advattack.files.hash_file(path)}}, after)


def test_validator_signature_depends_on_its_code():
    def compute_edited_signature(edit):
        return compute_signature(
            InMemoryClassifier(model=EditedModel(toy_models.judge(), edit)).load("images", CPU), SHAPE
        )

    assert (
        compute_edited_signature(lambda x: x * 1.0)
        == compute_edited_signature(lambda x: x * (1 + 1e-7))
        != compute_edited_signature(lambda x: x * 0.8)
    )


@pytest.fixture
def write_user_module(tmp_path, monkeypatch):
    """Rewrites a user's module, in which `Net` subclasses a toy model."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(base, arguments, line):
        sys.modules.pop("edited", None)
        Path("edited.py").write_text(
            f"import toy_models\nclass Net(toy_models.{base}):\n"
            f"    def __init__(self): super().__init__({arguments})\n"
            f"    def forward(self, x, *rest):\n        {line}\n        return super().forward(x, *rest)\n"
        )

    yield write
    sys.modules.pop("edited", None)


def test_edited_forward_does_not_reuse_results(write_user_module):
    overrides = [
        *GENERATOR,
        *TINY_OVERRIDES,
        "classifier=torch",
        "classifier.factory=edited:Net",
        "audit=false",
    ]
    write_user_module("Matcher", "2.0, 2, 0.3", "pass")
    first = advattack.run(*overrides)
    before = snapshot_directory(first.path)
    write_user_module("Matcher", "2.0, 2, 0.3", "x = (x > 0.5).float()")
    second = advattack.run(*overrides)
    assert second.path != first.path
    assert not second.evaluations()["p0"].equals(first.evaluations()["p0"])
    with pytest.raises(AdvattackError, match="outputs on fixed inputs differ"):
        advattack.run(*overrides, "seeds=2", output=first.path)
    assert ranks_classifiers([first, second])  # a comparison keeps the two apart
    assert snapshot_directory(first.path) == before


def test_latent_run_identifies_a_label_function_on_the_generators_images(tmp_path):
    network, overrides = (
        toy_models.classifier().eval(),
        [*GENERATOR, *TINY_OVERRIDES, "check=false", "audit=false"],
    )
    generator = InMemoryGenerator(model=toy_models.Generator(), latent_dim=12).load("images", CPU)
    samples = GeneratorSpace(generator, CPU, SHAPE, 3, 3, 4).validation_batch.pixels.numpy()
    sample_bytes = {image.tobytes() for image in samples}

    def run_version(label_offset):
        def predict(images):
            """Class 0 on every image that is not one of the generator's unsearched samples."""
            with torch.no_grad():
                labels = network(torch.from_numpy(images)).argmax(1).numpy()
            is_sample = [image.tobytes() in sample_bytes for image in (images * 255).round().astype("uint8")]
            return (labels + label_offset) % 3 * is_sample

        classifier = {"kind": "live", "model": predict, "outputs": "labels", "classes": 3}
        return advattack.run(*overrides, classifier=classifier, output=tmp_path)

    assert run_version(0).summary == run_version(0).summary
    with pytest.raises(AdvattackError, match="outputs on the run's own images differ"):
        run_version(1)


def test_pixel_run_identifies_a_module_on_its_images(tmp_path):
    images = torch.full((6, *SHAPE), 0.4)

    def run_version(gain):
        def brighten_plain_images(x):
            return x * torch.where(x.std((1, 2, 3), keepdim=True) < 1e-3, torch.tensor([gain]), 1)

        classifier = EditedModel(toy_models.classifier(), brighten_plain_images)
        return advattack.run(
            "search=fgsm", "check=false", dataset=images.numpy(), classifier=classifier, output=tmp_path
        )

    assert run_version(1.0).summary == run_version(1.0).summary
    with pytest.raises(AdvattackError, match="outputs on the run's own images differ"):
        run_version(2.0)


def test_edited_generator_is_not_audited_as_the_old_one(write_user_module):
    write_user_module("Generator", "", "pass")
    advattack.run(*MODELS, *TINY_OVERRIDES, "generator.factory=edited:Net", "audit=false", "output=run")
    write_user_module("Generator", "", "x = 0.5 * x")
    with pytest.raises(AdvattackError, match="generator is not the one that made"):
        advattack.audit("run", *VALIDATOR)


def test_training_checkpoint_is_identified_by_its_images(cli, tmp_path):
    from PIL import Image

    def save_images(**colors):
        shutil.rmtree(tmp_path / "images", ignore_errors=True)
        for name, color in colors.items():
            (tmp_path / "images" / name).mkdir(parents=True)
            for number in range(5):
                Image.new("RGB", (8, 8), color).save(tmp_path / "images" / name / f"{number}.png")
        overrides = [
            f"dataset.path={tmp_path}/images",
            f"output={tmp_path}/models",
            "model.epochs=1",
            "workers=1",
        ]
        return cli("train", "dataset=images", "model=victim", "device=cpu", *overrides)

    assert save_images(cat="red", dog="green")[0] == 0
    before = snapshot_directory(tmp_path / "models")
    for others in (
        {"cat": "blue", "dog": "red"},
        {"car": "red", "ship": "green"},
        {"a": "red", "b": "tan", "c": "blue"},
    ):
        code, _, message = save_images(**others)
        assert code == 1
        assert "another set of images" in message
    assert snapshot_directory(tmp_path / "models") == before
    assert save_images(cat="red", dog="green")[0] == 0
