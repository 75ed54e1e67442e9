"""Runs docs/repair.md from top to bottom, on a few real images and with a few queries."""

import re
import shlex
from pathlib import Path

import torch

from advattack.evaluation.comparison.result import ORIGINAL_KEPT_HEADLINE
from advattack.repair import hold_out

MANUAL_PATH = Path(__file__).parents[2] / "docs/repair.md"
SMALL_INPUT = ["classifier.resize=72", "classifier.crop=64"]
FAST_OVERRIDES = {
    "run": [
        "search.budget=2",
        "search.shrink=false",
        "control=0",
        "audit=false",
        "check=false",
        *SMALL_INPUT,
    ],
    "repair": ["repair.epochs=1", "repair.images=8"],
}


def test_the_tutorial(hub, data_directory, cli, tmp_path, eager_backend, no_figure_encoding, monkeypatch):
    for directory in (data_directory / "photos/ants_and_bees").glob("*/*"):
        (destination := tmp_path / "photos" / directory.parent.name / directory.name).mkdir(parents=True)
        for image in sorted(directory.iterdir())[: 8 if directory.parent.name == "train" else 3]:
            (destination / image.name).symlink_to(image)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hold_out, "MIN_PERTURBED_COUNT", 4)
    namespace, outputs = {}, {}
    for language, code in re.findall(
        r"^```(bash|python)\n(.*?)^```", MANUAL_PATH.read_text(), re.MULTILINE | re.DOTALL
    ):
        if language == "python":
            exec(code.replace("epoch in range(4)", "epoch in range(1)"), namespace)
            continue
        for line in code.replace("\\\n", " ").splitlines():
            program, command, *overrides = shlex.split(line)
            status, outputs[command], message = cli(command, *overrides, *FAST_OVERRIDES.get(command, []))
            assert (program, status) == ("advattack", 0), f"{line}: {message[-500:]}"
    namespace["test_no_worse_than_the_release"]()
    namespace["model"].load_state_dict(repaired := torch.load("repaired.pt"))
    # After so few steps, no checkpoint may beat the original.
    reports_original = ORIGINAL_KEPT_HEADLINE in outputs["repair"]
    assert torch.equal(repaired["fc.weight"], torch.load("model.pt")["fc.weight"]) == reports_original
    assert (tmp_path / "failures/train/ants").is_dir()
