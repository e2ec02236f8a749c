"""Other forms that a user's detections may be in by mistake, and how to read each of them."""

from collections.abc import Callable

import numpy as np

from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.spec import Size

WANTED = "x1, y1, x2, y2 in the photo's pixels, with class ids from 0"
SWAPPED = "the boxes are y1, x1, y2, x2"
LARGEST_FRACTION = 2  # the median box reaches no further, even unclipped


def _boxes(convert: Callable[[Floats, Floats], list[Floats]]) -> Callable[[Found], Found]:
    return lambda found: found._replace(boxes=np.hstack(convert(*np.hsplit(found.boxes, 2))))


FORMS: dict[str, Callable[[Found], Found]] = {
    "the boxes are xywh, a centre and a size": _boxes(lambda xy, wh: [xy - wh / 2, xy + wh / 2]),
    "the boxes are xywh, a corner and a size": _boxes(lambda xy, wh: [xy, xy + wh]),
    SWAPPED: _boxes(lambda low, high: [low[:, ::-1], high[:, ::-1]]),
    "the class ids count from 1": lambda found: found._replace(classes=np.abs(found.classes - 1)),
}
FRACTIONS = "the boxes are fractions of the image"


def in_network_pixels(size: Size) -> str:
    """The words for boxes that were never scaled back to the photo."""
    return f"the boxes are in the pixels of the network's {size} input"


def are_fractions(boxes: Floats) -> bool:
    """Whether boxes `[n, 4]` are too small to be in pixels."""
    return bool(np.median(np.abs(boxes).max(axis=1)) < LARGEST_FRACTION)
