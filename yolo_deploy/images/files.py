"""Opening an image file with Pillow, whatever state its metadata is in."""

import io
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from yolo_deploy.errors import InputError

MAX_PIXELS = 300_000_000
# Pillow needs about 30 bytes for each row or column, and its filter's weights run out of bits.
MAX_SIDE = 10_000_000
PILLOWS_LIMIT = (
    "it has more than {:,} pixels, which is Pillow's limit. Scale it down, or raise "
    "PIL.Image.MAX_IMAGE_PIXELS if you trust it."
)
# What Pillow's parsers and decoders raise for a damaged file
DAMAGE = (
    OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, ArithmeticError,
    RuntimeError, struct.error,
)  # fmt: skip

Image.init()  # a child that is forked while another thread imports the plugins would hang
FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
    if name in Image.OPEN
]
HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = {b"IHDR", b"PLTE", b"IDAT", b"IEND"}
PNG_ORIENTATION_CHUNKS = {b"eXIf", b"tEXt", b"zTXt", b"iTXt"}

JPEG_SIGNATURE = b"\xff\xd8"
JPEG_SCAN = 0xDA
JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}  # application segments, and comments
JPEG_COLOUR_SEGMENTS = (b"JFIF\0", b"Adobe")  # they say how to read the channels

TIFF_BYTE_ORDERS = {b"II*\0": "<", b"MM\0*": ">"}
# The size, samples, compression, orientation, palette, and the places of the strips or tiles
TIFF_PIXEL_TAGS = {
    *range(256, 260), 262, 266, 273, 274, 277, 278, 279, 281, 284, 292, 293, 317, 320,
    *range(322, 326), 338, 339, 347, *range(512, 522), *range(529, 533),
}  # fmt: skip


class DamagedImage(InputError):
    """Pillow cannot parse or decode a file. The cause may be its metadata alone."""


def check_max_pixels(max_pixels: object) -> None:
    """Raise `InputError` unless this is a number of pixels, or None."""
    is_count = isinstance(max_pixels, int | np.integer) and max_pixels >= 1
    if max_pixels is not None and (not is_count or max_pixels is True):
        raise InputError(f"max_pixels must be a whole number of at least 1, not {max_pixels!r}")


def check_size(size: tuple[int, int], max_pixels: int | None = None, encoded: bool = False) -> None:
    """Raise `InputError` if an image of this width and height is empty or too large.

    An image that is still `encoded` is also held to the limit that Pillow has at this moment.
    """
    width, height = size
    if encoded and width * height > _pillows_limit():
        raise InputError(PILLOWS_LIMIT.format(_pillows_limit()))
    if max_pixels and width * height > max_pixels:
        raise InputError(
            f"the image is {width}x{height}, and max_pixels is {max_pixels:,}. Scale it down."
        )
    if not 0 < width * height <= MAX_PIXELS or max(size) > MAX_SIDE:
        raise InputError(
            f"the image is {width}x{height}; the limit is 1 to {MAX_PIXELS:,} pixels, "
            f"and {MAX_SIDE:,} on a side"
        )


@contextmanager
def pillow_errors() -> Iterator[None]:
    """Turn what a bad file makes Pillow raise into an `InputError`. Wrap only Pillow's calls."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise InputError(PILLOWS_LIMIT.format(_pillows_limit())) from error
    except Image.DecompressionBombWarning as error:  # the application turns warnings into errors
        raise InputError(str(error)) from error
    except DAMAGE as error:
        raise DamagedImage(getattr(error, "strerror", None) or str(error)) from error


def open_image(file: IO[bytes]) -> Image.Image:
    """Read the header, and no pixels. Raises `InputError` if Pillow refuses the file."""
    with pillow_errors():
        with suppress(UnidentifiedImageError):
            return Image.open(file, formats=FORMATS)
        file.seek(0)
        head = file.read(16)
    if head[4:].startswith(HEIC_BRANDS):
        raise InputError("HEIC is not supported; convert it to JPEG")
    if not head:
        raise InputError("it is empty")
    raise DamagedImage(f"not an image ({', '.join(FORMATS)}), or its header is damaged")


def load_pixels(picture: Image.Image) -> None:
    """Decode a picture. Raises `InputError` if its file is damaged."""
    if getattr(picture, "tile", None) and not getattr(picture, "fp", None):
        raise InputError("its file was closed before its pixels were read")
    with pillow_errors():
        picture.load()


def is_animated(picture: Image.Image) -> bool:
    """Whether a file has several frames or pages. Raises `InputError` if it is damaged."""
    with pillow_errors():
        # A phone's JPEG holds previews and depth maps as further frames.
        return picture.format != "MPO" and getattr(picture, "is_animated", False)


def orientation_of(picture: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. As in viewers, one that cannot be read is 1, upright."""
    with suppress(*DAMAGE):
        # A PNG's own method would decode the pixels, to look for EXIF behind them.
        orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
        if orientation in range(1, 9):
            return int(orientation)
    return 1


