"""Reading the user's own detections, from a JSON Lines file or from a list of dicts."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike, NDArray

from yolo_deploy.checks.forms import FRACTIONS, WANTED, are_fractions, in_network_pixels
from yolo_deploy.errors import InputError
from yolo_deploy.files import read_text
from yolo_deploy.images.read import read_picture
from yolo_deploy.spec.metadata import DEFAULT_MAX_DET
from yolo_deploy.spec.options import Expect, as_builtin, check_expect
from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.spec import Size

LIST_NAME = Path("the `expect` list")  # stands for a file's path, in messages and in the record


class Photo(NamedTuple):
    """An image file and the user's detections in it."""

    path: Path
    size: Size
    found: Found  # as fractions of the photo, clipped
    rounding: float  # what rounding to whole pixels may have moved a box by, as a fraction
    truncated: bool  # whether the list is so long that it may have been cut short
    as_given: Found  # before clipping and scaling, in case they are in another form


class ExpectedFile(NamedTuple):
    """The photos of a file, which hold at least one detection between them."""

    path: Path
    photos: list[Photo]
    class_names: dict[int, str]  # those that the file gives

    @property
    def least_classes(self) -> int:
        """How many classes a network needs for these class ids."""
        return 1 + max(int(photo.found.classes.max(initial=0)) for photo in self.photos)

    @property
    def boxes_as_given(self) -> Floats:
        """`[n, 4]`: all the boxes, as the file has them."""
        return np.concatenate([np.empty((0, 4)), *(each.as_given.boxes for each in self.photos)])

    @property
    def xywh_hint(self) -> str:
        """A sentence for an error, if the boxes look like a point and a size."""
        boxes = self.boxes_as_given
        if not len(boxes) or has_area(boxes).mean() > 0.8 or (boxes[:, 2:] <= 0).any():
            return ""
        return f" Many of its boxes end before they begin, as xywh would. It must hold {WANTED}."

    def unscaled_hint(self, size: Size) -> str:
        """A sentence for an error, if the boxes stay within an input that the photos dwarf."""
        reach = np.median(self.boxes_as_given[:, 2:], axis=0)
        photo = np.median([each.size for each in self.photos], axis=0)
        if (reach > size).any() or (reach > photo / 3).all():
            return ""
        return f" Perhaps {in_network_pixels(size)}. It must hold {WANTED}."


class _Line(Struct):
    source: str
    xyxy: list[tuple[float, float, float, float]]
    confidence: list[float]
    class_id: list[int]
    class_name: list[str] | None = None
    image_size: Size | None = None


def read_expected(source: Expect, max_det: int = DEFAULT_MAX_DET) -> ExpectedFile:
    """Read JSON Lines, or dicts, of `source`, `xyxy` in pixels, `confidence` and `class_id`.

    A relative `source` counts from the file's folder, or for dicts from the current folder. The
    boxes are taken as `photo_of` takes them.

    Raises `InputError` for a bad line, an unreadable photo, or no detection at all.
    """
    path, lines = _lines(source)
    photos = []
    names: dict[int, str] = {}
    for place, parse in lines.items():
        try:
            line = parse()
            photos.append(_photo(line, path.parent, max_det))
            for class_id, name in zip(line.class_id, line.class_name or [], strict=False):
                if names.setdefault(class_id, name) != name:
                    raise InputError(f"class {class_id} is both {names[class_id]!r} and {name!r}")
        except (msgspec.DecodeError, RecursionError) as error:
            form = "item is one dict" if path is LIST_NAME else "line is one JSON object"
            raise InputError(
                f"{path}, {place}: {error}. Each {form}, with `source` and "
                "the lists `xyxy`, `confidence` and `class_id`."
            ) from error
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from error
    expected = ExpectedFile(path, photos, names)
    if len(expected.boxes_as_given) and are_fractions(expected.boxes_as_given):
        raise InputError(f"in {path}, {FRACTIONS}. It must hold {WANTED}.")
    if not any(len(photo.found.scores) for photo in photos):
        raise InputError(
            f"{path} holds no detection, so it shows nothing. Write it again with a lower conf "
            f"threshold, or with other photos.{expected.xywh_hint}"
        )
    return expected


def photo_of(
    path: Path,
    size: Size,
    xyxy: ArrayLike,
    confidence: ArrayLike,
    class_id: ArrayLike,
    max_det: int = DEFAULT_MAX_DET,
) -> Photo:
    """A photo with these detections, whose boxes are in its pixels. Raises `InputError`.

    Boxes are clipped, and those left with no area are dropped. A list of `max_det` boxes or more
    may have been cut short.
    """
    pixels = np.asarray(xyxy, float).reshape(-1, 4)
    scores, classes = np.asarray(confidence, float).ravel(), np.ravel(class_id)
    if not len(pixels) == len(scores) == len(classes):
        raise InputError("`xyxy`, `confidence` and `class_id` differ in length")
    if not all(0 <= each < 2**31 and each == int(each) for each in classes):
        raise InputError("`class_id` must be the index of a class, from 0")
    if not (np.isfinite(pixels).all() and np.isfinite(scores).all()):
        raise InputError("`xyxy` and `confidence` must be finite numbers")
    boxes = (pixels / np.tile(size, 2)).clip(0, 1)
    as_given = Found(pixels, scores, classes.astype(int))
    found = as_given._replace(boxes=boxes).rows(has_area(boxes))
    whole = bool((pixels == pixels.round()).all())
    return Photo(
        path, size, found, 1 / min(size) if whole else 0.0, len(scores) >= max_det, as_given
    )


def _lines(source: Expect) -> tuple[Path, dict[str, Callable[[], _Line]]]:
    """The file's path, and for each line or item its place and a function that parses it."""
    check_expect(source)
    if not isinstance(source, str | os.PathLike):
        return LIST_NAME, {f"item {n}": partial(_from_dict, x) for n, x in enumerate(source)}
    decode = msgspec.json.Decoder(_Line, strict=False).decode  # class ids are often floats
    texts = enumerate(read_text(Path(source)).split("\n"), 1)
    return Path(source), {f"line {n}": partial(decode, text) for n, text in texts if text.strip()}


def _from_dict(item: object) -> _Line:
    return msgspec.convert(as_builtin(item), _Line, strict=False)


def _photo(line: _Line, folder: Path, max_det: int) -> Photo:
    if line.class_name is not None and len(line.class_name) != len(line.class_id):
        raise InputError("`class_name` and `class_id` differ in length; give each box's name")
    source = folder / line.source
    size = Size(*read_picture(source).size)
    if line.image_size not in (None, size):
        raise InputError(
            f"`image_size` says {line.image_size}, but {source} is {size} once it is turned "
            "upright by its EXIF tag. `image_size` is the width and then the height."
        )
    return photo_of(source, size, line.xyxy, line.confidence, line.class_id, max_det)


def has_area(boxes: Floats) -> NDArray[np.bool_]:
    """Which xyxy boxes have a positive width and height."""
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
