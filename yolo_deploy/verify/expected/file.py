"""The file that `--expect` takes: a JSON line a photo, in the form of `predict --json`."""

from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from yolo_deploy.errors import InputError
from yolo_deploy.files import StrPath, read_text
from yolo_deploy.images.read import read_picture
from yolo_deploy.spec.metadata import DEFAULT_MAX_DET
from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.spec import Size


class Photo(NamedTuple):
    """An image file and the user's detections in it."""

    path: Path
    size: Size
    found: Found  # as fractions of the photo, clipped
    rounding: float  # what rounding to whole pixels may have moved a box by, as a fraction
    truncated: bool  # whether the list is so long that it may have been cut short


class ExpectedFile(NamedTuple):
    """The photos of a file, which hold at least one detection between them."""

    path: Path
    photos: list[Photo]
    class_names: dict[int, str]  # those that the file gives

    @property
    def least_classes(self) -> int:
        """How many classes a network needs for these class ids."""
        return 1 + max(int(photo.found.classes.max(initial=0)) for photo in self.photos)


class _Line(Struct):
    source: str
    xyxy: list[tuple[float, float, float, float]]
    confidence: list[float]
    class_id: list[int]
    class_name: list[str] | None = None
    image_size: Size | None = None


def read_expected(path: StrPath, max_det: int = DEFAULT_MAX_DET) -> ExpectedFile:
    """Read a JSON Lines file of `source`, `xyxy` in pixels, `confidence` and `class_id`.

    `source` is absolute, or relative to the file. Boxes are clipped, and those left with no area
    are dropped. A list of `max_det` boxes or more may have been cut short.

    Raises `InputError` for a bad line, an unreadable photo, or no detection at all.
    """
    path = Path(path)
    photos = []
    names: dict[int, str] = {}
    for number, text in enumerate(read_text(path).split("\n"), 1):
        if not text.strip():
            continue
        try:
            # Not strict, since tensors of class ids are often floats.
            line = msgspec.json.decode(text, type=_Line, strict=False)
            photos.append(_photo(line, path.parent, max_det))
            for class_id, name in zip(line.class_id, line.class_name or [], strict=False):
                if names.setdefault(class_id, name) != name:
                    raise InputError(f"class {class_id} is both {names[class_id]!r} and {name!r}")
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(
                f"{path}, line {number}: {error}. Each line is one JSON object, with `source` and "
                "the lists `xyxy`, `confidence` and `class_id`."
            ) from error
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    if not any(len(photo.found.scores) for photo in photos):
        raise InputError(
            f"{path} holds no detection, so it shows nothing. "
            "Write it again with a lower conf threshold, or with other photos."
        )
    if all((photo.found.boxes * np.tile(photo.size, 2) <= 1).all() for photo in photos):
        raise InputError(f"the boxes in {path} are fractions of the image; `xyxy` is in pixels")
    return ExpectedFile(path, photos, names)


def _photo(line: _Line, folder: Path, max_det: int) -> Photo:
    if not len(line.xyxy) == len(line.confidence) == len(line.class_id):
        raise InputError("`xyxy`, `confidence` and `class_id` differ in length")
    if line.class_name is not None and len(line.class_name) != len(line.class_id):
        raise InputError("`class_name` and `class_id` differ in length; give each box's name")
    if not all(0 <= class_id < 2**31 for class_id in line.class_id):
        raise InputError("`class_id` must be the index of a class, from 0")
    pixels, scores = np.reshape(line.xyxy, (-1, 4)), np.array(line.confidence)
    if not (np.isfinite(pixels).all() and np.isfinite(scores).all()):
        raise InputError("`xyxy` and `confidence` must be finite numbers")
    source = folder / line.source
    size = Size(*read_picture(source).size)
    if line.image_size not in (None, size):
        raise InputError(
            f"`image_size` says {line.image_size}, but {source} is {size} once it is turned "
            "upright by its EXIF tag. `image_size` is the width and then the height."
        )
    boxes = (pixels / np.tile(size, 2)).clip(0, 1)
    found = Found(boxes, scores, np.array(line.class_id, int)).rows(_has_area(boxes))
    whole = bool((pixels == pixels.round()).all())
    return Photo(source, size, found, 1 / min(size) if whole else 0.0, len(scores) >= max_det)


def _has_area(boxes: Floats) -> NDArray[np.bool_]:
    """Which xyxy boxes have a positive width and height."""
    return (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
