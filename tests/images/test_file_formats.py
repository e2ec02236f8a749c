"""Files of other depths than 8 bits, and files whose pixels are whole but whose metadata is not."""

import io
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
import tifffile
from PIL import Image

from yolo_deploy import InputError
from yolo_deploy.images.read import read_header, read_picture, snapshot

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = RGB[..., 0]
MAX_SAMPLE_VALUE, ORIENTATION = 281, 274


def as_rgb(pixels):
    return np.broadcast_to(np.atleast_3d(pixels), RGB.shape)


def widened(pixels, bits):
    return pixels.astype(np.uint16) << (bits - 8) | pixels >> (16 - bits)


def chunk(kind, data, crc=None):
    crc = zlib.crc32(kind + data) if crc is None else crc
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", crc)


def png(pixels, before=b"", after=b""):
    header = (*pixels.shape[1::-1], 8 * pixels.itemsize, 2 if pixels.ndim == 3 else 0, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(f">u{row.itemsize}").tobytes() for row in pixels)
    start = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", struct.pack(">2I5B", *header))
    return start + before + chunk(b"IDAT", zlib.compress(rows)) + after + chunk(b"IEND", b"")


def deep_png(pixels, bits=None):
    channels = 3 if pixels.ndim == 3 else 1
    return png(pixels, chunk(b"sBIT", bytes([bits] * channels)) if bits else b"")


def tiff(pixels, bits=None, **how):
    tags = [(MAX_SAMPLE_VALUE, "H", 1, 2**bits - 1)] if bits else []
    tifffile.imwrite(file := io.BytesIO(), pixels, extratags=tags, **how)
    return file.getvalue()


def deflated_tiff(pixels, bits=None):
    return tiff(pixels, bits, compression="zlib", byteorder=">")


def netpbm(pixels, bits=None):
    header = f"P{pixels.ndim + 3} 9 6 {2 ** (bits or 16) - 1}\n"
    return header.encode() + pixels.astype(">u2").tobytes()


def encoded(picture, kind, **how):
    picture.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[ORIENTATION] = orientation
    return tags.tobytes()


def assert_upright_or_refused(data, upright):
    """Which damage Pillow reads past depends on its version."""
    try:
        read = read_picture(data)
    except InputError as error:
        read = str(error)
    if isinstance(read, str):
        assert "save it again without its metadata" in read
    else:
        np.testing.assert_array_equal(read, upright)


WRITERS = pytest.mark.parametrize("write", [deep_png, tiff, deflated_tiff, netpbm])
KINDS = pytest.mark.parametrize("pixels", [GREY, RGB], ids=["grey", "colour"])


@pytest.mark.parametrize("write", [tiff, deflated_tiff, netpbm])
@KINDS
@pytest.mark.parametrize("bits", [10, 12, 14, 16])
def test_a_stated_depth_scales_the_samples_unless_pillow_drops_their_low_bits(write, pixels, bits):
    data = write(widened(pixels, bits), bits)
    if pixels is RGB and write is not netpbm and bits < 16:
        with pytest.raises(InputError, match=f"{bits}-bit data .* Scale it to 8 bits"):
            read_picture(data)
    else:
        atol = 1 if write is netpbm else 0
        np.testing.assert_allclose(read_picture(data), as_rgb(pixels), atol=atol)


