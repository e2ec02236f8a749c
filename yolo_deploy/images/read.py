"""Turning whatever a caller calls an image into upright 8-bit pixels."""

import io
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import dropwhile
from pathlib import Path
from typing import IO, Any, Literal, Protocol, TypeVar, cast

import numpy as np
from PIL import Image

from yolo_deploy.errors import InputError
from yolo_deploy.files import StrPath
from yolo_deploy.images.depth import load_8_bits
from yolo_deploy.images.files import (
    PNG_ORIENTATION_CHUNKS,
    DamagedImage,
    check_max_pixels,
    check_size,
    is_animated,
    load_pixels,
    open_image,
    orientation_of,
    pillow_errors,
    png_chunks,
    without_metadata,
)
from yolo_deploy.images.urls import refuse_url
from yolo_deploy.images.views import HostImage, Pixels, Turned, is_dense, memory_of, size_of
from yolo_deploy.spec.spec import Size

log = logging.getLogger(__name__)


class DLPackTensor(Protocol):
    """A tensor of PyTorch, CuPy or another library that supports DLPack."""

    def __dlpack_device__(self) -> Any: ...


ImageLike = StrPath | bytes | bytearray | memoryview | Image.Image | Pixels | DLPackTensor
Color = Literal["rgb", "bgr"]
Read = TypeVar("Read")

SUFFIXES = {
    ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".apng", ".webp", ".bmp", ".tif", ".tiff", ".gif",
    ".ppm", ".pgm", ".pbm", ".pnm", ".avif",
}  # fmt: skip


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


def read_image(image: ImageLike, max_pixels: int | None = None) -> HostImage:
    """Any image that a Runner takes, as 8-bit RGB, in the form that it costs no copy to reach.

    Raises `InputError` if the image cannot be read, or is too large.
    """
    if isinstance(image, np.ndarray):
        pixels = _three_channels(image)
        check_size(size_of(pixels), max_pixels)
        return pixels
    if isinstance(image, Image.Image):
        with naming("the image"), _lock_of(image):
            return _rgb(image, None, max_pixels)
    if isinstance(image, bytes | bytearray | memoryview):
        with naming("the image's bytes"):
            return _despite_metadata(lambda file: _decode(file, max_pixels), io.BytesIO(image))
    if isinstance(image, str | os.PathLike):
        refuse_url(image)
        return _read_file(lambda file: _decode(file, max_pixels, image), image)
    if hasattr(image, "__dlpack__"):
        refusals = BufferError, RuntimeError, TypeError, ValueError
        with InputError.explaining("cannot read the tensor; copy it to the CPU", *refusals):
            array = np.from_dlpack(cast(Any, image))
        return read_image(cast(Pixels, array), max_pixels)
    raise InputError(
        "an image is a path, encoded bytes, a PIL image, or a uint8 array or tensor, "
        f"not {type(image).__name__}"
    )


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
    return _read_file(_header, path)


def snapshot(image: ImageLike, max_pixels: int | None = None) -> ImageLike:
    """A copy of an image in memory: cameras hand over one buffer again and again.

    Raises `InputError` for a PIL image or an array that cannot be read, or is too large.
    """
    if isinstance(image, Image.Image):
        return read_picture(image, max_pixels=max_pixels).copy()
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not isinstance(image, np.ndarray):
        return image
    read_image(image, max_pixels)  # a check, which copies nothing
    if image.ndim != 3 or not is_dense(image):
        return image.copy()
    memory, origin = memory_of(image)
    return np.ndarray(image.shape, np.uint8, memory.copy(), origin, image.strides)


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


def _rgb(
    picture: Image.Image, file: IO[bytes] | None, max_pixels: int | None
) -> Image.Image | Turned:
    """Decode a picture that was opened from `file`. One that needs no change is not copied."""
    check_size(picture.size, max_pixels, encoded=bool(getattr(picture, "tile", None)))
    picture = load_8_bits(picture, file)
    orientation = orientation_of(picture)
    with pillow_errors():
        if picture.mode == "P":  # the direct way warns of a palette with transparency
            picture = picture.convert("RGBA")
        if picture.mode != "RGB":
            picture = picture.convert("RGB")
    return picture if orientation == 1 else Turned(picture, orientation)


def _read_file(read: Callable[[IO[bytes]], Read], path: StrPath) -> Read:
    if isinstance(path, PinnedFile) and path.content is not None:
        with naming(path):
            return _despite_metadata(read, io.BytesIO(path.content))
    with InputError.explaining(f"cannot read {path}", OSError, ValueError):
        file = Path(path).open("rb")  # noqa: SIM115
    with file, InputError.explaining(f"cannot read {path}", OSError), naming(path):
        return _despite_metadata(read, file)


def _despite_metadata(read: Callable[[IO[bytes]], Read], file: IO[bytes]) -> Read:
    try:
        return read(file)
    except DamagedImage:
        if (bare := without_metadata(file)) is None:
            raise
        return read(bare)


def _decode(
    file: IO[bytes], max_pixels: int | None, name: StrPath | None = None
) -> Image.Image | Turned:
    picture = open_image(file)
    if is_animated(picture) and name:
        log.warning("%s has several frames or pages, and only the first is read", name)
    return _rgb(picture, file, max_pixels)


def _header(file: IO[bytes]) -> tuple[Size, int]:
    picture = open_image(file)
    check_size(picture.size)
    if picture.format == "PNG":
        kinds = (kind for kind, _ in png_chunks(file))
        if PNG_ORIENTATION_CHUNKS.intersection(dropwhile(lambda kind: kind != b"IDAT", kinds)):
            load_pixels(picture)  # Pillow's only way to the metadata behind the pixels
    orientation = orientation_of(picture)
    sideways = orientation >= 5 and picture.format != "TIFF"  # Pillow turns a TIFF's size itself
    return Size(*picture.size[:: -1 if sideways else 1]), orientation


def _three_channels(array: Pixels) -> Pixels:
    grey = channels_of(array.shape, array.dtype) == 1
    array = np.atleast_3d(np.asarray(array))
    return np.broadcast_to(array, (*array.shape[:2], 3)) if grey else array[..., :3]
