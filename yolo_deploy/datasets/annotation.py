"""An image's labels as their file states them, and the marks that VOC and COCO put on objects."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_deploy.datasets.sample import Sample
from yolo_deploy.spec.spec import Size

YES = ("1", "1.0", "true", "yes")
NO = ("0", "0.0", "false", "no", "", "none", "unspecified", "__undefined__")  # the last is CVAT's


class RawAnnotation(NamedTuple):
    """What a format's reader returns. The sample's boxes are still in the file's coordinates."""

    sample: Sample
    size: Size | None = None  # of the image, according to the labels
    in_fractions: bool = False
    rotations: Sequence[float] = ()  # of each box about its centre, in degrees


class RawObject(NamedTuple):
    """An object of a VOC or COCO file, with the marks that change where it is or how it counts."""

    label: str
    box: Sequence[float]  # xyxy, before its rotation
    rotation: float  # in degrees, about the centre of the box
    difficult: bool  # true for every crowd too
    crowd: bool
    outside: bool  # a tracked object has left the picture, so the box holds nothing
    outlined: bool = False  # the box was worked out from a polygon or a mask


def annotation_of(
    image: Path,
    annotation: Path,
    objects: Sequence[RawObject],
    size: Size | None,
    class_order: tuple[str, ...] = (),
) -> RawAnnotation:
    """Collect an image's objects, leaving out those that are marked `outside`."""
    objects = [each for each in objects if not each.outside]
    boxes = np.array([each.box for each in objects], dtype=float).reshape(-1, 4)
    labels = tuple(each.label for each in objects)
    difficult = np.array([each.difficult for each in objects], dtype=bool)
    crowd_rows = tuple(row for row, each in enumerate(objects) if each.crowd)
    sample = Sample(image, annotation, boxes, labels, difficult, crowd_rows, class_order)
    # No object lies within the first pixel, so such boxes are fractions of the image.
    in_fractions = bool(boxes.size and boxes.max() < 1.5 and (boxes[:, 2:] > boxes[:, :2]).any())
    return RawAnnotation(sample, size, in_fractions, [each.rotation for each in objects])


def object_of(
    label: str, box: Sequence[float], fields: Mapping[str, object], attributes: Mapping[str, object]
) -> RawObject:
    """Read the marks in an object's own fields and in CVAT's `attributes`.

    Raises `ValueError` for a mark whose meaning is not certain.
    """
    for name in ("rotation", "angle"):
        if _degrees(name, fields.get(name)):
            raise ValueError(
                f"`{name}` is {fields[name]}, and tools differ on its unit and on the point that "
                "the box turns about. Replace the box with the upright one that encloses it."
            )

    def flag(*names: str) -> bool:
        both = (fields, attributes)
        return any(_is_set(name, each[name]) for each in both for name in names if name in each)

    crowd = flag("iscrowd", "is_crowd")
    rotation = _degrees("rotation", attributes.get("rotation"))
    difficult = flag("difficult", "ignore") or crowd
    return RawObject(label, box, rotation, difficult, crowd, flag("outside"))


def stated_size(width: float | None, height: float | None) -> Size | None:
    """The image's size according to a label file. Tools write 0, or nothing, if it is unknown."""
    if width and height and min(width, height) > 1:
        return Size(round(width), round(height))
    return None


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