@pytest.mark.parametrize("write", [netpbm, deep_png])
@KINDS
def test_a_dark_picture_is_read_if_its_header_leaves_no_doubt(write, pixels):
    bits = 12 if write is netpbm else 16
    read = read_picture(write((pixels // 32).astype(np.uint16) << (bits - 8), bits))
    np.testing.assert_allclose(read, as_rgb(pixels // 32), atol=1)


@WRITERS
@KINDS
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_low_depth_that_is_not_stated_is_refused(write, pixels, bits):
    data = write(widened(pixels, bits))
    for image in (data, Image.open(io.BytesIO(data))):
        with pytest.raises(InputError, match=r"\d+-bit data .* Scale it to 8 bits"):
            read_picture(image)


@KINDS
@pytest.mark.parametrize("bits", [10, 12, 14])
def test_a_png_that_states_a_depth_and_was_not_scaled_up_is_refused(pixels, bits):
    with pytest.raises(InputError, match=f"{bits}-bit data"):
        read_picture(deep_png(widened(pixels, bits), bits))


@WRITERS
@KINDS
@pytest.mark.parametrize("bits", [None, 12, 14, 16])
def test_no_pixel_changes_the_brightness_of_another(write, pixels, bits):
    levels = set()
    for brightest in (3000, 4095, 4112, 16383, 16384, 65535):
        samples = np.full(pixels.shape, 3000, np.uint16)
        samples[0, 0] = brightest
        with suppress(InputError):
            levels.add(read_picture(write(samples, bits)).getpixel((5, 5))[0])
    depth = 16 if write is deep_png else bits or 16
    always_refused = pixels is RGB and write in (tiff, deflated_tiff) and depth < 16
    assert len(levels) == (0 if always_refused else 1)
    assert all(abs(level - 3000 * 255 / (2**depth - 1)) < 1 for level in levels)


def test_a_deep_colour_tiff_that_pillow_has_already_narrowed_is_refused():
    picture = Image.open(io.BytesIO(tiff(widened(RGB, 12), 12)))
    picture.load()
    with pytest.raises(InputError, match="nearly black"):
        read_picture(picture)


@KINDS
def test_a_png_that_was_scaled_up_as_its_standard_asks_is_not_scaled_again(pixels):
    np.testing.assert_array_equal(read_picture(deep_png(widened(pixels, 16), 12)), as_rgb(pixels))


@pytest.mark.parametrize("dimming", [8, 256])
def test_a_dark_grey_picture_that_was_widened_from_8_bits_is_read(dimming):
    dark = (GREY / dimming).astype(np.uint8)
    np.testing.assert_array_equal(read_picture(deep_png(widened(dark, 16))), as_rgb(dark))


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (GREY, "8-bit data in a 16- or 32-bit image"),
        (GREY * 1e5, "only 0 to 65535"),
        (GREY - 9.0, "from -"),
    ],
    ids=["low", "high", "negative"],
)
def test_a_32_bit_image_names_the_cause(samples, message):
    with pytest.raises(InputError, match=message):
        read_picture(Image.fromarray(samples.astype(np.int32)))


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.uint32])
def test_a_tiff_of_signed_or_32_bit_integers_is_refused(dtype):
    with pytest.raises(InputError, match="signed or 32-bit"):
        read_picture(tiff(widened(GREY, 15).astype(dtype)))


@pytest.mark.parametrize("place", ["before", "after"])
@pytest.mark.parametrize(
    "bad",
    [
        chunk(b"tEXt", b"Comment\0text", crc=1),
        chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3_000_000))),
        chunk(b"iCCP", b"Profile\0\0" + zlib.compress(bytes(3_000_000))),
        chunk(b"pHYs", b"\0"),
    ],
    ids=["checksum", "large text", "large profile", "short"],
)
def test_a_png_with_bad_metadata_is_read_upright_or_refused_with_a_way_forward(place, bad):
    assert_upright_or_refused(png(np.rot90(RGB), **{place: bad + chunk(b"eXIf", exif(6)[6:])}), RGB)


@pytest.mark.parametrize("place", ["before", "after"])
def test_a_png_is_turned_wherever_its_exif_lies(tmp_path, place):
    turned = png(np.rot90(RGB), **{place: chunk(b"eXIf", exif(6)[6:])})
    (path := tmp_path / "a.png").write_bytes(turned)
    np.testing.assert_array_equal(read_picture(path), RGB)
    assert read_header(path) == ((9, 6), 6)


@pytest.mark.parametrize(
    ("marker", "body"),
    [(0xE0, b"JFIF\0"), (0xE2, b"ICC_PROFILE\0"), (0xEE, b"Adobe"), (0xE2, b"MPF\0junk")],
)
@pytest.mark.filterwarnings("ignore:Image appears to be a malformed MPO")
def test_a_jpeg_with_a_bad_segment_is_read_upright_or_refused_with_a_way_forward(marker, body):
    whole = encoded(Image.fromarray(RGB), "JPEG", exif=exif(6))
    bad = whole[:2] + struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body + whole[2:]
    assert_upright_or_refused(bad, np.rot90(Image.open(io.BytesIO(whole)), -1))


def test_a_jpeg_whose_exif_resolution_has_the_wrong_type_is_read_and_still_turned(tmp_path):
    entries = [(ORIENTATION, 3, 1, 6), (282, 1, 1, 72), (296, 3, 1, 2)]  # 282 must be a fraction
    broken = b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries))
    broken += b"".join(struct.pack("<HHII", *entry) for entry in entries) + bytes(4)
    (path := tmp_path / "a.jpg").write_bytes(encoded(Image.fromarray(RGB), "JPEG", exif=broken))
    sound = encoded(Image.fromarray(RGB), "JPEG", exif=exif(6))
    np.testing.assert_array_equal(read_picture(path), read_picture(sound))
    assert read_header(path) == ((6, 9), 6)
    with pytest.raises(InputError, match="max_pixels"):
        read_picture(path, max_pixels=53)


