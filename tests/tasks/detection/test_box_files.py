"""COCO, YOLO and VOC files as users have them."""

import json
import shutil

import numpy as np
import pytest
import toy_detection as toy
import yaml
from PIL import ExifTags, Image

from advattack import AdvattackError
from advattack.data.boxes.formats import open_box_dataset
from advattack.data.categories import match_categories
from advattack.data.image_directory import ImageDirectory

SCENES, TRAINING_SCENES = toy.draw_scenes(3), toy.draw_scenes(2, seed=1)
EXPECTED = [
    [(toy.NAMES[label], list(box)) for label, box in zip(scene.labels, scene.boxes, strict=True)]
    for scene in SCENES
]


def open_dataset(kind="images", **settings):
    return open_box_dataset(ImageDirectory(**settings))


def read_boxes(**settings):
    dataset = open_dataset(**settings)
    return [
        [
            (dataset.images.class_names[label], box)
            for label, box in zip(objects.labels, objects.boxes.tolist(), strict=True)
        ]
        for objects in map(dataset.read_objects, range(len(dataset.images)))
    ]


def edit_coco(root, edit):
    dataset, content = toy.write_dataset(root, SCENES), toy.build_coco(SCENES)
    edit(content)
    dataset["annotations"].write_text(json.dumps(content), "utf-8-sig")
    return dataset


@pytest.mark.parametrize("annotation_format", ["coco", "yolo", "voc"])
def test_each_format_gives_the_boxes(tmp_path, annotation_format):
    dataset = toy.write_dataset(tmp_path, SCENES, annotation_format)
    assert read_boxes(**dataset) == EXPECTED
    with pytest.raises(AdvattackError, match="For boxes add task=detection"):
        ImageDirectory(annotations=dataset["annotations"]).open_images("test")


ULTRALYTICS = (
    "images/{}",
    "labels/{}",
    {"path": "/home/someone/else", "train": "images/train", "val": "images/val"},
)
ROBOFLOW = "{}/images", "{}/labels", {"train": "../train/images", "val": "../val/images"}
DARKNET = "{}", "{}", {"train": "train", "val": ["val"]}


@pytest.mark.parametrize(
    ("layout", "path", "annotations"),
    [
        (ULTRALYTICS, None, "data.yaml"),
        (ULTRALYTICS, None, "."),
        (ULTRALYTICS, None, "labels/val"),
        (ULTRALYTICS, ".", "data.yaml"),
        (ULTRALYTICS, ".", "labels"),
        (ULTRALYTICS, "images", "labels"),
        (ULTRALYTICS, "images/val", "labels"),
        (ULTRALYTICS, "images/val", "labels/val"),
        (ULTRALYTICS, "images/val", "data.yaml"),
        (ROBOFLOW, None, "data.yaml"),
        (ROBOFLOW, "val/images", "val/labels"),
        (ROBOFLOW, "val", "val"),
        (DARKNET, None, "data.yaml"),
        (DARKNET, "val", "val"),
    ],
)
def test_yolo_layouts_give_the_validation_split(tmp_path, layout, path, annotations):
    images, labels, config = layout
    for split, scenes in (("train", TRAINING_SCENES), ("val", SCENES)):
        toy.write_images(tmp_path / images.format(split), scenes)
        toy.write_yolo_labels(tmp_path / labels.format(split), scenes)
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(config | {"names": dict(enumerate(toy.NAMES))}))
    assert read_boxes(path=path and tmp_path / path, annotations=tmp_path / annotations) == EXPECTED


def test_yolo_takes_empty_and_absent_files_windows_lines_and_a_list_of_names(tmp_path, caplog):
    dataset = toy.write_dataset(tmp_path, SCENES, "yolo")
    (tmp_path / "data.yaml").unlink()
    with pytest.raises(AdvattackError, match=r"No data\.yaml with `names`"):
        open_dataset(**dataset)
    (tmp_path / "labels/classes.txt").write_text("\n".join(toy.NAMES) + "\n")
    first = tmp_path / "labels/s00.txt"
    first.write_text(first.read_text() + "\n\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "labels/s01.txt").write_text("")
    (tmp_path / "labels/s02.txt").rename(tmp_path / "labels/deleted.txt")
    assert read_boxes(**dataset) == [EXPECTED[0], [], []]
    assert "a label file without an image): deleted.txt" in caplog.text


def test_yolo_polygons_and_keypoints_give_their_boxes(tmp_path):
    dataset = toy.write_dataset(tmp_path, SCENES[:1], "yolo")
    (tmp_path / "labels/s00.txt").write_text("1 0.1 0.2 0.5 0.2 0.3 0.6")
    assert read_boxes(**dataset) == [[("green disc", [8, 12, 40, 36])]]
    (tmp_path / "labels/s00.txt").write_text("1 0.3 0.4 0.4 0.4 0.9 0.9 2")
    (tmp_path / "data.yaml").write_text(yaml.safe_dump({"names": list(toy.NAMES), "kpt_shape": [1, 3]}))
    assert read_boxes(**dataset) == [[("green disc", [8, 12, 40, 36])]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 30 30 10 10", r"Object 1 in .*s01\.txt .* lies outside it\. A YOLO line"),
        ("7 0.5 0.5 0.1 0.1", r"s01\.txt has the class 7"),
        ("0 0.5 0.5 0.1", r"Cannot read .*s01\.txt"),
        ("cat 0.5 0.5 0.1 0.1", r"Cannot read .*s01\.txt"),
    ],
)
def test_bad_yolo_line_is_named(tmp_path, line, message):
    dataset = toy.write_dataset(tmp_path, SCENES, "yolo")
    (tmp_path / "labels/s01.txt").write_text(line)
    with pytest.raises(AdvattackError, match=message):
        read_boxes(**dataset)


