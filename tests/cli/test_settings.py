import pytest
import torch
import yaml
from toy_models import MODELS, SMALL

import advattack
from advattack.config.experiments import build_experiment, build_experiments
from advattack.config.training import build_training
from advattack.experiment.families import create_runner
from advattack.files import CONFIGS


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("search.population=-3", "search.population=-3 is not valid"),
        ("search.population=1e9", "search.population"),
        ("search.mutation=1.5", "search.mutation=1.5 is not valid"),
        ("search.mutation=nan", "search.mutation=nan is not valid"),
        ("search.popp=1", "no setting search.popp"),
        ("+search.populaton=1", "Did you mean search.population?"),
        ("seed=1", "Did you mean seeds?"),
        ("seeds=0", "from 1 to"),
        ("seeds=[-1]", "seeds"),
        ("seeds=[0,", "Close each bracket"),
        ("dataset=cifar", "Did you mean cifar10?"),
        ("fitness=f3", "no fitness=f3"),
        ("store.latents=some", "store.latents=some is not valid"),
        ("workers=0", "workers=0 is not valid"),
        ("device=gpu", "expected auto, cpu, cuda"),
        ("device=cuda:99", "CUDA devices"),
        ("classifier=onnx", "classifier.path is required"),
        ("guide=shipped", "takes no guide"),
        ("search=adaptive", ": search=adaptive perturbs real images"),
        ("mnist", "key=value"),
    ],
)
def test_invalid_setting_gives_one_line_error(cli, tmp_path, override, message):
    exit_status, _, stderr = cli("run", override, f"output={tmp_path / 'out'}")
    assert (exit_status, stderr.count("\n")) == (1, 1)
    assert message in stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("dataset", "population", "crossover"), [("mnist", 50, 0.75), ("cifar10", 100, 0.9)])
def test_defaults_match_the_paper(cli, dataset, population, crossover):
    config = yaml.safe_load(cli("run", f"dataset={dataset}", "--cfg", "job")[1])
    paper = {
        "kind": "ea",
        "population": population,
        "generations": 400,
        "crossover": crossover,
        "mutation": 0.1,
    }
    assert paper.items() <= config["search"].items()
    assert (config["seeds"], config["fitness"]) == (list(range(30)), {"kind": "f2"})
    budgets = {
        build_experiment([f"dataset={dataset}", f"search={name}"]).search.queries
        for name in ("ea", "mils", "random", "guided")
    }
    assert budgets == {population + 400 * (population - 2)}


@pytest.mark.parametrize(
    "path", sorted(CONFIGS.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}={path.stem}"
)
def test_bundled_config_builds_or_names_its_required_setting(path):
    group, name = path.parent.name, path.stem
    if group == "model":
        dataset, role = name.split("_", 1)
        assert build_training([f"dataset={dataset}", f"model={role}"])[0].name == name
    elif name == "live" or (
        group in ("classifier", "generator") and name not in ("shipped", "resnet56_public")
    ):
        with pytest.raises(advattack.AdvattackError, match=rf"{group}\.\w+ is required"):
            create_runner(
                build_experiment([f"{group}={name}"])
            ).run()  # a torch model needs a factory, or else a .pt2 file
    elif name == "function":
        with pytest.raises(advattack.AdvattackError, match=r"task\.function is required"):
            build_experiments(["space=natural", "task=function"])
    elif group != "cluster":
        overrides = (
            ["dataset=adult"]
            if name in ("evade", "ctgan_smote")
            else ["space=natural"] * (name == "adaptive" or group == "task")
        )
        assert build_experiments([*overrides, f"{group}={name}"])


def test_default_directory_depends_only_on_identity():
    default_directory = build_experiment([]).get_output_directory()
    assert default_directory.name.startswith("mnist-ea-f2-")
    assert (
        build_experiment(["seeds=2", "workers=1", "labels=[1]", "audit=false"]).get_output_directory()
        == default_directory
    )
    assert build_experiment(["search.mutation=0.2"]).get_output_directory() != default_directory


def test_paths_need_no_quotes(cli, tmp_path, monkeypatch, no_report):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli("run", *MODELS, *SMALL, "output=~/my résultats (1), final")[0] == 0
    assert (tmp_path / "my résultats (1), final/summary.json").exists()


def test_sweep_continues_after_a_failure_and_reports_it(cli, tmp_path, no_report):
    exit_status, _, stderr = cli(
        "run", "-m", *MODELS, *SMALL, "generator.latent_dim=13,12", f"output={tmp_path}"
    )
    assert exit_status == 1
    assert "1 of 2 experiments failed" in stderr
    assert advattack.load(tmp_path / "generator.latent_dim=12").summary["queries"] == 1200


def test_custom_config_overrides_bundled_config(cli, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/quick.yaml").write_text("# @package _global_\nseeds: [7]\n")
    assert yaml.safe_load(cli("run", "experiment=quick", "--config-dir", tmp_path, "--cfg")[1])["seeds"] == [
        7
    ]


def test_nonempty_output_directory_is_rejected(cli, tmp_path):
    torch.save({}, tmp_path / "precious.pt")
    assert "holds other files" in cli("run", *MODELS, *SMALL, f"output={tmp_path}")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["precious.pt"]
