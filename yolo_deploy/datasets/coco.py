"""COCO JSON: one file for all images, with boxes as x, y, width and height in pixels."""

import json
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from yolo_deploy.datasets import folders
from yolo_deploy.datasets.annotation import (
    RawAnnotation,
    RawObject,
    annotation_of,
    object_of,
    stated_size,
)
from yolo_deploy.datasets.folders import split_kind
from yolo_deploy.datasets.sample import composed
from yolo_deploy.datasets.splits import DataSet, split_files
from yolo_deploy.errors import InputError, counted, listed
from yolo_deploy.files import read_text
from yolo_deploy.images.read import EXIF_ORIENTATIONS, read_header
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)

OTHER_TASKS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info")

Side = Annotated[float, Meta(le=1e9)]


class Image(Struct):
    """An entry of `images`."""

    id: int | str
    file_name: Annotated[str, Meta(min_length=1)]
    width: Side | None = None
    height: Side | None = None


class Category(Struct):
    """An entry of `categories`."""

    id: int | str
    name: str


class Annotation(Struct):
    """An entry of `annotations`."""

    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    segmentation: Any = None
    attributes: Any = None  # a map, in CVAT's files


class Document(Struct):
    """The parts of a COCO file that boxes need."""

    images: list[Image]
    categories: list[Category]
    annotations: list[Annotation]


Item = TypeVar("Item", Image, Category)


def find(path: Path) -> DataSet | None:
    """The data in a COCO file. Such files beside it, or in a folder, are its splits."""
    if path.is_dir():
        nested = [file for child in folders.children(path) for file in folders.children(child)]
        files = _coco_files([*folders.children(path), *nested])
        return split_files(path, files, _read) if files else None
    if path.suffix.lower() != ".json":
        return None
    folder = path.absolute().parent
    if folders.names_a_split(folder.name):  # Roboflow's train/_annotations.coco.json
        near = [other / path.name for other in folders.children(folder.parent)]
    else:
        near = folders.children(folder)
    return split_files(path, _coco_files(near), _read)


def _coco_files(paths: Sequence[Path]) -> list[Path]:
    def starts_as_coco(path: Path) -> bool:
        with path.open("rb") as file:
            start = file.read(65536)
        return any(f'"{key}"'.encode() in start for key in Document.__struct_fields__)

    files = [path for path in folders.with_suffix(paths, ".json") if path.is_file()]
    return [
        path for path in files if not path.name.startswith(OTHER_TASKS) and starts_as_coco(path)
    ]


def _read(path: Path) -> list[RawAnnotation]:
    with InputError.explaining(f"{path} is not COCO JSON", msgspec.DecodeError, ValueError):
        try:
            content = json.loads(read_text(path))
        except RecursionError:
            raise ValueError("it nests lists or maps hundreds deep") from None
        document = msgspec.convert(content, Document, strict=False)
    images = _by_id(document.images, "images", path)
    categories = _by_id(document.categories, "categories", path)
    names = {key: composed(category.name.strip()) for key, category in categories.items()}

    objects = _objects_by_image(path, document, content["annotations"], names)

    used = {str(annotation.category_id) for annotation in document.annotations}
    class_order = tuple(name for key, name in names.items() if key in used)
    files = _image_files(path, [image.file_name for image in images.values()])
    info = content.get("info")
    by_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    annotations = []
    for (key, image), file in zip(images.items(), files, strict=True):
        size = stated_size(image.width, image.height)
        if by_label_studio and size and _is_unturned(size, file):
            # Label Studio shows the image upright. Its export states the stored size, and scales
            # polygons, but not rectangles, to that size.
            size = Size(size.height, size.width)
            scale = 2 * [size.width / size.height, size.height / size.width]
            objects[key] = [
                each._replace(box=np.multiply(each.box, scale).tolist()) if each.outlined else each
                for each in objects[key]
            ]
        annotations.append(annotation_of(file, path, objects[key], size, class_order))
    return annotations


