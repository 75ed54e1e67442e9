"""Comparisons of searches and of the EA's parameters, on results whose order is known."""

import itertools

import pytest
from latent.result_builder import build_report_elements, create_result, get_cells

from advattack.config.experiments import build_experiment, build_experiments
from advattack.latent.report.reproduction import format_overrides
from advattack.settings import describe

CORRECT, MISCLASSIFIED = [0.9, 0.1, 0], [0.3, 0.7, 0]


def test_measures_can_rank_searches_differently(tmp_path):
    stores = []
    for kind, letters in {"ea": "xxxxr", "mils": "xxx", "guided": "rrdd"}.items():
        runs = {
            (seed, 0): [MISCLASSIFIED] * len(letters) + [CORRECT] * (6 - len(letters)) for seed in range(8)
        }
        stores.append(create_result(tmp_path / kind, runs, dict.fromkeys(runs, letters), search=kind))
    report, elements = build_report_elements(*stores)
    assert elements["friedman-attack-rate"].frame["Search"].tolist() == ["ea f2", "guided f2", "mils f2"]
    assert get_cells(elements["friedman-realistic"]) == [
        ["guided f2", 1, 2],
        ["ea f2", 2, 1],
        ["mils f2", 3, 0],
    ]
    assert "chi-squared is 16.00" in elements["friedman-realistic"].note  # blocks * (searches - 1)
    assert "don't differ" in elements["friedman-fitness-f2"].note
    first = elements["pairs-realistic"].frame.iloc[0]
    assert first[["Difference", "Won", "Lost", "Effect"]].tolist() == [1, 8, 0, 1]
    assert first["p, Wilcoxon"] == pytest.approx(3 * 2 / 2**8)
    assert "from guided f2" in report.headline


def test_shorter_configurations_are_prefixes(tmp_path):
    # Four generations after the first: 8, 10 and 12 queries stand for 2, 3 and 4 generations.
    early, late = [MISCLASSIFIED] * 7 + [CORRECT] * 5, [CORRECT] * 9 + [MISCLASSIFIED] * 3
    stores = [
        create_result(
            tmp_path / str(mutation), {(0, 0): rows, (1, 0): rows}, crossover=0.75, mutation=mutation
        )
        for mutation, rows in ((0.1, early), (0.01, late))
    ]
    frame = build_report_elements(*stores)[1]["tuning-f2-attack-rate"].frame
    assert frame[["Generations", "Mutation", "Mean rank", "Mean"]].to_numpy().tolist() == [
        [2, 0.1, 1, 7 / 8],
        [3, 0.1, 2, 7 / 10],
        [4, 0.1, 3, 7 / 12],
        [4, 0.01, 4, 3 / 12],
        [3, 0.01, 5, 1 / 10],
        [2, 0.01, 6, 0],
    ]


def test_large_parameter_study_ranks_three_configurations_for_each_result(tmp_path):
    stores = []
    for number, (crossover, mutation) in enumerate(itertools.product([0.6, 0.75, 0.9], [0.001, 0.01, 0.1])):
        runs = {(seed, 0): [CORRECT] * (12 - number) + [MISCLASSIFIED] * number for seed in range(3)}
        stores.append(create_result(tmp_path / str(number), runs, crossover=crossover, mutation=mutation))
    report, elements = build_report_elements(*stores)
    assert report.headline.startswith(
        "Of 27 configurations, the first by attack rate with f2 is population 4, generations 4, crossover 0.9, "
        "mutation 0.1 (66.7% of queries"
    )
    assert "table-01" not in elements


def test_preset_runs_27_configurations(tmp_path):
    experiments = build_experiments(["experiment=tuning", "dataset=cifar10", f"output={tmp_path}"])
    searches = [config.search for config in experiments]
    grid = itertools.product([50, 100, 200], [400], [0.6, 0.75, 0.9], [0.001, 0.01, 0.1])
    assert [(s.population, s.generations, s.crossover, s.mutation) for s in searches] == list(grid)
    assert len({config.get_output_directory() for config in experiments}) == 27


@pytest.mark.parametrize(
    "overrides",
    [
        ["search=mils", "fitness=f1", "seeds=[0,4]", "labels=[3]", "dataset=cifar10"],
        [
            "search.mutation=1e-5",
            "classifier=onnx",
            "classifier.path=my é, model.onnx",
            "classifier.mean=[0.5]",
        ],
        ["judges.mine=torch", "judges.mine.factory=pkg.mod:fn", "class_names=['a,b','<b>',null_,'\"','1']"],
    ],
)
def test_repeat_command_gives_the_same_experiment(tmp_path, overrides):
    store = create_result(tmp_path, {(0, 0): [CORRECT] * 4})
    store.config = describe(build_experiment(overrides))
    assert describe(build_experiment(format_overrides(store))) == store.config