def without_metadata(file: IO[bytes]) -> IO[bytes] | None:
    """A PNG, JPEG or TIFF with only its pixels and what says how to show them; otherwise None.

    Pillow refuses these for a broken or large text, colour profile or the like.
    """
    file.seek(0)
    head = file.read(len(PNG_SIGNATURE))
    if head == PNG_SIGNATURE:
        # A file on disk would allocate whatever length a damaged chunk claims.
        return io.BytesIO(b"".join(_essential_chunks(io.BytesIO(head + file.read()))))
    if head.startswith(JPEG_SIGNATURE):
        return io.BytesIO(b"".join(_essential_segments(file)))
    if order := TIFF_BYTE_ORDERS.get(head[:4]):
        return _with_essential_tags(file, order)
    return None


def png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int]]:
    """Yield the kind and length of each chunk of a PNG, with `file` at the chunk's data."""
    file.seek(len(PNG_SIGNATURE))
    while len(header := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", header)
        following = file.tell() + length + 4
        yield kind, length
        file.seek(following)


def _pillows_limit() -> float:
    """Pillow warns above its setting, and refuses above twice that."""
    return 2 * Image.MAX_IMAGE_PIXELS if Image.MAX_IMAGE_PIXELS else np.inf


def _essential_chunks(file: IO[bytes]) -> Iterator[bytes]:
    yield PNG_SIGNATURE
    for kind, length in png_chunks(file):
        if kind in PNG_PIXEL_CHUNKS:
            yield struct.pack(">I4s", length, kind) + file.read(length + 4)
        elif kind in (b"eXIf", b"sBIT"):
            body = kind + file.read(length)
            yield struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))


def _essential_segments(file: IO[bytes]) -> Iterator[bytes]:
    file.seek(0)
    yield file.read(len(JPEG_SIGNATURE))
    while len(header := file.read(4)) == 4:
        prefix, marker, length = struct.unpack(">BBH", header)
        if prefix != 0xFF or marker == JPEG_SCAN:
            break
        body = file.read(max(length - 2, 0))
        says_colour = body.startswith(JPEG_COLOUR_SEGMENTS) and len(body) >= 12
        if marker not in JPEG_METADATA or says_colour:
            yield header + body
        elif body.startswith(b"Exif\0\0"):
            yield _orientation_segment(body)
    yield header + file.read()


def _orientation_segment(exif: bytes) -> bytes:
    """An EXIF segment that holds the orientation alone."""
    carrier, tags = Image.Image(), Image.Exif()
    carrier.info["exif"] = exif
    tags[ExifTags.Base.Orientation] = orientation_of(carrier)
    body = tags.tobytes()
    return struct.pack(">BBH", 0xFF, 0xE1, len(body) + 2) + body


def _with_essential_tags(file: IO[bytes], order: str) -> IO[bytes] | None:
    """A copy whose first directory is rewritten in place, so that every offset still holds."""
    file.seek(0)
    copy = io.BytesIO(file.read())
    try:
        copy.seek(4)
        (start,) = struct.unpack(f"{order}I", copy.read(4))
        copy.seek(start)
        (count,) = struct.unpack(f"{order}H", copy.read(2))
        entries = [struct.unpack(f"{order}H10s", copy.read(12)) for _ in range(count)]
    except struct.error:
        return None
    kept = [struct.pack(f"{order}H10s", *entry) for entry in entries if entry[0] in TIFF_PIXEL_TAGS]
    copy.seek(start)
    copy.write(struct.pack(f"{order}H", len(kept)) + b"".join(kept) + bytes(4))
    return copy
