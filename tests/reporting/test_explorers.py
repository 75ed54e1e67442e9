"""What each family puts in its explorer and on its first screen, and that the commands reproduce the failures."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import toy_models
from page_data import read_page_data
from PIL import Image

import advattack
from advattack.experiment.analysis import write_report
from advattack.experiment.families import build_report
from advattack.natural.report.figures import plot_single_perturbations
from advattack.natural.report.run_data import RunData
from advattack.reporting import explorer
from advattack.reporting.explorer import Case, Explorer, View
from advattack.reporting.render.explorer import dump_json, serialize_explorer

FIXTURES = Path(__file__).parents[1] / "fixtures/format1"
NATURAL = ["space=natural", "control=0", "survey=0", "search.shrink=30"]
HOSTILE_CLASSES = ["-<", '<b> "x" <', "it's $(touch y) `z` <"]  # with a file name, each gives </script>


@pytest.fixture(autouse=True)
def skip_slow_steps(monkeypatch):
    monkeypatch.setattr("advattack.models.backend.has_onnxruntime", lambda: False)
    monkeypatch.setattr("advattack.reporting.render.images.render_figure", lambda *_: [b""])


def read_cases(page):
    """Return the explorer's data, and its cases with `command`, `facets` and `scores` expanded."""
    (data,) = read_page_data(page)
    strings, cases = data["strings"], data["cases"]
    for case in cases:
        case["command"] = data["command_prefix"] + case["command"]
        facets = zip(data["facets"], case["facets"], strict=True)
        case["facets"] = {facet["key"]: [strings[value] for value in values] for facet, values in facets}
        case["scores"] = {
            strings[title]: {strings[name]: probability for name, probability in entries}
            for title, entries in case["scores"]
        }
    return data, cases


def run_command(command, cli, directory):
    """Let a shell in `directory` parse `command`, run it in this process, and return the image that it saves."""
    script = f"""advattack() {{ printf '%s\\0' "$PWD" "$@"; }}; {command}"""
    output = subprocess.run(
        ["sh", "-c", script], cwd=directory, capture_output=True, text=True, check=True
    ).stdout
    working_directory, *arguments = output.split("\0")[:-1]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(working_directory)
        exit_status, _, error = cli(*arguments)
    assert exit_status == 0, error
    return np.asarray(Image.open(directory / "failure.png"))


def classify(pixels, model):
    with torch.no_grad():
        return model.eval()(torch.tensor(pixels)[None, None] / 255).softmax(1)[0].numpy()


@pytest.mark.parametrize(
    ("command", "overrides"),
    [
        ("run", [*NATURAL, "target=null"]),
        ("run", [*NATURAL, "target=2"]),
        ("evaluate", ["groups=[light,occlusion]", "search.budget=6", "samples=1"]),
    ],
)
def test_natural_cases_reproduce_with_their_probabilities(tmp_path, cli, command, overrides):
    for name, directory in zip(
        HOSTILE_CLASSES, sorted((FIXTURES / "natural/images/train").iterdir()), strict=True
    ):
        (tmp_path / "images" / name).mkdir(parents=True)
        for number, path in enumerate(sorted(directory.iterdir())[:6]):
            shutil.copy(path, tmp_path / "images" / name / f"script>{number}.png")
    result = getattr(advattack, command)(
        *overrides,
        "audit=false",
        "check=false",
        dataset={"kind": "images", "path": tmp_path / "images"},
        classifier={"kind": "torch", "factory": "toy_models:classifier"},
        output=tmp_path / "a run",
    )
    _, cases = read_cases(result.path / "report.html")
    assert len(cases) == len(result.failures()) > 0
    assert all(len(case["views"]) == 2 for case in cases)
    assert any("</script>" in case["source"] for case in cases)
    for case in cases:
        probabilities = classify(run_command(case["command"], cli, tmp_path), toy_models.classifier())
        expected = dict(zip(HOSTILE_CLASSES, probabilities, strict=True))
        assert case["scores"]["Perturbed"] == pytest.approx(expected, abs=1e-3)
        assert case["facets"]["predicted"] == [max(expected, key=expected.get)]
        assert case["facets"]["class"] == [next(iter(case["scores"]["Original"]))]


@pytest.mark.parametrize("directory", ["natural/audited", "latent", "pixel"])
def test_format1_report_needs_only_the_result(tmp_path, directory):
    result = advattack.load(shutil.copytree(FIXTURES / directory, tmp_path / "run"))
    data, cases = read_cases(page := write_report(result))
    assert cases[0]["views"] and all(case["scores"] for case in cases)
    shown_count = sum(bool(case["views"]) for case in cases)
    assert data["coverage"].endswith(f" {shown_count}.")
    assert "`" not in page.read_text().partition("<main>")[2].partition("</main>")[0]


@pytest.mark.parametrize("directory", ["latent", "pixel"])
def test_stored_attack_is_reproduced_as_exported(tmp_path, cli, directory):
    result = advattack.load(shutil.copytree(FIXTURES / directory, tmp_path / "run"))
    _, (case, *_) = read_cases(write_report(result))
    expected = result.failures().read_file(case["command"].rpartition("--image=")[2])
    assert np.array_equal(run_command(case["command"], cli, tmp_path), expected[0])
    exit_status, _, error = cli("reproduce", result.path, "--image=x", "blur=1", "--to", tmp_path / "a.png")
    assert exit_status == 1 and "takes no blur=" in error


