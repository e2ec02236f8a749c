"""Opening and decoding an image file with Pillow, to 8 bits a sample.

For a file of more than 8 bits, the header alone sets the scale, so that all images of a sequence
have the same one. The samples decide only whether the file is refused: cameras store 10, 12 or 14
bits in files that claim 16, and a model would find nothing in such a nearly black picture.
"""

import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import dropwhile
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
)

from yolo_deploy.errors import InputError

Image.init()  # a child that is forked while another thread imports the plugins would hang
FORMATS: list[str] = [
    name
    for name in ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
    if name in Image.OPEN
]
# What Pillow's parsers and decoders raise for a damaged file
DAMAGE = (
    OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, ArithmeticError,
    RuntimeError, struct.error,
)  # fmt: skip
SAVE_AGAIN = "If a viewer shows the whole image, save it again without its metadata."

HEIC_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1")
JPEG_END_MARKER = b"\xff\xd9"
JPEG_PADDING = b"\xff\x00" * 8  # 64 one bits, which is as far as the decoder reads ahead
PNG_ORIENTATION_CHUNKS = {b"eXIf", b"tEXt", b"zTXt", b"iTXt"}
TIFF_WHITE_IS_ZERO, TIFF_UNSIGNED, TIFF_SEPARATE_PLANES = 0, 1, 2

WHITE_16_BITS = 2**16 - 1
SURELY_16_BITS = 2**14  # no camera of a lower depth reaches this value
EIGHT_TO_SIXTEEN = 257


def open_image(file: IO[bytes]) -> Image.Image:
    """Read a file's header, and no pixels. Raises `InputError` if Pillow refuses the file."""
    with pillow_errors():
        with suppress(UnidentifiedImageError):
            return Image.open(file, formats=FORMATS)
        file.seek(0)
        with suppress(SyntaxError):  # it is no JPEG either
            return _JpegWithBrokenExif(file)
        head = _head(file, 16)
    if head[4:].startswith(HEIC_BRANDS):
        raise InputError("HEIC is not supported; convert it to JPEG")
    if not head:
        raise InputError("it is empty")
    raise InputError(f"not an image ({', '.join(FORMATS)}), or its header is damaged. {SAVE_AGAIN}")


class _JpegWithBrokenExif(JpegImageFile):
    """Pillow refuses a JPEG whose EXIF resolution has the wrong type, so this hides the EXIF."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()


def allow_missing_end_marker(picture: Image.Image) -> Image.Image:
    """Open a JPEG that has no end marker again, with padding after it.

    The decoder reads a few bytes past the last pixel, and Pillow calls the file truncated if there
    are none. A file that lacks more bytes than the padding has is still truncated.
    """
    if picture.format != "JPEG" or not (file := _file_of(picture)):
        return picture
    file.seek(-len(JPEG_END_MARKER), io.SEEK_END)
    if file.read() == JPEG_END_MARKER:
        return picture
    file.seek(0)
    return open_image(io.BytesIO(file.read() + JPEG_PADDING))


def decode_rgb(picture: Image.Image) -> Image.Image:
    """Decode a picture to 8-bit RGB. A picture that needs no change is not copied.

    Raises `InputError` if its file is damaged, or it is not certain which sample is white.
    """
    if picture.mode == "F":
        raise InputError("its pixels are floats, whose range is unknown; convert it to 8-bit")
    depth = _depth_of(picture)  # Pillow lets go of the file as it loads the pixels
    _load(picture)
    if depth and picture.mode.startswith("I"):
        picture = _scale_deep_grey(picture, depth)
    elif depth:
        _check_deep_colour(picture, depth)
    with pillow_errors():
        if picture.mode == "P":  # the direct way warns of a palette with transparency
            picture = picture.convert("RGBA")
        return picture if picture.mode == "RGB" else picture.convert("RGB")


def orientation_of(picture: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. As in viewers, one that cannot be read is 1, upright."""
    if picture.format == "PNG" and (file := _file_of(picture)):
        after_pixels = dropwhile(lambda kind: kind != b"IDAT", _png_chunks(file))
        if PNG_ORIENTATION_CHUNKS.intersection(after_pixels):
            _load(picture)  # Pillow's only way to the metadata behind the pixels
    with suppress(*DAMAGE):
        # A PNG's own method would always decode the pixels.
        orientation = Image.Image.getexif(picture).get(ExifTags.Base.Orientation, 1)
        if orientation in range(1, 9):
            return int(orientation)
    return 1


