"""From a caller's image to the graph's input, and from the graph's boxes back to that image."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_deploy.images.letterbox import place
from yolo_deploy.images.resize import resize
from yolo_deploy.images.views import HostImage, Pixels, size_of
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect, Filter, Size

Boxes = NDArray[np.floating[Any]]


def boxes_in_pixels(
    boxes: NDArray[np.float32], original: Size, metadata: Metadata
) -> NDArray[np.float32]:
    """The graph's xyxy boxes `[n, 4]` in pixels of an image of the `original` size."""
    fractions = from_frame(boxes, original, metadata.input_size, metadata.spec.dialect)
    return np.multiply(fractions, [*original, *original], dtype=np.float32)


def to_frame(
    image: HostImage,
    frame: Size,
    dialect: Dialect,
    resizer: Callable[[Any, Size, Filter], Pixels] = resize,
) -> Pixels:
    """Stretch or letterbox an RGB image. With `resample`, the pixels are those of the graph."""
    (width, height), left, top, _, _ = place(size_of(image), frame, dialect)
    resized = resizer(image, Size(width, height), dialect.resize)
    if (width, height) == frame:
        return resized
    padded = np.empty((frame.height, frame.width, 3), np.uint8)
    padded[:] = np.full((frame.width, 3), dialect.pad_value, np.uint8)  # by rows, which is faster
    padded[top : top + height, left : left + width] = resized
    return padded


def from_frame(boxes: Boxes, original: Size, frame: Size, dialect: Dialect) -> Boxes:
    """Clipped xyxy boxes `[n, 4]`, from fractions of the frame to fractions of the image in it."""
    if not dialect.letterbox:
        return boxes
    placement = place(original, frame, dialect)
    fractions: Boxes = boxes * placement.scale + placement.shift
    return fractions.clip(0, 1)
