"""Scaling images of more than 8 bits a sample to 8 bits.

The header alone sets the scale, so that all frames of a sequence have the same one. The samples
decide only whether a file is refused: cameras store 10, 12 or 14 bits in files that claim 16, and
a model would find nothing in such a nearly black picture.
"""

import sys
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image
from PIL.TiffImagePlugin import (
    BITSPERSAMPLE,
    PHOTOMETRIC_INTERPRETATION,
    PLANAR_CONFIGURATION,
    SAMPLEFORMAT,
)

from yolo_deploy.errors import InputError
from yolo_deploy.images.files import load_pixels, open_image, png_chunks

FULL = 2**16 - 1
SURELY_16_BITS = 2**14  # no camera of a lower depth reaches this value
EIGHT_TO_SIXTEEN = 257
WHITE_IS_ZERO = 0  # one of TIFF's photometric interpretations
UNSIGNED = 1  # one of TIFF's sample formats


def load_8_bits(picture: Image.Image, file: IO[bytes] | None) -> Image.Image:
    """Decode a picture, which came from `file` if that is known, to 8 bits a sample.

    Raises `InputError` if the file does not say what white is, or its samples belie what it says.
    """
    if picture.mode == "F":
        raise InputError("its pixels are floats, whose range is unknown; convert it to 8-bit")
    _widen_planes(picture)
    # Loading forgets how the samples were stored.
    wide_colour = _is_wide_colour(picture)
    deep = wide_colour or picture.mode.startswith("I")
    white = _stated_white(picture) if deep else None
    load_pixels(picture)
    if not deep:
        return picture
    if not wide_colour:
        samples = np.asarray(picture)
    elif white or _colours(picture).max() < SURELY_16_BITS >> 8:
        samples = _colours(picture).astype(np.uint16) << 8 | _low_bytes(picture, file)
    else:
        return picture
    _check_range(samples, white or FULL)
    if not white:
        _refuse_low_depth(samples, _significant_bits(picture, file))
        white = FULL
    levels = (np.arange(white + 1) * 256 // (white + 1)).astype(np.uint8)
    if _tiff_tags(picture).get(PHOTOMETRIC_INTERPRETATION) == WHITE_IS_ZERO:
        levels = levels[::-1]  # Pillow does this only up to 8 bits
    narrowed = Image.fromarray(levels[samples])
    narrowed.info = picture.info
    return narrowed


def _widen_planes(picture: Image.Image) -> None:
    """Pillow takes an uncompressed TIFF's separate planes for 8-bit ones, and shows noise."""
    if not (tags := _tiff_tags(picture)) or len(_decoder_arguments(picture)[0]) != 1:
        return
    if (bits := _tiff_bits(picture)) > 8:
        wide = f";{bits}{'B' if tags.prefix == b'MM' else 'L'}"
        tiles: list[Any] = getattr(picture, "tile", [])
        tiles[:] = [tile._replace(args=(tile.args[0] + wide, *tile.args[1:])) for tile in tiles]


def _stated_white(picture: Image.Image) -> int | None:
    """The sample that is white once Pillow has decoded it, or None if it is a writer's default."""
    arguments = _decoder_arguments(picture)
    if picture.format == "PPM":  # Pillow scales the samples by the file's maximum
        return FULL if len(arguments) == 2 and arguments[1] != FULL else None
    if not (tags := _tiff_tags(picture)):
        return None
    bits = _tiff_bits(picture)
    # A MaxSampleValue like 3071 is only the brightest pixel, and states no depth.
    largest = np.ravel(tags.get(ExifTags.Base.MaxSampleValue, ())).tolist()
    for depth in range(8, min(bits + 1, 16)):
        if depth == bits or set(largest) == {2**depth - 1}:
            return (1 << depth) - 1
    if bits > 16 or tags.get(SAMPLEFORMAT, [UNSIGNED])[0] != UNSIGNED:
        raise InputError(
            "its samples are signed or 32-bit integers, whose range is unknown; convert it to 8-bit"
        )
    return None


def _check_range(samples: NDArray[Any], white: int) -> None:
    lowest, highest = int(samples.min()), int(samples.max())
    if lowest < 0 or highest > white:
        raise InputError(
            f"its values run from {lowest} to {highest}, and its depth allows only 0 to {white}. "
            "Scale it to 8 bits."
        )


def _refuse_low_depth(samples: NDArray[Any], significant_bits: int | None) -> None:
    """Raise `InputError` if 16-bit samples may be of a lower depth, and were never scaled up."""
    highest = int(samples.max())
    if significant_bits == 16 or highest >= min(1 << (significant_bits or 16), SURELY_16_BITS):
        return
    if (samples % EIGHT_TO_SIXTEEN).any():
        raise InputError(
            f"its values reach only {highest} of {FULL}, as {max(highest.bit_length(), 8)}-bit "
            "data in a 16- or 32-bit image does, so it would be nearly black. Scale it to 8 bits."
        )


def _significant_bits(picture: Image.Image, file: IO[bytes] | None) -> int | None:
    """A PNG's sBIT: the depth that its samples had before they were scaled up to 16 bits."""
    if picture.format == "PNG" and file:
        for kind, length in png_chunks(file):
            if kind == b"sBIT" and length:
                return int.from_bytes(file.read(1))
    return None


def _tiff_tags(picture: Image.Image) -> Any:
    """Empty for other formats, and for a TIFF that was copied or pickled."""
    return getattr(picture, "tag_v2", {})


def _tiff_bits(picture: Image.Image) -> int:
    return int(_tiff_tags(picture).get(BITSPERSAMPLE, [1])[0])


def _decoder_arguments(picture: Image.Image) -> tuple[Any, ...]:
    """Pillow's name for the layout of the stored samples, and then what else its decoder takes."""
    tiles = getattr(picture, "tile", None)
    arguments = tiles[0][3] if tiles else ""
    return arguments if isinstance(arguments, tuple) else (arguments,)


def _is_wide_colour(picture: Image.Image) -> bool:
    """Whether the file has 16 bits a channel, of which Pillow keeps the upper 8."""
    arguments = _decoder_arguments(picture)
    if picture.mode.startswith("I"):
        return False
    if picture.format == "PPM":
        return arguments == ("RGB", FULL)
    return _tiff_bits(picture) == 16 or (picture.format == "PNG" and ";16" in arguments[0])


def _colours(picture: Image.Image) -> NDArray[np.uint8]:
    return np.asarray(picture)[..., :3]


def _low_bytes(picture: Image.Image, file: IO[bytes] | None) -> NDArray[np.uint8]:
    """The bytes that Pillow drops. Told the other byte order, it keeps those instead."""
    again: Any = open_image(file) if file else picture
    layout, *rest = _decoder_arguments(again)
    planar = _tiff_tags(again).get(PLANAR_CONFIGURATION) == 2
    if planar or not layout.startswith(("RGB;16", "RGBA;16", "RGBX;16")):
        raise InputError(
            "it may hold 10-, 12- or 14-bit data in 16 bits, which Pillow reads as nearly black. "
            "Scale it to 8 bits."
        )
    big_endian = layout.endswith("B") or (layout.endswith("N") and sys.byteorder == "big")
    swapped = layout[:-1] + ("L" if big_endian else "B")
    again.tile = [tile._replace(args=(swapped, *rest)) for tile in again.tile]
    load_pixels(again)
    return _colours(again)
