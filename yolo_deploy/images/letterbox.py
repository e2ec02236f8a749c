"""Where a letterbox puts an image in a frame."""

from typing import NamedTuple

from yolo_deploy.spec.spec import Dialect, Size


class Placement(NamedTuple):
    """An image's place in a frame, and the way back: image = frame * `scale` + `shift`.

    Both sides of that are xyxy boxes, as fractions.
    """

    size: Size
    left: int
    top: int
    scale: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)
    shift: tuple[float, ...] = (0.0, 0.0, 0.0, 0.0)


def place(image: Size, frame: Size, dialect: Dialect) -> Placement:
    """The whole frame if the dialect stretches; else the most of it that keeps the proportions."""
    if not dialect.letterbox:
        return Placement(frame, 0, 0)
    ratio = min(frame.width / image.width, frame.height / image.height)
    width, height = ratio * image.width, ratio * image.height
    whole = round if dialect.letterbox_rounding == "nearest" else int
    size = Size(max(whole(width), 1), max(whole(height), 1))
    left, top = 0, 0
    if dialect.letterbox_align == "centre":
        left, top = (frame.width - size.width) // 2, (frame.height - size.height) // 2
    scale = (frame.width / width, frame.height / height)
    shift = (-left / width, -top / height)
    return Placement(size, left, top, scale * 2, shift * 2)
