"""Scenes of colored shapes, their annotation files, and detectors of them whose weaknesses are known."""

import json
from dataclasses import dataclass

import cv2
import numpy as np
import yaml
from PIL import Image

NAMES = ("red box", "green disc", "blue box")  # the class index is the color's channel
COCO_IDS = (3, 7, 20)
SIZES = ((60, 80), (72, 56), (64, 64))
GRAY = 110


@dataclass(frozen=True)
class ToyScene:
    pixels: np.ndarray  # (height, width, 3)
    boxes: list  # of (x0, y0, x1, y1)
    labels: list


def draw_scenes(count, seed=0, margin=0):
    """Each has two or three shapes, in distinct quadrants and `margin` pixels or more from the edge."""
    rng, scenes = np.random.default_rng(seed), []
    for index in range(count):
        height, width = SIZES[index % len(SIZES)]
        pixels, boxes = np.full((height, width, 3), GRAY, np.uint8), []
        labels = rng.permutation(3)[: 2 + index % 2].tolist()
        for label, quadrant in zip(labels, rng.permutation(4), strict=False):
            cell = np.array([width, height]) // 2 - margin
            sides = rng.integers(12, cell - 3)
            x0, y0 = (margin + cell * divmod(quadrant, 2) + rng.integers(0, cell - sides - 2)).tolist()
            x1, y1 = x0 + int(sides[0]), y0 + int(sides[1])
            y, x = np.meshgrid(np.linspace(-1, 1, y1 - y0), np.linspace(-1, 1, x1 - x0), indexing="ij")
            is_inside = x**2 + y**2 <= (1.05 if label == 1 else 2)
            pixels[y0:y1, x0:x1][is_inside] = 30 + 170 * np.eye(3)[label]
            boxes.append((x0, y0, x1, y1))
        scenes.append(ToyScene(pixels, boxes, labels))
    return scenes


def write_images(directory, scenes):
    directory.mkdir(parents=True)
    for index, scene in enumerate(scenes):
        Image.fromarray(scene.pixels).save(directory / f"s{index:02d}.png")


def build_coco(scenes, names=NAMES):
    images, annotations = [], []
    for index, scene in enumerate(scenes):
        height, width, _ = scene.pixels.shape
        images.append({"id": 100 - index, "file_name": f"s{index:02d}.png", "height": height, "width": width})
        for (x0, y0, x1, y1), label in zip(scene.boxes, scene.labels, strict=True):
            entry = {"id": len(annotations) + 1, "image_id": 100 - index, "category_id": COCO_IDS[label]}
            annotations.append(entry | {"bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": 0})
    categories = [{"id": key, "name": name} for key, name in zip(COCO_IDS, names, strict=True)]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_yolo_labels(directory, scenes):
    directory.mkdir(parents=True, exist_ok=True)
    for index, scene in enumerate(scenes):
        height, width, _ = scene.pixels.shape
        lines = [
            f"{label} {(x0 + x1) / 2 / width:.6f} {(y0 + y1) / 2 / height:.6f} "
            f"{(x1 - x0) / width:.6f} {(y1 - y0) / height:.6f}\n"
            for (x0, y0, x1, y1), label in zip(scene.boxes, scene.labels, strict=True)
        ]
        (directory / f"s{index:02d}.txt").write_text("".join(lines))


def write_voc_files(directory, scenes):
    directory.mkdir(parents=True)
    for index, scene in enumerate(scenes):
        height, width, _ = scene.pixels.shape
        objects = "".join(
            f"<object><name>{NAMES[label]}</name><difficult>0</difficult><bndbox><xmin>{x0 + 1}</xmin>"
            f"<ymin>{y0 + 1}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            for (x0, y0, x1, y1), label in zip(scene.boxes, scene.labels, strict=True)
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        (directory / f"s{index:02d}.xml").write_text(f"<annotation>{size}{objects}</annotation>")


def write_dataset(root, scenes, annotation_format="coco"):
    """Return the settings of `dataset=`."""
    write_images(root / "images", scenes)
    annotations = root / {"coco": "instances.json", "yolo": "labels", "voc": "Annotations"}[annotation_format]
    if annotation_format == "coco":
        annotations.write_text(json.dumps(build_coco(scenes)))
    elif annotation_format == "yolo":
        write_yolo_labels(annotations, scenes)
        (root / "data.yaml").write_text(yaml.safe_dump({"val": "images", "names": list(NAMES)}))
    else:
        write_voc_files(annotations, scenes)
    return {"kind": "images", "path": root / "images", "annotations": annotations}


def find_shapes(image):
    """Return (boxes, labels) of the colored regions of a (3, height, width) image in 0..1, mirrored ones too."""
    boxes, labels = [], []
    for label in range(3):
        others = np.delete(image, label, 0).max(0)
        _, _, statistics, _ = cv2.connectedComponentsWithStats(
            (image[label] > 2 * others + 0.05).view(np.uint8)
        )
        for x, y, width, height, _ in statistics[1:]:
            boxes.append((x, y, x + width, y + height))
            labels.append(label)
    return np.array(boxes, float).reshape(-1, 4), np.array(labels, int)


def build_detector(compute_scores):
    """`compute_scores(brightness, labels)` gets the image's gray level as a factor on the clean one."""

    def detect_boxes(images):
        results = []
        for image in images:
            boxes, labels = find_shapes(image)
            scores = compute_scores(np.median(image) * 255 / GRAY, labels) * np.ones(len(labels))
            results.append({"boxes": boxes, "scores": scores, "labels": [NAMES[label] for label in labels]})
        return results

    return detect_boxes


def build_dim_sensitive_detector(min_exposure=0.85, slope=20):
    """It loses the green discs below `min_exposure`."""
    return build_detector(
        lambda brightness, labels: np.where(
            labels == 1, 1 / (1 + np.exp(slope * (min_exposure - brightness))), 0.99
        )
    )


detect_perfectly = build_detector(lambda brightness, labels: 0.99)
detect_unless_dim = build_dim_sensitive_detector()
