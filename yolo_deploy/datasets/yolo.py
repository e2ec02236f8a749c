"""YOLO text labels: a file for each image, with `class x y width height` lines in fractions.

The images are listed by a folder, by a data.yaml or by a CSV index, and each has a finder here.
"""

import csv
import io
import math
from collections.abc import Sequence
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from yolo_deploy.datasets import folders
from yolo_deploy.datasets.annotation import RawAnnotation
from yolo_deploy.datasets.box_coordinates import SLACK
from yolo_deploy.datasets.folders import SPLIT_KINDS, split_kind
from yolo_deploy.datasets.sample import Sample, composed
from yolo_deploy.datasets.splits import DataSet, split_files, split_folder
from yolo_deploy.datasets.yolo_files import (
    ClassNames,
    check_unlabelled,
    declared_names,
    label_files,
    nearest_names,
)
from yolo_deploy.errors import InputError, listed, option
from yolo_deploy.files import read_lines, read_text
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.spec.names import read_document

LARGEST_FRACTION = 1.5  # a box may stick out of its image
YAML_UNSET = ("", "null", "~", "None")
INDEX_SUFFIXES = (".csv", ".tsv")


def find_folder(root: Path) -> DataSet | None:
    """The YOLO data in a folder, if some image there has a text file of its name."""
    files = folders.walk(root)
    every_image = folders.with_suffix(files, *SUFFIXES)
    images = folders.in_role_folder(every_image, root, folders.IMAGE_FOLDERS)
    labels = label_files(images or every_image)
    if not labels:
        return None
    if not images:  # with no images/ to go by, a folder without labels is not data
        labelled = {image.parent for image in labels}
        images = [image for image in every_image if image.parent in labelled]
        unused = [image for image in every_image if image.parent not in labelled]
        folders.warn_of_unused(unused, "give it an empty .txt file")
    other_files = sorted(set(files) - set(labels.values()))
    return split_folder(root, images, other_files, lambda chosen: _read_images(chosen, root))


# A data.yaml gives the class names, and where the images of each split are.


def find_yaml(path: Path) -> DataSet | None:
    """The data that a YAML file describes. `path` may also be its folder."""
    if path.is_file():
        return _open_yaml(path) if folders.with_suffix([path], ".yaml", ".yml") else None
    files = folders.with_suffix(folders.children(path), ".yaml", ".yml")
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    files = usual or list(filter(declared_names, files))  # a CI file has a `test` key too
    files = [file for file in files if _yaml_splits(read_document(file))]
    if len(files) > 1:
        choices = listed([str(file) for file in files])
        raise InputError(f"name one of {choices} with {option('data')}")
    return _open_yaml(files[0]) if files else None


def _open_yaml(path: Path) -> DataSet:
    document = read_document(path)
    if not isinstance(document, dict) or not (entries := _yaml_splits(document)):
        raise InputError(f"{path} must give the images under `train`, `val` or `test`")
    base = document.get("path", "")
    if not all(isinstance(each, str) for each in chain([base], *entries.values())):
        raise InputError(f"{path}: `path` must be a path, and a split a path or a list of paths")
    homes = [path.parent]
    if base not in YAML_UNSET:
        homes.insert(0, folders.locate(base, [path.parent]) or path.parent / base)

    # Roboflow names a test folder even when it writes none.
    if len(entries) > 1 and not any(folders.locate(s, homes) for s in entries.get("test", [])):
        entries.pop("test", None)
    splits = {
        name: partial(_read_yaml_split, path, homes, written) for name, written in entries.items()
    }
    return DataSet(path, splits)


def _yaml_splits(document: Any) -> dict[str, list[str]]:
    """The folders or list files of each split, as they are written."""
    entries = document.items() if isinstance(document, dict) else ()
    return {
        name: value if isinstance(value, list) else [value]
        for name, value in entries
        if name.lower() in SPLIT_KINDS and isinstance(value, str | list) and value not in YAML_UNSET
    }


