import copy
import io
import multiprocessing
import struct
import threading
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps

from yolo_deploy import InputError, YoloDeployError, frames
from yolo_deploy.images.read import EXIF_ORIENTATIONS, read_header, read_image, read_picture

RGB = np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)
GREY = RGB[..., 0]
GREY_RGB = np.dstack([GREY] * 3)


def encoded(picture, kind="PNG", **how):
    picture.save(file := io.BytesIO(), kind, **how)
    return file.getvalue()


def png_header(width, height):
    """A PNG that claims this size and holds no pixels."""
    chunks = [b"IHDR" + struct.pack(">2I5B", width, height, 8, 2, 0, 0, 0), b"IDAT"]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("image", "expected"),
    [
        (GREY, GREY_RGB),
        (GREY[..., None], GREY_RGB),
        (np.dstack([RGB, GREY]), RGB),
        (encoded(Image.fromarray(GREY)), GREY_RGB),
        (encoded(Image.fromarray(GREY).convert("LA")), GREY_RGB),
        (encoded(Image.fromarray(RGB).convert("RGBA")), RGB),
        (encoded(Image.fromarray(RGB).quantize(), transparency=bytes(range(54))), RGB),
        (encoded(Image.fromarray(RGB).convert("CMYK"), "TIFF"), RGB),
        (encoded(Image.fromarray(GREY.astype(np.uint16) * 257)), GREY_RGB),
        (cv2.imencode(".png", RGB[..., ::-1].astype(np.uint16) * 257)[1].tobytes(), RGB),
        (encoded(Image.fromarray(RGB), "WEBP", lossless=True), RGB),
    ],
    ids=range(11),
)
def test_other_pixel_formats_become_the_same_rgb(image, expected):
    np.testing.assert_array_equal(read_image(image), expected)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_exif_orientation_is_applied(tmp_path, kind):
    exif, lying = Image.Exif(), Image.fromarray(np.rot90(RGB))
    exif[0x0112] = 6
    (path := tmp_path / "photo").write_bytes(encoded(lying, kind, exif=exif))
    upright = np.rot90(np.asarray(Image.open(io.BytesIO(encoded(lying, kind)))), -1)
    with Image.open(path) as picture:
        for image in (path, path.read_bytes(), picture, picture):
            np.testing.assert_array_equal(read_picture(image), upright)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_the_steps_of_an_orientation_make_the_upright_picture(orientation):
    exif, steps = Image.Exif(), EXIF_ORIENTATIONS[orientation]
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(RGB), exif=exif)
    stepped = RGB.swapaxes(0, 1) if steps.transpose else RGB
    stepped = stepped[:: -1 if steps.flip_rows else 1, :: -1 if steps.flip_columns else 1]
    for upright in (read_picture(data), stepped):
        np.testing.assert_array_equal(
            upright, ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
        )


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (RGB / 255, "must be uint8.*float64"),
        (RGB.transpose(2, 0, 1), r"HxWx3.*\(3, 6, 9\)"),
        (RGB[None], "HxWx3"),
        (RGB[:0], "limit is 1 to"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000, 3)), "limit is 1 to"),
        (Image.new("F", (2, 2)), "floats"),
        (None, "not NoneType"),
        (b"", "empty"),
        (b"%PDF-1.7", "not an image"),
        (encoded(Image.fromarray(RGB), "JPEG")[:-40], "truncated"),
        ("missing.jpg", "missing.jpg: No such file"),
        (png_header(16_000, 16_000), "more than 178,956,970 pixels.*MAX_IMAGE_PIXELS"),
        (png_header(1, 10_000_001), "10,000,000 on a side"),
    ],
    ids=range(13),
)
def test_bad_images_name_the_cause(image, message):
    with pytest.raises(YoloDeployError, match=message):
        read_image(image)


@pytest.fixture
def decoding_fails(monkeypatch):
    def fail(*_):
        raise AssertionError("it was decoded")

    monkeypatch.setattr(ImageFile.ImageFile, "load", fail)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM"])
