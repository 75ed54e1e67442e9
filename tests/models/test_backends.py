import onnxruntime
import pytest
import torch
import torch.nn.functional as F

from advattack import AdvattackError
from advattack.models.architectures.biggan import UpConvolution
from advattack.models.backend import accelerate_model
from advattack.models.batching import fix_batch_size
from advattack.models.classifier_sources import BundledClassifier
from advattack.models.generator_sources import BundledGenerator

CPU = torch.device("cpu")


@pytest.mark.parametrize("backend", ["onnxruntime, graph version 3", "torch"])
@pytest.mark.parametrize(("dataset", "batch_size"), [("mnist", 64), ("cifar10", 16)])
def test_output_is_independent_of_other_rows(dataset, batch_size, backend):
    torch.manual_seed(0)
    generator, classifier = BundledGenerator().load(dataset, CPU), BundledClassifier().load(dataset, CPU)
    z, labels = (
        torch.randn(2 * batch_size + 3, generator.latent_dim),
        torch.randint(10, (2 * batch_size + 3,)),
    )
    if backend == "torch":
        generate, classify = (
            fix_batch_size(generator, batch_size),
            fix_batch_size(classifier, batch_size),
        )
    else:
        example = z[:batch_size], labels[:batch_size]
        generate, classify = (
            accelerate_model(generator, example, CPU),
            accelerate_model(classifier, (generator(*example),), CPU),
        )
        assert generate.backend == classify.backend == backend
    some = torch.randperm(len(z))[: batch_size - 1]
    assert torch.equal(classify(generate(z, labels))[some], classify(generate(z[some], labels[some])))


def test_batches_share_one_onnxruntime_call_and_are_bit_exact(monkeypatch):
    classifier = BundledClassifier().load("mnist", CPU)
    images = torch.rand(3 * 64 + 5, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    classify, calls, run = (
        accelerate_model(classifier, (images[:64],), CPU),
        [],
        onnxruntime.InferenceSession.run,
    )
    one_by_one, expected_query_count = (
        torch.cat([classify(batch_size) for batch_size in images.split(64)]),
        classifier.query_count.count,
    )
    monkeypatch.setattr(onnxruntime.InferenceSession, "run", lambda *args: calls.append(1) or run(*args))
    assert torch.equal(classify(images), one_by_one)
    assert (len(calls), classifier.query_count.count - expected_query_count) == (1, 4 * 64)
    with pytest.raises(AdvattackError, match="classifier failed"):  # it has as many values as a chunk
        classify(images[:128, :, :14])


def test_transposed_convolution_equals_upsampling_then_convolving():
    layer, x = UpConvolution(3, 5), torch.randn(2, 3, 4, 6)
    expected = F.conv2d(F.interpolate(x, scale_factor=2.0), layer.weight, layer.bias, padding=1)
    assert torch.allclose(layer(x), expected, atol=1e-5)
