"""What every search promises. A search with a file in configs/search is tested without being named here."""

import copy
from pathlib import Path

import numpy as np
import pytest
import toy_models
import yaml
from toy_models import GENERATOR, GUIDE, MODELS, VALIDATOR

import advattack
from advattack.config.instantiate import import_target
from advattack.latent.fitness import F2
from advattack.latent.searches.base import SearchOptions, SearchProblem, rounded
from advattack.latent.shards import decode_state, encode_state
from advattack.tasks.criterion import Criterion

pytestmark = pytest.mark.usefixtures("no_report")
CONFIGS = (Path(__file__).parents[2] / "configs/search").glob("*.yaml")
DOCUMENTS = [yaml.safe_load(path.read_text()) for path in sorted(CONFIGS)]
CLASSES = [import_target(document.get("search", document)["_target_"]) for document in DOCUMENTS]
SEARCHES = {cls.kind: cls for cls in CLASSES if issubclass(cls, SearchOptions) and cls.family == "latent"}
every_search = pytest.mark.parametrize("kind", SEARCHES)


def get_overrides(kind):
    return [f"search={kind}", "seeds=1", "workers=1", *(GUIDE if SEARCHES[kind].previews else [])]


def compute_probabilities(latents, classes=3):
    logits = np.zeros((len(latents), classes), np.float32)
    logits[:, :3] = latents[:, :3] + np.array([1.5, 0, 0])
    return np.exp(logits) / np.exp(logits).sum(1, keepdims=True)


def start_search(options, rng, **task):
    def preview(latents):
        return np.tanh(np.repeat(latents, 4, 1).reshape(-1, 1, 8, 8)) / 2 + 0.5, None

    return options.start(SearchProblem(0, 16, rng, preview, **task))


def run_rounds(search, rounds, classes=3):
    asked = []
    for _ in range(rounds):
        asked.append(search.ask().copy())
        probabilities = compute_probabilities(asked[-1], classes)
        search.tell(F2().score(probabilities, np.zeros(len(probabilities), int), Criterion()), probabilities)
    return np.concatenate(asked)


def test_suite_finds_the_searches():
    assert {"ea", "mils", "random", "guided"} <= SEARCHES.keys()


@pytest.mark.parametrize(
    "options",
    [cls(budget=1000) for cls in SEARCHES.values()]
    + [SEARCHES["ea"](replacement="truncation", population=21), SEARCHES["mils"](patience=5)],
    ids=lambda options: options.kind,
)
def test_it_asks_for_float16_values_and_resumes_exactly(options):
    rng, other_rng = np.random.default_rng(0), np.random.default_rng(0)
    search, resumed = start_search(options, rng), start_search(options, other_rng)
    run_rounds(search, 7)
    other_rng.bit_generator.state = copy.deepcopy(rng.bit_generator.state)
    resumed.set_state(decode_state(encode_state(search.get_state())))
    latents = run_rounds(search, 5)
    assert np.array_equal(latents, run_rounds(resumed, 5))
    assert np.array_equal(latents, rounded(latents))


@every_search
def test_search_uses_only_the_task_rng_with_a_tiny_budget_and_many_classes(kind):
    import torch

    options = SEARCHES[kind](budget=20)
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, again, other = (
        run_rounds(start_search(options, np.random.default_rng(s)), 3, 1000) for s in (1, 1, 2)
    )
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert torch.equal(before[0], torch.get_rng_state())
    assert np.array_equal(before[1], np.random.get_state()[1])


@every_search
def test_only_the_target_counts_and_the_budget_is_met_exactly(tmp_path, kind):
    settings = {"target": "b", "class_names": ["a", "b", "c"], "output": tmp_path / "run"}
    result = advattack.run(*MODELS, *VALIDATOR, *get_overrides(kind), "search.budget=301", **settings)
    rows = result.evaluations()
    assert rows.groupby("label").step.apply(list).to_dict() == {0: [*range(301)], 2: [*range(301)]}
    assert (rows.latent.notna() == (rows.predicted == 1)).all()
    assert 0 < result.summary["misclassified"] == (rows.predicted == 1).sum()
    assert set(result.read("audit").predicted) == set(result.failures(everything=True).index.predicted) == {1}
    assert result.experiment.get_finished_units(result, result.config) == {0}
    if SEARCHES[kind].uses_fitness or kind == "guided":
        unsearched = advattack.run(
            *MODELS,
            *get_overrides("random"),
            "search.budget=301",
            **settings | {"output": tmp_path / "random"},
        )
        assert result.summary["misclassified"] > 1.5 * unsearched.summary["misclassified"]


@every_search
def test_function_that_gives_labels_is_attacked_and_every_image_it_sees_is_counted(tmp_path, kind):
    seen = []

    def label_of(images):
        seen.append(len(images))
        return toy_models.function(images).argmax(1)

    classifier = {"model": label_of, "outputs": "labels"}
    settings = {"classifier": classifier, "class_names": ["a", "b", "c"], "output": tmp_path}
    result = advattack.run(*GENERATOR, *VALIDATOR, *get_overrides(kind), "search.budget=150", **settings)
    rows, summary = result.evaluations(), result.summary
    assert np.allclose(rows[["p0", "p1", "p2"]], np.eye(3)[rows.predicted])
    assert summary["misclassified"] == (rows.predicted != rows.label).sum() > 0
    assert (summary["queries"], summary["outside_budget"]) == (450, sum(seen) - 450)
    assert summary["outside_budget"] < 200  # checks and the control, with no padding


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["classifier.outputs=labels", "fitness=f1"], "Use fitness=f2"),
        (["target=1", "labels=[0,1]"], "correct class for label 1"),
        (["target=cat"], "not a class"),
        (["target=3"], "from 0 to 2"),
        (["search.budget=0"], "search.budget"),
    ],
)
def test_setting_that_cannot_work_is_refused(tmp_path, cli, settings, message):
    code, _, printed = cli("run", *MODELS, *settings, f"output={tmp_path / 'run'}")
    assert (code, message in printed, (tmp_path / "run").exists()) == (1, True, False)


def test_search_that_asks_for_the_wrong_shape_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("advattack.latent.searches.random.RandomSearch.ask", lambda search: np.zeros((4, 1)))
    with pytest.raises(advattack.AdvattackError, match=r"search=random .* rows of 12 finite numbers"):
        advattack.run(*MODELS, "search=random", output=tmp_path)
