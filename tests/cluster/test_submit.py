"""What submit asks of SLURM. No job runs here."""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from snapshots import IMAGE_DIRECTORY

from advattack.cluster.options import Cluster
from advattack.cluster.plan import Plan
from advattack.cluster.sizing import split_units
from advattack.cluster.slurm import parse_duration
from advattack.config.cluster import read_experiment
from advattack.config.evaluations import build_evaluations
from advattack.config.experiments import build_experiment
from advattack.errors import AdvattackError
from advattack.files import CONFIGS
from advattack.settings import describe

pytestmark = pytest.mark.usefixtures("home")


def parse_seeds(script):
    return [
        [int(seed) for seed in seeds.split()] for seeds in re.findall(r"\) experiment_\d+ (.+) ;;", script)
    ]


def parse_settings(script):
    return [yaml.safe_load(text) for text in re.findall(r"<<'SETTINGS'\n(.*?)\nSETTINGS\n", script, re.S)]


def test_without_sbatch_the_message_says_so_and_a_dry_run_works(cli, home):
    exit_status, _, stderr = cli("submit")
    assert exit_status == 1 and "no sbatch" in stderr and "--dry-run" in stderr
    exit_status, out, _ = cli(
        "submit", "--dry-run", "cluster.partition=a,b", "cluster.account=7", "cluster.time=90"
    )
    assert exit_status == 0
    for line in ("--partition=a,b", "--account=7", "--time=90", "--gres=gpu:1", "--array=0-3", "--requeue"):
        assert f"\n#SBATCH {line}\n" in out
    assert not (home / "results").exists()


def test_paths_and_set_up_lines_survive_the_script(cli, home):
    python = home / "my python"
    python.write_text('#!/bin/bash\nprintf "%s\\n" "$PWD" "$GREETING" "$*" "$(</dev/stdin)"\n')
    python.chmod(0o755)
    model = home / "a\nSETTINGS\n$(touch x) \\ '.onnx"
    overrides = ["classifier=onnx", f"classifier.path={model}", "seeds=[3,8]", "cluster.runs_per_task=1"]
    setup = 'cluster.setup=export GREETING="a, ${HOME:+b}"'
    script = cli("submit", *overrides, setup, f"cluster.python={python}", "--dry-run")[1]
    variables = {"SLURM_ARRAY_TASK_ID": "1", "HOME": "/"}
    process = subprocess.run(
        ["/bin/bash"], input=script, env=variables, cwd="/", capture_output=True, text=True
    )
    cwd, greeting, arguments, text = process.stdout.split("\n", 4)[1:]
    assert (cwd, greeting, arguments) == (str(home), "a, b", "-m advattack task 8")
    experiment = read_experiment(text.encode(), [8])
    assert (experiment.classifier.path, experiment.shared) == (model, True)
    assert experiment.output.is_relative_to(home) and not (home / "x").exists()


@pytest.mark.parametrize("search", sorted(path.stem for path in (CONFIGS / "search").glob("*.yaml")))
def test_task_rebuilds_the_experiment_that_was_submitted(cli, search):
    overrides = [
        f"search={search}",
        "seeds=1",
        "dataset=adult" if search in ("evade", "ctgan_smote") else "dataset=mnist",
    ]
    if search == "adaptive":  # its blocks follow from the number of photos
        overrides += ["space=natural", "dataset=images", f"dataset.path={IMAGE_DIRECTORY}"]
    script = cli("submit", *overrides, "--dry-run")[1]
    rebuilt, local = (
        read_experiment(yaml.safe_dump(parse_settings(script)[0]), [0]),
        build_experiment(overrides),
    )
    assert (rebuilt.get_identity(), rebuilt.get_output_directory()) == (
        local.get_identity(),
        local.get_output_directory(),
    )
    assert describe(rebuilt.search, classes=True) == describe(local.search, classes=True)


def test_task_rebuilds_the_evaluation_that_was_submitted(cli):
    overrides = [
        *("dataset=images", f"dataset.path={IMAGE_DIRECTORY}", "groups={scale:[zoom,blur],fog:[fog]}"),
        *("conditions={night:{exposure:[0.3,0.6]}}", "require={night:0.8}"),
    ]
    script = cli("submit", "evaluate", *overrides, "--dry-run")[1]
    rebuilt = read_experiment(yaml.safe_dump(parse_settings(script)[0], sort_keys=False), [0])
    (local,) = build_evaluations(overrides, {}, None)
    assert rebuilt.get_identity() == local.get_identity()
    assert (list(rebuilt.groups), rebuilt.require) == (["scale", "fog"], {"night": 0.8})


