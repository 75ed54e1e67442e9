"""The audit on pretrained features. Toy images get toy features, so that no download is needed."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import toy_models
from PIL import Image
from scipy.spatial.distance import cdist, pdist
from snapshots import snapshot_directory
from toy_models import MODELS, SMALL, VALIDATOR

import advattack
from advattack.files import get_cache_directory
from advattack.latent.report import build_report
from advattack.validation import embeddings
from advattack.validation.distances import UNIT
from advattack.validation.probe import Probe

pytestmark = pytest.mark.usefixtures("no_report")


def embed_images(images):
    return F.normalize(torch.as_tensor(np.asarray(images)).flatten(1) / 255 - 0.5)


def generate_images(z, labels):
    images = toy_models.Generator()(torch.tensor(z).float(), torch.tensor(labels).long())
    return (images.detach() * 255).round().byte().numpy()


@pytest.fixture
def online(monkeypatch):
    monkeypatch.setattr(embeddings, "_get_cached_embedder", lambda side, device: embed_images)


@pytest.fixture
def go_offline(monkeypatch, tmp_path):
    def call():
        monkeypatch.setattr(embeddings, "_get_cached_embedder", embeddings.Embedder)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))

    return call


def write_class_directories(root, latent_std):
    rng = np.random.default_rng(0)
    for label in range(3):
        (root / f"class{label}").mkdir()
        for index, image in enumerate(
            generate_images(latent_std * rng.standard_normal((50, 12)), np.full(50, label))
        ):
            Image.fromarray(image[0]).save(root / f"class{label}/{index}.png")
    return [*MODELS, *SMALL, f"dataset.path={root}", "probe=true"]


@pytest.fixture(scope="module")
def overrides(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("real"), latent_std=0.9)


def test_verdicts_and_failure_modes_come_from_a_probe_fitted_to_the_dataset(tmp_path, overrides, online, cli):
    result = advattack.run(*overrides, output=tmp_path / "run")
    probes = {probe.fingerprint: probe for probe in map(Probe.load, get_cache_directory("probes").iterdir())}
    probe = probes[result.summary["audit"]["judges"]["DINOv2 probe"]]
    misclassified, audit = result.evaluations().query("predicted != label"), result.read("audit")
    points = (
        embeddings.quantize_features(
            embed_images(generate_images(np.stack(misclassified.latent), misclassified.label.to_numpy()))
        )
        / UNIT
    )
    assert np.array_equal(audit.confirmed, probe.is_confirmed(points, misclassified.label.to_numpy()))
    assert list(audit.realistic[audit.distinct]) == list(probe.is_realistic(points[audit.distinct]))
    for label, rows in audit[audit.confirmed].groupby("label"):
        distinct = points[rows.index[rows.distinct]]
        assert (pdist(distinct) > probe.radii[label]).all()
        assert (cdist(points[rows.index], distinct).min(1) <= probe.radii[label]).all()
    summary = result.summary
    assert 0 < summary["kinds"] <= summary["distinct"] < summary["confirmed"] < summary["misclassified"]
    assert summary["generator_limit"] is None

    assert cli("export", result.path, "--to", tmp_path / "png")[0] == 0
    index = pd.read_csv(tmp_path / "png/index.csv")
    assert list(index.kind.str.partition(" #")[0]) == list(index.label_name + " as " + index.predicted_name)
    report = build_report([result])
    modes = report.data["kinds"].set_index("kind")
    table = next(element for element in report.iter_named_elements() if element.name == "kinds")
    assert table.frame["Found by"][0] == f"{len(modes.seeds.iloc[0].split())} of 2 seeds"
    assert modes.distinct.to_dict() == index.kind.value_counts().to_dict()
    assert len(modes) == summary["kinds"]
    assert modes.seeds.to_dict() == {
        kind: " ".join(map(str, seeds.unique())) for kind, seeds in audit.groupby("kind").seed
    }

    advattack.run(*overrides, seeds=1, output=tmp_path / "extended")
    pd.testing.assert_frame_equal(
        advattack.run(*overrides, output=tmp_path / "extended").read("audit"), audit
    )


@pytest.mark.cuda
def test_gpu_gives_nearly_the_cpus_verdicts(tmp_path, overrides, online):
    on_gpu, on_cpu = (
        advattack.run(*overrides, "search=random", device=device, output=tmp_path / device).summary
        for device in ("cuda", "cpu")
    )
    for count in ("confirmed", "distinct", "kinds"):
        assert on_gpu[count] == pytest.approx(on_cpu[count], rel=0.1, abs=1)
        assert on_gpu[count] > 1


def test_offline_nothing_is_confirmed_and_no_verdict_is_lost(tmp_path, overrides, online, go_offline, cli):
    audited = advattack.run(*overrides, seeds=1, output=tmp_path / "audited")
    before = snapshot_directory(audited.path / "audit")
    go_offline()
    code, printed, _ = cli("run", *overrides, *VALIDATOR, "seeds=1", f"output={tmp_path / 'offline'}")
    offline = advattack.load(tmp_path / "offline")
    assert (code, offline.summary["confirmed"], offline.summary["kinds"]) == (0, None, None)
    assert "hf download" in printed
    assert "hf download" in build_report([offline]).warnings[-1]
    assert "hf download" in cli("export", offline.path, "--to", tmp_path / "png")[2]
    assert "keeps its earlier verdicts" in cli("audit", audited.path)[2]
    assert snapshot_directory(audited.path / "audit") == before
    assert cli("audit", offline.path, "probe=false")[0] == 0
    with pytest.raises(advattack.AdvattackError, match="different kinds"):
        build_report([audited, advattack.load(offline.path)])


def test_color_images_are_not_confirmed_by_small_validators_alone(tmp_path, online):
    class ColorGenerator(toy_models.Generator):
        def forward(self, z, labels):
            return super().forward(z, labels).expand(-1, 3, -1, -1)

    settings = {
        "generator": {"model": ColorGenerator(), "latent_dim": 12},
        "classifier": {"model": toy_models.classifier(), "channels": 1},
        "judges": {"mine": {"model": toy_models.judge(), "channels": 1}},
    }
    result = advattack.run(*SMALL, dataset="images", seeds=1, output=tmp_path, **settings)
    assert result.summary["confirmed"] is None
    assert "dataset.path=DIRECTORY" in result.format_summary()
    result = advattack.audit(result, probe=False)
    assert result.summary["confirmed"] > 0
    assert "overstate the counts" in " ".join(build_report([result]).warnings)


def test_small_grayscale_images_with_no_validator_get_the_probe(tmp_path, overrides, online):
    overrides = [word for word in overrides if word != "probe=true"]
    for validators, kind in (([], "features"), (VALIDATOR, "pixels")):
        summary = advattack.run(*overrides, *validators, seeds=1, output=tmp_path / kind).summary
        assert summary["audit"]["kind"] == kind
        assert summary["confirmed"] > 0


def test_probe_that_cannot_tell_the_classes_apart_gives_no_count(tmp_path, monkeypatch):
    def blind(images):
        return F.normalize(torch.ones(len(images), 8))

    monkeypatch.setattr(embeddings, "_get_cached_embedder", lambda side, device: blind)
    result = advattack.run(
        *write_class_directories(tmp_path, latent_std=0.8), seeds=1, output=tmp_path / ".run"
    )
    assert result.summary["confirmed"] is None
    assert "cannot tell these classes apart" in result.format_summary()


def test_headline_blames_a_generator_whose_samples_are_not_like_real_images(tmp_path, online):
    result = advattack.run(
        *write_class_directories(tmp_path, latent_std=0.1), seeds=1, output=tmp_path / ".run"
    )
    report = build_report([result])
    for text in (result.format_summary(), report.headline):
        assert "The generator is the limit" in text
        assert "space=natural" in text
    table = next(
        element.frame for element in report.iter_named_elements() if element.name == "ordinary"
    ).set_index("Images")
    assert table["Both"]["Unsearched samples"] < 0.2 < table["Both"]["Real test images"]
