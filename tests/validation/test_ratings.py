"""The sample of the rating page, and the import of its answers. tests/reporting/test_browser.py operates the page."""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from page_data import read_page_data
from rating_samples import CLASS_NAMES, create_rated_store, make_gray_image, read_groups
from scipy.stats import binomtest
from toy_models import MODELS, SMALL, VALIDATOR

import advattack
from advattack.storage.failures import Failures
from advattack.validation import ratings
from advattack.validation.rating_page import write_rating_page
from advattack.validation.ratings_report import build_ratings_elements, format_ratings

FORMAT1_RUN = Path(__file__).parents[1] / "fixtures/format1/natural/audited"


@pytest.fixture
def store(tmp_path):
    return create_rated_store(tmp_path / "run")


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr("advattack.reporting.render.images.render_figure", lambda *_: [b""])


def write_answers(store, path, rater="r1", answer="yes", decoy_answer="no", separator=",", encoding="utf-8"):
    """Write a file without the `run` column, as release 0.2.0's page saved it."""
    lines = [("rater", "image", "answer")]
    for image, group in read_groups(store).items():
        lines.append((rater, image, decoy_answer if group == ratings.DECOY else answer))
    path.write_text("".join(separator.join(line) + "\r\n" for line in lines), encoding)
    return path


def count_questions(store):
    """Return the number of questions for each (group, label)."""
    groups, (data,) = read_groups(store), read_page_data(store.path / ratings.PAGE)
    return Counter((groups[item["image"]], CLASS_NAMES.index(item["asked"])) for item in data["items"])


def test_page_does_not_reveal_the_groups(store):
    source = (store.path / ratings.PAGE).read_text().lower()
    assert not any(word in source for word in ("confirmed", "rejected", "decoy", "http"))
    groups, (data,) = read_groups(store), read_page_data(store.path / ratings.PAGE)
    order = [ratings.GROUPS.index(groups[item["image"]]) for item in data["items"]]
    assert order != sorted(order)


def test_controls_ask_for_each_class_as_often_as_attacks_do(tmp_path):
    # Every image of class 0 fails, so its controls must replace attacks. Class 1 has many unused images.
    real_labels = [0] * 24 + [1] * 40
    store = create_rated_store(tmp_path / "run", real_labels[:32], real_labels, original=np.arange(32))
    counts = count_questions(store)
    assert [counts[group, label] for group in (ratings.REAL, ratings.DECOY) for label in (0, 1)] == [
        6,
        2,
        6,
        2,
    ]
    attack_counts = [counts[ratings.CONFIRMED, label] + counts[ratings.REJECTED, label] for label in (0, 1)]
    assert attack_counts == [24 - 6 - 2, 8]


@pytest.mark.parametrize(
    ("real_labels", "has_real_images", "has_decoys"),
    [((), False, False), ((0, 0), True, False), ((2,), False, True)],
)
def test_page_mentions_only_the_controls_that_it_has(tmp_path, real_labels, has_real_images, has_decoys):
    store = create_rated_store(tmp_path / "run", [0] * 3, real_labels)
    page, groups = (store.path / ratings.PAGE).read_text(), read_groups(store).values()
    assert ("Some images are real" in page) == (ratings.REAL in groups) == has_real_images
    assert ("Some names are wrong" in page) == (ratings.DECOY in groups) == has_decoys


def test_raters_add_up_and_a_repeated_file_does_not(store, tmp_path):
    first = write_answers(store, tmp_path / "a.csv")
    resaved = write_answers(store, tmp_path / "b.csv", "r2", "No", separator=";", encoding="utf-8-sig")
    for path in (first, first, resaved):
        ratings.add_ratings(store, path)
    table = build_ratings_elements({"run": store})[0].frame.set_index("Images")
    expected_interval = binomtest(2, 4).proportion_ci(method="wilson")
    assert table.loc[ratings.CONFIRMED].tolist() == pytest.approx([4, 2, 0.5, *expected_interval])


def test_raters_are_counted_for_each_group(store, tmp_path):
    ratings.add_ratings(store, write_answers(store, tmp_path / "a.csv"))
    image = next(image for image, group in read_groups(store).items() if group == ratings.REJECTED)
    (tmp_path / "b.csv").write_text(f"rater,image,answer\nr2,{image},no\n")
    ratings.add_ratings(store, tmp_path / "b.csv")
    groups = ratings.count_ratings(store).groups
    assert (groups[ratings.CONFIRMED].rater_count, groups[ratings.REJECTED].rater_count) == (1, 2)


