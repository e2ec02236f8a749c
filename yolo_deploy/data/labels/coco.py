"""COCO JSON: one file for all images, with boxes as x, y, width and height in pixels."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct

from yolo_deploy.data.labels import folders
from yolo_deploy.data.labels.dataset import DataSet, split_kind
from yolo_deploy.data.labels.placing import Stated, are_fractions, stated_size
from yolo_deploy.data.labels.sample import Sample, composed
from yolo_deploy.data.labels.splitting import split_files
from yolo_deploy.errors import InputError, listed
from yolo_deploy.files import read_text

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
    iscrowd: bool | None = None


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


def _read(path: Path) -> list[Stated]:
    with InputError.explaining(f"{path} is not COCO JSON", msgspec.DecodeError, ValueError):
        try:
            document = msgspec.convert(json.loads(read_text(path)), Document, strict=False)
        except RecursionError:
            raise ValueError("it nests lists or maps hundreds deep") from None
    images = _by_id(document.images, "images", path)
    categories = _by_id(document.categories, "categories", path)
    names = {key: composed(category.name.strip()) for key, category in categories.items()}

    objects = defaultdict(list)
    for number, annotation in enumerate(document.annotations):
        where = f"{path}, annotations[{number}]"
        if str(annotation.image_id) not in images:
            raise InputError(f"{where}: no image has the id {annotation.image_id}")
        if str(annotation.category_id) not in names:
            raise InputError(f"{where}: no category has the id {annotation.category_id}")
        if min(annotation.bbox[2:]) < 0 or not np.isfinite(annotation.bbox).all():
            raise InputError(f"{where}: {list(annotation.bbox)} is not x, y, width and height")
        objects[str(annotation.image_id)].append(annotation)

    used = {str(annotation.category_id) for annotation in document.annotations}
    class_order = tuple(name for key, name in names.items() if key in used)
    files = _image_files(path, [image.file_name for image in images.values()])
    stated = []
    for (key, image), file in zip(images.items(), files, strict=True):
        boxes = np.array([each.bbox for each in objects[key]]).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        labels = tuple(names[str(each.category_id)] for each in objects[key])
        crowds = np.array([bool(each.iscrowd) for each in objects[key]], dtype=bool)
        crowd_rows = tuple(np.flatnonzero(crowds).tolist())
        sample = Sample(file, path, boxes, labels, crowds, crowd_rows, class_order)
        stated.append(Stated(sample, stated_size(image.width, image.height), are_fractions(boxes)))
    return stated


def _by_id(items: list[Item], section: str, path: Path) -> dict[str, Item]:
    """In the order of their ids, in which COCO's evaluation takes equal scores."""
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
