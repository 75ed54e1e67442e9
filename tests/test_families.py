"""What every family promises: resume, extend, share, export and status."""

import dataclasses
import itertools
import pickle
import shutil
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
import toy_models
from PIL import Image
from snapshots import snapshot_directory

import advattack
from advattack import api
from advattack.experiment.families import FAMILIES
from advattack.storage import ResultStore
from advattack.validation import embeddings


@pytest.fixture(scope="module", autouse=True)
def no_report_or_download():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(api, "_write_report", lambda store: None)
        patch.setattr(embeddings, "load_embedder", lambda *_: toy_models.embed_images)
        yield


def build_settings(family):
    """Each is given from Python, as in-memory objects."""
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(12) % toy_models.CLASSES
    images = toy_models.Generator()(torch.randn(12, toy_models.LATENT, generator=generator), labels).detach()
    model = {"classifier": toy_models.classifier(), "check": False}
    validated = model | {"judges": {"first": toy_models.judge()}}
    rows = pd.DataFrame(torch.rand(120, 2, generator=generator).numpy().round(3), columns=["a", "b"])
    return {
        "latent": validated
        | {
            "dataset": "images",
            "generator": {"model": toy_models.Generator(), "latent_dim": toy_models.LATENT},
            "search": {"population": 10, "generations": 12},
        },
        "natural": validated | {"dataset": (images, labels), "space": {"kind": "natural", "strength": 2}},
        "evaluation": validated
        | {
            "dataset": (images, labels),
            "search": {"kind": "min_strength", "budget": 5},
            "groups": ["light", "pose"],
        },
        "pixel": model
        | {"dataset": (images, labels), "search": {"kind": "pgd", "epsilon": 40, "steps": 3, "sweep": []}},
        "tabular": {
            "dataset": {"frame": rows.assign(y=(rows.a > rows.b).astype(int)), "label": "y", "per_class": 40},
            "search": {"kind": "evade", "budget": 40},
        },
    }[family] | {"workers": 1}


@pytest.fixture(scope="module", params=FAMILIES)
def completed_result(request, tmp_path_factory):
    """A result of two seeds, which the tests only read."""
    result = advattack.run(**build_settings(request.param), seeds=2, output=tmp_path_factory.mktemp("whole"))
    assert result.family == request.param
    return result


def replace_config(result, output, **replacements):
    return dataclasses.replace(result.experiment, output=output, **replacements)


def assert_same_rows(result, completed_result):
    tables = [path.name for path in completed_result.path.glob("[!.]*") if path.is_dir()]
    assert "evaluations" in tables
    for table in tables:
        first, second = (
            each_result.read(table).filter(regex="^(?!.*seconds)")
            for each_result in (result, completed_result)
        )
        pd.testing.assert_frame_equal(first, second)


def test_rerun_is_idempotent(completed_result):
    before = snapshot_directory(completed_result)
    assert api.run_experiment(completed_result.experiment).summary == completed_result.summary
    assert snapshot_directory(completed_result) == before


def test_rows_do_not_depend_on_the_worker_count(completed_result, tmp_path):
    assert_same_rows(
        api.run_experiment(replace_config(completed_result, tmp_path, workers=3)), completed_result
    )


def test_stopped_run_resumes_to_the_same_rows(completed_result, tmp_path, monkeypatch):
    write, written = ResultStore.write_shard, itertools.count()

    def interrupt_after_first_shard(store, table, *arguments, **options):
        if table == "evaluations" and next(written):
            raise KeyboardInterrupt
        write(store, table, *arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ResultStore, "write_shard", interrupt_after_first_shard)
        api.run_experiment(replace_config(completed_result, tmp_path))
    stopped = advattack.load(tmp_path)
    assert completed_result.experiment.get_finished_units(stopped, stopped.config) < set(
        completed_result.experiment.get_units()
    )
    assert_same_rows(api.run_experiment(replace_config(completed_result, tmp_path)), completed_result)


def test_shared_run_writes_its_units_and_is_extensible(completed_result, tmp_path):
    task = replace_config(completed_result, tmp_path, seeds=(1,), shared=True)
    store = api.run_experiment(task.replace_units(task.get_units()))
    assert task.get_finished_units(store, store.config) == set(task.get_units())
    extended = api.run_experiment(replace_config(completed_result, tmp_path, seeds=(0,)))
    assert extended.config["seeds"] == [0, 1]
    assert_same_rows(extended, completed_result)


