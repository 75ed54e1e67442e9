import io
import json
import os
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import pil_loader

from advattack import AdvattackError
from advattack.data import image_files
from advattack.data.image_collection import convert_image
from advattack.data.image_directory import ImageDirectory


def save_image(path, color=(200, 100, 50), size=(16, 12), mode="RGB", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new(mode, size, color).save(path, **options)


def save_class_directories(root, classes=("cat", "dog"), count=2, **options):
    for name in classes:
        for number in range(count):
            save_image(root / name / f"{number}.png", **options)
    return root


def load_all_images(path, **settings):
    images = ImageDirectory(path=path, **settings).open_images("test", hold_out=False)
    channels, *size = images.infer_shape()
    return images, np.stack([convert_image(images.read(row), channels, size) for row in range(len(images))])


def write_parquet(path, labels, names=None, images=None):
    def encode_png(value):
        Image.new("L", (8, 8), value).save(file := io.BytesIO(), "png")
        return file.getvalue()

    images = images or [encode_png(10 * row) for row in range(len(labels))]
    table = pa.table({"image": [{"bytes": image, "path": "x"} for image in images], "label": labels})
    info = {"info": {"features": {"label": {"names": names or []}}}}
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(info)}), path, row_group_size=2)


def test_mixed_files_load_as_one_set(tmp_path):
    save_class_directories(tmp_path)
    save_image(tmp_path / "cat" / "grey.JPG", 77, (40, 40), "L", quality=100)
    save_image(tmp_path / "cat" / "alpha.PNG", (1, 2, 3, 128), (9, 30), "RGBA")
    save_image(tmp_path / "cat" / "more" / "deep.tif", 0x8040, mode="I;16")
    save_image(tmp_path / "cat" / "deep.pgm", 0x4080, mode="I;16")
    save_image(tmp_path / "dog" / "palette.gif")
    save_image(tmp_path / "dog" / "print.tiff", (0, 255, 255, 0), mode="CMYK")
    save_image(tmp_path / "contact sheet.png")
    save_image(tmp_path / ".thumbnails" / "0.png")
    save_image(tmp_path / "cat" / "@eaDir" / "0.png" / "SYNOPHOTO_THUMB_M.jpg")
    (tmp_path / "dog" / "folder.png").mkdir()
    for stray in ("README.txt", "scores.parquet", "cat/Thumbs.db", "cat/._0.png", "dog/.DS_Store"):
        (tmp_path / stray).write_text("not an image")
    selection, pixels = load_all_images(tmp_path)
    assert (selection.class_names, pixels.shape) == (("cat", "dog"), (10, 3, 12, 16))
    assert selection.labels.tolist() == [0] * 6 + [1] * 4
    colors = dict(zip(selection.sources, pixels[:, :, 5, 5].tolist(), strict=True))
    assert colors["cat/grey.JPG"] == [77] * 3
    assert colors["cat/alpha.PNG"] == [1, 2, 3]
    assert (colors["cat/more/deep.tif"], colors["cat/deep.pgm"]) == ([0x80] * 3, [0x40] * 3)
    assert (colors["dog/palette.gif"], colors["dog/print.tiff"]) == ([200, 100, 50], [255, 0, 0])


