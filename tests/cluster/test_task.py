"""A task's answer to signals, in this process."""

import re
import signal
import subprocess

import pytest

from advattack.cluster import slurm
from advattack.cluster.task import DEADLINE_VARIABLE, run_task
from advattack.config.experiments import build_experiment
from advattack.errors import AdvattackError


@pytest.fixture
def interrupted(home, monkeypatch):
    """Runs a task of seed 3 that gets `signals`, and then saves a shard of `saved_seed`. Returns its requeues."""

    def run(signals, saved_seed):
        def run_experiment(experiment):
            try:
                signal.raise_signal(signals[0])
            finally:
                for number in signals[1:]:
                    signal.raise_signal(number)
                (home / "out/evaluations").mkdir(parents=True)
                (home / f"out/evaluations/seed{saved_seed:05d}-x.parquet").touch()

        run_task(lambda: build_experiment(["seeds=[3]", "shared=true", "output=out"]), run_experiment)

    requeues = []
    monkeypatch.setattr(slurm, "requeue_this_task", lambda: requeues.append(1))
    handlers = {
        number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM)
    }
    yield run, requeues
    for number, handler in handlers.items():
        signal.signal(number, handler)


def test_usr1_requeues_once_the_work_is_saved(interrupted):
    run, requeues = interrupted
    run([signal.SIGUSR1, signal.SIGUSR1], saved_seed=3)
    assert requeues == [1]


def test_one_minute_task_uses_a_timer(cli, home, monkeypatch):
    script = cli("submit", "seeds=1", "cluster.time=1", "--dry-run")[1]
    assert "--signal" not in script
    export_line = re.findall(f"export {DEADLINE_VARIABLE}.*", script)[0]
    commands = f"date() {{ echo 1000; }}\n{export_line}\necho ${DEADLINE_VARIABLE}"
    assert subprocess.check_output(["bash", "-c", commands], text=True) == "1045\n"


def test_deadline_requeues_the_task(interrupted, monkeypatch):
    run, requeues = interrupted
    alarms = []
    monkeypatch.setenv(DEADLINE_VARIABLE, "1045")
    monkeypatch.setattr("time.time", lambda: 1005.0)
    monkeypatch.setattr(signal, "alarm", alarms.append)
    run([signal.SIGALRM], saved_seed=3)
    assert (alarms, requeues) == ([40, 0], [1])


def test_task_that_saved_nothing_fails_instead_of_requeueing_for_ever(interrupted):
    run, requeues = interrupted
    with pytest.raises(AdvattackError, match=r"Raise cluster\.time"):
        run([signal.SIGUSR1], saved_seed=4)
    assert requeues == []


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGUSR1, signal.SIGTERM]])
def test_cancelled_task_saves_and_stays_cancelled(interrupted, home, signals):
    run, requeues = interrupted
    with pytest.raises(KeyboardInterrupt):
        run(signals, saved_seed=3)
    assert requeues == [] and (home / "out/evaluations/seed00003-x.parquet").exists()
