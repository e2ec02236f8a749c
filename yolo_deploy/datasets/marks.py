"""The objects of VOC and COCO files, which have marks besides a class and a box."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_deploy.datasets.box_coordinates import Stated, are_fractions
from yolo_deploy.datasets.sample import Sample
from yolo_deploy.spec.spec import Size

YES = ("1", "1.0", "true", "yes")
NO = ("0", "0.0", "false", "no", "", "none", "unspecified", "__undefined__")  # the last is CVAT's


class Marks(NamedTuple):
    """The marks that change where an object is or how it counts. `occluded` does neither."""

    rotation: float  # in degrees, about the centre of the box
    difficult: bool  # every crowd is
    crowd: bool
    outside: bool  # a track's object has left the picture, so the box holds nothing


class Marked(NamedTuple):
    """An object as its file gives it."""

    label: str
    box: Sequence[float]  # xyxy, before its rotation
    marks: Marks
    outlined: bool = False  # the box was worked out from a polygon or a mask


def gather(
    image: Path,
    annotation: Path,
    objects: Sequence[Marked],
    size: Size | None,
    class_order: tuple[str, ...] = (),
) -> Stated:
    """An image's objects as a sample, without those that are outside."""
    objects = [each for each in objects if not each.marks.outside]
    boxes = np.array([each.box for each in objects], dtype=float).reshape(-1, 4)
    labels = tuple(each.label for each in objects)
    difficult = np.array([each.marks.difficult for each in objects], dtype=bool)
    crowd_rows = tuple(row for row, each in enumerate(objects) if each.marks.crowd)
    sample = Sample(image, annotation, boxes, labels, difficult, crowd_rows, class_order)
    return Stated(sample, size, are_fractions(boxes), [each.marks.rotation for each in objects])


def read_marks(fields: Mapping[str, object], attributes: Mapping[str, object]) -> Marks:
    """Read an object's own fields and CVAT's `attributes`. Raises `ValueError` for an odd value."""
    for name in ("rotation", "angle"):
        if _degrees(name, fields.get(name)):
            raise ValueError(
                f"`{name}` is {fields[name]}, and tools differ on its unit and on the point that "
                "the box turns about. Replace the box with the upright one that encloses it."
            )

    def flag(*names: str) -> bool:
        return any(_is_set(n, each[n]) for each in (fields, attributes) for n in names if n in each)

    crowd = flag("iscrowd", "is_crowd")
    rotation = _degrees("rotation", attributes.get("rotation"))
    return Marks(rotation, flag("difficult", "ignore") or crowd, crowd, flag("outside"))


def _is_set(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in YES and word not in NO:
        raise ValueError(f"`{name}` must be 0 or 1, not {value!r:.60}")
    return word in YES


def _degrees(name: str, value: object) -> float:
    try:
        degrees = 0 if str(value).lower() in NO else float(str(value))
    except ValueError:
        degrees = math.nan
    if not math.isfinite(degrees):
        raise ValueError(f"`{name}` must be a number, not {value!r:.60}")
    return degrees
