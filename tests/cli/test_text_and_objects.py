"""What users type, or pass from Python, reaches the settings as they meant it."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_models import MODELS

import advattack
from advattack.config.experiments import build_experiment, build_experiments
from advattack.data.builtin import Cifar10
from advattack.latent.fitness import F1
from advattack.latent.searches.ea import Ea
from advattack.latent.searches.mils import Mils
from advattack.pixel.attacks.pgd import Pgd
from advattack.settings import describe

TABLE = ["dataset=table", "dataset.path=rows.csv"]
AMBIGUOUS_STRINGS = [
    "2024_01",
    "NaN",
    "NULL",
    "Null",
    "inf",
    "1e3",
    "1.50",
    "+1",
    "007",
    "TRUE",
    "false",
    "-0",
    "3",
]


@settings(max_examples=8)
@given(st.lists(st.sampled_from([*AMBIGUOUS_STRINGS, "null", "a b", "?"]), min_size=1, unique=True))
def test_string_list_preserves_source_text(overrides):
    assert (
        list(build_experiment([*TABLE, f"dataset.missing=[{', '.join(overrides)}]"]).dataset.missing)
        == overrides
    )


def test_swept_strings_preserve_source_text():
    swept = build_experiments([*TABLE, f"dataset.label={','.join(AMBIGUOUS_STRINGS)},'a,b'"])
    assert [experiment.dataset.label for experiment in swept] == [*AMBIGUOUS_STRINGS, "a,b"]
    assert build_experiment([*TABLE, "dataset.label=null"]).dataset.label is None


def test_numbers_are_still_numbers():
    config = build_experiment(["seeds=1_0", "search.generations=1e2", "search.mutation=5e-2", "workers=2"])
    assert (len(config.seeds), config.search.generations, config.search.mutation, config.workers) == (
        10,
        100,
        0.05,
        2,
    )


@pytest.mark.parametrize(
    ("overrides", "keywords"),
    [
        ([*TABLE, "dataset.positive=>50K"], {}),
        ([], {"dataset": {"frame": pd.DataFrame(), "positive": ">50K"}}),
        ([], {"dataset": {"frame": pd.DataFrame(), "positive": np.str_(">50K")}}),
    ],
)
def test_text_can_be_saved(overrides, keywords):
    saved = yaml.safe_dump(describe(build_experiment(overrides, keywords)))
    assert yaml.safe_load(saved)["dataset"]["positive"] == ">50K"


def test_numpy_and_torch_values_are_taken():
    classifier = {"model": torch.nn.Identity(), "mean": torch.tensor([0.5]), "std": np.array([0.25])}
    config = build_experiment([], {"seeds": np.int64(2), "labels": np.arange(3), "classifier": classifier})
    saved = yaml.safe_load(yaml.safe_dump(describe(config)))
    assert (saved["seeds"], saved["labels"], saved["classifier"]["std"]) == ([0, 1], [0, 1, 2], [0.25])


def test_objects_and_overrides_build_equal_configs():
    overrides = ["dataset=cifar10", "search=mils", "search.population=20", "fitness=f1"]
    objects = {"dataset": Cifar10(), "search": Mils(population=20), "fitness": F1()}
    config = build_experiment([], objects)
    assert config.search is objects["search"]
    assert config.get_output_directory() == build_experiment(overrides).get_output_directory()
    assert build_experiment([], {"dataset": Cifar10()}).search.population == 100
    assert build_experiment([], {"search": Pgd(epsilon=3)}).family == "pixel"


def test_override_replaces_one_setting_of_an_object():
    config = build_experiment(["search.generations=7"], {"search": Ea(population=20)})
    assert config.search == Ea(population=20, generations=7)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"search": Ea}, r"as in search=Ea\(\)"),
        ({"search": object()}, "search is not"),
        ({"search": F1()}, "search is not"),
    ],
)
def test_invalid_object_is_rejected(keywords, message):
    with pytest.raises(advattack.AdvattackError, match=message):
        build_experiment([], keywords)


@pytest.mark.parametrize("argument", [torch.nn.Identity(), ["seeds=2"]])
def test_positional_object_is_rejected(argument):
    with pytest.raises(advattack.AdvattackError, match="needs a keyword"):
        advattack.run(argument)


def test_python_takes_a_config_dir(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/small.yaml").write_text("# @package _global_\nseeds: 0")
    with pytest.raises(advattack.AdvattackError, match="seeds=0 is not valid"):
        advattack.run("experiment=small", config_dir=str(tmp_path))


def test_console_script_imports_from_working_directory(tmp_path):
    (tmp_path / "conf/fitness").mkdir(parents=True)
    (tmp_path / "conf/fitness/mine.yaml").write_text("_target_: my_fitness.Mine")
    (tmp_path / "my_fitness.py").write_text(
        "from advattack.latent.fitness import F1\nclass Mine(F1): kind = 'mine'"
    )
    # -P leaves the working directory off sys.path, as a console script does.
    command = [
        sys.executable,
        "-P",
        "-m",
        "advattack",
        "run",
        *MODELS,
        "fitness=mine",
        "-cd",
        "conf",
        "--cfg",
    ]
    stdout = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert yaml.safe_load(stdout)["fitness"] == {"kind": "mine"}


@pytest.mark.parametrize(("before", "after"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_telemetry_is_off_unless_the_user_chose(before, after):
    environment = {key: value for key, value in os.environ.items() if key != "ORT_DISABLE_TELEMETRY"} | before
    command = [sys.executable, "-c", "import advattack, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == after


@pytest.mark.parametrize(("before", "after"), [("30", "30"), ("1500000000", "999999")])
def test_excessive_hub_timeout_is_clamped(before, after):
    command = [sys.executable, "-c", "import advattack, os; print(os.environ['HF_HUB_ETAG_TIMEOUT'])"]
    environment = os.environ | {"HF_HUB_ETAG_TIMEOUT": before}
    assert subprocess.check_output(command, env=environment, text=True).strip() == after