def is_animated(picture: Image.Image) -> bool:
    """Whether a file has several frames or pages. Raises `InputError` if it is damaged."""
    with pillow_errors():
        # A phone's JPEG holds previews and depth maps as further frames.
        return picture.format != "MPO" and getattr(picture, "is_animated", False)


def is_encoded(picture: Image.Image) -> bool:
    """Whether a picture's pixels are still in its file."""
    return _file_of(picture) is not None


def check_pillows_limit(pixels: int) -> None:
    """Raise `InputError` if Pillow, as it is set at this moment, would refuse so many pixels."""
    if Image.MAX_IMAGE_PIXELS and pixels > 2 * Image.MAX_IMAGE_PIXELS:
        raise _past_pillows_limit()


@contextmanager
def pillow_errors() -> Iterator[None]:
    """Turn what a bad file makes Pillow raise into an `InputError`. Wrap only Pillow's calls."""
    try:
        yield
    except Image.DecompressionBombError as error:
        raise _past_pillows_limit() from error
    except Image.DecompressionBombWarning as error:  # the application turns warnings into errors
        raise InputError(str(error)) from error
    except DAMAGE as error:
        raise InputError(getattr(error, "strerror", None) or f"{error}. {SAVE_AGAIN}") from error


def _past_pillows_limit() -> InputError:
    limit = 2 * (Image.MAX_IMAGE_PIXELS or 0)  # Pillow only warns up to twice its setting
    return InputError(
        f"it has more than {limit:,} pixels, which is Pillow's limit. Scale it down, or raise "
        "PIL.Image.MAX_IMAGE_PIXELS if you trust it."
    )


def _load(picture: Image.Image) -> None:
    # Pillow has no error of its own for a picture that has neither pixels nor a file.
    closed = () if is_encoded(picture) else (AssertionError, AttributeError, ValueError)
    with pillow_errors():
        try:
            picture.load()
        except closed as error:
            raise InputError("it was closed before its pixels were read") from error


class _Depth(NamedTuple):
    """What a header says of samples of more than 8 bits."""

    white: int = WHITE_16_BITS
    unscaled_below: int = SURELY_16_BITS  # if all samples are, they may be of a lower depth
    inverted: bool = False  # 0 is white


def _depth_of(picture: Image.Image) -> _Depth | None:
    """None for a picture of at most 8 bits a sample.

    Pillow gives deep colour the mode of 8-bit colour, so only the file's own header tells which.
    """
    integers = picture.mode.startswith("I")
    if tags := getattr(picture, "tag_v2", None):  # a TIFF, unless it was copied or pickled
        return _tiff_depth(tags, picture.info.get("compression") != "raw")
    file = _file_of(picture)
    if file and picture.format == "PNG":
        return _png_depth(file)
    if file and picture.format == "PPM" and not _netpbm_claims_16_bits(file):
        return _Depth(unscaled_below=0) if integers else None  # Pillow scales by the maximum
    return _Depth() if integers or (file and picture.format == "PPM") else None


def _tiff_depth(tags: Any, compressed: bool) -> _Depth | None:
    bits = int(tags.get(BITSPERSAMPLE, [1])[0])
    if bits <= 8:
        return None
    if tags.get(PLANAR_CONFIGURATION) == TIFF_SEPARATE_PLANES and not compressed:
        raise InputError(
            f"it has {bits}-bit samples in separate planes, which Pillow reads as noise. "
            "Scale it to 8 bits, or save it with interleaved colours."
        )
    inverted = tags.get(PHOTOMETRIC_INTERPRETATION) == TIFF_WHITE_IS_ZERO
    # A MaxSampleValue like 3071 is only the brightest pixel, and states no depth.
    largest = set(np.ravel(tags.get(ExifTags.Base.MaxSampleValue, ())).tolist())
    for stated in range(8, min(bits + 1, 16)):
        white = (1 << stated) - 1
        if stated == bits or largest == {white}:
            return _Depth(white, unscaled_below=0, inverted=inverted)
    if bits > 16 or tags.get(SAMPLEFORMAT, [TIFF_UNSIGNED])[0] != TIFF_UNSIGNED:
        raise InputError(
            "its samples are signed or 32-bit integers, whose range is unknown; convert it to 8-bit"
        )
    return _Depth(inverted=inverted)