def _read_yaml_split(path: Path, homes: list[Path], entries: list[str]) -> list[RawAnnotation]:
    images = []
    for written in dict.fromkeys(entries):
        source = _locate_yaml_path(written, homes, path)
        if source.is_dir():
            found = folders.with_suffix(folders.walk(source), *SUFFIXES)
            images += folders.in_role_folder(found, source, folders.IMAGE_FOLDERS) or found
        else:
            near = [source.parent, *homes]
            images += [_locate_yaml_path(line, near, source) for line in read_lines(source)]
    return _read_images(list(dict.fromkeys(images)), path.parent, declared_names(path))


def _locate_yaml_path(written: str, homes: list[Path], named_in: Path) -> Path:
    found = folders.locate(written, homes)
    if not found:
        raise InputError(f"{named_in} names {written!r}, which is not in {homes[0].absolute()}")
    # Roboflow writes ../train/images for the folder beside the file.
    beside = named_in.parent / written.removeprefix("../")
    if written.startswith("../") and beside.exists() and not beside.samefile(found):
        raise InputError(f"{named_in}: {written!r} could be {beside} or {found}; write which")
    return found


# A CSV index has `image,label` rows, and lies beside images/ and labels/.


def find_csv(path: Path) -> DataSet | None:
    """The data that a CSV file lists. Indexes such as train.csv and test.csv are its splits."""
    if path.is_file() and path.suffix.lower() not in INDEX_SUFFIXES:
        return None
    folder = path.parent if path.is_file() else path
    files = folders.with_suffix(folders.children(folder), *INDEX_SUFFIXES)
    files = [file for file in files if split_kind(file.stem) and b".txt" in file.read_bytes()]
    return split_files(path, files, _read_csv) if files or path.is_file() else None


def _read_csv(index: Path) -> list[RawAnnotation]:
    home = index.parent
    image_folders = [*folders.subfolders(home, folders.IMAGE_FOLDERS), home]
    label_folders = [*folders.subfolders(home, folders.LABEL_FOLDERS), *image_folders]

    def locate(written: str, places: list[Path], line: int) -> Path:
        if found := folders.locate(written, places):
            return found
        raise InputError(f"{index}, line {line}: {written!r} is not in {places[0]}")

    labels: dict[Path, Path | None] = {}
    for line, image_name, label_name in _csv_rows(index):
        image = locate(image_name, image_folders, line)
        label = locate(label_name, label_folders, line) if label_name else None
        if labels.setdefault(image, label) != label:
            raise InputError(f"{index}, line {line}: {image_name!r} already has other labels")
    if not any(labels.values()):
        raise InputError(
            f"{index} must have rows of an image and its label file, as in 1.jpg,1.txt"
        )
    return _read_pairs(list(labels.items()), home)


def _csv_rows(index: Path) -> list[tuple[int, str, str | None]]:
    """The line number, image and label file of each row. A cell is known by its suffix."""
    text = read_text(index)
    separator = max(",;\t|", key=text.count)
    table = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    rows: list[tuple[int, str, str | None]] = []
    with InputError.explaining(str(index), csv.Error):
        for row in table:
            cells = [cell.strip() for cell in row if cell.strip()]
            images = [cell for cell in cells if Path(cell).suffix.lower() in SUFFIXES]
            labels = [cell for cell in cells if cell.lower().endswith(".txt")]
            if not (images or labels or (rows and cells)):  # a title, a header or a blank row
                continue
            if len(images) != 1 or len(labels) > 1 or (len(cells) > 1 and not labels):
                raise InputError(
                    f"{index}, line {table.line_num}: expected an image and its label file, as in "
                    f"1.jpg,1.txt, not {separator.join(row)!r}"
                )
            rows.append((table.line_num, images[0], labels[0] if labels else None))
    return rows


# The label files


def _read_images(
    images: Sequence[Path], root: Path, names: ClassNames | None = None
) -> list[RawAnnotation]:
    """Read the label file that lies in each image's usual place. With none, it has no objects."""
    labels = label_files(images)
    if images and not labels:
        raise InputError(
            f"no image in {images[0].parent} has a label file, beside it or in a labels/ folder"
        )
    check_unlabelled([image for image in images if image not in labels], len(labels))
    return _read_pairs([(image, labels.get(image)) for image in images], root, names)


