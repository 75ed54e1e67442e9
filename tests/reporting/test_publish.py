"""What `analyze` finds, writes, replaces and leaves alone."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from latent.result_builder import create_random_runs, create_result

import advattack
from advattack.experiment.analysis import FILE_LIST, write_report
from advattack.reporting.document import Report, Section, Table

RUNS, VERDICTS = create_random_runs(np.random.default_rng(2))


@pytest.fixture
def small_reports(monkeypatch):
    """A table for each run, in place of the full report."""

    def build_report(stores):
        tables = [Table(store.path.name, "Title", pd.DataFrame({"n": [len(stores)]})) for store in stores]
        return Report("Title", "Finding.", [Section("Section", tables)])

    monkeypatch.setattr("advattack.latent.report.build_report", build_report)


def list_files(directory):
    return {str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()}


def test_the_command_writes_every_table_and_figure_without_torch(tmp_path):
    for kind in ("ea", "mils", "random"):
        create_result(tmp_path / kind, RUNS, VERDICTS, search=kind)
    program = (
        "import sys; from advattack.cli.main import main; assert not main(sys.argv[1:]); print(*sys.modules)"
    )
    process = subprocess.run(
        [sys.executable, "-c", program, "analyze", tmp_path], capture_output=True, text=True, check=True
    )
    assert f"Report: {tmp_path / 'analysis' / 'report.html'}" in process.stdout
    assert "torch" not in process.stdout.split()
    tables = {
        f"tables/table-{n:02d}.{suffix}" for n in (1, 2, 3, 4, 5, 11) for suffix in ("md", "csv", "tex")
    }
    names = ("figure-1", "figure-2", "figure-4", "distinct-attacks", "ranks-attack-rate")
    figures = {f"figures/{name}.{suffix}" for name in names for suffix in ("png", "pdf")}
    assert tables | figures | {"report.md", "data/runs.csv"} <= list_files(tmp_path / "analysis")


def test_a_runs_report_is_one_file(tmp_path, small_reports):
    store = create_result(tmp_path / "ea", RUNS)
    before = list_files(store.path)
    write_report(store)
    assert list_files(store.path) - before == {"report.html"}
    assert advattack.analyze(store.path, to=store.path) == store.path / "report.html"


def test_stale_files_are_removed_and_user_files_are_kept(tmp_path, small_reports):
    first, second = (create_result(tmp_path / name, RUNS).path for name in ("first", "second"))
    advattack.analyze(first, second, to=(target := tmp_path / "out"))
    (target / "tables/mine.csv").write_text("mine")
    (target / "tables/second.tex").write_text("edited")
    advattack.analyze(first, first / ".." / "first", to=target)
    assert list_files(target / "tables") == {
        "all.tex",
        "first.md",
        "first.csv",
        "first.tex",
        "mine.csv",
        "second.tex",
    }
    assert pd.read_csv(target / "tables/first.csv")["n"].tolist() == [1]


def test_a_users_file_is_not_overwritten(tmp_path, small_reports):
    store = create_result(tmp_path / "ea", RUNS)
    (target := tmp_path / "out").mkdir()
    (target / "report.md").write_text("mine")
    with pytest.raises(advattack.AdvattackError, match=r"report\.md exists"):
        advattack.analyze(store.path, to=target)
    assert list_files(target) == {"report.md"}


def test_an_edited_file_is_not_overwritten(tmp_path, small_reports):
    store = create_result(tmp_path / "ea", RUNS)
    table = advattack.analyze(store.path).parent / "tables/ea.tex"
    table.write_text("edited")
    with pytest.raises(advattack.AdvattackError, match=r"ea\.tex exists"):
        advattack.analyze(store.path)
    assert table.read_text() == "edited"


def test_file_list_deletes_nothing_outside_its_directory(tmp_path, small_reports):
    store = create_result(tmp_path / "ea", RUNS)
    list_path = advattack.analyze(store.path).parent / FILE_LIST
    (outside := store.path / "copy.md").write_bytes((list_path.parent / "report.md").read_bytes())
    listed = json.loads(list_path.read_text())
    list_path.write_text(json.dumps(listed | {"../copy.md": listed["report.md"]}))
    advattack.analyze(store.path)
    assert outside.exists()


def test_datasets_get_a_report_each(tmp_path, small_reports, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = advattack.analyze(
        *(create_result(Path(name), RUNS, dataset=name).path for name in ("mnist", "cifar10"))
    )
    assert page.is_relative_to(tmp_path / "results/analysis")
    for name in ("mnist", "cifar10"):
        assert f'href="latent-{name}/report.html"' in page.read_text()
        assert (page.parent / f"latent-{name}/tables/{name}.csv").exists()


def test_paths_without_results_are_refused(tmp_path, cli):
    directory = create_result(tmp_path / "ea", RUNS).path
    cases = {
        "There is no directory": [tmp_path / "absent"],
        "holds no results": [directory / "evaluations"],
        "is a file": [directory, "--to", directory / "config.yaml"],
    }
    for message, arguments in cases.items():
        code, _, error = cli("analyze", *arguments)
        assert code and message in error
