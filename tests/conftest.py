import functools
import gc
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from advattack.cli.main import GC_THRESHOLD, main

gc.set_threshold(GC_THRESHOLD)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail a test that would be skipped")


def pytest_collection_modifyitems(config, items):
    import torch

    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[item for item in items if "cuda" in item.keywords])
        items[:] = [item for item in items if "cuda" not in item.keywords]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """xdist's workers share it, so that each model is trained or exported once."""
    base_directory = tmp_path_factory.getbasetemp()
    session_directory = base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ADVATTACK_CACHE", str(session_directory / "cache"))
        yield


@pytest.fixture(scope="session", autouse=True)
def cached_onnx_registry():
    """torch rebuilds its operator registry for every ONNX export, which takes longer than a toy model's export."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        )
        yield


def _require_directory(variable):
    if not os.environ.get(variable):
        pytest.skip(f"needs {variable}")
    return Path(os.environ[variable]).absolute()


@pytest.fixture(scope="session")
def data_directory():
    return _require_directory("ADVATTACK_DATA")


@pytest.fixture(scope="session")
def models_directory():
    return _require_directory("ADVATTACK_MODELS")


@pytest.fixture(scope="session")
def hub():
    """For a test that downloads a pretrained model by name."""
    if not os.environ.get("ADVATTACK_TEST_HUB"):
        pytest.skip("needs ADVATTACK_TEST_HUB=1 and Hugging Face")


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process, and returns (exit code, stdout, stderr)."""

    def call(*arguments):
        exit_status = main([str(argument) for argument in arguments])
        return exit_status, *capsys.readouterr()

    sigterm_handler, logger = signal.getsignal(signal.SIGTERM), logging.getLogger("advattack")
    yield call
    signal.signal(signal.SIGTERM, sigterm_handler)
    logger.handlers, logger.propagate = [], True


@pytest.fixture
def no_report(monkeypatch):
    """For tests of a run's rows: drawing the report would take longer than the run."""
    monkeypatch.setattr("advattack.api._write_report", lambda directory: None)


@pytest.fixture
def no_figure_encoding(monkeypatch):
    """Figures are plotted, but their files are empty. The tests of tests/reporting encode them."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)


@pytest.fixture
def eager_backend(monkeypatch):
    """For tests that query a model too seldom to repay its ONNX export. tests/models covers that back end."""
    monkeypatch.setattr("advattack.models.backend.has_onnxruntime", lambda: False)


@pytest.fixture
def start(tmp_path):
    """Starts the command line as a process of its own, which can import the tests' models."""
    processes = []

    def call(*arguments, **options):
        path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "advattack", *map(str, arguments)]
        environment = os.environ | {"PYTHONPATH": path}
        processes.append(
            subprocess.Popen(
                command, env=environment, cwd=tmp_path, stderr=subprocess.PIPE, text=True, **options
            )
        )
        return processes[-1]

    yield call
    for process in processes:
        with process:
            process.kill()
