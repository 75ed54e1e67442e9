import json

import numpy as np
import pytest
from PIL import Image
from toy_scenes import CLASSES, COLORS, generate_masks, save_images

from advattack.data.image_directory import ImageDirectory
from advattack.data.mask_annotations import IGNORED, resize_label_map
from advattack.data.segmentation_sets import open_segmentation_set
from advattack.errors import AdvattackError

MASK = generate_masks(2)[1]


def open_masks(root, masks, names=CLASSES, path="images", annotations="masks", **options):
    """Save the Pillow images `masks` by their paths under `root`, beside one image, and open the set."""
    save_images(root / path, [COLORS[MASK]], ["street/a.jpg"])
    for name, mask in masks.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        mask.save(root / name)
    data = open_segmentation_set(ImageDirectory(path=root / path, annotations=root / annotations))
    vars(data).update(options)
    data.bind_classes(tuple(names), None)
    return data


def to_indexed(values):
    image = Image.fromarray(values)
    image.putpalette(np.resize(COLORS, 768).tolist())
    return image


@pytest.mark.parametrize(
    ("encode", "options"),
    [
        (Image.fromarray, {}),
        (to_indexed, {}),
        (lambda values: Image.fromarray(values + np.uint8(1)), {"first_value": 1}),
        (lambda values: Image.fromarray(np.minimum(values, 9)), {"ignore_values": (9,)}),
        (
            lambda values: Image.fromarray(
                np.array([*COLORS, (224, 224, 192)], np.uint8)[np.minimum(values, 4)]
            ),
            {"colors": dict(zip(CLASSES, map(tuple, COLORS.tolist()), strict=True))},
        ),
    ],
)
def test_encoding_is_read_and_exported_unchanged(tmp_path, encode, options):
    values, expected = MASK.copy(), MASK.astype(np.int16)
    values[-3:], expected[-3:] = 255, IGNORED
    data = open_masks(tmp_path, {"masks/street/a.png": encode(values)}, **options)
    np.testing.assert_array_equal(data.read_labels(0), expected)
    (tmp_path / "export").mkdir()
    data.write_labels(tmp_path / "export", [("images/b.png", expected)])
    exported = Image.open(tmp_path / "export/masks/b.png")
    assert (exported.tobytes(), exported.getpalette()) == (
        encode(values).tobytes(),
        encode(values).getpalette(),
    )


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "LA", "I;16"])
def test_gray_values_are_read_in_any_mode(tmp_path, mode):
    data = open_masks(tmp_path, {"masks/a.png": Image.fromarray(MASK).convert(mode)})
    np.testing.assert_array_equal(data.read_labels(0), MASK)


@pytest.mark.parametrize(("name", "mode"), [("a.png", "L"), ("a.png", "1"), ("a.gif", "L"), ("a.jpg", "RGB")])
def test_white_is_the_foreground_of_two_classes(tmp_path, name, mode):
    mask = Image.fromarray(255 * (MASK > 0).astype(np.uint8)).convert(mode)
    data = open_masks(tmp_path, {f"masks/{name}": mask}, names=["background", "thing"])
    np.testing.assert_array_equal(data.read_labels(0), MASK > 0)


def test_255_is_ignored_among_the_indices_of_two_classes(tmp_path):
    values = np.array([0, 1, 255, 255], np.uint8)[MASK - (MASK > 1)]
    data = open_masks(tmp_path, {"masks/a.png": Image.fromarray(values)}, names=["background", "thing"])
    assert np.unique(data.read_labels(0)).tolist() == [IGNORED, 0, 1]


@pytest.mark.parametrize(
    ("name", "path", "annotations"),
    [
        ("masks/A.PNG", "images", "masks"),
        ("masks/street/a_mask.png", "images", "masks"),
        ("masks/a.jpg.png", "images", "masks"),
        ("images/street/a_mask.png", "images", "images"),
        ("images/masks/a.png", "images", "images/masks"),
    ],
)
def test_mask_is_matched_by_name(tmp_path, name, path, annotations):
    data = open_masks(tmp_path, {name: Image.fromarray(MASK)}, path=path, annotations=annotations)
    assert data.images.sources == ["street/a.jpg"]
    np.testing.assert_array_equal(data.read_labels(0), MASK)


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"masks/b.png": MASK}, "no mask for any image"),
        ({"masks/x/a.png": MASK, "masks/y/a.png": MASK}, "could be x/a.png, y/a.png"),
        ({"masks/a.png": 40 * MASK}, r"has the value 120.*task\.ignore=\[120\]"),
        ({"masks/a.png": COLORS[MASK]}, r"has colors.*task\.colors"),
        ({"masks/a.jpg": MASK}, "is a JPEG"),
    ],
)
def test_invalid_mask_is_named(tmp_path, masks, message):
    with pytest.raises(AdvattackError, match=message):
        open_masks(tmp_path, {name: Image.fromarray(mask) for name, mask in masks.items()}).read_labels(0)


def test_resize_matches_pillow():
    expected = Image.fromarray(MASK).resize((31, 70), Image.Resampling.NEAREST)
    np.testing.assert_array_equal(resize_label_map(MASK, (70, 31)), expected)


def test_coco_polygons_and_run_lengths_survive_an_export(tmp_path):
    save_images(tmp_path / "images", [COLORS[MASK]])
    segmentations = [
        (7, 0, [[10, 10, 30, 10, 30, 30, 10, 30]]),
        (9, 0, [[12, 12, 16, 12, 16, 16, 12, 16]]),
        (11, 0, [[40, 40, 44, 40, 44, 44, 40, 44]]),
        (7, 1, {"size": [48, 48], "counts": [0, 96, 48 * 46]}),
    ]
    content = {
        "images": [{"id": 5, "file_name": "0.png", "height": 48, "width": 48}],
        "categories": [{"id": 7, "name": "Green"}, {"id": 9, "name": "red"}, {"id": 11, "name": "kite"}],
        "annotations": [
            {"id": index, "image_id": 5, "category_id": category, "iscrowd": is_crowd, "segmentation": shape}
            | {"bbox": [0, 0, 9, 9], "area": 81}
            for index, (category, is_crowd, shape) in enumerate(segmentations)
        ],
    }
    (tmp_path / "instances.json").write_text(json.dumps(content))
    expected = np.zeros((48, 48), np.int16)
    expected[10:30, 10:30], expected[12:16, 12:16], expected[:, :2] = 2, 1, IGNORED
    for file in ("instances.json", "annotations.json"):
        data = open_segmentation_set(ImageDirectory(path=tmp_path / "images", annotations=tmp_path / file))
        data.bind_classes(tuple(CLASSES[:3]), 3)
        np.testing.assert_array_equal(data.read_labels(0), expected)
        data.write_labels(tmp_path, [("0.png", expected)])