@pytest.mark.parametrize(
    ("table", "values", "message"),
    [
        ("annotations", {"bbox": [10, 10, -5, 8]}, "Annotation 2 .* negative or undefined size"),
        ("annotations", {"bbox": [10, 10, float("nan"), 8]}, "Annotation 2 .* negative or undefined size"),
        ("annotations", {"bbox": [500, 10, 20, 20]}, "Annotation 2 .* s00.png, so it lies outside"),
        ("annotations", {"bbox": [10, 10]}, "Annotation 2 .* is malformed"),
        ("annotations", {"category_id": 99}, "Annotation 2 .* category_id=99"),
        ("annotations", {"image_id": 5}, "Annotation 2 .* image_id=5"),
        ("images", {"file_name": "gone.png"}, "1 of the 3 files .* gone.png"),
        ("images", {"id": 100}, "2 images .* have the id 100"),
        ("images", {"width": 112, "height": 144}, "the size 112x144, but it is 56x72"),
    ],
)
def test_bad_coco_entry_is_named(tmp_path, table, values, message):
    with pytest.raises(AdvattackError, match=message):
        read_boxes(**edit_coco(tmp_path, lambda content: content[table][1].update(values)))


def test_box_without_an_area_is_named_and_skipped(tmp_path, caplog):
    dataset = edit_coco(tmp_path, lambda content: content["annotations"][1].update(bbox=[5, 5, 0, 9]))
    assert read_boxes(**dataset)[0] == EXPECTED[0][:1]
    assert "Annotation 2" in caplog.text


def test_crowds_and_difficult_objects_are_ignored_regions(tmp_path):
    crowd = {"iscrowd": 1, "segmentation": {"counts": [4800], "size": [60, 80]}}
    coco = edit_coco(tmp_path / "coco", lambda content: content["annotations"][0].update(crowd))
    voc = toy.write_dataset(tmp_path / "voc", SCENES, "voc")
    file = voc["annotations"] / "s00.xml"
    file.write_text(file.read_text().replace("<difficult>0", "<difficult>1", 1))
    for dataset in (coco, voc):
        assert open_dataset(**dataset).read_objects(0).is_ignored.tolist() == [True, False]


def test_voc_finds_its_images_and_names_a_missing_or_broken_file(tmp_path):
    dataset = toy.write_dataset(tmp_path, SCENES, "voc")
    shutil.move(tmp_path / "images", tmp_path / "JPEGImages")
    assert read_boxes(annotations=dataset["annotations"]) == EXPECTED
    (tmp_path / "Annotations/s01.xml").write_text("<annotation><object>")
    with pytest.raises(AdvattackError, match=r"Cannot read .*s01\.xml"):
        open_dataset(annotations=dataset["annotations"])
    (tmp_path / "JPEGImages/s01.png").unlink()
    with pytest.raises(AdvattackError, match=r"1 of the 3 files .* s01"):
        open_dataset(annotations=dataset["annotations"])


@pytest.mark.parametrize("annotation_format", ["coco", "yolo", "voc"])
def test_boxes_are_those_of_the_upright_image(tmp_path, annotation_format):
    dataset, exif = toy.write_dataset(tmp_path, SCENES, annotation_format), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(SCENES[0].pixels)).save(tmp_path / "images/s00.png", exif=exif)
    assert read_boxes(**dataset) == EXPECTED
    assert np.array_equal(open_dataset(**dataset).images.read(0).transpose(1, 2, 0), SCENES[0].pixels)
    if annotation_format != "yolo":  # it declares no size
        Image.fromarray(SCENES[0].pixels).save(tmp_path / "images/s00.png", exif=exif)
        with pytest.raises(AdvattackError, match="EXIF"):
            read_boxes(**dataset)


def test_categories_match_across_case_separators_and_voc_spellings():
    model_names = ["N/A", "dining table", "tv", "Traffic Light", "N/A", "airplane"]
    names = ["diningtable", "TVMonitor", "traffic_light", "aeroplane", "unicorn"]
    assert match_categories(names, model_names) == [1, 2, 3, 5, None]
