"""Against the SLURM of scripts/start_slurm.sh: two CPUs, and MaxArraySize=3."""

import re
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import advattack

SMALL = ("cluster.cpus=1", "cluster.runs_per_task=1")


def run_command(*overrides):
    return subprocess.run(overrides, check=True, capture_output=True, text=True).stdout


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline, run_command("squeue")
        time.sleep(0.2)


@pytest.fixture
def submit(slurm, home, cli):
    """Returns (exit code, ids of the new arrays, output). What a failed test leaves in the queue is cancelled."""
    submitted_jobs = []

    def submit_job(*overrides):
        exit_status, out, stderr = cli("submit", *overrides)
        submitted_jobs.extend(jobs := re.findall(r"Submitted job (\d+)", out))
        return exit_status, jobs, out + stderr

    yield submit_job
    if submitted_jobs:
        run_command("scancel", "--quiet", *submitted_jobs)


def assert_same_rows(array, local):
    actual, expected = advattack.load(array).evaluations(), advattack.load(local).evaluations()
    assert len(expected) > 0
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_rows_equal_a_local_runs_after_requeues_a_cancel_and_a_resubmission(submit, cli, home, tiny):
    experiment, output = [*tiny, "seeds=4"], home / 'array\'s "out"'
    assert cli("run", *experiment, "output=local")[0] == 0
    overrides = [*experiment, *SMALL, f"output={output}"]
    (home / "slow").touch()
    exit_status, (first, second, report), _ = submit(*overrides)
    assert exit_status == 0
    assert submit(*overrides)[:2] == (0, [])

    def wait_for_search(task):
        wait_until((home / f"searching-{task}").exists)
        return task

    def list_shards(seed):
        return [*output.glob(f"evaluations/seed{seed:05d}-*")]

    run_command("scontrol", "requeue", wait_for_search(f"{first}_0"))
    run_command("scancel", wait_for_search(f"{first}_1"))
    run_command("scancel", "--batch", "--signal=USR1", wait_for_search(f"{first}_2"))  # as at the time limit
    wait_until(lambda: all(list_shards(seed) for seed in range(3)))
    checkpoints = {shard: shard.read_bytes() for seed in range(3) for shard in list_shards(seed)}
    assert len(advattack.load(output).evaluations().query("seed < 3")) < 3 * 2 * 86  # all stopped midway
    wait_until(lambda: not run_command("squeue", "--noheader", f"--jobs={first}_1"))
    status = cli("status", output)[1]
    assert re.search(r"failed +seed 1: CANCELLED AT", status), status
    assert re.search(r"queued +report", status), status

    (home / "slow").unlink()
    exit_status, jobs, output_text = submit(*overrides, "--wait")
    assert (exit_status, len(jobs)) == (0, 2), output_text
    assert "1 missing. New tasks: 1 to search, 1 to report" in output_text
    assert_same_rows(output, "local")
    assert all(shard.read_bytes() == content for shard, content in checkpoints.items())
    assert advattack.load(output).summary["classes"] == advattack.load("local").summary["classes"]
    restarts = {
        task: re.search(r"Restarts=(\d+)", run_command("scontrol", "show", "job", task))[1]
        for task in (f"{first}_0", f"{first}_1", f"{first}_2", f"{second}_0")
    }
    assert [*restarts.values()] == ["1", "0", "1", "0"]
    assert "JobState=CANCELLED" in run_command("scontrol", "show", "job", report)
    assert re.search(r"done +seeds 0-3\n +done +report", cli("status", output)[1])
    assert submit(*overrides, "--wait")[:2] == (0, [])
    assert not (home / "x").exists()


def save_images(home, count):
    rng = np.random.default_rng(0)
    for number in range(count):
        (directory := home / "images" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (8, 8), np.uint8)).save(directory / f"{number}.png")