def test_rater_who_accepts_the_decoys_is_excluded(store, tmp_path):
    ratings.add_ratings(store, write_answers(store, tmp_path / "a.csv", decoy_answer="yes"))
    assert format_ratings(store).startswith("1 rater is left out for accepting half or more of the decoys")
    ratings.add_ratings(store, write_answers(store, tmp_path / "b.csv", "r2", "no"))
    assert "raters accepted 0% of the confirmed attacks" in format_ratings(store)
    assert "1 rater is left out" in format_ratings(store)


@pytest.mark.parametrize("has_run_column", [True, False])
def test_file_of_another_run_is_refused(store, tmp_path, has_run_column):
    # With the column, even a file that has only this run's images is refused.
    other = create_rated_store(tmp_path / "other", [0, 1, 0, 1, 0, 1, 0 if has_run_column else 1])
    assert read_groups(other).keys() & read_groups(store).keys()
    path = write_answers(other, tmp_path / "a.csv")
    if has_run_column:
        pd.read_csv(path).assign(run=ratings.compute_run_id(other)).to_csv(path, index=False)
    with pytest.raises(advattack.AdvattackError, match="rates another run"):
        ratings.add_ratings(store, path)
    assert ratings.count_ratings(store).groups == {}
    ratings.add_ratings(other, path)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-8-sig", "cp1252"])
def test_resaved_file_gives_the_same_ratings(store, tmp_path, encoding):
    path = write_answers(store, tmp_path / "a.txt", "Zo\u00eb", separator="\t")
    path.write_text(path.read_text("utf-8").replace("rater", "Rater") + "\t\t\n\n", encoding)
    ratings.add_ratings(store, path)
    assert ratings.count_ratings(store).groups[ratings.CONFIRMED] == ratings.RatingCount(4, 1, 4)


def test_file_of_an_earlier_page_takes_the_groups_of_the_new_audit(store, tmp_path):
    path = write_answers(store, tmp_path / "a.csv")
    failures = Failures(pd.DataFrame({"label": [0], "confirmed": [False]}), make_gray_image)
    write_rating_page(store, "other validators", failures)
    ratings.add_ratings(store, path)
    assert ratings.count_ratings(store).groups == {ratings.REJECTED: ratings.RatingCount(1, 1, 1)}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Cannot read"),
        (b"a,b\n1,2\n", "has no column rater.*columns rater, image and answer"),
        (b"rater,image,answer\n", "has no answer"),
        (b"rater,image,answer\nr,i0,yes\n", "never showed 1 of its 1 images"),
        (b"rater,image,answer\nr,i0,maybe\n", "yes, no or unsure"),
    ],
)
def test_invalid_file_is_refused(store, tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(advattack.AdvattackError, match=message):
        ratings.add_ratings(store, tmp_path / "a.csv")
    assert json.loads((store.path / ratings.FILE).read_text())["answers"] == {}


def test_audit_command_adds_ratings_to_the_report(tmp_path, cli, no_figures, monkeypatch):
    monkeypatch.setattr("advattack.models.backend.has_onnxruntime", lambda: False)  # an export takes seconds
    result = advattack.run(*MODELS, *SMALL, *VALIDATOR, output=tmp_path / "run")
    sizes = Counter(read_groups(result).values())
    assert sizes[ratings.CONFIRMED] == min(60, result.summary["distinct"])
    assert sizes[ratings.REJECTED] > 0
    path = write_answers(result, tmp_path / "my ratings.csv")
    exit_status, printed, _ = cli("audit", result.path, f"ratings={path}")
    expected = (
        f"In a blind sample of {sizes[ratings.CONFIRMED]}, raters accepted 100% of the confirmed attacks"
    )
    assert exit_status == 0
    assert expected in printed
    assert expected in (result.path / "report.html").read_text()


def test_format1_natural_run_is_rated(tmp_path, no_figures):
    result = advattack.load(shutil.copytree(FORMAT1_RUN, tmp_path / "run"))
    advattack.audit(result, ratings=write_answers(result, tmp_path / "ratings.csv", answer="no"))
    assert "raters accepted 0% of the confirmed attacks" in (result.path / "report.html").read_text()
