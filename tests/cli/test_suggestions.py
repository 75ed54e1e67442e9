"""An unknown setting points to the intended one, and never to one that only looks alike."""

import pytest

from advattack import AdvattackError
from advattack.config.experiments import build_experiment
from advattack.errors import suggest_name


@pytest.mark.parametrize(
    ("overrides", "expected_hint"),
    [
        ("batch_size=8", "Did you mean chunk?"),
        ("classifier.batch_size=8", "Did you mean chunk?"),
        ("space=natural model=resnet18", "Did you mean classifier?"),
        ("classifier=resnet18", "classifier=hub classifier.name=NAME"),
        ("num_workers=2", "Did you mean workers?"),
        ("space=natural budget=5", "Did you mean search.budget?"),
        ("space=natural perturbations=[blur]", "Did you mean space.changes?"),
        ("search.seeds=2", "Did you mean seeds?"),
        ("search=pgd eps=8", "Did you mean search.epsilon?"),
        ("dataset=adult search=evade model=forest", "Did you mean classifier?"),
        ("search.colour=1", "Choose from: search.budget"),
    ],
)
def test_unknown_setting_gets_a_relevant_hint(overrides, expected_hint):
    with pytest.raises(AdvattackError) as error:
        build_experiment(overrides.split())
    assert expected_hint in str(error.value)


def test_only_a_misspelling_is_corrected():
    assert suggest_name("chunk", ["check", "seeds"]) == "Choose from: check, seeds."
    assert suggest_name("chekc", ["check", "seeds"]) == "Did you mean check?"
    assert suggest_name("NIGHT", ["day", "Night"]) == "Did you mean Night?"


def test_long_list_of_names_is_truncated():
    assert suggest_name("x", [f"class{index:03d}" for index in range(1000)]).endswith(
        "class039 and 960 more."
    )
