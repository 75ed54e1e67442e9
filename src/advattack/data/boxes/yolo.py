"""Boxes in YOLO label files, in the directory layouts of Ultralytics, Roboflow and Darknet."""

from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np
import yaml

from advattack.data.boxes.base import AnnotatedFile, BoxDataset, Objects
from advattack.data.file_scanning import TEST, TRAIN, VALIDATION, scan_files, warn_once, warn_skipped
from advattack.data.image_directory import ImageDirectory, open_image_files
from advattack.data.images import get_default_class_names
from advattack.errors import AdvattackError, import_extra, wrap_errors
from advattack.files import write_text
from advattack.settings import JsonObject, as_list

CONFIG_FILE, NAME_FILES = "data.yaml", ("classes.txt", "obj.names")
CONFIG_SUFFIXES = (".yaml", ".yml")
SEARCHED_PARENT_COUNT = 2  # from labels/val up to the dataset's root
BOX_FIELD_COUNT = 5  # of a line: the class, the center and the size


class YoloBoxes(BoxDataset):
    """`dataset.annotations` is a data.yaml, or a directory of label files. An image without one has no object."""

    coordinate_hint = (
        "A YOLO line is: class, center x, center y, width and height, as fractions of the image."
    )

    def __init__(self, dataset: ImageDirectory, location: Path) -> None:
        config_path, config = _find_config(location)
        names_by_id = _read_names(dataset, location, config)
        self.labels_by_id = {key: index for index, key in enumerate(names_by_id)}
        self.has_keypoints = "kpt_shape" in config
        if config_path and location in (config_path, config_path.parent):
            root = dataset.path or config_path.parent
            is_dataset_root = root == config_path.parent or (root / "labels").is_dir()
            images = _list_configured_images(root, config) if is_dataset_root else []
            label_paths = _pair_files(images or _scan_images(root), root, None)
        else:
            root = dataset.path or _replace_directory(location, "labels", "images")
            label_paths = _pair_files(_scan_images(root), root, location)
        self.paths = [*label_paths.values()]
        if not any(path.exists() for path in self.paths):
            raise AdvattackError(
                f"No image in {root} has a label file in {location}. A label file has its image's name, with .txt. "
                "Check dataset.path and dataset.annotations."
            )
        _warn_orphans(self.paths, location if location.is_dir() else location.parent)
        class_names = tuple(names_by_id.values())
        self.images = open_image_files(dataset, [*label_paths], root).replace(class_names=class_names)

    def parse_objects(self, index: int, size: tuple[int, int]) -> Objects:
        reader, path = import_extra("supervision.dataset.formats.yolo", "annotations"), self.paths[index]
        with wrap_errors(f"Cannot read {path}", self.coordinate_hint):
            lines = _read_lines(path) if path.exists() else []
            if self.has_keypoints:
                lines = [" ".join(line.split()[:BOX_FIELD_COUNT]) for line in lines]
            detections = reader.yolo_annotations_to_detections(lines, size[::-1], with_masks=False)
        for object_index, key in enumerate(class_ids := detections.class_id.tolist()):
            if key not in self.labels_by_id:
                raise AdvattackError(
                    f"{self.locate_object(index, object_index)} has the class {key}, but the dataset's "
                    f"{len(self.labels_by_id)} names end at {max(self.labels_by_id)}. Correct it, or add its name."
                )
        return Objects.from_boxes(detections.xyxy, [self.labels_by_id[key] for key in class_ids])

    def locate_object(self, index: int, object_index: int) -> str:
        return f"Object {object_index + 1} in {self.paths[index]}"

    def write_annotations(self, directory: Path, files: Iterable[AnnotatedFile]) -> None:
        class_ids = [*self.labels_by_id]
        for file in files:
            objects = file.objects.select(~file.objects.is_ignored)  # the format cannot mark those
            starts, ends = objects.boxes[:, :2], objects.boxes[:, 2:]
            centers, sides, (_, image_height, image_width) = (starts + ends) / 2, ends - starts, file.shape
            fractions = np.hstack([centers, sides]) / (image_width, image_height, image_width, image_height)
            lines = [
                f"{class_ids[label]} {x:.6f} {y:.6f} {width:.6f} {height:.6f}\n"
                for label, (x, y, width, height) in zip(objects.labels, fractions, strict=True)
            ]
            write_text(directory / "labels" / f"{PurePosixPath(file.file).stem}.txt", "".join(lines))
        names = dict(zip(class_ids, self.images.class_names, strict=True))
        config = {"train": "images", "val": "images", "names": names}
        write_text(directory / CONFIG_FILE, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))


