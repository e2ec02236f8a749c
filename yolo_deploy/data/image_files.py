"""Opening an image file with Pillow, whatever state its metadata is in."""

import io
import numbers
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from PIL import ExifTags, Image
from PIL.TiffImagePlugin import IMAGELENGTH, IMAGEWIDTH, TiffImageFile

from yolo_deploy.errors import InputError

MAX_PIXELS = 300_000_000
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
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


def check_max_pixels(max_pixels: object) -> None:
    """Raise `InputError` unless this is a number of pixels, or None."""
    whole = isinstance(max_pixels, numbers.Integral) and not isinstance(max_pixels, bool)
    if max_pixels is not None and not (whole and int(max_pixels) >= 1):  # type: ignore[call-overload]
        raise InputError(f"max_pixels must be a whole number of at least 1, not {max_pixels!r}")


def check_size(size: tuple[int, int], max_pixels: int | None) -> None:
    """Raise `InputError` if an image of this width and height has more than `max_pixels`."""
    if max_pixels and size[0] * size[1] > max_pixels:
        raise InputError(f"the image is {size[0]}x{size[1]}, and max_pixels is {max_pixels:,}")


def open_image(file: IO[bytes]) -> Image.Image:
    """Read the header, as `Image.open` does, whose global limit refuses 200-megapixel phones."""
    Image.init()
    file.seek(0)
    head = file.read(16)
    file.seek(0)
    for factory, accepts in (Image.OPEN[name] for name in FORMATS if name in Image.OPEN):
        if accepts and accepts(head) is True:
            return factory(file, "")
    if head[4:].startswith(HEIC_BRANDS):
        raise ValueError("HEIC is not supported; convert it to JPEG")
    raise ValueError(f"not an image ({', '.join(FORMATS)})" if head else "it is empty")


def load_pixels(picture: Image.Image) -> None:
    """Decode a picture of up to `MAX_PIXELS`."""
    if not 0 < picture.width * picture.height <= MAX_PIXELS:
        raise ValueError(
            f"it is {picture.width}x{picture.height}; the limit is 1 to {MAX_PIXELS:,} pixels"
        )
    if isinstance(picture, TiffImageFile) and picture.tile:
        # Pillow would apply its own limit when it allocates this.
        stored = picture.tag_v2[IMAGEWIDTH], picture.tag_v2[IMAGELENGTH]
        picture.im = Image.new(picture.mode, stored).im
    picture.load()


def orientation_of(picture: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. As in viewers, one that cannot be read is 1, upright."""
    with suppress(Exception):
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
        return io.BytesIO(b"".join(_essential_chunks(file)))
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
