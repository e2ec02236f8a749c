"""Turning whatever a caller calls an image into 8-bit RGB pixels, with no needless copy.

An array becomes an RGB view `[H, W, 3]` of its own memory: BGR has a negative channel stride, and
grey a channel stride of 0. A file is decoded by `file_formats.py`. If it has an EXIF orientation,
it is not turned here, since turning it after the resize is far quicker.
"""

import inspect
import io
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, Protocol, cast

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from PIL import Image

from yolo_deploy.errors import InputError, option
from yolo_deploy.files import StrPath
from yolo_deploy.images.file_formats import (
    allow_missing_end_marker,
    check_pillows_limit,
    decode_rgb,
    is_animated,
    is_encoded,
    open_image,
    orientation_of,
)
from yolo_deploy.images.urls import refuse_url
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)

SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif",
}  # fmt: skip
MAX_PIXELS = 300_000_000
# Pillow needs about 30 bytes for each row or column, and its filter's weights run out of bits.
MAX_SIDE = 10_000_000


class Orientation(NamedTuple):
    """The steps that make a stored photo or video frame upright, in this order."""

    transpose: bool
    flip_rows: bool  # top and bottom change places
    flip_columns: bool  # left and right change places
    in_pillow: Image.Transpose | None = None  # all three steps as one call


EXIF_ORIENTATIONS = {
    1: Orientation(False, False, False),
    2: Orientation(False, False, True, Image.Transpose.FLIP_LEFT_RIGHT),
    3: Orientation(False, True, True, Image.Transpose.ROTATE_180),
    4: Orientation(False, True, False, Image.Transpose.FLIP_TOP_BOTTOM),
    5: Orientation(True, False, False, Image.Transpose.TRANSPOSE),
    6: Orientation(True, False, True, Image.Transpose.ROTATE_270),
    7: Orientation(True, True, True, Image.Transpose.TRANSVERSE),
    8: Orientation(True, True, False, Image.Transpose.ROTATE_90),
}


class Turned(NamedTuple):
    """An RGB picture as its file stores it, with an EXIF orientation from 2 to 8."""

    stored: Image.Image
    orientation: int

    @property
    def sideways(self) -> bool:
        """Whether the stored picture's width is the upright picture's height."""
        return EXIF_ORIENTATIONS[self.orientation].transpose

    def upright(self) -> Image.Image:
        """A copy that is turned as the orientation says."""
        turn = EXIF_ORIENTATIONS[self.orientation].in_pillow
        assert turn is not None
        picture = self.stored.transpose(turn)
        picture.info = {}  # or it would be turned again
        return picture


class DLPackTensor(Protocol):
    """A tensor of PyTorch, CuPy or another library that supports DLPack."""

    def __dlpack_device__(self) -> Any: ...


class Shaped(Protocol):
    """An array `[H, W, ...]`, on the host or on a GPU."""

    @property
    def shape(self) -> tuple[int, ...]: ...


Pixels = NDArray[np.uint8]
Color = Literal["rgb", "bgr"]
ImageLike = (
    StrPath | bytes | bytearray | memoryview | IO[bytes] | Image.Image | Pixels | DLPackTensor
)
HostImage = Pixels | Image.Image | Turned  # an image that has been read


def read_image(image: ImageLike, max_pixels: int | None = None) -> HostImage:
    """Any image that a Runner takes, as 8-bit RGB, in whichever form needs no copy.

    Raises `InputError` if the image cannot be read, or is too large.
    """
    if isinstance(image, np.ndarray):
        pixels = _three_channels(image)
        check_size(size_of(pixels), max_pixels)
        return pixels
    if isinstance(image, Image.Image):
        with naming("the image"), _lock_of(image):
            return _decode(image, max_pixels)
    if isinstance(image, bytes | bytearray | memoryview):
        with naming("the image's bytes"):
            return _decode_file(io.BytesIO(image), max_pixels)
    if isinstance(image, str | os.PathLike):
        refuse_url(image)
        with _opened(image) as file:
            return _decode_file(file, max_pixels, image)
    if is_file_object(image):
        return read_image(_content_of(image), max_pixels)
    if hasattr(image, "__dlpack__"):
        refusals = BufferError, RuntimeError, TypeError, ValueError
        with InputError.explaining("cannot read the tensor; copy it to the CPU", *refusals):
            array = np.from_dlpack(cast(Any, image))
        return read_image(cast(Pixels, array), max_pixels)
    raise InputError(
        "an image is a path, encoded bytes, a file object, a PIL image, or a uint8 array or "
        f"tensor, not {type(image).__name__}"
        + (". `predict_batch` takes several" if isinstance(image, list | tuple) else "")
    )


