"""No repeated, refused or killed command loses or changes what is stored."""

import errno
import fcntl
import json
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import toy_models
from snapshots import snapshot_directory
from toy_models import MODELS, SMALL, VALIDATOR

import advattack
from advattack.config.experiments import build_experiment
from advattack.experiment.families import create_runner
from advattack.storage import store as store_module
from advattack.storage.exporting import stage_export

pytestmark = pytest.mark.usefixtures("no_report")
RUN = [*MODELS, *SMALL, "workers=1"]
STRICT = ["judges.other=torch", "judges.other.factory=toy_models:strict_validator"]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return create_runner(
        build_experiment([*RUN, *VALIDATOR], {"output": tmp_path_factory.mktemp("original") / "out"})
    ).run()


@pytest.fixture
def result(original, tmp_path):
    copy = advattack.load(shutil.copytree(original, tmp_path / "out"))
    copy.extend_config({"output": str(copy.path)})
    return copy


def test_validators_persist_until_overridden(result):
    before = snapshot_directory(result)
    advattack.run(*RUN, output=result)
    assert snapshot_directory(result) == before
    extended = advattack.run(*RUN, "seeds=3", output=result)
    assert extended.summary["confirmed"] > json.loads(before["summary.json"])["confirmed"] > 0
    assert list(extended.config["judges"]) == ["first"]
    assert list(advattack.run(*RUN, *STRICT, output=result).summary["audit"]["judges"]) == ["other"]


def test_in_memory_validator_verdicts_survive_rerun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = advattack.audit(advattack.run(*RUN), judges={"live": toy_models.judge()})
    before = snapshot_directory(result)
    assert advattack.run(*RUN).summary["confirmed"] > 0
    assert snapshot_directory(result) == before


@pytest.mark.parametrize("override", ["search.population=30", "fitness=f1", "labels=[1]", "seeds=5"])
@pytest.mark.parametrize("command", ["audit", "export"])
def test_mismatched_setting_is_rejected(result, cli, tmp_path, command, override):
    before = snapshot_directory(tmp_path)
    exit_status, _, message = cli(
        command, result.path, override, *["--to", tmp_path / "png"] * (command == "export")
    )
    assert exit_status == 1 and "cannot change" in message
    assert snapshot_directory(tmp_path) == before


@pytest.mark.parametrize("command", ["audit", "export"])
def test_mismatched_model_is_rejected(result, cli, tmp_path, command):
    for name, model in [("same", toy_models.classifier), ("other", toy_models.judge)]:
        torch.save(model().state_dict(), tmp_path / f"{name}.pt")
    before, overrides = (
        snapshot_directory(tmp_path),
        [command, result.path, *["--to", tmp_path / "png"] * (command == "export")],
    )
    for override in (f"classifier.weights={tmp_path}/other.pt", "classifier.std=0.5", "dataset=mnist"):
        assert cli(*overrides, override)[0] == 1
    assert snapshot_directory(tmp_path) == before
    assert cli(*overrides, f"classifier.weights={tmp_path}/same.pt")[0] == 0


def test_rejected_extension_writes_nothing_and_gives_advice_that_works(result, cli):
    manifest = result.manifest | {"backend": {"generator": "another", "classifier": "another"}}
    (result.path / "manifest.json").write_text(json.dumps(manifest))
    before = snapshot_directory(result)
    exit_status, _, message = cli("run", *RUN, "seeds=3", f"output={result.path}")
    assert exit_status == 1 and "another output" in message and "restore" not in message
    assert snapshot_directory(result) == before
    assert cli("run", *RUN, f"output={result.path}")[0] == 0


def test_config_is_restored_on_error_before_first_shard(result):
    before = snapshot_directory(result)
    experiment = advattack.run(*RUN, *VALIDATOR, output=result).experiment.replace_units([7])
    with pytest.raises(advattack.AdvattackError, match="no luck"), experiment.claim(result):
        assert 7 in advattack.load(result).config["seeds"]
        raise advattack.AdvattackError("no luck")
    assert snapshot_directory(result) == before


def test_directory_without_work_accepts_new_settings(result):
    for table in ("evaluations", "audit"):
        shutil.rmtree(result.path / table)
    assert advattack.run(*RUN, "fitness=f1", output=result).manifest["identity"]["fitness.kind"] == "f1"