@pytest.mark.parametrize(("kind", "marker_length"), [("JPEG", 2), ("PNG", 12), ("GIF", 1)])
@pytest.mark.parametrize("width", range(60, 200, 20))
def test_a_missing_end_marker_is_no_error_and_missing_pixels_are(kind, marker_length, width):
    whole = encoded(Image.fromarray(RGB).resize((width, 50)), kind, exif=exif(6))
    np.testing.assert_array_equal(read_picture(whole[:-marker_length]), read_picture(whole))
    with pytest.raises(InputError):
        read_picture(whole[:-60])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_damage_to_exif_keeps_the_pixels_from_being_read(kind):
    tags = Image.Exif()
    tags.update({ORIENTATION: 1, 271: "Maker", 282: 72.0, 296: 2, 0x8769: {0x9003: "2020:01:01"}})
    sound, rng = tags.tobytes(), np.random.default_rng(0)
    expected = Image.open(io.BytesIO(encoded(Image.fromarray(RGB), kind)))
    for at in range(6, len(sound)):
        damaged = sound[:at] + bytes([rng.integers(9, 256)]) + sound[at + 1 :]
        read = read_picture(encoded(Image.fromarray(RGB), kind, exif=damaged))
        np.testing.assert_array_equal(read, expected)


@pytest.mark.parametrize(
    ("tag", "field", "value"),
    [(271, 8, b"\xff\xff\xff\x7f"), (700, 2, b"\3\0")],
    ids=["place", "type"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tiff_with_a_bad_tag_is_read_upright_or_refused_with_a_way_forward(tag, field, value):
    tags = {ORIENTATION: 6, 271: "A maker of cameras", 700: b"<xmp>text</xmp>"}
    data = bytearray(encoded(Image.fromarray(np.rot90(RGB)), "TIFF", tiffinfo=tags))
    at = (
        next(at for at in range(10, 400, 12) if data[at : at + 2] == struct.pack("<H", tag)) + field
    )
    data[at : at + len(value)] = value
    assert_upright_or_refused(data, RGB)


def test_damaged_pixels_are_refused():
    with pytest.raises(InputError, match="truncated"):
        read_picture(png(RGB)[:-60])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("orientation", range(1, 10))
def test_the_header_agrees_with_the_pixels(tmp_path, kind, orientation):
    (path := tmp_path / "a").write_bytes(
        encoded(Image.fromarray(RGB), kind, exif=exif(orientation))
    )
    size = (6, 9) if 5 <= orientation <= 8 else (9, 6)
    assert read_header(path) == (size, orientation if orientation <= 8 else 1)
    with Image.open(path) as picture:
        assert read_picture(path).size == read_picture(snapshot(picture)).size == size


def test_the_header_needs_no_pixels(tmp_path):
    (path := tmp_path / "a.png").write_bytes(png(RGB)[:-60])
    assert read_header(path) == ((9, 6), 1)


def test_frames_that_are_left_unread_are_mentioned(tmp_path, caplog):
    first, second = Image.fromarray(RGB), Image.fromarray(255 - RGB)
    first.save(path := tmp_path / "a.gif", save_all=True, append_images=[second])
    np.testing.assert_array_equal(read_picture(path), RGB)
    assert "a.gif has several frames" in caplog.text


def test_a_url_is_not_opened_and_its_password_is_not_repeated():
    with pytest.raises(InputError, match=r"^http://127\.0\.0\.1:9/a\.jpg is a URL"):
        read_picture("http://admin:secret@127.0.0.1:9/a.jpg")


def test_a_16_bit_tiff_with_a_plane_for_each_colour_is_read_only_if_compressed():
    planes = (RGB.astype(np.uint16) << 8).transpose(2, 0, 1)
    how = {"photometric": "rgb", "planarconfig": 2}
    np.testing.assert_array_equal(read_picture(tiff(planes, compression="zlib", **how)), RGB)
    with pytest.raises(InputError, match=r"separate planes.*Scale it to 8 bits"):
        read_picture(tiff(planes, **how))


def test_a_16_bit_tiff_may_count_from_white():
    tifffile.imwrite(file := io.BytesIO(), widened(255 - GREY, 16), photometric="miniswhite")
    np.testing.assert_array_equal(read_picture(file.getvalue()), as_rgb(GREY))
