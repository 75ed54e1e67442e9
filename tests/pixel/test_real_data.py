import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.error import URLError

import numpy as np
import pytest

import advattack
from advattack.config.experiments import build_experiment
from advattack.data.olivetti import Olivetti
from advattack.models.auto_training import get_faces_weights
from advattack.pixel.runner import PixelRunner

pytestmark = pytest.mark.usefixtures("no_figure_encoding")


def test_olivetti_defaults_to_the_papers_attack():
    search = build_experiment(["dataset=olivetti"]).search
    assert (search.kind, search.epsilon, search.steps, search.threshold) == ("fgsm_gradcam", 24, 500, 0.4)
    assert search.targeted
    assert search.get_masks() == ["gradcam", "random", "gradient", "none"]


def test_a_local_copy_and_the_download_give_the_papers_split(tmp_path, monkeypatch):
    faces = np.random.default_rng(0).integers(0, 243, (400, 64, 64), np.uint8)
    (tmp_path / "olivetti").mkdir()
    np.savez(tmp_path / "olivetti" / "olivetti.npz", images=faces)
    monkeypatch.setenv("ADVATTACK_DATA", str(tmp_path))
    train, test = Olivetti().load("train"), Olivetti().load("test")
    assert (len(train), test.labels.tolist()) == (320, np.repeat(range(40), 2).tolist())
    assert np.abs(test.pixels[:4, 0] / 255 - faces[[0, 1, 10, 11]] / 242).max() <= 0.501 / 255

    monkeypatch.delenv("ADVATTACK_DATA")
    download = SimpleNamespace(images=np.float32(faces) / 242)
    monkeypatch.setattr("sklearn.datasets.fetch_olivetti_faces", lambda **_: download)
    assert (Olivetti().load("test").pixels == test.pixels).all()


def test_without_data_or_network_the_message_says_what_to_do(cli, tmp_path, monkeypatch):
    def raise_url_error(**_):
        raise URLError("no route")

    monkeypatch.delenv("ADVATTACK_DATA", raising=False)
    monkeypatch.setattr("sklearn.datasets.fetch_olivetti_faces", raise_url_error)
    code, _, error = cli("run", "dataset=olivetti", f"output={tmp_path / 'run'}")
    assert code == 1
    assert "Cannot download the Olivetti faces" in error
    assert "ADVATTACK_DATA" in error


def test_concurrent_tasks_train_once(tmp_path, monkeypatch):
    trainings = []

    def train(training):
        trainings.append((training.device, training.workers))
        time.sleep(0.1)
        training.output.mkdir()
        (training.output / f"{training.name}.safetensors").touch()

    monkeypatch.setenv("ADVATTACK_CACHE", str(tmp_path))
    monkeypatch.setattr("advattack.training.train.train", train)
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: get_faces_weights(Olivetti()).exists(), range(4)))
    assert trainings == [("cpu", 1)]


def test_the_faces_cnn_is_accurate_and_the_attack_hurts_it(data_directory, cli, tmp_path):
    overrides = [
        "search.steps=8",
        "search.sweep=[]",
        "search.controls=false",
        f"output={tmp_path}",
        "workers=1",
    ]
    code, out, _ = cli("run", "dataset=olivetti", *overrides)
    summary = advattack.load(tmp_path).summary
    assert (code, summary["images"]) == (0, 80)
    assert summary["clean_accuracy"] >= 0.975
    assert summary["attacked_accuracy"] < summary["noise_accuracy"] - 0.1
    assert "epsilon 24/255" in out
    assert "AT&amp;T Laboratories Cambridge" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("dataset", "epsilon"), [("mnist", 128), ("cifar10", 8)])
def test_bundled_victims_are_attacked(data_directory, tmp_path, dataset, epsilon):
    overrides = [f"dataset={dataset}", "search=fgsm_gradcam", "images=5", "search.steps=5", "search.sweep=[]"]
    summary = (
        PixelRunner(build_experiment([*overrides, f"search.epsilon={epsilon}", f"output={tmp_path}"]))
        .run()
        .summary
    )
    assert summary["control_accuracy"]["none"] < 0.5 < summary["clean_accuracy"]
