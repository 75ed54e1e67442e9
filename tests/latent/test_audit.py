import json
import threading

import numpy as np
import pandas as pd
import pytest
import torch
import toy_models
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.spatial.distance import cdist
from toy_models import MODELS, SMALL, VALIDATOR

import advattack
from advattack.data.builtin import Cifar10, Mnist
from advattack.validation import distances
from advattack.validation.distances import compute_median_spacing

pytestmark = pytest.mark.usefixtures("no_report")
STRICT = ["judges.second=torch", "judges.second.factory=toy_models:strict_validator"]


def pool_pixels(pixels):
    count, channels, height, width = pixels.shape
    batches = (pixels / 255).reshape(count, channels, height // 2, 2, width // 2, 2)
    return batches.mean((3, 5)).reshape(count, channels * height * width // 4)


def select_greedily(points, radius):
    selected = []
    for index, point in enumerate(points):
        if not selected or cdist(point[None], points[selected]).min() > radius:
            selected.append(index)
    return np.isin(np.arange(len(points)), selected)


@torch.no_grad()
def generate_images(z, labels):
    images = toy_models.Generator()(torch.tensor(z).float(), torch.tensor(labels).long())
    return (images * 255).round().byte().numpy()


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    """Class directories of the toy generator's images, and the same images by (split, label)."""
    root, images = tmp_path_factory.mktemp("real"), {}
    rng = np.random.default_rng(0)
    for split, count in (("train", 80), ("test", 30)):
        for label in range(3):
            images[split, label] = generate_images(
                0.8 * rng.standard_normal((count, 12)), np.full(count, label)
            )
            (root / split / f"class{label}").mkdir(parents=True)
            for index, image in enumerate(images[split, label]):
                Image.fromarray(image[0]).save(root / split / f"class{label}/{index:02}.png")
    return root, images


@given(st.integers(0, 1000), st.integers(0, 60), st.floats(0.05, 0.6))
def test_distinct_equals_the_plain_loop_at_any_batch_size(seed, split, radius):
    pixels = np.random.default_rng(seed).integers(0, 256, (60, 1, 4, 4), np.uint8)
    points, expected = distances.to_points(pixels), select_greedily(pool_pixels(pixels), radius)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(distances, "BATCH_ROWS", 7)
        earlier = points[:split][torch.from_numpy(expected[:split])]
        assert np.array_equal(distances.select_distinct(points[split:], earlier, radius), expected[split:])
        spacing = np.median(np.sort(cdist(pool_pixels(pixels), pool_pixels(pixels)))[:, 1])
        assert compute_median_spacing(points) == pytest.approx(spacing)


def test_verdicts_follow_their_definitions(tmp_path, real):
    root, images = real
    result = advattack.run(*MODELS, *SMALL, *VALIDATOR, *STRICT, f"dataset.path={root}", output=tmp_path)
    misclassified = result.evaluations().query("predicted != label").reset_index(drop=True)
    audit = pd.read_parquet(tmp_path / "audit")
    assert audit[["seed", "label", "step", "predicted"]].equals(
        misclassified[["seed", "label", "step", "predicted"]]
    )
    pixels = generate_images(np.stack(misclassified.latent), misclassified.label.to_numpy())
    confirmed = np.ones(len(misclassified), bool)
    for validator in (toy_models.judge(), toy_models.strict_validator()):
        probabilities = validator.eval()(torch.tensor(pixels) / 255).softmax(1).detach().numpy()
        confirmed &= probabilities[misclassified.index, misclassified.label] >= 0.9
    assert np.array_equal(audit.confirmed, confirmed)
    realistic = 0
    for label in range(3):
        train, test = pool_pixels(images["train", label]), pool_pixels(images["test", label])
        radius = np.median(np.sort(cdist(test, test))[:, 1])
        rows = np.flatnonzero(confirmed & (misclassified.label == label))
        assert np.array_equal(audit.distinct[rows], select_greedily(pool_pixels(pixels[rows]), radius))
        last = rows[misclassified.seed[rows] == 1]
        assert np.array_equal(audit.distinct_in_run[last], select_greedily(pool_pixels(pixels[last]), radius))
        rows = rows[audit.distinct[rows]]
        within = cdist(pool_pixels(pixels[rows]), train).min(1) <= np.percentile(
            cdist(test, train).min(1), 99
        )
        assert list(audit.realistic[rows]) == list(within)
        assert list(audit.pixels[rows]) == [image.tobytes() for image in pixels[rows]]
        realistic += within.sum()
    summary = result.summary
    assert (summary["confirmed"], summary["distinct"], summary["realistic"]) == (
        confirmed.sum(),
        audit.distinct.sum(),
        realistic,
    )
    assert 0 < realistic < summary["distinct"] < summary["confirmed"] < summary["misclassified"]
    assert result.manifest["class_names"] == ["class0", "class1", "class2"]
    test = np.concatenate([images["test", label][:10] for label in range(3)])
    sure = [
        validator.eval()(torch.tensor(test) / 255).softmax(1)[range(30), np.arange(30) // 10] >= 0.9
        for validator in (toy_models.judge(), toy_models.strict_validator())
    ]
    assert summary["ordinary"]["real"]["confirmed"] == (sure[0] & sure[1]).sum()


def test_auditing_later_in_any_order_gives_the_same_verdicts(tmp_path, cli):
    whole = advattack.run(*MODELS, *SMALL, *VALIDATOR, seeds=3, output=tmp_path / "whole")
    assert whole.summary["audit"]["radius_source"] == "generated samples"
    later = tmp_path / "later"
    advattack.run(*MODELS, *SMALL, *STRICT, seeds=[0, 2], output=later)
    assert cli("audit", later, *VALIDATOR)[0] == 0
    assert (
        advattack.run(*MODELS, *SMALL, *VALIDATOR, seeds=[1], audit=False, output=later).summary["distinct"]
        is None
    )
    assert cli("audit", later)[0] == 0
    pd.testing.assert_frame_equal(advattack.load(later).read("audit"), whole.read("audit"))
    assert advattack.load(later).summary["distinct"] == whole.summary["distinct"] > 0


def test_validator_must_be_independent_and_an_audit_needs_latents(tmp_path, cli):
    overrides = ["run", *MODELS, *SMALL, f"output={tmp_path / 'out'}"]
    assert (
        "is this run's classifier"
        in cli(*overrides, *VALIDATOR, "judges.first.factory=toy_models:classifier")[2]
    )
    assert cli(*overrides, "store.latents=none")[0] == 0
    assert "store.latents=none" in cli("audit", tmp_path / "out", *VALIDATOR)[2]
    assert "store.latents=none" in cli("export", tmp_path / "out", "--to", tmp_path / "png", "--all")[2]


@pytest.mark.parametrize(("flags", "counted"), [([], "distinct"), (["--all"], "misclassified")])
def test_exported_files_get_the_recorded_prediction(tmp_path, cli, flags, counted):
    result = advattack.run(
        *MODELS, *SMALL, *VALIDATOR, class_names=["=1+1", "b", "c"], output=tmp_path / "out"
    )
    assert cli("export", result.path, "--to", tmp_path / "png", *flags)[0] == 0
    index = pd.read_csv(tmp_path / "png/index.csv")
    assert len(index) == result.summary[counted] == len(list(tmp_path.glob("png/*/*.png")))
    pixels = np.stack([np.asarray(Image.open(tmp_path / "png" / name)) for name in index.file])
    probability, predicted = (
        toy_models.classifier().eval()(torch.tensor(pixels) / 255).softmax(1).detach().max(1)
    )
    assert list(index.predicted) == predicted.tolist()
    assert np.allclose(index.probability, probability, atol=1e-5)
    assert (index.predicted != index.label).all()
    assert not index.label_name.str.startswith("=").any()


def test_export_that_meets_a_damaged_file_leaves_no_thread_running(tmp_path, cli):
    result = advattack.run(*MODELS, *SMALL, "audit=false", output=tmp_path / "out")
    last = result.list_shards("evaluations")[-1]
    last.write_bytes(last.read_bytes()[:100] + bytes(400) + last.read_bytes()[500:])
    before = set(threading.enumerate())
    code, _, message = cli("export", result.path, "--all", "--to", tmp_path / "png", "workers=2")
    assert (code, "is damaged" in message) == (1, True)
    assert {thread.name for thread in set(threading.enumerate()) - before} <= {"tqdm_monitor"}


def test_in_memory_models_run_from_python_and_export_without_them(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"dataset": "images", "generator": {"model": toy_models.Generator(), "latent_dim": 12}}
    settings["judges"] = {"mine": toy_models.judge()}
    result = advattack.run(*SMALL, classifier=toy_models.classifier(), **settings)
    other = advattack.run(*SMALL, classifier=toy_models.function, **settings)
    assert result.path != other.path
    assert advattack.export(result.path, to="png") == result.summary["distinct"] > 0
    with pytest.raises(advattack.AdvattackError, match="Pass it from Python"):
        advattack.export(result.path, to="all", everything=True)


@pytest.mark.parametrize("dataset", [Mnist(), Cifar10()], ids=lambda dataset: dataset.kind)
def test_bundled_radii_are_those_of_the_test_images(data_directory, dataset):
    pixels = pool_pixels(dataset.load("test").select_class(3))
    expected = np.median(np.sort(cdist(pixels, pixels))[:, 1])
    assert json.loads(distances.RADII.read_text())[dataset.kind]["radii"][3] == pytest.approx(
        expected, rel=1e-6
    )