def _read_pairs(
    pairs: Sequence[tuple[Path, Path | None]], root: Path, names: ClassNames | None = None
) -> list[RawAnnotation]:
    """Read each image's label file. Without `names`, a names file is sought up to `root`."""
    names_in = cache(lambda folder: names or nearest_names(folder, root))
    usual = next((names_in(label.parent) for _, label in pairs if label), {})
    annotations = [
        _read_label_file(image, label, names_in(label.parent) if label else usual)
        for image, label in pairs
    ]
    _check_centred(annotations)
    return annotations


def _read_label_file(image: Path, label_file: Path | None, names: ClassNames) -> RawAnnotation:
    labels, boxes = [], []
    for number, line in enumerate(read_text(label_file).splitlines() if label_file else [], 1):
        if line.strip():
            with InputError.explaining(f"{label_file}, line {number}", ValueError):
                index, box = _read_line(line)
                if names and index not in names:
                    raise ValueError(f"class {index} is not among the data's {len(names)} names")
            labels.append(composed(names[index]) if names else index)
            boxes.append(box)
    sample = Sample(
        image,
        label_file or image,
        np.array(boxes).reshape(-1, 4),
        tuple(labels),
        difficult=np.zeros(len(labels), bool),
        class_order=tuple(map(composed, names.values())),
    )
    return RawAnnotation(sample, in_fractions=True)


def _read_line(line: str) -> tuple[int, list[float]]:
    """The class and the xyxy box of a line. A polygon gives the box around it."""
    try:
        index, *values = map(float, line.split())
    except ValueError:
        index, values = math.nan, []
    if len(values) == 5:
        raise ValueError(
            f"expected the numbers `class x y width height`, not {line.strip()!r}. The sixth could "
            "be a track id, a score or a rotation: remove it, or write a rotated box's 4 corners."
        )
    # A keypoint is x, y and a visibility: 2 if it is seen, and 0 0 0 if it was not placed.
    keypoints = values[4:]
    if keypoints and len(keypoints) % 3 == 0 and (2 in keypoints[2::3] or not any(keypoints)):
        raise ValueError("the box is followed by keypoints; export the labels as boxes")
    if len(values) < 4 or len(values) % 2 or not index.is_integer() or index < 0:
        raise ValueError(f"expected the numbers `class x y width height`, not {line.strip()!r}")
    if not all(abs(value) < LARGEST_FRACTION for value in values):
        raise ValueError(f"coordinates are fractions of the image, from 0 to 1: {line.strip()!r}")
    if len(values) > 4:
        xs, ys = values[::2], values[1::2]
        return int(index), [min(xs), min(ys), max(xs), max(ys)]
    x, y, width, height = values
    if min(width, height) < 0:
        raise ValueError(f"the box has a negative size: {line.strip()!r}")
    return int(index), [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def _check_centred(annotations: Sequence[RawAnnotation]) -> None:
    """Raise `InputError` if the lines seem to give corners in place of a centre and a size.

    Such lines parse, but many of the boxes that they make leave the image.
    """
    boxes = np.concatenate([np.empty((0, 4)), *(each.sample.boxes for each in annotations)])
    outside = (np.abs(boxes - 0.5) > 0.5 + SLACK).any(axis=1)
    if outside.sum() < max(5, len(boxes) / 4):
        return
    first, second = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    other_forms = {
        "two corners": (first <= second) & (second <= 1 + SLACK),
        "the top left corner and the size": first + second <= 1 + SLACK,
    }
    files = [each.sample.annotation for each in annotations for _ in each.sample.labels]
    for form, fits in other_forms.items():
        if fits.all():
            raise InputError(
                f"{files[outside.argmax()]}: {outside.sum()} of the {len(boxes)} boxes in these "
                f"labels leave their image, and none would if a line gave {form}. "
                "YOLO labels give the centre and the size."
            )
