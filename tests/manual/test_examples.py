"""Executes the examples of the README and docs/, each page in its own directory."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from advattack.files import CONFIGS

PROJECT = Path(__file__).parents[2]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
TESTED_ELSEWHERE = {"repair.md"}  # by tests/repair/test_tutorial.py, as it needs real images and a download
SINGLE_SESSION_PAGES = {"tutorial.md"}  # on any other page, each Python block stands alone
# The reader's model is the bundled victim behind another interface, so that no validator is identical to it.
USER_MODULE = """
import torch
from advattack.models.classifier_sources import BundledClassifier

def build():
    return torch.nn.Sequential(BundledClassifier().load("mnist", torch.device("cpu")))
"""


def read_examples(page):
    return re.findall(r"^```(bash|python)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_command(line, cli):
    line = re.sub(r"search.budget=\d{4,}", "search.budget=200", line)
    arguments = shlex.split(line.removeprefix("python -m "), comments=True)
    if arguments[0] == "make":
        subprocess.run([*arguments, "--dry-run"], cwd=PROJECT, check=True, capture_output=True)
        return
    assert arguments[0] == "advattack"
    if arguments[1] == "run":
        arguments.append("experiment=quick")
    status, _, stderr = cli(*arguments[1:])
    assert status == 0, f"{line}: {stderr[-500:]}"


@pytest.fixture(scope="module")
def user_files(tmp_path_factory):
    directory, namespace = tmp_path_factory.mktemp("user"), {}
    exec(USER_MODULE, namespace)
    model = namespace["build"]().eval()
    (directory / "mine.py").write_text(USER_MODULE)
    torch.save(model.state_dict(), directory / "best.pt")
    torch.onnx.export(model, (torch.zeros(32, 1, 28, 28),), directory / "model.onnx", external_data=False)
    return directory


@pytest.fixture
def small_preset(tmp_path_factory, monkeypatch):
    """Shortens the latent searches and audits of `experiment=quick`, also where an example names it from Python."""
    configs = shutil.copytree(CONFIGS, tmp_path_factory.mktemp("preset") / "configs")
    path = configs / "experiment/quick.yaml"
    preset = yaml.safe_load(path.read_text())
    preset["when"]["latent"] |= {
        "labels": [3, 5],
        "chunk": 16,
        "search": {"population": 20, "generations": 5},
    }
    preset["when"]["latent cifar10"]["search"]["generations"] = 2
    path.write_text(f"# @package _global_\n{yaml.safe_dump(preset, sort_keys=False)}")
    monkeypatch.setattr("advattack.config.compose.CONFIGS", configs)
    monkeypatch.setattr("advattack.latent.audit.reference.GENERATED_SAMPLE_COUNT", 100)


@pytest.mark.usefixtures("eager_backend", "no_figure_encoding")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if read_examples(page) and page.name not in TESTED_ELSEWHERE],
    ids=lambda page: page.name,
)
def test_examples_run(page, cli, tmp_path, user_files, small_preset, monkeypatch):
    for file in user_files.iterdir():
        (tmp_path / file.name).symlink_to(file)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for variable in ("ADVATTACK_DATA", "ADVATTACK_MODELS"):
        monkeypatch.delenv(variable, raising=False)
    namespace = {"__name__": "example"}
    for language, code in read_examples(page):
        if language == "python":
            exec(code, namespace if page.name in SINGLE_SESSION_PAGES else dict(namespace))
        else:
            for line in code.replace("\\\n", " ").splitlines():
                run_command(line, cli)


@pytest.mark.parametrize("page", [*PAGES, PROJECT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_help_imports_no_heavy_library():
    command = [sys.executable, "-X", "importtime", "-m", "advattack", "run", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "cifar10" in result.stdout
    assert not re.search(r"\b(torch|pandas|hydra|numpy)\b", result.stderr)