def test_distinct_models_get_distinct_default_directories(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(model):
        torch.save(model().state_dict(), "best.pt")
        return advattack.run(*RUN, "classifier.weights=best.pt", "seeds=1", "audit=false")

    first, second = run(toy_models.classifier), run(toy_models.judge)
    assert first.summary["misclassified"] != second.summary["misclassified"]
    assert [run(toy_models.judge).path, run(toy_models.classifier).path] == [second.path, first.path]


def test_only_advattack_temporary_files_are_deleted(tmp_path):
    third_party_files = [tmp_path / name for name in (".draft.tmp", ".git/.pack.tmp", f".{'0' * 32}.tmp")]
    temporary_file = tmp_path / ".advattack-0123.tmp"
    for path in (*third_party_files, temporary_file):
        path.parent.mkdir(exist_ok=True)
        path.write_text("kept")
    advattack.run(*RUN, "seeds=1", output=tmp_path)
    assert all(path.exists() for path in third_party_files) and not temporary_file.exists()


def test_third_party_locks_and_config_are_preserved(tmp_path):
    (tmp_path / ".locks").mkdir()
    (tmp_path / "config.yaml").write_text("theirs")
    with pytest.raises(advattack.AdvattackError, match="holds other files"):
        advattack.run(*RUN, output=tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "theirs"


def test_staged_table_is_replaced_atomically(result, monkeypatch):
    def read_marks():
        return result.read("marks")["mark"].tolist()

    def write_marks(table, seeds, mark):
        for seed in seeds:
            result.write_shard(table, f"seed{seed:05d}", pa.table({"mark": [mark]}))

    write_marks("marks", [0, 1, 2], "old")
    (result.path / "marks/notes.txt").write_text("mine")
    with pytest.raises(KeyboardInterrupt), result.stage_table("marks") as pending:
        write_marks(pending, [0], "new")
        raise KeyboardInterrupt
    assert read_marks() == ["old"] * 3
    with monkeypatch.context() as killed_after_the_rename:
        killed_after_the_rename.setattr(store_module, "_commit_table", lambda ready: None)
        with result.stage_table("marks") as pending:
            write_marks(pending, [1], "new")
    assert read_marks() == ["new"] * 2
    with result.claim():
        assert sorted(snapshot_directory(result.path / "marks")) == [
            "notes.txt",
            "seed00000.parquet",
            "seed00001.parquet",
        ]
    assert read_marks() == ["new"] * 2


@pytest.mark.parametrize("moment", ["writing", "moving", "finished"])
def test_killed_export_is_finished_by_the_same_command(result, tmp_path, moment):
    count = advattack.export(result, to=tmp_path / "whole")
    killed = Path(shutil.copytree(tmp_path / "whole", tmp_path / "killed"))
    if moment != "finished":
        (staged := killed / ".advattack-export/files").mkdir(parents=True)
        (staged / "half.png").write_bytes(b"\x89P")
        for path in [killed / "index.csv", *sorted(killed.glob("label*"))[moment == "moving" :]]:
            path.rename(staged / path.name)
    assert advattack.export(result, to=killed) == count > 0
    assert snapshot_directory(killed) == snapshot_directory(tmp_path / "whole")


@pytest.mark.parametrize("name", ["index.csv", "photo.png"])
def test_export_replaces_no_file(result, tmp_path, name):
    (tmp_path / "png").mkdir()
    (tmp_path / "png" / name).write_text("mine")
    with pytest.raises(advattack.AdvattackError, match="not empty"):
        advattack.export(result, to=tmp_path / "png")
    assert snapshot_directory(tmp_path / "png") == {name: b"mine"}


def test_failed_export_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), stage_export(tmp_path / "png") as empty:
        (empty / "first.png").touch()
        raise KeyboardInterrupt
    assert not (tmp_path / "png").exists()


@pytest.mark.filterwarnings("ignore:flock")
def test_stale_lock_without_flock_gives_actionable_error(result, cli, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)
    shutil.rmtree(locks := result.path / ".locks")
    locks.mkdir()
    (locks / "seed-4").write_text("4711\nanother-node\n")
    exit_status, _, message = cli("run", *RUN, "seeds=3", f"output={result.path}")
    assert exit_status == 1 and "no flock" in message and f"delete {locks}" in message
    shutil.rmtree(locks)
    assert cli("run", *RUN, "seeds=3", f"output={result.path}")[0] == 0
