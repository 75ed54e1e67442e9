"""A directory is resumed only by the search and the fitness that made it, and older directories keep their names."""

import pytest
from toy_models import MODELS

import advattack
from advattack.config.experiments import build_experiment
from advattack.experiment.custom_code import hash_code

pytestmark = pytest.mark.usefixtures("no_report")
RUN = [*MODELS, "search.generations=3", "seeds=1", "labels=[0]", "audit=false", "workers=1"]
SEARCH = """
from advattack.latent.searches.base import Search, SearchOptions, draw_latents, rounded
from advattack.settings import settings

STEP = 0.5

def spread(noise):
    return STEP * noise

@settings
class Own(SearchOptions):
    kind = "own"

    def start(self, task):
        return Steps(self, task)

class Steps(Search):
    def __init__(self, options, task):
        self.count, self.task, self.rng = options.queries_per_ask, task, task.rng

    def ask(self):
        return rounded(spread(draw_latents(self.rng, self.count, self.task.latent_dim)))

    def tell(self, fitness, probabilities):
        pass
"""


def build_custom_search(source):
    exec(compile(source, "cell", "exec"), namespace := {"__name__": __name__})
    return namespace["Own"](population=10, generations=3)


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("STEP = 0.5", "# A comment.\n\nSTEP = 0.5\nUNUSED = 3", True),
        ("STEP = 0.5", "STEP = 0.6", False),
        ("STEP * noise", "STEP + noise", False),
        ("pass", "self.count = 5", False),
    ],
)
def test_code_hash_covers_referenced_code(old, new, same):
    assert (
        hash_code(build_custom_search(SEARCH)) == hash_code(build_custom_search(SEARCH.replace(old, new)))
    ) == same


def test_code_hash_covers_installed_search(monkeypatch):
    monkeypatch.setattr("advattack.experiment.custom_code._INSTALLED", ("cell", __file__))
    assert hash_code(build_custom_search(SEARCH)) != hash_code(
        build_custom_search(SEARCH.replace("0.5", "2"))
    )


def test_edited_search_is_rejected(tmp_path):
    first = advattack.run(*RUN, search=build_custom_search(SEARCH), output=tmp_path)
    assert advattack.run(*RUN, search=build_custom_search(SEARCH), output=tmp_path).summary == first.summary
    with pytest.raises(advattack.AdvattackError, match="the code of search has changed"):
        advattack.run(*RUN, search=build_custom_search(SEARCH.replace("0.5", "2")), output=tmp_path)


def test_fitness_function_is_identified_by_its_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    column = [1]

    def run():
        return advattack.run(*RUN, fitness=lambda probabilities, labels: probabilities[:, column[0]])

    first = run()
    column[0] = 2
    second = run()
    assert (first.evaluations().eval("fitness == p1") & second.evaluations().eval("fitness == p2")).all()
    assert advattack.run(*RUN, fitness=lambda p, _: p[:, 1] * 1).path == first.path != second.path


@pytest.mark.parametrize(
    ("overrides", "name"),
    [
        ("search=ea", "e01144"),
        ("search=mils", "7fe540"),
        ("search=fgsm_gradcam", "138552"),
        ("search=pgd", "9f406c"),
        ("search=cw", "3155c6"),
        ("dataset=cifar10 fitness=f1", "d44dea"),
        ("dataset=olivetti", "2090c7"),
        ("dataset=table dataset.path=/t.csv dataset.label=y dataset.columns.a.min=0", "ad75a1"),
        ("dataset=images dataset.path=/p search=pgd", "78961d"),
        ("classifier=onnx classifier.path=/m.onnx generator=onnx generator.path=/g.onnx", "eb8765"),
        ("classifier=hub classifier.name=x", "129b49"),
        ("classifier=callable classifier.factory=a:b generator=trained generator.path=/g", "eb4284"),
        ("classifier=trained classifier.path=/c generator=ecgan generator.path=/e", "eb4876"),
        (
            "classifier=live classifier.model=m generator=live generator.model=g generator.latent_dim=3",
            "815111",
        ),
    ],
)
def test_added_settings_preserve_directory_hashes(overrides, name):
    """If this fails, list the setting in its class's `added`. These names are those of version 0.1.0."""
    assert name in build_experiment(overrides.split()).get_output_directory().name.split("-")