def test_auto_fits_the_partition_and_fills_the_gpu(cli, fake):
    cli("submit", "output=cpu")
    cli("submit", "output=gpu", "cluster.partition=gpu")
    cli("submit", "output=mils", "cluster.partition=gpu", "search=mils")
    cli("submit", "output=table", "cluster.partition=gpu", "dataset=adult")
    cpu, gpu, mils, table = fake.jobs[::2]
    requested = [
        [job["options"].get(name) for name in ("gres", "cpus-per-task", "mem", "time")] for job in (cpu, gpu)
    ]
    assert requested == [[None, "2", "3000M", "0:30:00"], ["gpu:1", "4", "16384M", "4:00:00"]]
    assert [len(parse_seeds(job["script"])) for job in (cpu, gpu, mils)] == [30, 4, 1]
    assert [parse_settings(job["script"])[0]["device"] for job in (cpu, gpu, table)] == ["cpu", "cuda", "cpu"]


def test_sweep_is_split_by_max_array_size_with_report_dependencies(cli, fake):
    fake.set(size=4)
    cli("submit", "fitness=f1,f2", "seeds=5", "output=sweep", "cluster.max_running=2")
    assert [job["options"]["array"] for job in fake.jobs] == ["0-3%2", "0-3%2", "0-1%2", "0-1%2"]
    dependencies = [job["options"].get("dependency") for job in fake.jobs]
    assert dependencies == [None, "afterany:1", "afterany:2", "afterany:1:2:3"]
    assert [seeds for job in fake.jobs[:3] for seeds in parse_seeds(job["script"])] == [
        [0],
        [1],
        [2],
        [3],
        [4],
    ] * 2
    assert "2 experiments. Seeds: 0 done, 10 queued. Reports: 0 done, 2 queued." in cli("status", "sweep")[1]


def test_resubmission_skips_active_units(cli, fake):
    for _ in range(2):
        assert cli("submit", "seeds=3")[0] == 0
    assert len(fake.jobs) == 2
    fake.set_state(1, 0, "RUNNING")
    fake.set_state(1, 1, "NODE_FAIL")
    cli("submit", "seeds=4")
    _, old_report, search, report = fake.jobs
    assert parse_seeds(search["script"]) == [[1], [3]]
    assert old_report["states"] == ["CANCELLED"]
    assert report["options"]["dependency"] == "afterany:2_0:1:3"


def test_after_a_refusal_midway_the_same_command_submits_the_rest(cli, fake):
    fake.set(size=2, limit=1)
    exit_status, _, stderr = cli("submit", "seeds=4")
    assert exit_status == 1 and "QOSMaxSubmitJobPerUserLimit" in stderr and "Repeat the command" in stderr
    fake.set(limit=9)
    assert cli("submit", "seeds=4")[0] == 0
    assert [parse_seeds(job["script"]) for job in fake.jobs] == [[[0], [1]], [[2], [3]], [[0, 1, 2, 3]]]


def test_different_settings_are_rejected_while_jobs_are_active(cli, fake):
    cli("submit", "output=out")
    exit_status, _, stderr = cli("submit", "output=out", "labels=[1]")
    assert exit_status == 1 and "scancel 1 2" in stderr and len(fake.jobs) == 2


def test_local_run_resumes_on_its_original_device(cli, fake, tiny, home):
    overrides = [*tiny, "output=out", "cluster.partition=gpu"]
    assert cli("run", *tiny, "output=out", "seeds=2", "device=cpu")[0] == 0
    exit_status, out, _ = cli("submit", *overrides, "seeds=2", "--wait")
    assert (exit_status, fake.jobs) == (0, []) and "Nothing is missing" in out and "report.html" in out
    assert "search.mutation was 0.1 and is now 0.2" in cli("submit", *overrides, "search.mutation=0.2")[2]
    for extra_override in ("audit=false", "labels=[0,2]"):
        assert "1 to report" in cli("submit", *overrides, "seeds=2", extra_override, "--dry-run")[2]
    for name in ("defence.py", "best.pt", "cluster_models.py"):  # only a task can tell if the models changed
        (home / "out/report.html").touch()
        assert "Nothing is missing" in cli("submit", *overrides, "seeds=2", "--dry-run")[2]
        (home / name).touch()
        os.utime(home / name, (0, 0))  # as `cp -p` leaves it
        assert "0 to search, 1 to report" in cli("submit", *overrides, "seeds=2", "--dry-run")[2]
    cli("submit", *overrides, "seeds=3")
    assert parse_seeds(fake.jobs[0]["script"]) == [[2]] and "gres" not in fake.jobs[0]["options"]


def test_model_edit_outside_working_directory_invalidates_report(cli, fake, tiny, home, monkeypatch):
    (library := home.parent / "library").mkdir()
    (home / "cluster_models.py").rename(library / "elsewhere.py")
    monkeypatch.syspath_prepend(library)
    overrides = [
        *(override.replace("cluster_models", "elsewhere") for override in tiny),
        "output=out",
        "seeds=1",
    ]
    monkeypatch.setattr(
        "advattack.api._write_report", lambda directory: (directory.path / "report.html").touch()
    )
    assert cli("run", *overrides, "device=cpu")[0] == 0
    assert "Nothing is missing" in cli("submit", *overrides, "--dry-run")[2]
    (library / "elsewhere.py").touch()
    assert "0 to search, 1 to report" in cli("submit", *overrides, "--dry-run")[2]


