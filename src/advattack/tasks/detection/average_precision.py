"""COCO's mean average precision, as pycocotools computes it."""

import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np

from advattack.data.boxes.base import Objects, to_xywh
from advattack.models.detectors.base import Detections
from advattack.settings import JsonObject

SCORE_DECIMALS = 7  # DETR's confident scores differ in the sixth


def encode_boxes(objects: Objects, detections: Detections) -> JsonObject:
    """Return one image's entry for `compute_average_precision`, as rows of x, y, width, height, class and a value."""
    scores = detections.scores.round(SCORE_DECIMALS)
    return {
        "objects": np.column_stack([to_xywh(objects.boxes), objects.labels, objects.is_ignored]).tolist(),
        "detections": np.column_stack([to_xywh(detections.boxes), detections.labels, scores]).tolist(),
    }


def compute_average_precision(images: Sequence[JsonObject]) -> dict[str, float]:
    """Return `mAP`, over the IoUs from 0.5 to 0.95, and `mAP50`. It is empty if the images have no object."""
    from pycocotools.cocoeval import COCOeval

    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval(
            _build_index(images, "objects", "iscrowd"), _build_index(images, "detections", "score"), "bbox"
        )
        evaluation.params.areaRng, evaluation.params.maxDets = evaluation.params.areaRng[:1], [100]
        if not evaluation.params.catIds:
            return {}
        evaluation.evaluate()
        evaluation.accumulate()
    # Its first axis is the IoU, and it is -1 for a class without objects.
    precision = evaluation.eval["precision"]
    subsets = {"mAP": precision[precision >= 0], "mAP50": precision[0][precision[0] >= 0]}
    return {name: float(values.mean()) for name, values in subsets.items() if values.size}


def _build_index(images: Sequence[JsonObject], table: str, value_name: str) -> Any:
    from pycocotools.coco import COCO

    rows = [(image_id, row) for image_id, image in enumerate(images) for row in image[table]]
    annotations = [
        {
            "id": key,
            "image_id": image_id,
            "bbox": box,
            "area": box[2] * box[3],
            "category_id": int(label),
            value_name: value,
        }
        for key, (image_id, (*box, label, value)) in enumerate(rows, 1)
    ]
    index = COCO()
    index.dataset = {
        "images": [{"id": image_id} for image_id in range(len(images))],
        "categories": [{"id": key} for key in {annotation["category_id"] for annotation in annotations}],
        "annotations": annotations,
    }
    index.createIndex()
    return index
