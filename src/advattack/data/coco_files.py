"""Reads a COCO instances file, and joins it to its images."""

import io
import json
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from advattack.data.annotated_images import AnnotatedImages
from advattack.data.image_collection import ImageCollection
from advattack.data.image_directory import ImageDirectory, open_image_files
from advattack.errors import AdvattackError, wrap_errors
from advattack.files import require_file, write_text
from advattack.settings import JsonObject

# An image's file name, its (height, width), and its annotations without their IDs.
type CocoImage = tuple[str, tuple[int, ...], Iterable[JsonObject]]

EXPORT_FILE = "annotations.json"
FORMAT_HINT = "A COCO file is a JSON object with the lists images, annotations and categories."


@dataclass(frozen=True)
class CocoFile:
    """`images`, `records` and `annotations` have an entry for each image, in the order of the images' paths.

    Attributes:
        category_names: In the order of their IDs.
        category_indices: Each category ID's index in `category_names`.
        records: The file's entries under `images`.
        annotations: Its entries under `annotations`, whose `image_id` and `category_id` are valid.
    """

    path: Path
    images: ImageCollection
    category_names: tuple[str, ...]
    category_indices: dict[int, int]
    records: list[JsonObject]
    annotations: list[list[JsonObject]]


def read_coco(dataset: ImageDirectory) -> CocoFile:
    """Read `dataset.annotations`. Without `dataset.path`, file names are relative to its directory.

    Raises:
        AdvattackError: The file is malformed, an ID is unknown or repeated, or an image is missing.
    """
    from pycocotools.coco import COCO

    assert isinstance(dataset.annotations, Path)
    path, coco = require_file(dataset.annotations, "dataset.annotations"), COCO()
    with wrap_errors(f"Cannot read {path}", FORMAT_HINT), redirect_stdout(io.StringIO()):
        coco.dataset = json.loads(path.read_bytes())
        coco.createIndex()
        _check_ids(coco.dataset, path)
        file_names = [record["file_name"] for record in coco.imgs.values()]
        names_by_id = {key: str(category["name"]) for key, category in sorted(coco.cats.items())}
    files = AnnotatedImages(dataset.path or path.parent, is_confined=dataset.path is not None)
    paths = files.resolve_files(file_names, path.parent, str(path), "entries")
    files.warn_unlisted(set(paths))
    entries = sorted(zip(paths, coco.imgs.values(), strict=True), key=lambda entry: entry[0])
    return CocoFile(
        path,
        open_image_files(dataset, [image_path for image_path, _ in entries], files.root),
        tuple(names_by_id.values()),
        {key: index for index, key in enumerate(names_by_id)},
        [record for _, record in entries],
        [coco.imgToAnns[record["id"]] for _, record in entries],
    )


def write_coco_file(directory: Path, images: Iterable[CocoImage], categories: Mapping[int, str]) -> None:
    """Write `EXPORT_FILE`, numbering the images and their annotations. `categories` maps IDs to names."""
    records, annotations = list[JsonObject](), list[JsonObject]()
    for image_id, (file, (height, width), entries) in enumerate(images, 1):
        records.append({"id": image_id, "file_name": file, "height": height, "width": width})
        for entry in entries:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **entry})
    category_records = [{"id": key, "name": name} for key, name in categories.items()]
    content = {"info": {}, "images": records, "annotations": annotations, "categories": category_records}
    write_text(directory / EXPORT_FILE, json.dumps(content))


def _check_ids(content: JsonObject, path: Path) -> None:
    for table, key in (("images", "image_id"), ("categories", "category_id")):
        if not (id_counts := Counter(entry["id"] for entry in content[table])):
            raise AdvattackError(f"{path} lists no {table}. {FORMAT_HINT}")
        repeated_id, count = id_counts.most_common(1)[0]
        if count > 1:
            raise AdvattackError(f"{count} {table} in {path} have the id {repeated_id!r}. Give each its own.")
        for annotation in content["annotations"]:
            if annotation[key] not in id_counts:
                raise AdvattackError(
                    f"Annotation {annotation['id']} in {path} has {key}={annotation[key]!r}, which is not among its "
                    f"{table}. Correct it, or remove it."
                )