def test_natural_array_rows_equal_local_rows(submit, cli, home):
    save_images(home, 60)
    overrides = [
        *("dataset=images", "dataset.path=images", "space=natural", "search.budget=4", "search.shrink=2"),
        *(
            "classifier=torch",
            "classifier.factory=cluster_models:cnn",
            "check=false",
            "audit=false",
            "survey=0",
        ),
    ]
    assert cli("run", *overrides, "output=local")[0] == 0
    exit_status, _, output_text = submit(*overrides, *SMALL, "output=array", "--wait")
    assert exit_status == 0 and "2 to search, 1 to report" in output_text, output_text
    assert_same_rows("array", "local")
    assert re.search(r"done +blocks 0-1\n +done +report", cli("status", "array")[1])


def test_evaluation_array_equals_a_local_evaluation_and_applies_require(submit, cli, home):
    save_images(home, 60)
    overrides = [
        *("dataset=images", "dataset.path=images", "groups=[light]", "search.budget=4", "audit=false"),
        *("classifier=torch", "classifier.factory=cluster_models:cnn", "check=false", "require={light:3.9}"),
    ]
    exit_status, stdout, _ = cli("evaluate", *overrides, "output=local")
    assert exit_status == 3 and (home / "local/report.html").exists(), stdout
    exit_status, _, output_text = submit("evaluate", *overrides, *SMALL, "output=array", "--wait")
    assert exit_status == 3 and "2 to search, 1 to report" in output_text, output_text
    assert_same_rows("array", "local")
    assert advattack.load("array").summary["groups"] == advattack.load("local").summary["groups"]


def test_pixel_and_tabular_rows_equal_a_local_runs(submit, cli, home):
    save_images(home, 20)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "c"])
    table.assign(fraud=(table.a + rng.normal(size=200) > 0).astype(int)).to_csv("rows.csv", index=False)
    families = {
        "pixel": [
            *("dataset=images", "dataset.path=images", "search=pgd", "search.steps=3", "check=false"),
            *("classifier=torch", "classifier.factory=cluster_models:cnn", "seeds=2"),
        ],
        "tabular": ["dataset=table", "dataset.path=rows.csv", "dataset.label=fraud"],
    }
    for name, overrides in families.items():
        exit_status, _, output_text = submit(*overrides, *SMALL, f"output=array/{name}")
        assert exit_status == 0, output_text
    for name, overrides in families.items():
        assert cli("run", *overrides, "workers=1", f"output=local/{name}")[0] == 0
    for name, overrides in families.items():
        exit_status, jobs, output_text = submit(*overrides, *SMALL, f"output=array/{name}", "--wait")
        assert (exit_status, jobs) == (0, []), output_text
        assert_same_rows(f"array/{name}", f"local/{name}")
    assert "2 experiments. Seeds: 3 done. Reports: 2 done." in cli("status", "array")[1]


def test_failed_task_fails_the_wait_with_its_reason_and_the_report_does_not_search(submit, home, tiny):
    setup = "cluster.setup=[[ $SLURM_JOB_NAME == *report* ]] || source no-such-file"
    exit_status, _, output_text = submit(*tiny, *SMALL, "seeds=1", "output=out", setup, "--wait")
    assert exit_status == 1
    assert re.search(r"failed +seed 0: .*no-such-file: No such file", output_text), output_text
    assert re.search(r"failed +report: It needs every seed, and these did not finish: 0\.", output_text), (
        output_text
    )
    assert not (home / "out" / "evaluations").exists()


def test_sbatch_reads_a_dry_runs_script_as_it_is(submit, cli, home, tiny):
    script = cli("submit", *tiny, "output=out", "--dry-run", "cluster.options=--comment=a 'b' \"c\" #d")[1]
    held = subprocess.run(["sbatch", "--parsable", "--hold"], input=script, capture_output=True, text=True)
    try:
        job_description = run_command("scontrol", "show", "job", held.stdout.strip())
    finally:
        run_command("scancel", held.stdout.strip())
    assert "Comment=a 'b' \"c\" #d" in job_description
    assert re.search(
        rf"StdOut={re.escape(str(home.parent))}/Bob's \"runs\" .* #é/out/\.slurm/advattack", job_description
    )