@pytest.mark.parametrize("limit", ["max_pixels", "Pillow's limit"])
def test_too_large_an_image_is_refused_undecoded(
    tmp_path, monkeypatch, decoding_fails, kind, limit
):
    (path := tmp_path / "a.png").write_bytes(data := encoded(Image.fromarray(RGB), kind))
    lazy, how = Image.open(io.BytesIO(data)), {"max_pixels": 53}
    if limit != "max_pixels":
        how = {}
        monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 26)
        with pytest.raises(InputError, match=limit):
            read_header(path)
    for image in (path, data) if kind == "WEBP" and not how else (path, data, lazy):
        with pytest.raises(InputError, match=limit):
            read_picture(image, **how)
    with pytest.raises(InputError, match=rf"a\.png.*{limit}"):
        next(frames(path, **how))


def test_an_image_of_exactly_max_pixels_is_read():
    for image in (RGB, encoded(Image.fromarray(RGB))):
        np.testing.assert_array_equal(read_picture(image, max_pixels=54), RGB)


def test_an_application_may_raise_pillows_limit(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", None)
    with pytest.raises(InputError, match="truncated"):  # so it came as far as decoding
        read_image(png_header(16_320, 12_240))


@pytest.mark.parametrize("limit", [0, -1, 1.5, "9", True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(InputError, match="`max_pixels` must be"):
        read_picture(RGB, max_pixels=limit)


@pytest.mark.parametrize(
    ("place", "failure"),
    [
        ("PIL.ImageFile.ImageFile.load", MemoryError),
        ("PIL.Image.Image.getexif", MemoryError),
        ("yolo_deploy.images.read.decode_rgb", ValueError),
        ("yolo_deploy.images.read.orientation_of", TypeError),
    ],
)
def test_a_lack_of_memory_or_a_bug_is_not_blamed_on_the_image(
    tmp_path, monkeypatch, place, failure
):
    def fail(*_):
        raise failure

    (path := tmp_path / "a.png").write_bytes(data := encoded(Image.fromarray(RGB)))
    monkeypatch.setattr(place, fail)
    for image in (path, data, Image.open(io.BytesIO(data))):
        with pytest.raises(failure):
            read_image(image)
    with pytest.raises(failure):
        next(frames(path))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM"])
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_read_or_raises_only_input_error(kind):
    rng, sound, refused = np.random.default_rng(0), encoded(Image.fromarray(RGB), kind), 0
    for at in range(min(len(sound), 200)):
        for damaged in (sound[:at], sound[:at] + rng.bytes(1) + sound[at + 1 :]):
            try:
                assert read_picture(damaged, max_pixels=10_000).mode == "RGB"
            except InputError:
                refused += 1
    assert refused


def test_a_picture_that_was_closed_or_copied(tmp_path):
    (path := tmp_path / "a").write_bytes(encoded(Image.fromarray(RGB), "TIFF"))
    with Image.open(path) as unread, Image.open(path) as picture:
        np.testing.assert_array_equal(read_picture(picture), RGB)
        np.testing.assert_array_equal(read_picture(copy.deepcopy(picture)), RGB)
    picture.close()
    for closed in (unread, picture):
        with pytest.raises(InputError, match="closed"):
            read_picture(closed)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_picture_that_is_being_decoded_holds_up_no_other_thread_and_no_forked_child():
    entered, go = threading.Event(), threading.Event()

    class Slow(io.BytesIO):
        def read(self, size=-1):
            if threading.current_thread().name == "slow":
                entered.set()
                go.wait()
            return super().read(size)

    slow = Image.open(Slow(encoded(Image.fromarray(RGB))))
    threading.Thread(target=read_image, args=[slow], name="slow").start()
    other = threading.Thread(target=read_image, args=[Image.fromarray(RGB)])
    child = multiprocessing.get_context("fork").Process(target=read_image, args=[slow], daemon=True)
    try:
        assert entered.wait(30)
        for worker in (other, child):
            worker.start()
            worker.join(30)
            assert not worker.is_alive()
        assert child.exitcode == 0
    finally:
        go.set()