def test_first_screen_counts_match_the_filters_that_they_link_to(tmp_path):
    result = advattack.load(shutil.copytree(FIXTURES / "natural/audited", tmp_path / "run"))
    (key_figures,), rankings = build_report([result]).overview
    assert [figure.value for figure in key_figures.figures[:3]] == [f"{41 / 54:.1%}", f"{8 / 54:.1%}", "33"]
    _, cases = read_cases(write_report(result))
    confirmed = [case["facets"] for case in cases if case["facets"]["verdict"] == ["confirmed"]]
    for facet, ranking in zip(("cause", "class"), rankings, strict=True):
        assert ranking.bars
        for bar in ranking.bars:
            assert bar.link == f"#failures?{facet}={bar.label}&verdict=confirmed"
            assert f"({sum(bar.label in facets[facet] for facets in confirmed)} of " in bar.value


@pytest.mark.parametrize("has_failures", [False, True])
def test_single_perturbation_figure_has_no_empty_panel(has_failures):
    import matplotlib.figure

    run = RunData.from_store(advattack.load(FIXTURES / "natural/audited"), "")
    run.sensitivity["failed"] = has_failures
    run.sensitivity["change"] = run.sensitivity["change"].replace("blur", "custom")
    plot_single_perturbations(run).draw(canvas := matplotlib.figure.Figure())
    assert len(canvas.axes) == 1 + has_failures


def test_first_cases_span_rare_classes_and_causes():
    frame = pd.DataFrame(
        {"label": [0] * 500 + [1] * 5, "cause": ["blur"] * 497 + ["haze"] * 3 + ["blur"] * 5}
    )
    first = frame.iloc[explorer.interleave_groups(frame["label"], frame["cause"])[:12]]
    assert (first["label"] == 1).sum() >= 3 and (first["cause"] == "haze").sum() == 3


def test_stored_images_stop_at_the_budget(monkeypatch):
    pixels = np.random.default_rng(0).integers(256, size=(1, 8, 8), dtype=np.uint8)
    monkeypatch.setattr(explorer, "MAX_IMAGE_BYTES", 100 * len(explorer.encode_view(pixels)))
    rows, read_rows = np.arange(1000)[::-1], []
    encoded = explorer.encode_within_budget(rows, lambda row: read_rows.append(row) or [pixels])
    assert [*encoded] == rows[:100].tolist() and len(read_rows) == 100


@pytest.mark.parametrize(
    ("max_bytes", "expected"),
    [
        (10**6, "shows all 100."),
        (50_000, "lists all 100, and holds the images of"),
        (10_000, " of 100, and holds"),
    ],
)
def test_full_page_says_how_many_it_holds(max_bytes, expected):
    cases = [Case(str(index), "<" * 10, {}, views=[View("", bytes([index]) * 1000)]) for index in range(100)]
    data = serialize_explorer(Explorer("failures", "", cases, 100), max_bytes)
    assert expected in data["coverage"] and data["coverage"].endswith(f" {len(data['images'])}.")
    assert 0 < len(dump_json(data).replace("<", r"\u003c")) <= max_bytes


def test_terminal_explains_the_latent_counts(tmp_path):
    result = advattack.load(shutil.copytree(FIXTURES / "latent", tmp_path / "run"))
    header, *lines = result.format_summary().splitlines()
    legend = [line.split(":")[0].strip() for line in lines if line.startswith("  ")]
    assert legend == header.split()[3:] != []


def test_comparison_shows_both_models_on_each_input(tmp_path, monkeypatch, cli, no_report):
    monkeypatch.setattr("advattack.evaluation.comparison.runner.write_report", lambda store: None)
    result = advattack.run(
        *(
            "space=natural",
            "images=9",
            "audit=false",
            "check=false",
            "control=0",
            "survey=0",
            "search.shrink=false",
        ),
        dataset={"kind": "images", "path": FIXTURES / "natural/images"},
        classifier={"kind": "torch", "factory": "toy_models:classifier"},
        output=tmp_path / "run",
    )
    comparison = advattack.compare(result, "classifier.factory=toy_models:guide", to=tmp_path / "comparison")
    page = comparison.report.read_text()
    assert "Old model: torch toy_models:classifier" in page and "New model: torch toy_models:guide" in page
    _, cases = read_cases(comparison.report)
    outcomes = [case["facets"]["outcome"][0] for case in cases]
    assert (
        outcomes.count("Old failures that reproduce") == comparison.summary["models"]["new"]["still_failing"]
    )
    pixels = run_command(cases[-1]["command"], cli, tmp_path)
    for title, model in (("Old model", toy_models.classifier()), ("New model", toy_models.guide())):
        expected = dict(zip("abc", classify(pixels, model), strict=True))
        assert cases[-1]["scores"][title] == pytest.approx(expected, abs=1e-3)
