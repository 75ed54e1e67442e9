import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import advattack
from advattack.cluster.progress import format_ranges

pytestmark = pytest.mark.usefixtures("home")


def test_local_run_is_done_running_or_missing(cli, tiny):
    assert cli("run", *tiny, "seeds=3", "output=out")[0] == 0
    assert re.search(r"3 done of 3 seeds\n +done +seeds 0-2\n +done +report\n$", cli("status", "out")[1])
    next(Path("out/evaluations").glob("seed00001-*")).unlink()
    assert re.search(r"done +seeds 0,2\n +missing +seed 1\n.*Repeat the run", cli("status", ".")[1], re.S)
    for seeds in (None, [1]):
        with advattack.load("out").claim(seeds):
            assert re.search(r"running +seed 1", cli("status", "out")[1])
            assert "Another process" in cli("submit", *tiny, "output=out", "--dry-run")[2]


@pytest.mark.parametrize("directory", ["nowhere", "."])
def test_directory_without_experiments_is_rejected(cli, directory):
    exit_status, _, stderr = cli("status", directory)
    assert exit_status == 1 and "Pass the directory" in stderr


@pytest.mark.parametrize(
    ("state", "log", "reason"),
    [
        (
            "FAILED",
            "search: 10%|#|\radvattack: The classifier returned NaN.\n",
            "The classifier returned NaN.",
        ),
        ("FAILED", "Traceback:\n  File x\nKeyError: 3\n", "KeyError: 3"),
        ("NODE_FAIL", "\rsearch:  10%|#  | 5/50", "NODE_FAIL: it left no message"),
        ("CANCELLED", None, "it never started: CANCELLED"),
        (
            "TIMEOUT",
            "slurmstepd: error: *** JOB 7 ON n1 CANCELLED AT 10:00 DUE TO TIME LIMIT ***\nadvattack: stopped.\n",
            "TIMEOUT: CANCELLED AT 10:00 DUE TO TIME LIMIT",
        ),
        (
            "FAILED",
            "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.\n",
            "it ran out of memory",
        ),
    ],
)
def test_failure_shows_its_reason(cli, fake, state, log, reason):
    cli("submit", "seeds=3", "output=out")
    fake.set_state(1, 0, "RUNNING")
    fake.set_state(1, 1, state)
    if log:
        earlier = "Task started on n1\nslurmstepd: error: *** JOB 7 ON n1 CANCELLED DUE TO JOB REQUEUE ***\n"
        Path(f"out/.slurm/{fake.jobs[0]['options']['job-name']}_1.log").write_text(
            f"{earlier}Task started on n2\n{log}"
        )
    Path("out").rename("moved")
    out = cli("status", "moved")[1]
    assert "0 done, 1 running, 1 queued, 1 failed of 3 seeds" in out
    assert "seed 0: job 1_0\n" in out and "seed 2: job 1_2, Priority\n" in out
    assert f"seed 1: {reason}" in out


@given(st.sets(st.integers(0, 40), min_size=1))
def test_ranges_name_exactly_the_numbers(numbers):
    spans = [[int(end) for end in span.split("-")] for span in format_ranges(numbers).split(",")]
    assert [number for span in spans for number in range(span[0], span[-1] + 1)] == sorted(numbers)
    assert len(spans) == sum(number - 1 not in numbers for number in numbers)


def test_unreachable_slurm_is_reported_and_fails_only_submission(cli, fake):
    cli("submit", "seeds=1", "output=out")
    fake.path.with_name("squeue").write_text("#!/bin/sh\necho Unable to contact controller >&2; exit 1\n")
    for overrides, expected in [
        (["status", "out"], 0),
        (["submit", "output=out", "--dry-run"], 0),
        (["submit", "output=out"], 1),
    ]:
        exit_status, out, stderr = cli(*overrides)
        assert exit_status == expected and "squeue failed: Unable to contact controller" in out + stderr
    assert len(fake.jobs) == 2
