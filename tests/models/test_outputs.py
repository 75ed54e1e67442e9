"""What models return: one logit, several outputs, labels alone, and a softmax that hides the gradient."""

import numpy as np
import pytest
import torch
import toy_models
from torch import nn

from advattack import AdvattackError
from advattack.models import backend, black_box, checks
from advattack.models.backend import accelerate_model
from advattack.models.classifier_sources import BundledClassifier, InMemoryClassifier, OnnxClassifier
from advattack.models.logits import compute_log_odds

CPU = torch.device("cpu")
IMAGES = (toy_models.PATTERNS.view(3, 1, 8, 8) + 1) / 2
LOGITS = toy_models.classifier().eval()(IMAGES).detach()


class PostprocessedModel(nn.Module):
    def __init__(self, after):
        super().__init__()
        self.inner, self.after = toy_models.classifier(), after

    def forward(self, x):
        return self.after(self.inner(x))


def load_classifier(model, **settings):
    return InMemoryClassifier(model=model, **settings).load("images", CPU)


@pytest.mark.parametrize(
    ("after", "outputs"),
    [(lambda z: z[:, 1] - z[:, 0], "logits"), (lambda z: (z[:, 1:2] - z[:, :1]).sigmoid(), "probabilities")],
)
def test_one_output_is_a_binary_model(after, outputs):
    classifier = load_classifier(PostprocessedModel(after), outputs=outputs)
    assert checks.count_classes(classifier, IMAGES) == 2
    checks.check_classifier(classifier, IMAGES)
    with torch.no_grad():
        assert torch.allclose(classifier(IMAGES).softmax(1), LOGITS[:, :2].softmax(1), atol=1e-5)
    other = "logits" if outputs == "probabilities" else "probabilities"
    with pytest.raises(AdvattackError, match=f"outputs={outputs}"):
        checks.check_classifier(load_classifier(PostprocessedModel(after), outputs=other), IMAGES)


@pytest.mark.parametrize(
    ("logits", "probabilities"),
    [
        (lambda z: z, nn.Softmax(1)),
        (lambda z: z, lambda z: z.log_softmax(1).exp()),
        (lambda z: z, lambda z: (z.softmax(1) + torch.softmax(z, dim=-1)) / 2),
        (lambda z: z[:, :1], lambda z: z[:, 0].sigmoid()),
        (lambda z: z, lambda z: torch.stack([z.softmax(1), z.softmax(1)]).mean(0).double()),
    ],
)
def test_saturated_softmax_has_logit_gradient(logits, probabilities):
    def compute_gradient(after, **settings):
        images = IMAGES.clone().requires_grad_()
        actual = load_classifier(PostprocessedModel(lambda z: after(100 * z)), **settings)(images)
        return torch.autograd.grad(compute_log_odds(actual, torch.tensor([0, 1, 0])).sum(), images)[0]

    assert torch.allclose(
        compute_gradient(probabilities, outputs="probabilities"),
        compute_gradient(logits),
        rtol=1e-3,
        atol=1e-3,
    )


@pytest.mark.parametrize(
    "squash", [lambda z: z.softmax(1).log(), lambda z: (z.softmax(1) + 1e-8).log(), nn.Sigmoid()]
)
def test_saturated_scores_declared_as_logits_have_logit_gradient(squash):
    def compute_gradient(after):
        images = IMAGES.clone().requires_grad_()
        actual = load_classifier(PostprocessedModel(lambda z: after(100 * z)))(images)
        return torch.autograd.grad(compute_log_odds(actual, torch.tensor([0, 1, 0])).sum(), images)[0]

    assert torch.allclose(compute_gradient(squash), compute_gradient(lambda z: z))


def test_softmax_model_is_accelerated():
    pytest.importorskip("onnxruntime")
    fast = accelerate_model(
        load_classifier(PostprocessedModel(nn.Softmax(1)), outputs="probabilities"), (IMAGES,), CPU
    )
    assert fast.backend.startswith("onnxruntime")
    assert torch.allclose(fast(IMAGES), LOGITS.softmax(1), atol=1e-5)


def test_saturated_custom_softmax_is_refused():
    def compute_softmax_manually(z):
        weights = (100 * (z - z.amax(1, keepdim=True))).exp()
        return weights / weights.sum(1, keepdim=True)

    with pytest.raises(AdvattackError, match="only seem robust"):
        load_classifier(PostprocessedModel(compute_softmax_manually), outputs="probabilities")(IMAGES)


