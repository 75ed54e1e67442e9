import os
import subprocess
import sys

import pandas as pd


def test_quick_run_needs_no_file_or_torch(tmp_path):
    script = (
        "import sys; from advattack.cli.main import main;"
        "sys.exit(main(['run', 'dataset=baf', 'search=evade', 'experiment=quick']) or 'torch' in sys.modules)"
    )
    environment = {key: value for key, value in os.environ.items() if key != "ADVATTACK_DATA"}
    process = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "Table: scikit-learn's diabetes table" in process.stdout
    (page,) = tmp_path.glob("results/runs/*/report.html")
    assert "every feature is mutable" in page.read_text()


def test_missing_file_raises_without_fallback(cli, monkeypatch, tmp_path):
    monkeypatch.delenv("ADVATTACK_DATA", raising=False)
    monkeypatch.chdir(tmp_path)
    code, _, error = cli("run", "dataset=baf")
    assert code == 1 and "Base.csv" in error
    code, _, error = cli("run", "dataset=table", "dataset.path=absent.csv", "experiment=quick")
    assert code == 1 and "There is no file" in error


def test_factory_model_run_exports_without_source_csv(cli, make_frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    make_frame(60).to_csv("t.csv", index=False)
    (tmp_path / "risk_rule.py").write_text(
        "class Rule:\n    predict_proba = lambda _, rows: rows.age / 100\n"
    )
    overrides = "dataset=table dataset.path=t.csv dataset.label=fraud dataset.mutable=[age] dataset.columns.age.min=40"
    model = "classifier=callable classifier.factory=risk_rule:Rule"
    code, output, error = cli("run", *overrides.split(), *model.split(), "output=out")
    assert code == 0, error
    assert "Attack success rate: 100.0%" in output
    (tmp_path / "t.csv").unlink()
    assert cli("export", "out", "--to", "rows")[0] == 0
    assert pd.read_csv("rows/attacks.csv").age.between(40, 49).all()
    assert (pd.read_csv("rows/originals.csv").age > 50).all()
