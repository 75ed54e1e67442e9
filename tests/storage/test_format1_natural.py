"""Natural runs, a comparison and a repair as release 0.2.0 wrote them. Every release must open and resume them.

They were made in /tmp/format1 with `NATURAL`, from `toy_models`, whose `embed` replaced DINOv2. `unfinished` was
interrupted after the first of its two blocks. To save space, the runs' own reports are omitted.
"""

import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy_models
from snapshots import snapshot_directory

import advattack
from advattack.config.experiments import build_experiment
from advattack.models.backend import has_onnxruntime
from advattack.validation import embeddings

pytestmark = pytest.mark.usefixtures("no_figure_encoding")
FIXTURES = Path(__file__).parents[1] / "fixtures/format1/natural"
MOVED_IMAGES = "dataset.path=images"
NATURAL = [
    *("space=natural", "dataset=images", MOVED_IMAGES, "classifier=torch"),
    *("classifier.factory=toy_models:classifier", "search.budget=6", "search.shrink=10"),
    *("control=4", "survey=2", "workers=1", *toy_models.VALIDATOR),
]
TABLES = ("photos", "evaluations", "survey", "audit")
COMPLETED_RUNS = [
    "audited",
    "comparison/runs/new-b6bbf9",
    "repaired.safetensors.repair/runs/repaired-ebcd15",
]
IMAGES = "dataset=images dataset.path=/data/images space=natural"
DEFAULT_DIRECTORIES = {
    "dataset=mnist": "mnist-ea-f2-e01144",
    "dataset=cifar10 search=mils": "cifar10-mils-f2-85b2e7",
    "dataset=mnist search=guided": "mnist-guided-f2-4e9c2c",
    "dataset=cifar10 space=natural": "cifar10-natural-adaptive-7416fa",
    f"{IMAGES} classifier=hub classifier.name=resnet18.a1_in1k": "images-natural-adaptive-98eb45",
    f"{IMAGES} classifier=onnx classifier.path=/data/model.onnx": "images-natural-adaptive-4c8a10",
    f"{IMAGES} classifier=torch classifier.factory=toy_models:classifier": "images-natural-adaptive-72c4f1",
    "dataset=mnist search=pgd": "mnist-pgd-9f406c",
    "dataset=mnist search=fgsm": "mnist-fgsm-ab3c30",
    "dataset=mnist search=cw": "mnist-cw-3155c6",
    "dataset=table dataset.path=/data/rows.csv dataset.label=y search=evade": "table-evade-226b07",
}


@pytest.fixture
def fixture_copy(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "natural"))
    monkeypatch.setattr(embeddings, "load_embedder", lambda *_: toy_models.embed_images)


def assert_same_rows(result, expected_directory):
    """A later release may add columns."""
    for table in TABLES:
        expected = pd.read_parquet(expected_directory / table)
        pd.testing.assert_frame_equal(result.read(table)[expected.columns], expected, atol=1e-3)


@pytest.mark.parametrize(("overrides", "expected_name"), DEFAULT_DIRECTORIES.items())
def test_default_directory_hash_is_stable(overrides, expected_name):
    assert build_experiment(overrides.split()).get_output_directory().name == expected_name


@pytest.mark.parametrize("directory", COMPLETED_RUNS)
def test_completed_run_opens_and_exports(fixture_copy, directory):
    result = advattack.load(directory)
    assert result.summary == json.loads((FIXTURES / directory / "summary.json").read_text())
    assert len(result.read("photos")) == result.summary["images"] == 54
    assert f"{result.summary['confirmed']}" in result.format_summary()
    weights = ["classifier.weights=repaired.safetensors"] if "repaired" in directory else []
    assert advattack.export(result, MOVED_IMAGES, *weights, to="export") == result.summary["confirmed"] > 0


def test_runs_are_analyzed_without_broken_links(fixture_copy):
    assert "Only 1 of 2" in advattack.analyze("unfinished", "audited", to="analysis").read_text()
    links = re.findall(r"\]\((.+?)\)", Path("analysis/report.md").read_text())
    assert links and [link for link in links if not Path("analysis", link).exists()] == []


def test_unfinished_run_is_exported_only_on_request(fixture_copy, cli):
    exit_status, _, message = cli("export", "unfinished", MOVED_IMAGES, "--to", "export")
    assert (exit_status, "lacks 1 of 2 blocks (1)" in message, Path("export").exists()) == (1, True, False)
    assert cli("export", "unfinished", MOVED_IMAGES, "--to", "export", "--partial")[0] == 0
    assert len(pd.read_csv("export/index.csv")) == pd.read_parquet("unfinished/photos")["failed"].sum() > 0


def test_completed_run_is_not_searched_again(fixture_copy):
    result = advattack.run(*NATURAL, output="audited")
    for table in TABLES:
        assert snapshot_directory(result.path / table) == snapshot_directory(FIXTURES / "audited" / table)
    assert (result.summary["misclassified"], result.summary["confirmed"]) == (40, 33)


def test_unfinished_run_resumes_to_the_uninterrupted_rows(fixture_copy):
    if not has_onnxruntime():  # the backend of the first block
        with pytest.raises(advattack.AdvattackError, match="New rows would not match"):
            advattack.run(*NATURAL, output="unfinished")
        return
    result = advattack.run(*NATURAL, output="unfinished")
    assert (
        snapshot_directory(FIXTURES / "unfinished/photos").items()
        < snapshot_directory(result.path / "photos").items()
    )
    assert_same_rows(result, FIXTURES / "audited")
    assert advattack.export(result, to="export") == 33


def test_comparison_is_repeated_in_its_directory(fixture_copy):
    overrides = [MOVED_IMAGES, "classifier.factory=toy_models:guide", "workers=1"]
    comparison = advattack.compare("audited", *overrides, to="comparison")
    assert (comparison.clean.verdict, comparison.exit_status) == ("better", 0)
    stored_rows = "comparison/runs/new-b6bbf9/photos"
    assert snapshot_directory(stored_rows) == snapshot_directory(FIXTURES / stored_rows)


def test_repair_is_repeated_without_training(fixture_copy):
    weights = Path("repaired.safetensors")
    modified_time = weights.stat().st_mtime_ns
    overrides = [MOVED_IMAGES, "repair.epochs=2", "repair.batch=4", "workers=1"]
    comparison = advattack.repair("audited", *overrides, to=weights)
    assert [model.name for model in comparison.models] == ["original", "control", "repaired"]
    assert weights.stat().st_mtime_ns == modified_time
