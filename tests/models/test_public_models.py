"""Models that other people trained."""

import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch

import advattack
from advattack.data.builtin import Cifar10
from advattack.models.architectures.resnet import ResNet
from advattack.models.classifier_sources import PublicResnet56Classifier
from advattack.models.generator_sources import EcganGenerator

CPU = torch.device("cpu")


def test_ecgan_matches_its_authors_code(models_directory):
    (path,) = (models_directory / "ecgan_narrow").glob("*.pth")
    expected = np.load(models_directory / "ecgan_narrow/expected.npz")
    generator = EcganGenerator(path=path).load("cifar10", CPU)
    images = (
        generator.generate_unrounded(torch.tensor(expected["z"]), torch.tensor(expected["label"])) * 2 - 1
    )
    assert np.abs(images.numpy() - expected["image"]).max() < 1e-4


def test_public_resnet56_reads_real_images(models_directory, data_directory):
    test, classifier = Cifar10().load("test"), PublicResnet56Classifier().load("cifar10", CPU)
    predicted = torch.cat(
        [classifier(batch / 255).argmax(1) for batch in torch.tensor(test.pixels[:500]).split(25)]
    )
    assert (predicted.numpy() == test.labels[:500]).mean() == pytest.approx(0.934, abs=0.025)


@pytest.mark.parametrize(
    "overrides",
    [
        "classifier=onnx classifier.path={}/mnist_lenet.onnx classifier.outputs=probabilities",
        "generator=onnx generator.path={}/mnist_cdcgan.onnx generator.output_range=[-1,1]",
        "dataset=cifar10 classifier=onnx classifier.path={}/cifar10_densenet40.onnx classifier.layout=nhwc "
        "classifier.input_range=[0,255]",
        "dataset=cifar10 classifier=onnx classifier.path={}/cifar10_cnn_a_adv.onnx",
        "dataset=cifar10 generator=onnx generator.path={}/cifar10_sncgan.onnx generator.output_range=[-1,1]",
    ],
    ids=["lenet", "cdcgan", "densenet", "adversarially trained", "sncgan"],
)
def test_onnx_files_run_with_settings_alone(
    cli, tmp_path, models_directory, no_report, eager_backend, overrides
):
    small = ["seeds=1", "search=random", "search.population=4", "search.generations=1", "audit=false"]
    code, _, message = cli(
        "run",
        *(override.format(models_directory) for override in overrides.split()),
        *small,
        f"output={tmp_path}",
    )
    assert code == 0, message
    summary = advattack.load(tmp_path).summary
    assert summary["misclassified"] < 0.6 * summary["queries"] == 36


@pytest.fixture
def server(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def test_download_is_checked_and_cached(tmp_path, server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    network, path = ResNet((3, 32, 32), 10, blocks=9), tmp_path / "resnet-00000000.th"
    torch.save({"state_dict": network.state_dict()}, path)
    with pytest.raises(advattack.AdvattackError, match="invalid hash"):
        PublicResnet56Classifier(url=f"{server}/{path.name}").load("cifar10", CPU)
    path = path.rename(tmp_path / f"resnet-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.th")
    source = PublicResnet56Classifier(url=f"{server}/{path.name}")
    assert torch.equal(source.load("cifar10", CPU).network.conv1.weight, network.conv1.weight)
    path.unlink()
    assert torch.equal(source.load("cifar10", CPU).network.conv1.weight, network.conv1.weight)
    with pytest.raises(advattack.AdvattackError, match="Cannot download"):
        PublicResnet56Classifier(url=f"{server}/missing-1234.th").load("cifar10", CPU)
