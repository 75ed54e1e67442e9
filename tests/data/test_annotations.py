"""Labels from a CSV file, a Hugging Face metadata file or a DataFrame."""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from advattack import AdvattackError
from advattack.config.experiments import build_experiment
from advattack.data.image_directory import ImageDirectory

FILES = ["001.png", "002.png", "more/003.png"]
EXPECTED = {"001.png": ["dog"], "002.png": ["cat", "red fox"], "more/003.png": ["cat"]}


def save_images(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(root / name)
    return root


@pytest.fixture
def root(tmp_path):
    return save_images(tmp_path / "images", FILES)


def read_labels(dataset, split="test"):
    images = dataset.open_images(split, hold_out=False)
    indices = images.labels[:, None]
    if images.alternatives is not None:
        indices = np.hstack([indices, images.alternatives])
    names = [[images.class_names[index] for index in row if index >= 0] for row in indices]
    return dict(zip(images.sources, names, strict=True))


def read_csv_labels(root, text, **settings):
    (path := root.parent / "labels.csv").write_bytes(text.encode())
    return read_labels(ImageDirectory(path=root, annotations=path, **settings))


@pytest.mark.parametrize(
    "text",
    [
        "file,label\n001.png,dog\n002.png,cat;red fox\nmore/003.png,cat\n",
        "\ufeffFile Name;Class\r\n001.png;dog\r\n;\r\n002.png;cat, red fox\r\nmore\\003.png;cat\r\n",
        "Survey\n\nid\tspecies\n001\tdog\n002\tcat|red\xa0fox\n003\tcat\n",
        ",path,labels\n0,001.PNG,['dog']\n1,./002.png,\"['cat', 'red fox']\"\n2,003.png,['cat']",
        "label,file\ncat,images/more/003.png\ncat,002.png\ndog,001.png\nred fox,002.png\n",
    ],
)
def test_csv_dialects_give_the_same_labels(root, text):
    assert read_csv_labels(root, text) == EXPECTED


def test_dataframe_cells_may_be_lists(root):
    frame = pd.DataFrame({"file": FILES, "label": ["dog", np.array(["cat", "red fox"]), ["cat"]]})
    for annotations in (frame, frame.set_index("file")):
        experiment = build_experiment(
            ["space=natural"], {"dataset": {"path": root, "annotations": annotations}}
        )
        assert read_labels(experiment.dataset) == EXPECTED


def test_integer_labels_are_class_indices_and_skipped_images_are_counted(root, caplog):
    text = "file,label,accepted\n001.png,2.0,10 2\n002.png,10,\n"
    assert read_csv_labels(root, text) == {"001.png": ["2"], "002.png": ["10"]}
    assert ImageDirectory(path=root, annotations=root.parent / "labels.csv").get_class_names() == tuple(
        map(str, range(11))
    )
    assert read_csv_labels(root, text, label="accepted") == {"001.png": ["10", "2"]}
    assert "skipped 1 file (empty label): 002.png" in caplog.text
    assert "skipped 1 file (not in the annotations): more/003.png" in caplog.text


def test_metadata_files_apply_per_split(tmp_path):
    save_images(tmp_path, ["train/0.png", "test/0.png"])
    (tmp_path / "train/metadata.csv").write_text("file_name,label\n0.png,cat\n")
    (tmp_path / "test/metadata.jsonl").write_text('{"file_name": "0.png", "label": ["dog", "cat"]}\n')
    dataset = ImageDirectory(path=tmp_path)
    assert read_labels(dataset, "train") == {"train/0.png": ["cat"]}
    assert read_labels(dataset) == {"test/0.png": ["dog", "cat"]}


def test_split_column_selects_the_test_images(root):
    text = "file,label,split\n001.png,dog,train\n002.png,cat,val\n003.png,cat,train\n"
    assert read_csv_labels(root, text) == {"002.png": ["cat"]}


def test_metadata_is_ignored_only_if_it_holds_captions(tmp_path):
    save_images(tmp_path, ["0.png"])
    (tmp_path / "metadata.csv").write_text("file_name,text\n0.png,A cat asleep\n")
    assert ImageDirectory(path=tmp_path).open_images("test").labels is None
    (tmp_path / "metadata.csv").write_text("file_name,species\n0.png,cat\n")
    with pytest.raises(AdvattackError, match=r"Set dataset\.label to one of: species"):
        ImageDirectory(path=tmp_path).open_images("test")
    assert read_labels(ImageDirectory(path=tmp_path, label="species")) == {"0.png": ["cat"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("001.png,dog\n", "no column of file names"),
        ("file,cat,dog\n001.png,0,1\n", r"dataset\.label to one of: cat, dog"),
        ("file,label\n001.png,dog,cat\n", "Line 2 .* more cells"),
        ("file,label\n001.png,dog\n9.png,cat\n", r"1 of the 2 files .*: 9\.png"),
        ("file,label\n003,dog\n", r"003 in .* could be 003\.jpg, more/003\.png"),
        ("file,label\n001.png,\n", "label no image"),
        ('file,label\n001.png,"dog\n002.png,cat\n', "paired double quotes"),
    ],
)
def test_unusable_tables_name_the_cause(root, text, message):
    save_images(root, ["003.jpg"])
    with pytest.raises(AdvattackError, match=message):
        read_csv_labels(root, text)
