"""Boxes in a directory of Pascal VOC files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from advattack.data.annotated_images import AnnotatedImages
from advattack.data.boxes.base import AnnotatedFile, BoxDataset, Objects
from advattack.data.image_directory import ImageDirectory, open_image_files
from advattack.errors import import_extra, wrap_errors
from advattack.files import write_bytes

IMAGE_DIRECTORY, EXPORT_DIRECTORY = "JPEGImages", "annotations"


class VocBoxes(BoxDataset):
    """A file belongs to the image with its stem. A `difficult` object is an ignored region.

    Args:
        dataset: Without `path`, the images are in JPEGImages or beside the files.
        paths: The XML files.
    """

    coordinate_hint = "A VOC bndbox has xmin, ymin, xmax and ymax, in pixels from 1."

    def __init__(self, dataset: ImageDirectory, paths: Sequence[Path]) -> None:
        directory = Path(os.path.commonpath([path.parent for path in paths]))
        candidates = [directory.with_name(name) for name in (IMAGE_DIRECTORY, "images")]
        files = AnnotatedImages(
            dataset.path or next(filter(Path.is_dir, candidates), directory), is_confined=True
        )
        stems = [path.relative_to(directory).with_suffix("").as_posix() for path in paths]
        entries = sorted(
            zip(files.resolve_files(stems, files.root, str(directory), "XML files"), paths, strict=True)
        )
        image_paths, self.paths = [image for image, _ in entries], [path for _, path in entries]
        files.warn_unlisted(set(image_paths))
        self._names: list[str] = []  # in the order of their first appearance
        self._contents = [*map(self._read_file, self.paths)]
        self.images = open_image_files(dataset, image_paths, files.root).replace(
            class_names=tuple(self._names)
        )
        self.labels_by_id = {}

    def parse_objects(self, index: int, size: tuple[int, int]) -> Objects:
        declared_size, objects = self._contents[index]
        self.check_size(index, size, declared_size, self.paths[index])
        return objects

    def locate_object(self, index: int, object_index: int) -> str:
        return f"Object {object_index + 1} in {self.paths[index]}"

    def write_annotations(self, directory: Path, files: Iterable[AnnotatedFile]) -> None:
        for file in files:
            root, image_path = ElementTree.Element("annotation"), PurePosixPath(file.file)
            _add_children(root, {"folder": image_path.parent, "filename": image_path.name})
            sides = dict(zip(("depth", "height", "width"), file.shape, strict=True))
            _add_children(ElementTree.SubElement(root, "size"), sides)
            objects = file.objects
            for box, label, is_ignored in zip(objects.boxes, objects.labels, objects.is_ignored, strict=True):
                element = ElementTree.SubElement(root, "object")
                _add_children(element, {"name": self._names[label], "difficult": int(is_ignored)})
                x0, y0, x1, y1 = map(round, box)  # many readers take only integers
                corners = {"xmin": x0 + 1, "ymin": y0 + 1, "xmax": max(x1, x0 + 1), "ymax": max(y1, y0 + 1)}
                _add_children(ElementTree.SubElement(element, "bndbox"), corners)
            ElementTree.indent(root)
            write_bytes(directory / EXPORT_DIRECTORY / f"{image_path.stem}.xml", ElementTree.tostring(root))

    def _read_file(self, path: Path) -> tuple[list[float], Objects]:
        """Return the declared (height, width), and the objects."""
        reader = import_extra("supervision.dataset.formats.pascal_voc", "annotations")
        with wrap_errors(f"Cannot read {path}", self.coordinate_hint):
            root = reader.parse(path).getroot()
            declared_size = [float(root.findtext(f"size/{name}") or 0) for name in ("height", "width")]
            detections, self._names = reader.detections_from_xml_obj(root, self._names, resolution_wh=(1, 1))
            flags = [element.findtext("difficult", "").strip().lower() for element in root.findall("object")]
        is_difficult = [flag in ("1", "true") for flag in flags]
        return declared_size, Objects.from_boxes(detections.xyxy, detections.class_id, is_difficult)


def _add_children(parent: ElementTree.Element, texts: Mapping[str, object]) -> None:
    for tag, text in texts.items():
        ElementTree.SubElement(parent, tag).text = str(text)
