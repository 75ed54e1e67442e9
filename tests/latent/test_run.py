import errno
import gc
import json
import os
import signal
import weakref
from functools import partial

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
import toy_models
from hypothesis import given
from hypothesis import strategies as st
from toy_models import GENERATOR, GUIDE, MODELS, SMALL, VALIDATOR

import advattack
from advattack.latent.recorder import Recorder
from advattack.latent.scheduler import count_concurrent_runs

pytestmark = pytest.mark.usefixtures("no_report")
SEARCHES = {"ea": [], "mils": ["search=mils"], "guided": ["search=guided", *GUIDE]}
SIGNALLING = ["classifier=callable", "classifier.factory=toy_models:build_signalling_classifier"]
LONG = [
    *GENERATOR,
    *SIGNALLING,
    "search=mils",
    "search.population=20",
    "search.generations=20",
    "audit=false",
]


@pytest.fixture(autouse=True)
def short_surrogate_training(monkeypatch):
    """These tests check that rows repeat, whatever their quality."""
    monkeypatch.setattr("advattack.latent.searches.acquisition.EARLY_UPDATES", 2)


def read_rows(path):
    frame = pd.read_parquet(path / "evaluations")
    return frame.assign(latent=[None if z is None else z.tobytes() for z in frame.latent])


# The guided search's last images are used again for its queries; with many candidates, some are not cached.
@pytest.mark.parametrize("search", [[], SEARCHES["guided"], [*SEARCHES["guided"], "search.candidates=20"]])
def test_rows_are_what_the_models_give_for_the_stored_latents(cli, tmp_path, search):
    code, printed, _ = cli("run", *MODELS, *SMALL, *search, "store.latents=all", f"output={tmp_path}")
    frame = pd.read_parquet(tmp_path / "evaluations")
    z, labels = torch.tensor(np.stack(frame.latent)).float(), torch.tensor(frame.label.to_numpy()).long()
    with torch.no_grad():
        images = (toy_models.Generator()(z, labels) * 255).round() / 255
        expected = toy_models.classifier().eval()(images).softmax(1).numpy()
    stored = frame[["p0", "p1", "p2"]].to_numpy()
    assert np.abs(stored - expected).mean() < 1e-6
    assert (frame.predicted == stored.argmax(1)).all()
    assert np.allclose(frame.latent_norm, z.norm(dim=1))
    ordered = np.sort(stored, 1)
    assert np.allclose(
        frame.fitness, 2 - ordered[:, 2] + ordered[:, 1] - stored[frame.index, labels], atol=1e-6
    )
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["queries"], summary["misclassified"]) == (1200, (frame.predicted != frame.label).sum())
    assert (code, summary["confirmed"]) == (0, None)
    assert f"{summary['misclassified']:,}" in printed
    assert "Not audited" in printed


@pytest.mark.parametrize("stored", ["attacks", "none"])
def test_which_latents_are_stored(tmp_path, stored):
    frame = advattack.run(*MODELS, *SMALL, f"store.latents={stored}", output=tmp_path).evaluations()
    assert (frame.latent.notna() == ((frame.predicted != frame.label) & (stored == "attacks"))).all()


@pytest.mark.parametrize("search", SEARCHES)
def test_run_is_the_same_alone_among_others_and_with_other_workers(tmp_path, search):
    overrides = [*MODELS, *SMALL, *SEARCHES[search], "audit=false"]
    advattack.run(*overrides, seeds=3, workers=3, output=tmp_path / "all")
    advattack.run(*overrides, seeds=[2], labels=[1], workers=1, output=tmp_path / "one")
    together = read_rows(tmp_path / "all")
    pd.testing.assert_frame_equal(
        together.query("seed == 2 and label == 1").reset_index(drop=True), read_rows(tmp_path / "one")
    )
    assert together.groupby(["seed", "label"]).latent_norm.first().is_unique


