"""Labelled boxes on a picture, with no label on top of another."""

import colorsys
import functools
import logging
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from yolo_deploy.errors import InputError, option

log = logging.getLogger(__name__)

# Pillow's own font has little beyond ASCII, so the system's come first.
FONTS = ("NotoSansCJK-Regular.ttc", "Arial Unicode.ttf", "DejaVuSans.ttf", "arial.ttf")
GOLDEN_RATIO = 0.618034  # steps of this much keep any number of hues far apart
# Saturations and values, which tell apart the classes whose hues are nearest. None is pale.
SHADES = ((1, 1), (1, 0.7), (0.85, 0.95))
LUMA = (0.299, 0.587, 0.114)
SMALLEST_TEXT = 11  # pixels
LONGEST_SHAPE = 8  # lines and text stop growing once an image is this many times as long as wide
MOST_ROWS = 100  # of the spots that a label tries along the side of its box
NO_CHARACTER = "\U0010ffff"  # no font has it, so it is drawn as any missing character is

Box = Sequence[float]
Font = str | Path | ImageFont.FreeTypeFont

_fonts_warned_of: set[Font | None] = set()


class Label(NamedTuple):
    """A text, and the rectangle that it fills."""

    text: str
    area: Box


def draw_boxes(
    picture: Image.Image,
    boxes: Sequence[Box],
    class_ids: Sequence[int],
    names: Sequence[str],
    scores: Sequence[float],
    font: Font | None = None,
) -> None:
    """Draw xyxy boxes in place, each in its class's colour. The first get the best spots."""
    check_font(font)
    names = [_legible(*each, font) for each in zip(names, class_ids, strict=True)]
    line = max(2, round(_scale(picture.size) / 400))
    pen = ImageDraw.Draw(picture)
    colours = [_colour(class_id) for class_id in class_ids]
    for box, colour in reversed(list(zip(boxes, colours, strict=True))):
        if _is_light(colour):  # which needs a dark rim to show on a bright photo
            pen.rectangle(box, outline="black", width=line + max(1, line // 3))
        pen.rectangle(box, outline=colour, width=line)
    size, labels = lay_out_labels(picture.size, boxes, names, scores, font)
    for label, colour in zip(labels, colours, strict=True):
        if label:
            left, top, right, bottom = label.area
            pen.rectangle((left, top, right - 1, bottom - 1), fill=colour)
            middle = ((left + right) / 2, (top + bottom) / 2)
            ink = "black" if _is_light(colour) else "white"
            pen.text(middle, label.text, fill=ink, font=_sized(font, size), anchor="mm")


def check_font(font: Font | None) -> None:
    """Raise `InputError` unless this is a font that can be read, or None for the default."""
    if not isinstance(font, Font | None):
        raise InputError(f"a font is a path or a PIL FreeTypeFont, not {type(font).__name__}")
    _sized(font, SMALLEST_TEXT)


def lay_out_labels(
    image_size: tuple[int, int],
    boxes: Sequence[Box],
    names: Sequence[str],
    scores: Sequence[float],
    font: Font | None = None,
) -> tuple[int, list[Label | None]]:
    """The font size, and each box's label, which touches its box and no other label.

    In a crowd the text gets smaller, and a label that is short of room loses its score. A box that
    still finds none has None, and only its colour tells its class.
    """
    usual = max(14, round(_scale(image_size) / 60))
    small = max(SMALLEST_TEXT, round(0.6 * usual))
    names = [" ".join(name.split()) for name in names]
    scored = [f"{name} {score:.2f}" for name, score in zip(names, scores, strict=True)]
    labels = _place(image_size, boxes, [[text] for text in scored], font, usual)
    if all(labels):
        return usual, labels
    choices = list(zip(scored, names, strict=True))
    return small, _place(image_size, boxes, choices, font, small)


def _scale(image_size: tuple[int, int]) -> int:
    """The length that lines and text are in proportion to."""
    return min(max(image_size), LONGEST_SHAPE * min(image_size))


def _legible(name: str, class_id: int, font: Font | None) -> str:
    """A class's name, or its id if the font would draw an empty box in the name."""
    if _has_glyphs(font, name):
        return name
    if font not in _fonts_warned_of:
        _fonts_warned_of.add(font)
        log.warning(
            "the font lacks characters of the class name %r, so such classes are drawn as their "
            "ids. Give a font that has them with %s.",
            name,
            option("font", "FILE"),
        )
    return str(class_id)


@functools.lru_cache(maxsize=4096)
def _has_glyphs(font: Font | None, text: str) -> bool:
    # The other layout engine puts a dotted circle under a mark that stands alone.
    face = _sized(font, 24).font_variant(layout_engine=ImageFont.Layout.BASIC)
    missing = bytes(face.getmask(NO_CHARACTER)), face.getlength(NO_CHARACTER)
    return all(
        (bytes(face.getmask(character)), face.getlength(character)) != missing
        for character in "".join(text.split())
    )


def _place(
    image_size: tuple[int, int],
    boxes: Sequence[Box],
    choices: Sequence[Sequence[str]],
    font: Font | None,
    size: int,
) -> list[Label | None]:
    """Give each box the first of its texts for which there is room."""
    labels: list[Label | None] = []
    taken = np.empty((0, 4))
    for box, texts in zip(boxes, choices, strict=True):
        labels.append(None)
        for text in texts:
            extent = round(_sized(font, size).getlength(text) + size / 2), round(1.3 * size)
            spots = _spots(box, extent, image_size)  # [spots, 4]
            starts = np.maximum(spots[:, None, :2], taken[:, :2])
            ends = np.minimum(spots[:, None, 2:], taken[:, 2:])
            overlaps = np.all(starts < ends, axis=2)  # [spots, labels]
            free = spots[~np.any(overlaps, axis=1)]
            if len(free):
                labels[-1] = Label(text, free[0].tolist())
                taken = np.vstack([taken, free[0]])
                break
    return labels


def _spots(box: Box, extent: tuple[int, int], image_size: tuple[int, int]) -> NDArray[np.float64]:
    """Where a label may go, best first: at a corner of its box, and then along a side."""
    (left, top, right, bottom), (width, height) = box, extent
    along = np.arange(top, min(bottom, top + MOST_ROWS * height), height)[1:]
    rows = [top - height, top, bottom, bottom - height, *along]
    corners = np.round([(x, y) for y in rows for x in (left, right - width)])
    corners = np.minimum(corners, np.subtract(image_size, extent)).clip(min=0)
    return np.hstack([corners, corners + extent])


def _colour(class_id: int) -> tuple[int, ...]:
    shade = colorsys.hsv_to_rgb(class_id * GOLDEN_RATIO % 1, *SHADES[class_id % 3])
    return tuple(round(255 * part) for part in shade)


def _is_light(colour: Sequence[int]) -> bool:
    return bool(np.dot(colour, LUMA) > 128)


@functools.lru_cache(maxsize=8)
def _sized(font: Font | None, size: int) -> ImageFont.FreeTypeFont:
    """The given font at this size, or else the first of `FONTS` that is installed."""
    if isinstance(font, ImageFont.FreeTypeFont):
        return font.font_variant(size=size)
    if font is not None:
        with InputError.explaining(f"cannot read the font {font}", OSError):
            return ImageFont.truetype(font, size)
    for name in FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size)
    return cast(ImageFont.FreeTypeFont, ImageFont.load_default(size))
