"""A prediction that is any of an image's acceptable labels is never a failure."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import advattack
from advattack.natural import context
from advattack.natural.per_image_search import merge_acceptable_classes

pytestmark = pytest.mark.usefixtures("no_report")
DARK, DIM, LIGHT = range(3)
OVERRIDES = ("space=natural", "space.changes=exposure", "space.strength=2", "survey=2", "check=false")


def classify_brightness(images, centres=(0.25, 0.35, 0.55)):
    """The boundaries are at 0.3 and 0.45."""
    return -200 * (images.mean((1, 2, 3))[:, None] - np.array(centres)) ** 2


@pytest.fixture
def dataset(monkeypatch):
    """Eight images labelled DARK, for which DIM is acceptable too. The last four are predicted as DIM."""
    load_images = context.load_model_images
    monkeypatch.setattr(
        context,
        "load_model_images",
        lambda *args: load_images(*args).replace(alternatives=np.full((8, 1), DIM)),
    )
    texture = np.random.default_rng(0).uniform(-0.05, 0.05, (8, 3, 16, 16))
    return np.linspace(0.26, 0.34, 8)[:, None, None, None] + texture, np.full(8, DARK)


@pytest.mark.parametrize("search", ["adaptive", "ea", "mils"])
def test_only_an_unacceptable_class_is_a_failure(dataset, tmp_path, search):
    result = advattack.run(
        *OVERRIDES, search=search, dataset=dataset, classifier=classify_brightness, output=tmp_path / "run"
    )
    rows = result.read("photos")
    assert set(rows["clean_predicted"]) == {DARK, DIM}
    assert result.summary["clean_accuracy"] == 1
    failures = rows[rows["failed"]]
    assert set(failures["predicted"]) == set(failures["first_predicted"]) == {LIGHT}
    assert np.stack(rows["alternatives"]).tolist() == [[DIM]] * 8
    advattack.export(result, to=tmp_path / "export")
    for file in pd.read_csv(tmp_path / "export" / "index.csv")["file"]:
        pixels = np.array(Image.open(tmp_path / "export" / file))[None] / 255
        assert classify_brightness(pixels).argmax() == LIGHT


def test_target_that_is_acceptable_is_not_attacked(dataset, tmp_path):
    with pytest.raises(advattack.AdvattackError, match="target's own class"):
        advattack.run(
            *OVERRIDES, target=DIM, dataset=dataset, classifier=classify_brightness, output=tmp_path
        )


@pytest.mark.parametrize(("light_centre", "is_vetoed"), [(2.0, False), (0.45, True)])
def test_validator_may_predict_any_acceptable_class(
    dataset, tmp_path, texture_embedder, light_centre, is_vetoed
):
    def validate(images):
        return classify_brightness(images, (0.25, 0.35, light_centre))

    result = advattack.run(
        *OVERRIDES, dataset=dataset, classifier=classify_brightness, judges={"a": validate}, output=tmp_path
    )
    assert result.read("audit")["vetoed"].tolist() == [is_vetoed] * 8


def test_fitness_gains_nothing_from_an_acceptable_class(dataset, tmp_path):
    top_classes = set()

    def record_top_classes(probabilities, labels):
        if len(labels) == 4:  # a generation, not the probes that identify a fitness
            top_classes.update(probabilities.argmax(1).tolist())
        return -probabilities[:, DARK]

    settings = {"dataset": dataset, "classifier": classify_brightness, "fitness": record_top_classes}
    result = advattack.run(*OVERRIDES, "search=ea", "search.population=4", **settings, output=tmp_path)
    assert DIM in set(result.evaluations().query("stage == 'search'")["predicted"])
    assert top_classes == {DARK}


def test_fitness_sees_the_likeliest_acceptable_class_as_the_label():
    merged = merge_acceptable_classes(np.array([[0.1, 0.6, 0.3]]), DARK, np.array([DIM, -1]))
    assert merged.tolist() == [[0.6, 0, 0.3]]
