import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="session")
def make_frame():
    """Made-up applications with a noisy label, so that some rows fool every model."""

    def build_frame(rows=400, seed=0, noise=1.0):
        rng = np.random.default_rng(seed)
        frame = pd.DataFrame(
            {
                "amount": (rng.random(rows) * 5000).round(2),
                "age": rng.integers(18, 90, rows),
                "share": rng.random(rows).round(4),
                "tier": rng.choice([0.1, 0.5, 0.9], rows),
                "device": rng.choice(["linux", "mac", "NA"], rows),
                "verified": rng.random(rows) < 0.5,
            }
        )
        risk = (
            frame.amount / 1500 - frame.age / 30 + (frame.device == "linux") + noise * rng.normal(size=rows)
        )
        return frame.assign(fraud=(risk > risk.median()).astype(int))

    return build_frame


@pytest.fixture
def run(tmp_path):
    """Runs an experiment on a DataFrame whose label is `fraud`."""
    import advattack

    def run_experiment(frame, *overrides, output="out", dataset=None, **settings):
        dataset = {"frame": frame, "label": "fraud"} | (dataset or {})
        return advattack.run(
            *overrides, dataset=dataset, output=output and tmp_path / output, workers=1, **settings
        )

    return run_experiment


@pytest.fixture(autouse=True)
def skip_reports(request, monkeypatch):
    """Drawing takes most of a small run's time. test_report.py and test_cli.py do it."""
    if request.path.name not in ("test_report.py", "test_cli.py"):
        monkeypatch.setattr("advattack.api._write_report", lambda store: None)
