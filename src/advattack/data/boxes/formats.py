"""Chooses the reader of `dataset.annotations`."""

from pathlib import Path

from advattack.data.boxes.base import BoxDataset
from advattack.data.boxes.coco import CocoBoxes
from advattack.data.boxes.in_memory import InMemoryBoxes
from advattack.data.boxes.voc import VocBoxes
from advattack.data.boxes.yolo import CONFIG_SUFFIXES, YoloBoxes
from advattack.data.image_directory import ImageDirectory
from advattack.data.images import ImageDataset
from advattack.data.in_memory_images import InMemoryImages
from advattack.errors import AdvattackError

FORMATS = "a COCO JSON file, a YOLO data.yaml, or a directory of YOLO .txt or Pascal VOC .xml files"
RESIZE_ERROR = "dataset.size would not resize the boxes. Leave it out, or set classifier.resize."


def open_box_dataset(dataset: ImageDataset) -> BoxDataset | None:
    """Return the dataset's boxes, or None if it has none.

    Raises:
        AdvattackError: They are in no known format, or cannot be read.
    """
    if isinstance(dataset, InMemoryImages):
        images, read_target = dataset.open_with_targets()
        if read_target and dataset.size:
            raise AdvattackError(RESIZE_ERROR)
        return read_target and InMemoryBoxes(images, read_target, dataset.classes)
    if not isinstance(dataset, ImageDirectory) or (location := dataset.annotations) is None:
        return None
    if not isinstance(location, Path):
        raise AdvattackError(f"For boxes, dataset.annotations is {FORMATS}.")
    for setting, path in (("annotations", location), ("path", dataset.path)):
        if path and not path.exists():
            raise AdvattackError(f"There is no {path}. Check dataset.{setting}.")
    if dataset.size:
        raise AdvattackError(RESIZE_ERROR)
    if location.suffix.lower() == ".json" and location.is_file():
        return CocoBoxes(dataset)
    if xml_paths := sorted(location.glob("**/[!.]*.xml")):
        return VocBoxes(dataset, xml_paths)
    if location.suffix.lower() in CONFIG_SUFFIXES or any(location.glob("**/[!.]*.txt")):
        return YoloBoxes(dataset, location)
    raise AdvattackError(f"{location} holds no boxes. For task=detection, dataset.annotations is {FORMATS}.")