def test_images_are_oriented_and_downscaled(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save_class_directories(tmp_path, size=(448, 224), color=9, mode="L", exif=exif)
    assert load_all_images(tmp_path)[1].shape == (4, 1, 224, 112)
    assert load_all_images(tmp_path, size=20, channels=3)[1].shape == (4, 3, 20, 20)


@pytest.mark.parametrize("damage", ["empty", "cut", "floats", "postscript"])
def test_unreadable_image_is_named(tmp_path, damage):
    bad = save_class_directories(tmp_path) / "dog" / "1.png"
    if damage in ("empty", "cut"):
        bad.write_bytes(bad.read_bytes()[: 50 * (damage == "cut")])
    else:
        save_image(
            bad,
            1,
            **({"mode": "F", "format": "tiff"} if damage == "floats" else {"mode": "L", "format": "eps"}),
        )
    with pytest.raises(AdvattackError, match=r"Cannot read the image .*dog.1\.png"):
        load_all_images(tmp_path)


def test_heic_image_raises_instead_of_being_skipped(tmp_path):
    (save_class_directories(tmp_path) / "dog" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(AdvattackError, match=r"IMG_1\.HEIC.*Convert such images to JPEG"):
        load_all_images(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_that_are_not_utf8_become_text(tmp_path):
    images = load_all_images(
        save_class_directories(tmp_path, [os.fsdecode(name) for name in (b"caf\xe8", b"caf\xe9")], count=1)
    )[0]
    assert images.class_names == (r"caf\xe8", r"caf\xe9")
    assert images.sources[1] == r"caf\xe9/0.png"


def test_every_fifth_image_is_held_out_without_test_directory(tmp_path):
    dataset = ImageDirectory(path=save_class_directories(tmp_path / "flat", count=10))
    assert dataset.open_images("test").sources == ["cat/4.png", "cat/9.png", "dog/4.png", "dog/9.png"]
    assert not set(dataset.open_images("train").sources) & set(dataset.open_images("test").sources)
    assert len(dataset.load("train")) == 16
    save_class_directories(tmp_path / "split" / "Train", count=3)
    save_class_directories(tmp_path / "split" / "val", classes=["dog"])
    dataset = ImageDirectory(path=tmp_path / "split")
    assert (len(dataset.load("train")), dataset.load("test").labels.tolist()) == (6, [1, 1])


def test_train_may_be_a_class_and_test_the_only_split(tmp_path):
    assert ImageDirectory(
        path=save_class_directories(tmp_path / "vehicles", ["bus", "train"])
    ).get_class_names() == (
        "bus",
        "train",
    )
    assert ImageDirectory(
        path=save_class_directories(tmp_path / "only" / "test").parent
    ).get_class_names() == ("cat", "dog")


def test_class_is_not_taken_for_a_split(tmp_path):
    names = ["bullet_train", "test_tube", *"uvwxy"]
    assert ImageDirectory(
        path=save_class_directories(tmp_path, [f"{name}/images" for name in names])
    ).get_class_names() == tuple(names)


def test_dataset_classes_select_model_labels(tmp_path):
    save_class_directories(tmp_path, ["2", "10"], count=1)
    assert load_all_images(tmp_path)[0].class_names == ("10", "2")
    assert load_all_images(tmp_path, classes=12)[0].labels.tolist() == [10, 2]
    assert load_all_images(tmp_path, classes=["2", "x", "10"])[0].labels.tolist() == [2, 0]
    with pytest.raises(AdvattackError, match="class 10, which is not in dataset"):
        load_all_images(tmp_path, classes=5)


def test_parquet_is_read_in_any_order_across_files(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", [0, 1, 2], ["a", "b", "c"])
    write_parquet(tmp_path / "train-1.parquet", [2, 2, 0, 1, 1])
    write_parquet(tmp_path / "test-0.parquet", [1])
    dataset = ImageDirectory(path=tmp_path)
    train = dataset.open_images("train")
    assert (dataset.get_class_names(), dataset.load("test").labels.tolist()) == (("a", "b", "c"), [1])
    assert [train.read(row)[0, 0, 0] for row in (7, 0, 3, 2)] == [40, 0, 0, 20]
    assert train.sources[7] == "row 4 of train-1.parquet"


@pytest.mark.parametrize(
    "labels", [["b", "a"], [1.0, 0.0], [True, False], pa.array(["b", "a"]).dictionary_encode()]
)
def test_parquet_labels_of_other_types(tmp_path, labels):
    write_parquet(tmp_path / "all.parquet", labels)
    assert load_all_images(tmp_path / "all.parquet")[0].labels.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "images", "message"),
    [
        ([0, -1], None, "the label -1"),
        ([0, 10**9], None, "Number the classes from 0"),
        ([0, None], None, "some rows have no label"),
        ([0, 1], [b"junk", b"junk"], "image in row 0 of all.parquet"),
        ([0, 1], [None, b"junk"], "no image in row 0"),
    ],
)
def test_invalid_parquet_raises(tmp_path, labels, images, message):
    write_parquet(tmp_path / "all.parquet", labels, images=images)
    with pytest.raises(AdvattackError, match=message):
        load_all_images(tmp_path)


def test_invalid_directories_raise(tmp_path):
    save_image(tmp_path / "loose" / "0.png")
    for path, message in [
        (None, "needs dataset.path"),
        (tmp_path / "absent", "There is no"),
        (tmp_path / "loose", "has no labels"),
        (save_class_directories(tmp_path / "one", ["cat"]), "only the class cat"),
        (save_class_directories(tmp_path / "tiny", count=1), "has no training image"),
    ]:
        with pytest.raises(AdvattackError, match=message):
            ImageDirectory(path=path).load("train")


def test_dataset_over_memory_limit_is_refused_by_load_but_read_lazily(tmp_path, monkeypatch):
    monkeypatch.setattr(image_files, "MAX_BYTES", 2 * 3 * 12 * 16)
    dataset = ImageDirectory(path=save_class_directories(tmp_path, count=5))
    with pytest.raises(AdvattackError, match=r"smaller dataset\.size"):
        dataset.load("train")
    assert dataset.open_images("train").read(7).shape == (3, 12, 16)


@pytest.mark.parametrize(
    ("train", "test", "others"),
    [
        ("training", "testing", []),
        ("Training", "Validation", []),
        ("seg_train", "seg_test", ["seg_pred"]),
        ("train2017", "val2017", []),
        ("train", "test", ["valid"]),
    ],
)
def test_common_split_names_match_and_unused_directory_is_logged(tmp_path, caplog, train, test, others):
    for name in (train, test, *others):
        save_class_directories(tmp_path / name)
    dataset = ImageDirectory(path=tmp_path)
    assert dataset.get_class_names() == ("cat", "dog")
    for split, name in [("train", train), ("test", test)]:
        assert {source.split("/")[0] for source in dataset.open_images(split).sources} == {name}
    assert [f"leaving out {name}." in caplog.text for name in others] == [True] * len(caplog.records)


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_foreground_on_transparent_background_stays_visible(tmp_path, ink, ground):
    drawing = Image.new("RGBA", (8, 8), (ink, ink, ink, 0))
    drawing.putpixel((2, 2), (ink, ink, ink, 255))
    drawing.save(tmp_path / "0.png")
    pixels = load_all_images(tmp_path, background="white")[1][0, 0]
    assert (pixels[2, 2], pixels[0, 0]) == (ink, ground)


@pytest.mark.parametrize(
    ("mode", "values", "expected"),
    [("I;16", [4095, 160], [255, 10]), ("I", [246, 10], [246, 10]), ("I;16", [65535, 2560], [255, 10])],
)
def test_high_bit_depth_images_use_one_scale(tmp_path, mode, values, expected):
    for number, value in enumerate(values):
        save_image(tmp_path / f"{number}.tif", value, mode=mode)
    assert load_all_images(tmp_path)[1][:, 0, 0, 0].tolist() == expected


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
def test_transparent_pixels_match_torchvision_unless_background_is_set(tmp_path, mode):
    cutout = Image.new("RGBA", (8, 8), (40, 90, 160, 0))
    cutout.putpixel((2, 2), (200, 40, 40, 255))
    cutout.convert(mode).save(tmp_path / "0.png")
    expected = np.asarray(pil_loader(tmp_path / "0.png")).transpose(2, 0, 1)
    assert np.array_equal(load_all_images(tmp_path, channels=3)[1][0], expected)
    for background, level in [("white", 255), ("black", 0)]:
        pixels = load_all_images(tmp_path, channels=3, background=background)[1][0]
        assert pixels[:, 0, 0].tolist() == [level] * 3
        assert np.array_equal(pixels[:, 2, 2], expected[:, 2, 2])


def test_symlinked_directories_match_torchvision_and_a_cycle_ends(tmp_path):
    root = save_class_directories(tmp_path / "images")
    (root / "cat" / "batch").symlink_to(save_class_directories(tmp_path / "archive") / "cat")
    expected = [os.path.relpath(path, root) for path, _ in ImageFolder(root).samples]
    (root / "cat" / "cycle").symlink_to(root)
    assert load_all_images(root)[0].sources == expected


def test_images_are_recognised_by_content_and_skipped_files_are_counted(tmp_path, caplog):
    save_class_directories(tmp_path, count=1)
    for name in ("cat/IMG_1", "dog/download.php"):
        save_image(tmp_path / name, format="jpeg")
    for name in ("notes.txt", "cat/labels.xml", "dog/clip.mp4", "dog/.DS_Store"):
        (tmp_path / name).write_text("not an image")
    assert load_all_images(tmp_path)[0].sources == ["cat/0.png", "cat/IMG_1", "dog/0.png", "dog/download.php"]
    assert "skipped 4 files (hidden, or not an image): cat/labels.xml" in caplog.text


def test_class_directories_match_dataset_classes_in_any_case(tmp_path):
    save_class_directories(tmp_path, ["Night", "day"], count=1)
    assert load_all_images(tmp_path, classes=["day", "night"])[0].labels.tolist() == [1, 0]
    with pytest.raises(AdvattackError, match="class Night"):
        load_all_images(tmp_path, classes=["day", "night", "NIGHT"])


def test_dataset_classes_selects_the_inner_directories(tmp_path):
    save_class_directories(tmp_path, ["2023/cat", "2023/dog", "2024/cat"], count=1)
    assert load_all_images(tmp_path, classes=["dog", "cat"])[0].labels.tolist() == [1, 0, 1]


def test_class_lists_are_read_per_parquet_file(tmp_path):
    write_parquet(tmp_path / "train-0.parquet", [0, 1], ["cat", "dog"])
    write_parquet(tmp_path / "train-1.parquet", [0, 1], ["fox", "cat"])
    write_parquet(tmp_path / "test-0.parquet", [0, 1, 2], ["dog", "owl", "cat"])
    for classes in (None, ["owl", "fox", "dog", "cat"]):
        dataset = ImageDirectory(path=tmp_path, classes=classes)
        train, test = (
            [dataset.get_class_names()[label] for label in dataset.open_images(s).labels]
            for s in ("train", "test")
        )
        assert (train, test) == (["cat", "dog", "fox", "cat"], ["dog", "owl", "cat"])
