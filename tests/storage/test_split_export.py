"""`export --split` assigns a source image to train or val by its pixels."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy_models

import advattack

IMAGES = Path(__file__).parents[1] / "fixtures/format1/natural/images/val"
SEARCHES = {
    "natural": ["space=natural", "search.budget=4", "search.shrink=false", "control=0", "audit=false"],
    "pixel": ["search=fgsm", "search.epsilon=60", "search.sweep=[]"],
}


@pytest.fixture
def duplicated_images(tmp_path, monkeypatch, no_report):
    """Each image NN.png has a byte-identical copy-NN.png."""
    monkeypatch.setattr("advattack.models.backend.has_onnxruntime", lambda: False)
    directory = shutil.copytree(IMAGES, tmp_path / "images")
    for path in sorted(directory.glob("*/*.png")):
        shutil.copyfile(path, path.with_name(f"copy-{path.name}"))
    return directory


def run_search(family, image_directory):
    dataset, output = {"kind": "images", "path": image_directory}, image_directory.with_name(family)
    return advattack.run(
        *SEARCHES[family], dataset=dataset, classifier=toy_models.classifier(), output=output
    )


def test_identical_images_get_the_same_split_in_every_run(duplicated_images, tmp_path):
    for family in SEARCHES:
        advattack.export(run_search(family, duplicated_images), to=tmp_path / f"{family}-export", split=0.5)
    index = pd.concat(pd.read_csv(tmp_path / f"{family}-export/index.csv") for family in SEARCHES)
    by_content = index.groupby(index["source"].str.replace("copy-", ""))
    assert (by_content.size() == 4).sum() >= 10
    assert (by_content["split"].nunique() == 1).all()
    assert 0.3 < (index["split"] == "val").mean() < 0.7


@pytest.mark.parametrize("family", SEARCHES)
def test_split_follows_moved_images_and_names_a_missing_one(duplicated_images, tmp_path, family):
    result = run_search(family, duplicated_images)
    moved_directory = duplicated_images.rename(tmp_path / "moved")
    override = f"dataset.path={moved_directory}"
    assert advattack.export(result, override, to=tmp_path / "export", split=0.5) > 0
    source = pd.read_csv(tmp_path / "export/index.csv")["source"][0]
    (moved_directory / source).unlink()
    with pytest.raises(advattack.AdvattackError, match=f"{source} is missing"):
        advattack.export(result, override, to=tmp_path / "again", split=0.5)