def test_different_settings_are_rejected_without_writes(completed_result):
    before, search = snapshot_directory(completed_result), completed_result.experiment.search
    name = "steps" if completed_result.family == "pixel" else "budget"
    with pytest.raises(advattack.AdvattackError, match=f"search.{name} was"):
        api.run_experiment(
            replace_config(
                completed_result,
                completed_result.path,
                seeds=(2,),
                search=dataclasses.replace(search, **{name: 31}),
            )
        )
    assert snapshot_directory(completed_result) == before


def test_export_holds_the_failures(completed_result, tmp_path):
    count = advattack.export(completed_result, to=tmp_path / "out")
    index = pd.read_csv(tmp_path / "out/index.csv")
    assert count == len(index) > 0
    assert advattack.export(completed_result, to=tmp_path / "all", everything=True) >= count
    if not completed_result.experiment.has_images:
        with pytest.raises(advattack.AdvattackError, match="Use export"):
            completed_result.failures()
        return
    images, labels = next(iter(torch.utils.data.DataLoader(completed_result.failures(), count)))
    saved = np.stack([Image.open(tmp_path / "out" / name) for name in index["file"]])
    assert torch.equal(images[:, 0], torch.tensor(saved) / 255)
    assert labels.tolist() == index["label"].tolist()
    assert toy_models.classifier().eval()(images).argmax(1).tolist() == index["predicted"].tolist()
    assert (index["predicted"] != index["label"]).all()


def test_export_refuses_an_unfinished_run(completed_result, tmp_path):
    result = api.load(shutil.copytree(completed_result, tmp_path / "copy"))
    result.experiment = completed_result.experiment
    result.list_shards("evaluations")[-1].unlink()
    expected_message = rf"lacks 1 of 2 {completed_result.experiment.unit}s \(1\)"
    for include_all in (False, True):
        with pytest.raises(advattack.AdvattackError, match=expected_message):
            advattack.export(result, to=tmp_path / "out", everything=include_all)
    with pytest.raises(advattack.AdvattackError, match=expected_message):
        result.failures()
    assert not (tmp_path / "out").exists()
    partial_count = advattack.export(result, to=tmp_path / "out", everything=True, partial=True)
    assert 0 < partial_count < advattack.export(completed_result, to=tmp_path / "whole", everything=True)


def test_export_refuses_a_run_with_queued_tasks(completed_result, tmp_path, monkeypatch):
    queued_task = SimpleNamespace(stage="search", units=(2, 3))
    monkeypatch.setattr("advattack.cluster.records.read_records", lambda path: [queued_task])
    with pytest.raises(advattack.AdvattackError, match=r"lacks 2 of 4 \w+ \(2-3\)"):
        advattack.export(completed_result, to=tmp_path / "out")


def test_failures_are_picklable_for_dataloader_workers(completed_result):
    """A worker gets its dataset by pickle, which takes neither a lambda nor an onnxruntime session."""
    for include_all in (False, True) if completed_result.experiment.has_images else ():
        failures = completed_result.failures(everything=include_all).select([2, 0])
        sent = pickle.loads(ForkingPickler.dumps(failures))
        assert isinstance(sent, torch.utils.data.Dataset) and isinstance(sent, advattack.Failures)
        assert all(torch.equal(a[0], b[0]) and a[1] == b[1] for a, b in zip(sent, failures, strict=True))


def test_result_renders_html_and_is_analyzed(completed_result, tmp_path):
    assert ("<img" in completed_result._repr_html_()) == completed_result.experiment.has_images
    assert "<table" in advattack.analyze([completed_result], to=tmp_path).read_text()


def test_status_counts_the_units_without_a_heavy_library(completed_result, tmp_path):
    store = advattack.load(shutil.copytree(completed_result, tmp_path / "copy"))
    store.list_shards("evaluations")[-1].unlink()
    command = [sys.executable, "-X", "importtime", "-m", "advattack", "status", store.path]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"1 done, 1 missing of 2 {completed_result.experiment.unit}s" in process.stdout
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "advattack.cluster.status" in imported
    assert not imported & {"torch", "pandas", "sklearn", "scipy", "duckdb", "hydra", "matplotlib"}