def is_file_object(image: object) -> bool:
    """Whether this is an open file, an upload, an HTTP response or the like."""
    return hasattr(image, "read")


def _content_of(file: Any) -> bytes:
    """The rest of a file object or, if it has just been written or read to its end, all of it."""
    with InputError.explaining("cannot read the file", OSError, ValueError):
        content = None if inspect.iscoroutinefunction(file.read) else file.read()
        if content == b"" and hasattr(file, "seekable") and file.seekable():
            file.seek(0)
            content = file.read()
    if not isinstance(content, bytes):
        raise InputError("a file object must be in binary mode, and not asynchronous")
    return content


def read_picture(image: ImageLike, *, max_pixels: int | None = None) -> Image.Image:
    """Any image that a Runner takes, as the upright 8-bit RGB picture that it sees.

    Raises `InputError` if the image cannot be read, or is too large. `max_pixels` lowers the limit
    on its size, as it does in `load`.
    """
    check_max_pixels(max_pixels)
    read = read_image(image, max_pixels)
    if isinstance(read, np.ndarray):
        return Image.fromarray(read)
    return read.upright() if isinstance(read, Turned) else read


def read_header(path: Path) -> tuple[Size, int]:
    """The size of the upright image and its EXIF orientation (1 to 8), without decoding it."""
    with _opened(path) as file:
        picture = open_image(file)
        check_size(picture.size, encoded=True)
        orientation = orientation_of(picture)
    width, height = picture.size
    # Pillow turns a TIFF's size itself.
    if EXIF_ORIENTATIONS[orientation].transpose and picture.format != "TIFF":
        return Size(height, width), orientation
    return Size(width, height), orientation


def snapshot(image: ImageLike, max_pixels: int | None = None) -> ImageLike:
    """A copy of an image that is in memory, since a camera fills one buffer again and again.

    Raises `InputError` for a PIL image or an array that cannot be read, or is too large.
    """
    if isinstance(image, Image.Image):
        return read_picture(image, max_pixels=max_pixels).copy()
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if is_file_object(image):
        return _content_of(image)
    if not isinstance(image, np.ndarray):
        return image
    read_image(image, max_pixels)  # a check, which copies nothing
    if image.ndim != 3 or not is_dense(image):
        return image.copy()
    memory, origin = memory_of(image)
    return np.ndarray(image.shape, np.uint8, memory.copy(), origin, image.strides)


def _three_channels(array: Pixels) -> Pixels:
    grey = channels_of(array.shape, array.dtype) == 1
    array = np.atleast_3d(np.asarray(array))
    return np.broadcast_to(array, (*array.shape[:2], 3)) if grey else array[..., :3]


def _decode_file(file: IO[bytes], max_pixels: int | None, name: StrPath | None = None) -> HostImage:
    picture = open_image(file)
    if is_animated(picture) and name:
        log.warning("%s has several frames or pages, and only the first is read", name)
    return _decode(allow_missing_end_marker(picture), max_pixels)


def _decode(picture: Image.Image, max_pixels: int | None) -> HostImage:
    check_size(picture.size, max_pixels, encoded=is_encoded(picture))
    rgb = decode_rgb(picture)
    orientation = orientation_of(picture)  # after decoding, in which Pillow turns a TIFF
    return rgb if orientation == 1 else Turned(rgb, orientation)


@contextmanager
def _opened(path: StrPath) -> Iterator[IO[bytes]]:
    """Open a file, and name it in any error of the block."""
    file: IO[bytes]
    if isinstance(path, PinnedFile) and path.content is not None:
        file = io.BytesIO(path.content)
    else:
        with InputError.explaining(f"cannot read {path}", OSError, ValueError):
            file = Path(path).open("rb")  # noqa: SIM115
    with file, InputError.explaining(f"cannot read {path}", OSError), naming(path):
        yield file