def _objects_by_image(
    path: Path, document: Document, fields: list[dict[str, Any]], names: dict[str, str]
) -> dict[str, list[RawObject]]:
    """Each image's objects, by its id. `fields` holds all that the file has on each annotation."""
    objects: dict[str, list[RawObject]] = {str(image.id): [] for image in document.images}
    cvat_masks = 0
    for number, annotation in enumerate(document.annotations):
        try:
            if str(annotation.image_id) not in objects:
                raise ValueError(f"no image has the id {annotation.image_id}")
            raw = _read_object(annotation, fields[number], names)
        except ValueError as error:
            raise InputError(f"{path}, annotations[{number}]: {error}") from error
        objects[str(annotation.image_id)].append(raw)
        if raw.crowd and raw.outlined and "occluded" in _attributes(annotation):
            cvat_masks += 1
    if cvat_masks:
        log.warning(
            "%s has `iscrowd` on %s, which CVAT also writes for a mask or an ellipse. A crowd is "
            "neither scored nor learnt, so set `iscrowd` to 0 on those that are one object.",
            path,
            counted(cvat_masks, "object"),
        )
    return objects


def _read_object(
    annotation: Annotation, fields: dict[str, Any], names: dict[str, str]
) -> RawObject:
    if str(annotation.category_id) not in names:
        raise ValueError(f"no category has the id {annotation.category_id}")
    x, y, width, height = annotation.bbox
    if min(width, height) < 0 or not all(map(math.isfinite, annotation.bbox)):
        raise ValueError(f"{list(annotation.bbox)} is not x, y, width and height")
    label = names[str(annotation.category_id)]
    raw = object_of(label, (x, y, x + width, y + height), fields, _attributes(annotation))
    if isinstance(annotation.segmentation, dict):  # CVAT rotates an ellipse as it makes its mask
        raw = raw._replace(rotation=0)
    if annotation.segmentation and raw.rotation:
        raise ValueError(
            "it has both a polygon and a `rotation`, so its box may or may not be rotated already. "
            "Remove the one that does not apply."
        )
    return raw._replace(outlined=bool(annotation.segmentation))


def _attributes(annotation: Annotation) -> dict[str, object]:
    return annotation.attributes if isinstance(annotation.attributes, dict) else {}


def _is_unturned(size: Size, image: Path) -> bool:
    """Whether the image has an EXIF quarter turn, and `size` is the shape it has before that."""
    upright, orientation = read_header(image)
    swapped = EXIF_ORIENTATIONS[orientation].transpose
    return swapped and (size.width > size.height) != (upright.width > upright.height)


def _by_id(items: list[Item], section: str, path: Path) -> dict[str, Item]:
    """The items by id, sorted, since COCO's evaluation breaks ties of scores in that order."""
    found: dict[str, Item] = {}
    for item in sorted(items, key=lambda item: (isinstance(item.id, str), item.id)):
        if found.setdefault(str(item.id), item) != item:
            raise InputError(f"{path}: two {section} have the id {item.id}")
    return found


def _image_files(path: Path, names: list[str]) -> list[Path]:
    places, files = _image_folders(path), []
    for name in names:
        if not (file := folders.locate(name, places)):
            tried = listed([str(place) for place in places])
            raise InputError(f"{path} lists the image {name!r}, which is not in {tried}")
        files.append(file)
    return files


def _image_folders(path: Path) -> list[Path]:
    """The usual folders of a file's images, beside it and one folder up, the likeliest first."""
    home = path.resolve().parent if path.parent.name in ("", "..") else path.parent
    kind = split_kind(path.stem) or split_kind(home.name)

    def fit(folder: Path) -> int:
        """2 if the file is named after the folder, 1 if both are of the same split."""
        if f"_{path.stem}".endswith(f"_{folder.name}"):
            return 2
        return folders.names_a_split(folder.name) and split_kind(folder.name) == kind

    places = []
    for base in (home, home.parent):
        general = [*folders.subfolders(base, (*folders.IMAGE_FOLDERS, "data")), base]
        inner = [child for folder in general for child in folders.children(folder)]
        for own in sorted(filter(fit, filter(Path.is_dir, inner)), key=fit, reverse=True):
            places += [own, *folders.subfolders(own, folders.IMAGE_FOLDERS)]
        places += general
    return list(dict.fromkeys(places))