@pytest.mark.parametrize("search", SEARCHES)
def test_deleted_shards_are_recomputed(tmp_path, monkeypatch, search):
    overrides = [*MODELS, *SMALL, *SEARCHES[search], "search.generations=30", "audit=false"]
    advattack.run(*overrides, output=tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr("advattack.latent.scheduler.BUFFER_BYTES", 12_000)
        shards = advattack.run(*overrides, output=tmp_path / "cut").list_shards("evaluations")
    assert len(shards) >= 18
    for shard in shards[1::4]:
        shard.unlink()
    advattack.run(*overrides, output=tmp_path / "cut")
    pd.testing.assert_frame_equal(read_rows(tmp_path / "cut"), read_rows(tmp_path / "whole"))


def test_ctrl_c_a_second_process_and_kill_9_lose_nothing(tmp_path, monkeypatch, start, cli):
    overrides, out = [*LONG, "chunk=2", "workers=1", "seeds=4"], tmp_path / "out"  # three waves of four runs
    advattack.run(*overrides, output=tmp_path / "whole")
    wave_size = len(read_rows(tmp_path / "whole")) // 3

    def start_with_signal(name, wave_count):
        # A shell's background job ignores Ctrl-C, and passes that on.
        restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        with monkeypatch.context() as patch:
            patch.setenv("TOY_SIGNAL", name)
            patch.setenv("TOY_SIGNAL_AFTER", str(int(wave_count * wave_size)))
            return start("run", *overrides, f"output={out}", preexec_fn=restore_sigint)

    process = start_with_signal("SIGINT", wave_count=1.2)
    assert "Repeat the command" in process.communicate()[1]
    assert process.returncode == 130
    sizes = read_rows(out).groupby(["seed", "label"]).size()
    assert sizes.min() < sizes.max()  # unfinished runs were saved
    assert json.loads((out / "summary.json").read_text())["queries"] == sizes.sum()

    process = start_with_signal("SIGSTOP", wave_count=1.4)
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
    code, _, message = cli("run", *overrides, f"output={out}")
    assert (code, "Another process" in message) == (1, True)
    process.kill()
    process.wait()
    assert sizes.sum() < len(read_rows(out)) < len(read_rows(tmp_path / "whole"))
    advattack.run(*overrides, output=out)
    pd.testing.assert_frame_equal(read_rows(out), read_rows(tmp_path / "whole"))


def test_full_disk_keeps_whole_files_only(tmp_path, monkeypatch, cli):
    write, calls = pq.ParquetWriter.write_table, []

    def fill_up(writer, table):
        calls.append(table)
        if len(calls) > 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(writer, table)

    with monkeypatch.context() as patch:
        patch.setattr(pq.ParquetWriter, "write_table", fill_up)
        code, _, message = cli("run", *MODELS, *SMALL, "workers=1", f"output={tmp_path}")
    assert (code, "No space left" in message) == (1, True)
    assert len(list((tmp_path / "evaluations").iterdir())) == len(read_rows(tmp_path)) / 200 == 2
    assert advattack.run(*MODELS, *SMALL, output=tmp_path).summary["queries"] == 1200


@pytest.mark.parametrize(("fault", "cause"), [("raise", "out of cheese"), ("nan", "NaN")])
def test_model_that_fails_halfway_keeps_finished_runs(tmp_path, monkeypatch, cli, fault, cause):
    overrides = [
        *GENERATOR,
        "classifier=callable",
        "classifier.factory=toy_models:breaks_on_last_class",
        "seeds=1",
    ]
    overrides += ["search=random", "search.generations=5", "chunk=32", "workers=1", f"output={tmp_path}"]
    monkeypatch.setenv("TOY_FAULT", fault)
    assert cli("run", *overrides, "labels=[0,1]")[0] == 0
    code, _, message = cli("run", *overrides)
    assert (code, cause in message, "classifier" in message) == (1, True, True)
    assert advattack.load(tmp_path).summary["finished_runs"] == 2
    monkeypatch.delenv("TOY_FAULT")
    assert advattack.run(*overrides).summary["finished_runs"] == 3


@pytest.mark.parametrize("search", SEARCHES)
def test_finished_run_is_freed_without_the_garbage_collector(tmp_path, monkeypatch, request, search):
    save, saved = Recorder.save, []

    def watched(recorder, *arguments):
        saved.append(weakref.ref(recorder))
        save(recorder, *arguments)

    monkeypatch.setattr(Recorder, "save", watched)
    request.addfinalizer(gc.enable)
    gc.disable()
    advattack.run(*MODELS, *SMALL, *SEARCHES[search], audit=False, output=tmp_path)
    assert [recorder() for recorder in saved] == [None] * 6


def test_more_seeds_extend_a_result_without_touching_its_files(tmp_path):
    first = advattack.run(*MODELS, *SMALL, *VALIDATOR, output=tmp_path)
    before = {
        shard: shard.stat().st_mtime_ns
        for shard in first.list_shards("evaluations") + first.list_shards("audit")
    }
    extended = advattack.run(*MODELS, *SMALL, *VALIDATOR, seeds=[5], output=tmp_path)
    assert extended.config["seeds"] == [0, 1, 5]
    assert extended.summary["queries"] == 1800
    assert before == {shard: shard.stat().st_mtime_ns for shard in before}


def test_another_config_other_weights_and_a_damaged_file_are_named(tmp_path, cli):
    weights, out = tmp_path / "weights.pt", tmp_path / "out"
    overrides = ["run", *MODELS, *SMALL, f"classifier.weights={weights}", f"output={out}"]
    torch.save(toy_models.classifier().state_dict(), weights)
    assert cli(*overrides)[0] == 0
    assert "search.mutation was 0.1 and is now 0.2" in cli(*overrides, "search.mutation=0.2")[2]
    damaged = sorted((out / "evaluations").iterdir())[1]
    damaged.write_bytes(damaged.read_bytes()[:200])
    assert f"{damaged} is damaged" in cli(*overrides)[2]
    torch.save(toy_models.guide().state_dict(), weights)
    assert "another experiment: the classifier" in cli(*overrides)[2]


@given(st.integers(1, 5000), st.integers(1, 3000), st.integers(1, 100))
def test_runs_in_flight_fill_the_batches_and_stay_bounded(runs, rows_needed, per_ask):
    enough = -(-rows_needed // per_ask)
    assert min(runs, enough) <= count_concurrent_runs(runs, rows_needed, per_ask) <= min(runs, 2 * enough)