@contextmanager
def naming(name: StrPath) -> Iterator[None]:
    """Say in any `InputError` of the block which image it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"cannot read {name}: {error}") from error


def _lock_of(picture: Image.Image) -> threading.Lock:
    """A caller's PIL image decodes on first use, and several threads may be given the same one.

    A forked child gets a lock of its own, since the thread that holds the parent's is not there.
    """
    lock: threading.Lock = vars(picture).setdefault(f"_lock_in_{os.getpid()}", threading.Lock())
    return lock


# Checks


def check_size(size: tuple[int, int], max_pixels: int | None = None, encoded: bool = False) -> None:
    """Raise `InputError` if an image of this width and height is empty or too large.

    An image that is still `encoded` is also held to the limit that Pillow has at this moment.
    """
    width, height = size
    if encoded:
        check_pillows_limit(width * height)
    if max_pixels and width * height > max_pixels:
        raise InputError(
            f"the image is {width}x{height}, and {option('max_pixels')} is {max_pixels:,}. "
            "Scale it down."
        )
    if not 0 < width * height <= MAX_PIXELS or max(size) > MAX_SIDE:
        raise InputError(
            f"the image is {width}x{height}; the limit is 1 to {MAX_PIXELS:,} pixels, "
            f"and {MAX_SIDE:,} on a side"
        )


def check_max_pixels(max_pixels: object) -> None:
    """Raise `InputError` unless this is a number of pixels, or None."""
    is_count = isinstance(max_pixels, int | np.integer) and max_pixels >= 1
    if max_pixels is not None and (not is_count or max_pixels is True):
        raise InputError(
            f"{option('max_pixels')} must be a whole number of at least 1, not {max_pixels!r}"
        )


def channels_of(shape: tuple[int, ...], dtype: object) -> int:
    """How many channels an array or tensor has. Raises `InputError` if it is no image."""
    channels = shape[2] if len(shape) == 3 else 1
    if dtype != np.dtype(np.uint8) or len(shape) not in (2, 3) or channels not in (1, 3, 4):
        raise InputError(
            "an image array must be uint8 in 0..255, shaped HxWx3, HxWx4 or HxW; "
            f"this one is {dtype}, shaped {shape}"
        )
    return channels


def check_color(color: str) -> None:
    """Raise `InputError` unless `color` names an order of channels."""
    if color not in ("rgb", "bgr"):
        raise InputError(f'color must be "rgb" or "bgr", not {color!r}')


# Images that have been read, and their memory


def size_of(image: HostImage | Shaped) -> Size:
    """The width and height of the upright image."""
    if isinstance(image, Turned):
        return Size(*image.stored.size[:: -1 if image.sideways else 1])
    return Size(*image.size) if isinstance(image, Image.Image) else Size(*image.shape[1::-1])


def pixels_of(image: HostImage) -> Pixels:
    """The upright image as an array. An array is not copied."""
    return np.asarray(image.upright() if isinstance(image, Turned) else image)


def extent(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """How many bytes of a view lie before its first element, and how many it spans in all."""
    spans = [(side - 1) * step for side, step in zip(shape, strides, strict=True)]
    return -sum(span for span in spans if span < 0), sum(map(abs, spans)) + 1


def is_dense(view: Pixels) -> bool:
    """Whether a view uses at least half of the bytes that it spans, unlike a narrow crop.

    Copying all those bytes in one run is then far quicker than copying the view.
    """
    return view.flags.c_contiguous or 0 < extent(view.shape, view.strides)[1] <= 2 * view.size


def memory_of(view: Pixels) -> tuple[Pixels, int]:
    """All the bytes that a view spans, uncopied, and the index there of its first element."""
    if view.flags.c_contiguous:
        return view.reshape(-1), 0
    origin, size = extent(view.shape, view.strides)
    rising = view[tuple(slice(None, None, -1 if step < 0 else 1) for step in view.strides)]
    return as_strided(rising, (size,), (1,), writeable=False), origin


# Files that are read later, on another thread


@dataclass(frozen=True)
class PinnedFile:
    """An image file that a later change of the working folder does not move.

    It prints as the path that the caller gave. With `content`, it is not read from disk again.
    """

    given: str
    absolute: Path
    content: bytes | None = field(default=None, repr=False)

    def __fspath__(self) -> str:
        return str(self.absolute)

    def __str__(self) -> str:
        return self.given


def pin(path: StrPath, folder: Path | None = None) -> PinnedFile:
    """The file that a path names from `folder`, which by default is the working folder."""
    if isinstance(path, PinnedFile):
        return path
    with InputError.explaining(f"cannot read {path}", OSError):  # the working folder is deleted
        return PinnedFile(os.fspath(path), Path(folder or "", path).absolute())


def stat_of(file: PinnedFile) -> os.stat_result:
    """A file's size and times. Raises `InputError` if it is missing, or is a URL."""
    refuse_url(file)
    with InputError.explaining(f"cannot read {file}", OSError, ValueError):
        return file.absolute.stat()


def with_content(file: PinnedFile) -> PinnedFile:
    """The file with the bytes that it holds at this moment, still encoded."""
    with InputError.explaining(f"cannot read {file}", OSError):
        return PinnedFile(file.given, file.absolute, file.absolute.read_bytes())