def test_scores_are_selected_among_several_outputs(tmp_path):
    pytest.importorskip("onnxruntime")
    model = PostprocessedModel(lambda z: (z.argmax(1), z.repeat(1, 5), z + 0, -z)).eval()
    torch.onnx.export(model, (IMAGES,), tmp_path / "m.onnx", output_names=[*"abcd"], verbose=False)
    for output, expected in [(None, LOGITS), ("d", -LOGITS), (3, -LOGITS)]:
        classifier = OnnxClassifier(path=tmp_path / "m.onnx", output=output).load("images", CPU)
        assert torch.allclose(classifier(IMAGES), expected, atol=1e-4)
    with pytest.raises(AdvattackError, match="Choose from: a, b, c, d"):
        OnnxClassifier(path=tmp_path / "m.onnx", output="scores").load("images", CPU)
    assert torch.equal(load_classifier(model, output=2)(IMAGES), LOGITS)
    with pytest.raises(AdvattackError, match=r"the outputs x, y\. Name its scores in classifier\.output"):
        load_classifier(PostprocessedModel(lambda z: {"x": z, "y": -z}))(IMAGES)


def test_bgr_model_gets_its_channels_reversed_before_its_mean():
    seen = []
    load_classifier(
        lambda x: seen.append(x) or x.mean((2, 3)), bgr=True, input_range=(0, 255), mean=(1, 2, 3)
    )(torch.tensor([1, 0.2, 0]).view(1, 3, 1, 1))
    assert seen[0].ravel().tolist() == pytest.approx([-1, 49, 252])


@pytest.mark.parametrize(
    ("model", "classes"),
    [
        (toy_models.classifier(), None),
        (PostprocessedModel(lambda z: z.argmax(1)), None),
        (lambda x: toy_models.function(x).argmax(1), 3),
        (lambda x: [["c", "a", "b"][n] for n in toy_models.function(x).argmax(1)], ["c", "a", "b"]),
    ],
)
def test_labels_become_one_hot_logits(model, classes):
    classifier = load_classifier(model, outputs="labels", classes=classes)
    assert checks.count_classes(classifier, IMAGES, expected=3) == 3
    checks.check_classifier(classifier, IMAGES)
    assert torch.allclose(classifier(IMAGES).softmax(1), torch.eye(3)[LOGITS.argmax(1)])


def test_bundled_model_can_hide_its_scores():
    images = torch.rand(4, 1, 28, 28)
    hidden, whole = (
        BundledClassifier(outputs=kind).load("mnist", CPU)(images) for kind in ("labels", "logits")
    )
    assert torch.allclose(hidden.softmax(1), torch.eye(10)[whole.argmax(1)])


def test_invalid_labels_raise():
    with pytest.raises(AdvattackError, match=r"classifier\.classes=10"):
        checks.count_classes(load_classifier(lambda x: np.zeros(len(x)), outputs="labels"), IMAGES)
    with pytest.raises(AdvattackError, match="returned the label 7"):
        load_classifier(lambda x: np.full(len(x), 7), outputs="labels", classes=3)(IMAGES)
    with pytest.raises(AdvattackError, match="outputs=labels"):
        checks.check_classifier(load_classifier(lambda x: np.arange(len(x)) * 0 + 2), IMAGES)


def test_every_image_is_counted_and_a_function_gets_no_padding():
    sizes, crops = [], torch.randint(0, 256, (11, 1, 8, 8), dtype=torch.uint8)
    function = load_classifier(lambda x: sizes.append(len(x)) or toy_models.function(x))
    for classifier, expected_query_count in [(function, 11), (load_classifier(toy_models.classifier()), 12)]:
        fast = accelerate_model(classifier, (crops[:4],), CPU)
        before = classifier.query_count.count
        assert torch.allclose(fast(crops), toy_models.classifier().eval()(crops / 255).softmax(1), atol=1e-5)
        assert classifier.query_count.count - before == expected_query_count
    assert sizes == [4, 4, 3]


def test_missing_onnxruntime_falls_back_to_torch_and_rejects_onnx_files(tmp_path, monkeypatch, caplog):
    for module in (backend, black_box):
        monkeypatch.setattr(module, "has_onnxruntime", lambda: False)
    fast = accelerate_model(load_classifier(toy_models.classifier()), (IMAGES,), CPU)
    assert fast.backend == "torch"
    assert torch.allclose(fast(IMAGES), LOGITS.softmax(1))
    assert not caplog.records
    (tmp_path / "m.onnx").touch()
    with pytest.raises(AdvattackError, match=r"needs onnxruntime.*Python 3\.14"):
        OnnxClassifier(path=tmp_path / "m.onnx").load("images", CPU)