def test_sweep_over_seeds_alone_is_one_experiment(cli):
    assert parse_seeds(cli("submit", "seeds=[0],[5]", "--dry-run")[1]) == [[0, 5], [0, 5]]


def test_cluster_settings_load_from_custom_config(cli):
    (directory := Path("conf/cluster")).mkdir(parents=True)
    (directory / "lab.yaml").write_text(
        'gpus: a100:1\ntime: "1-00"\nsetup:\n  - source ${HOME}/env\n  - echo 2\n'
    )
    script = cli("submit", "cluster=lab", "-cd", "conf", "cluster.memory=8G", "--dry-run")[1]
    for line in ("--gres=gpu:a100:1", "--time=1-00", "--mem=8G", "\nsource ${HOME}/env\necho 2"):
        assert f"{line}\n" in script
    (directory / "lab.yaml").write_text("time: 4:00:00\n")  # YAML reads this as 14400
    assert "in quotes" in cli("submit", "cluster=lab", "-cd", "conf", "--dry-run")[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.partiton=gpu", "Did you mean cluster.partition?"),
        ("cluster.partition=gpus", "one of: gpu, short"),
        ("cluster=pbs", "There is no cluster=pbs"),
        ("cluster.time=4h", "H:MM:SS"),
        ("cluster.gpus=4", "one GPU"),
        ("cluster.cpus=0", "a number from 1"),
        ("cluster.memory=lots", "such as 16G"),
        ("'cluster.account=a\necho b'", "without spaces"),
        ("cluster.options=qos", "--name=value"),
        ("cluster.options=--output=x", "--output is reserved"),
        ("'output=a\\b'", "backslash"),
        ("output=.", "holds other files"),
        ("classifier=live classifier.model=x", "classifier is an in-memory object"),
    ],
)
def test_bad_settings_are_rejected_before_anything_is_queued(cli, fake, home, overrides, message):
    exit_status, _, stderr = cli("submit", *shlex.split(overrides))
    assert exit_status == 1 and message in stderr
    assert fake.jobs == [] and not (home / "results").exists()


def test_in_memory_object_is_rejected():
    with pytest.raises(AdvattackError, match="in-memory object"):
        Plan([build_experiment([], {"classifier": len})], Cluster())


@given(st.sets(st.integers(0, 500)).map(sorted), st.integers(1, 40))
def test_split_keeps_every_seed_in_the_fewest_even_tasks(seeds, max_units):
    tasks = split_units(seeds, max_units)
    sizes = [len(task) for task in tasks]
    assert [seed for task in tasks for seed in task] == seeds
    assert all(max(sizes) - 1 <= size <= max_units for size in sizes)
    assert (len(tasks) - 1) * max_units < len(seeds)


def test_times_are_read_as_sbatch_reads_them():
    times = {"5": 300, "5:30": 330, "1:05:30": 3930, "1-2": 93_600, "1-2:05": 93_900, "1-0:00:07": 86_407}
    assert {text: parse_duration(text) for text in times} == times
    assert parse_duration("infinite") is None


@pytest.mark.parametrize(
    ("options", "sent", "not_sent"),
    [
        ("--mem-per-cpu=4G", ["--mem-per-cpu=4G"], "--mem="),
        ("--mem-per-gpu=4G", ["--mem-per-gpu=4G"], "--mem="),
        ("--cpus-per-gpu=2", ["--cpus-per-gpu=2"], "--cpus-per-task"),
        ("--gpus=1", ["--gpus=1"], "--gres"),
        ("--no-requeue", ["--no-requeue"], "--requeue"),
        ("--gres=tmp:10G", ["--gres=gpu:1,tmp:10G"], "--gres=tmp"),
        ("--time=8", ["--time=8", "--signal=B:USR1@120"], "--time=4"),
    ],
)
def test_option_replaces_the_default_that_it_contradicts(cli, home, options, sent, not_sent):
    lines = cli("submit", "seeds=1", f"cluster.options=[{options}]", "--dry-run")[1].splitlines()
    assert all(f"#SBATCH {option}" in lines for option in sent)
    assert not any(line.startswith(f"#SBATCH {not_sent}") for line in lines)


def test_conflicting_memory_options_are_not_combined(cli, home, monkeypatch):
    exit_status, _, message = cli(
        "submit", "cluster.memory=8G", "cluster.options=[--mem-per-cpu=4G]", "--dry-run"
    )
    assert exit_status == 1 and "Set only one" in message
    monkeypatch.setenv("SBATCH_MEM_PER_CPU", "4G")
    assert "--mem=" not in cli("submit", "seeds=1", "--dry-run")[1]
