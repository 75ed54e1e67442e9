from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOK = Path(__file__).parents[2] / "docs/tour.ipynb"


def test_notebook_displays_summaries_and_galleries(tmp_path, monkeypatch):
    for variable in ("ADVATTACK_DATA", "ADVATTACK_MODELS"):
        monkeypatch.delenv(variable, raising=False)
    notebook = nbformat.read(NOTEBOOK, 4)
    monkeypatch.chdir(tmp_path)
    NotebookClient(notebook, config=Config({"KernelManager": {"transport": "ipc"}})).execute()
    displayed = {
        cell.source.splitlines()[-1]: cell.outputs[-1].get("data", {})
        for cell in notebook.cells
        if cell.get("outputs")
    }
    for name, keyword in [("result", "confirmed"), ("attacked", "accuracy")]:
        assert keyword in displayed[name]["text/html"].lower()
        assert displayed[name]["text/html"].count("<img") > 1
    assert (tmp_path / "attacks/index.csv").exists() and (tmp_path / "comparison/report.html").exists()