def _png_depth(file: IO[bytes]) -> _Depth | None:
    if _head(file, 25)[24:] != bytes([16]):  # the bit depth, in the IHDR chunk
        return None
    # sBIT is the depth that the samples had before they were scaled up to 16 bits.
    if not (bits := int.from_bytes(_png_chunks(file).get(b"sBIT", b""))):
        return _Depth()
    return _Depth(unscaled_below=0 if bits == 16 else min(1 << bits, SURELY_16_BITS))


def _netpbm_claims_16_bits(file: IO[bytes]) -> bool:
    """The header of a PGM or PPM is its kind, width, height and maximum, with `#` comments."""
    fields = re.sub(rb"#[^\r\n]*", b"", _head(file, 65536)).split(maxsplit=4)
    return fields[3:4] == [b"65535"]


def _scale_deep_grey(picture: Image.Image, depth: _Depth) -> Image.Image:
    samples = np.asarray(picture)
    lowest, highest = int(samples.min()), int(samples.max())
    if lowest < 0 or highest > depth.white:
        raise InputError(
            f"its values run from {lowest} to {highest}, and its depth allows only 0 to "
            f"{depth.white}. Scale it to 8 bits."
        )
    if highest < depth.unscaled_below and (samples % EIGHT_TO_SIXTEEN).any():
        raise _nearly_black(highest)
    levels = (np.arange(depth.white + 1) * 256 // (depth.white + 1)).astype(np.uint8)
    if depth.inverted:  # Pillow does this only up to 8 bits
        levels = levels[::-1]
    scaled = Image.fromarray(levels[samples])
    scaled.info = picture.info
    return scaled


def _check_deep_colour(picture: Image.Image, depth: _Depth) -> None:
    """Pillow keeps only the upper 8 bits of a 16-bit colour, so a lower depth is lost."""
    if depth.white != WHITE_16_BITS:
        raise _nearly_black(depth.white)
    highest = int(np.asarray(picture)[..., :3].max()) << 8 | 0xFF
    if highest < depth.unscaled_below:
        raise _nearly_black(highest)


def _nearly_black(highest: int) -> InputError:
    return InputError(
        f"its values reach at most {highest} of {WHITE_16_BITS}, as "
        f"{max(highest.bit_length(), 8)}-bit data in a 16- or 32-bit image does, so it would be "
        "nearly black. Scale it to 8 bits."
    )


def _file_of(picture: Image.Image) -> IO[bytes] | None:
    file: IO[bytes] | None = getattr(picture, "fp", None)
    return None if getattr(file, "closed", False) else file


def _head(file: IO[bytes], count: int) -> bytes:
    """The first bytes of a file, which is left at the position where Pillow had it."""
    position = file.tell()
    file.seek(0)
    head = file.read(count)
    file.seek(position)
    return head


def _png_chunks(file: IO[bytes]) -> dict[bytes, bytes]:
    """The first byte of each kind of chunk, in the order in which the kinds last occur.

    Pillow does not report sBIT, nor whether any metadata follows the pixels.
    """
    position = file.tell()
    chunks: dict[bytes, bytes] = {}
    start = 8  # after the signature
    file.seek(start)
    while len(header := file.read(9)) == 9:
        length, kind, first_byte = struct.unpack(">I4sc", header)
        chunks.pop(kind, None)
        chunks[kind] = first_byte if length else b""
        start += length + 12  # with the length, the kind and the checksum
        file.seek(start)
    file.seek(position)
    return chunks