def _read_lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _list_nearby_directories(location: Path) -> list[Path]:
    return [location, *location.parents[:SEARCHED_PARENT_COUNT]]


def _find_config(location: Path) -> tuple[Path | None, JsonObject]:
    """Return the nearest YAML file that has `names`, and its content."""

    def iter_candidates() -> Iterator[Path]:
        for directory in _list_nearby_directories(location):
            paths = [path for suffix in CONFIG_SUFFIXES for path in directory.glob(f"[!.]*{suffix}")]
            yield from sorted(paths, key=lambda path: (path.name != CONFIG_FILE, path))

    for path in [location] if location.is_file() else iter_candidates():
        with wrap_errors(f"Cannot read {path}", "Correct its YAML."):
            config = yaml.safe_load(path.read_bytes())
        if isinstance(config, dict) and config.get("names"):
            return path, config
    return None, {}


def _read_names(dataset: ImageDirectory, location: Path, config: JsonObject) -> dict[int, str]:
    """Return the class names by ascending ID: from `dataset.classes`, the YAML file, or a list of names."""
    names = get_default_class_names(dataset.classes) if dataset.classes else config.get("names")
    name_files = (directory / name for directory in _list_nearby_directories(location) for name in NAME_FILES)
    if not names and (name_file := next(filter(Path.is_file, name_files), None)):
        names = _read_lines(name_file)
    if not names:
        raise AdvattackError(
            f"No {CONFIG_FILE} with `names` belongs to {location}. Give it as dataset.annotations, or list the "
            "classes in the order of their numbers, as in dataset.classes=[cat,dog]."
        )
    with wrap_errors(
        f"Cannot read the class names of {location}", "`names` is a list, or maps numbers to names."
    ):
        entries = names.items() if isinstance(names, dict) else enumerate(names)
        return dict(sorted((int(key), str(name)) for key, name in entries))


def _list_configured_images(directory: Path, config: JsonObject) -> list[Path]:
    """Return the images of the YAML file's `val`, or else `test`. Its `path` may be another machine's."""
    roots, images = [directory, directory / str(config.get("path") or "")], list[Path]()
    for entry in map(str, as_list(config.get("val") or config.get("test") or [])):  # type: ignore[call-overload]
        # Roboflow writes ../valid/images for a directory beside the file.
        candidates = [root / name for name in (entry.removeprefix("../"), entry) for root in roots]
        if (path := next(filter(Path.exists, candidates), None)) is None:
            raise AdvattackError(f"The split {entry} is not in {directory}. Set dataset.path to its images.")
        images += _scan_images(path) if path.is_dir() else [path.parent / line for line in _read_lines(path)]
    return sorted(images)


def _scan_images(root: Path) -> list[Path]:
    if not root.is_dir():
        raise AdvattackError(f"There is no directory {root}. Set dataset.path to the images.")
    return scan_files([root])[0]


def _replace_directory(path: Path, old_name: str, new_name: str) -> Path:
    """Return `path` with its last component `old_name` replaced, if it has one."""
    head, separator, tail = f"{path.as_posix()}/".rpartition(f"/{old_name}/")
    return Path(head + "/", new_name, tail) if separator else path


def _pair_files(images: list[Path], root: Path, directory: Path | None) -> dict[Path, Path]:
    """Return the label file of each test image under `root`. With `directory`, the files are those under it."""
    pairs = {image: _replace_directory(image, "images", "labels").with_suffix(".txt") for image in images}
    if directory:
        pairs = {image: path for image, path in pairs.items() if path.is_relative_to(directory)}
        if not any(map(Path.exists, pairs.values())):
            pairs = {image: directory / image.relative_to(root).with_suffix(".txt") for image in images}
    elif not any(map(Path.exists, pairs.values())):
        pairs = {image: image.with_suffix(".txt") for image in images}
    parents = {image: str(image.parent).removeprefix(str(root)).lower() for image in pairs}
    for pattern in (VALIDATION, TEST) if any(map(TRAIN.search, set(parents.values()))) else ():
        if split := {image: path for image, path in pairs.items() if pattern.search(parents[image])}:
            warn_once(
                f"In {root}, using the {len(split):,} images of one split, such as {next(iter(split)).parent}."
            )
            return split
    return pairs


def _warn_orphans(label_paths: list[Path], root: Path) -> None:
    present = {path for parent in {path.parent for path in label_paths} for path in parent.glob("[!.]*.txt")}
    orphans = sorted(path for path in present - set(label_paths) if path.name not in NAME_FILES)
    warn_skipped(orphans, root, "a label file without an image")
