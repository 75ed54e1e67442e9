"""`repair` on the output of `evaluate`."""

import json

import pytest
import torch

import advattack
from advattack import AdvattackError
from advattack.config.repair import Overrides
from advattack.evaluation.comparison.adapter import Run
from advattack.repair.base import create_trainer
from advattack.repair.config import RepairOptions
from advattack.repair.targets import resolve_targets

pytestmark = pytest.mark.usefixtures("no_figure_encoding")
SMALL = ["audit=false", "search.budget=4", "samples=1", "workers=1"]
SHORT_TRAINING = ["repair.epochs=2", "repair.batch=16", "workers=1"]
DUSK = "conditions={dusk:{exposure:[0.2,0.3],occlusion:0.02}}"


@pytest.fixture
def evaluation(base_overrides, tmp_path):
    groups = "groups=[pose,colour,occlusion]"
    return advattack.evaluate(*base_overrides, *SMALL, groups, DUSK, output=tmp_path / "old")


def resolve_overrides(evaluation, *overrides, **keywords):
    nested = Overrides(overrides, keywords).nest_settings("repair", "groups", "conditions")
    return resolve_targets(
        Run(evaluation, evaluation.experiment), nested.build_options("repair", RepairOptions)
    )


def test_repair_improves_the_named_condition_and_reports_the_others(evaluation, cli, tmp_path):
    overrides = ["conditions=[dusk]", "repair.epochs=10", "repair.learning_rate=0.003", "workers=1"]
    status, printed, _ = cli("repair", evaluation.path, "--to", tmp_path / "new.pt", *overrides)
    assert "It trained on dusk." in printed
    modified_time = (tmp_path / "new.pt").stat().st_mtime_ns
    profile = advattack.repair(evaluation, *overrides, to=tmp_path / "new.pt")
    assert (profile.exit_status, (tmp_path / "new.pt").stat().st_mtime_ns) == (status, modified_time)

    assert profile.comparisons["original"].verdicts["dusk"] == "better"
    assert [*profile.evaluations] == ["original", "control", "repaired"]
    frame = profile.build_frame().set_index("Measure")
    assert frame["Trained on"].to_dict() == {
        "clean_accuracy": "",
        "colour": "no",
        "pose": "no",
        "occlusion": "no",
        "dusk": "yes",
    }
    page = profile.report.read_text()
    for name, store in profile.evaluations.items():
        strength = store.summary["groups"]["pose"]["mean_min_strength"]
        assert frame.loc["pose", name.capitalize()].startswith(f"{strength:.2f}")
        assert frame.loc["pose", name.capitalize()] in page
    assert json.loads((profile.path / "comparison.json").read_text()) == profile.summary
    with pytest.raises(AdvattackError, match=r"another repair\.(groups|conditions)"):
        advattack.repair(evaluation, *overrides, "groups=[pose]", to=tmp_path / "new.pt")


def test_targets_default_to_the_weakest_groups_and_the_conditions(evaluation, tmp_path):
    strengths = {name: entry["mean_min_strength"] for name, entry in evaluation.summary["groups"].items()}
    cases = {
        (): ([min(strengths, key=strengths.get)], ["dusk"]),
        ("groups=all",): (["pose", "colour", "occlusion"], []),
        ("repair.groups=[pose,jpeg]",): (["pose", "jpeg"], []),
        ("conditions=dusk",): ([], ["dusk"]),
        ("groups={scale:[zoom,blur]}", "conditions={noisy:{noise:0.1}}"): (["scale"], ["noisy"]),
    }
    for overrides, expected in cases.items():
        options = resolve_overrides(evaluation, *overrides)[1]
        assert ([*options.groups], [*options.conditions]) == expected
    for override, message in {
        "groups=[ligth]": "Did you mean light",
        "groups=[]": "no group or condition to train on",
        "conditions=[dusc]": "Did you mean dusk",
        "conditions={dark:{exposure:[0,1]}}": "must lie within",
    }.items():
        with pytest.raises(AdvattackError, match=message):
            advattack.repair(evaluation, override, to=tmp_path / "new.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["old"]


def test_each_image_gets_one_group_or_condition_within_its_ranges(evaluation, tmp_path):
    trainer = create_trainer(*resolve_overrides(evaluation, groups=["colour"], conditions=["dusk"]), tmp_path)
    mix = trainer.build_mix()
    torch.manual_seed(0)
    strengths = mix.sample_strengths(*mix.sample_bounds(200), corner_fraction=0.5)
    magnitudes = mix.ranges.compute_exact_magnitudes(strengths, side=14)
    is_dusk = magnitudes["exposure"] != 1
    assert 70 < is_dusk.sum() < 130
    assert [*map(float, magnitudes["exposure"][is_dusk].aminmax())] == pytest.approx([0.2, 0.3])
    assert torch.equal(magnitudes["occlusion"] > 0, is_dusk)
    assert torch.equal(magnitudes["hue"] == 0, is_dusk)
    assert (magnitudes["hue"].abs().max(), magnitudes["rotate"].abs().max()) == (48, 0)


def test_a_new_custom_group_is_measured_on_every_model(evaluation, tmp_path):
    invert = advattack.Perturbation("invert", lambda image, magnitude, rng: 255 - image)
    profile = advattack.repair(
        evaluation, *SHORT_TRAINING, "repair.control=false", groups={"mine": [invert]}, to=tmp_path / "new.pt"
    )
    assert profile.trained == ["mine"]
    for store in profile.evaluations.values():
        assert [*store.summary["groups"]] == ["pose", "colour", "occlusion", "mine"]
    assert "mine" not in advattack.load(evaluation.path).summary["groups"]


def test_other_tasks_are_refused_from_the_stored_config(evaluation, cli, tmp_path):
    config_path = evaluation.path / "config.yaml"
    config_path.write_text(config_path.read_text().replace("kind: classification", "kind: detection"))
    status, _, message = cli("repair", evaluation.path, "--to", tmp_path / "new.pt")
    assert (status, "require task=classification, got task=detection" in message) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["old"]
