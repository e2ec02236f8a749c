"""YOLO text labels: a file for each image, with `class x y width height` lines in fractions."""

import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from yolo_deploy.datasets import folders
from yolo_deploy.datasets.box_coordinates import SLACK, Stated
from yolo_deploy.datasets.dataset import DataSet
from yolo_deploy.datasets.sample import Sample, composed
from yolo_deploy.datasets.splitting import split_folder
from yolo_deploy.datasets.yolo_files import (
    ClassNames,
    check_unlabelled,
    label_files,
    nearest_names,
)
from yolo_deploy.errors import InputError
from yolo_deploy.files import read_text
from yolo_deploy.images.read import SUFFIXES

LARGEST_FRACTION = 1.5  # a box may stick out of its image


def find(root: Path) -> DataSet | None:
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
    return split_folder(root, images, other_files, lambda chosen: read_images(chosen, root))


def read_images(
    images: Sequence[Path], root: Path, names: ClassNames | None = None
) -> list[Stated]:
    """Images with the labels that lie in their usual places. One without has no objects."""
    labels = label_files(images)
    if images and not labels:
        raise InputError(
            f"no image in {images[0].parent} has a label file, beside it or in a labels/ folder"
        )
    check_unlabelled([image for image in images if image not in labels], len(labels))
    return read_pairs([(image, labels.get(image)) for image in images], root, names)


def read_pairs(
    pairs: Sequence[tuple[Path, Path | None]], root: Path, names: ClassNames | None = None
) -> list[Stated]:
    """Images and their label files. Without `names`, those are sought from there up to `root`."""
    names_in = cache(lambda folder: names or nearest_names(folder, root))
    usual = next((names_in(label.parent) for _, label in pairs if label), {})
    stated = [
        _read(image, label, names_in(label.parent) if label else usual) for image, label in pairs
    ]
    _check_centred(stated)
    return stated


def _check_centred(stated: Sequence[Stated]) -> None:
    """Four fractions in another form are still numbers, but many of their boxes leave the image."""
    boxes = np.concatenate([np.empty((0, 4)), *(each.sample.boxes for each in stated)])
    outside = (np.abs(boxes - 0.5) > 0.5 + SLACK).any(axis=1)
    if outside.sum() < max(5, len(boxes) / 4):
        return
    first, second = (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]
    other_forms = {
        "two corners": (first <= second) & (second <= 1 + SLACK),
        "the top left corner and the size": first + second <= 1 + SLACK,
    }
    files = [each.sample.annotation for each in stated for _ in each.sample.labels]
    for form, fits in other_forms.items():
        if fits.all():
            raise InputError(
                f"{files[outside.argmax()]}: {outside.sum()} of the {len(boxes)} boxes in these "
                f"labels leave their image, and none would if a line gave {form}. "
                "YOLO labels give the centre and the size."
            )


def _read(image: Path, label_file: Path | None, names: ClassNames) -> Stated:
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
    return Stated(sample, in_fractions=True)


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
