import json
import os
import shutil
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def no_cluster(tmp_path_factory, monkeypatch):
    """Whatever SLURM the user has is out of reach, unless a fixture puts one of its own on PATH."""
    tools = tmp_path_factory.mktemp("bin")
    for name in ("bash", "date"):
        (tools / name).symlink_to(shutil.which(name))
    before = os.environ["PATH"]
    monkeypatch.setenv("PATH", str(tools))
    for name in [
        name for name in os.environ if name.startswith(("SLURM_", "SBATCH_", "SQUEUE_", "SCANCEL_"))
    ]:
        monkeypatch.delenv(name)
    return tools, before


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A working directory with the tiny models, under a name that a careless script would break on."""
    directory = tmp_path / """Bob's "runs" $(touch x) `date` 100%j #é"""
    directory.mkdir()
    shutil.copy(HERE / "cluster_models.py", directory)
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", [*sys.path])
    return directory


@pytest.fixture
def tiny():
    return [
        *("classifier=callable", "classifier.factory=cluster_models:classifier", "check=false"),
        *("generator=torch", "generator.factory=cluster_models:Generator", "generator.latent_dim=4"),
        *("search.population=6", "search.generations=20", "labels=[0,1]", "chunk=8", "shipped_judges=false"),
        "dataset=images",
    ]


class FakeSlurm:
    """Stands in for what a one-node SLURM cannot show: GPUs, several partitions, refusals. It runs nothing."""

    def __init__(self, path):
        self.path = path
        self.set(
            jobs=[],
            sinfo="short*|2|4000|30:00|(null)\ngpu|32|512000|infinite|gpu:a100:4",
            size=1001,
            limit=99,
        )

    def __getattr__(self, name):
        return json.loads(self.path.read_text())[name]

    def set(self, **values):
        self.path.write_text(
            json.dumps((json.loads(self.path.read_text()) if self.path.exists() else {}) | values)
        )

    def set_state(self, job, index, state):
        jobs = self.jobs
        jobs[job - 1]["states"][index] = state
        self.set(jobs=jobs)


@pytest.fixture
def fake(no_cluster):
    tools, _ = no_cluster
    for name in ("sbatch", "squeue", "sinfo", "scontrol", "scancel"):
        (tools / name).write_text(
            f"#!/bin/sh\nexec '{sys.executable}' -IS '{HERE}/fake_slurm.py' \"$0\" \"$@\"\n"
        )
        (tools / name).chmod(0o755)
    return FakeSlurm(tools / "state.json")


@pytest.fixture
def slurm(no_cluster, monkeypatch):
    if not (directory := os.environ.get("ADVATTACK_TEST_SLURM")):
        pytest.skip("needs ADVATTACK_TEST_SLURM, the directory of a SLURM from scripts/start_slurm.sh")
    config = Path(directory, "slurm.conf").absolute()
    assert "ClusterName=advattack-test\n" in config.read_text(), "not started by scripts/start_slurm.sh"
    monkeypatch.setenv("SLURM_CONF", str(config))
    monkeypatch.setenv("PATH", no_cluster[1])
