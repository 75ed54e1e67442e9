"""Directories written in format version 1, from toy models and made-up data. Every release must open them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy_models
from snapshots import snapshot_directory

import advattack
from advattack.models.backend import has_onnxruntime

FIXTURES = Path(__file__).parents[1] / "fixtures/format1"
LATENT = [*toy_models.MODELS, "search.population=20", "search.generations=3", "labels=[1]"]
# The commands that began the directories in stopped/, with one seed. `ea` and `mils` end in a checkpoint.
STOPPED = {
    "ea": [*LATENT, *toy_models.VALIDATOR],
    "mils": [*LATENT, *toy_models.VALIDATOR, "search=mils"],
    "pgd": [
        *("dataset=images", "dataset.path=pictures", "classifier=torch"),
        *("classifier.factory=toy_models:classifier", "search=pgd", "search.epsilon=40"),
        *("search.steps=5", "search.sweep=[]"),
    ],
    "evade": [
        "dataset=table",
        "dataset.path=rows.csv",
        "dataset.label=y",
        "search=evade",
        "search.budget=50",
    ],
}


@pytest.fixture
def stopped(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stopped", tmp_path / "stopped"))


@pytest.mark.parametrize("family", ["latent", "pixel", "tabular"])
def test_format1_result_opens_analyzes_and_exports(tmp_path, family):
    result = advattack.load(shutil.copytree(FIXTURES / family, tmp_path / family))
    assert (result.family, result.manifest["format_version"]) == (family, 1)
    assert result.summary == json.loads((FIXTURES / family / "summary.json").read_text())
    for table in (path for path in (FIXTURES / family).iterdir() if path.is_dir()):
        assert len(result.read(table.name)) == len(pd.read_parquet(table)) > 0
    assert "<table" in advattack.analyze(result.path).read_text()
    assert (
        advattack.export(result.path, to=tmp_path / "out") == len(pd.read_csv(tmp_path / "out/index.csv")) > 0
    )


@pytest.mark.parametrize("name", STOPPED)
def test_format1_result_resumes_and_extends(stopped, name):
    before, overrides = snapshot_directory(f"{name}/evaluations"), [*STOPPED[name], "seeds=2", "workers=1"]
    if name in ("ea", "mils") and not has_onnxruntime():  # the back end that began them
        with pytest.raises(advattack.AdvattackError, match="New rows would not match"):
            advattack.run(*overrides, output=name)
        return
    resumed, fresh = advattack.run(*overrides, output=name), advattack.run(*overrides, output="fresh")
    assert before.items() < snapshot_directory(f"{name}/evaluations").items()
    first = int(name == "evade")  # today's evade finds other changes than those of the old seed
    ignored = ["queries", "broken_by"] if name == "pgd" else ["latent"]  # the old pixel rows lack those two
    rows = (result.evaluations().drop(columns=ignored, errors="ignore") for result in (resumed, fresh))
    pd.testing.assert_frame_equal(
        *(frame[frame["seed"] >= first].reset_index(drop=True) for frame in rows), atol=1e-4
    )
    assert advattack.export(resumed, to="attacks", everything=True) > 0


def test_format1_audit_requires_original_models(tmp_path, no_report):
    result = advattack.load(shutil.copytree(FIXTURES / "latent", tmp_path / "latent"))
    before, counts = (
        snapshot_directory(result),
        {name: result.summary[name] for name in ("confirmed", "distinct")},
    )
    models = {
        "generator": {"model": toy_models.Generator(), "latent_dim": 12},
        "judges": {"toy": toy_models.judge()},
    }
    with pytest.raises(advattack.AdvattackError, match="classifier"):
        advattack.audit(result, classifier=toy_models.guide(), **models)
    assert snapshot_directory(result) == before
    audited = advattack.audit(result, classifier=toy_models.classifier(), **models)
    assert counts.items() <= audited.summary.items()


def test_legacy_guided_result_is_readable_but_not_resumable(stopped):
    before = snapshot_directory("guided")
    with pytest.raises(advattack.AdvattackError, match="another experiment"):
        advattack.run(*LATENT, *toy_models.GUIDE, "search=guided", "seeds=2", output="guided")
    assert snapshot_directory("guided") == before
    count = advattack.load("guided").summary["distinct"]
    assert advattack.export(advattack.audit("guided"), to="attacks") == count > 0


def test_later_version_asks_for_an_upgrade(tmp_path):
    path = shutil.copytree(FIXTURES / "latent", tmp_path / "later") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(advattack.AdvattackError, match="Upgrade advattack"):
        advattack.load(path.parent)
