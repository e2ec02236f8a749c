"""The host's resize, with each of its short cuts, against the libraries' plain calls."""

import io
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps

from tests.frames import (
    AREA_CASES,
    LAYOUTS,
    LIBRARIES,
    assert_near_opencvs_areas,
    assert_the_librarys,
    in_pillow,
    noise,
)
from yolo_deploy.backends.gpu_frames import read_rgb
from yolo_deploy.images import preprocess
from yolo_deploy.images.preprocess import Threads, resample, resize, with_fourth_channel
from yolo_deploy.images.read import read_image, snapshot
from yolo_deploy.spec.spec import Size

SIZES = st.builds(Size, st.integers(1, 90), st.integers(1, 90))


@pytest.fixture(scope="module")
def threads():
    """Three threads, and strips so small that every test image is cut up."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(preprocess, "LEAST_STRIP_PIXELS", 50)
        patch.setattr(preprocess, "MOST_STRIP_PIXELS", 900)
        yield (threads := Threads(3))
        threads.close()


@pytest.mark.parametrize("method", LIBRARIES)
@given(source=SIZES, target=SIZES)
def test_the_host_is_exact_and_the_graph_within_one_grey_level(method, source, target):
    image = noise(*source)
    assert_the_librarys(resize(image, target, method), image, target, method)
    expected = LIBRARIES[method](image, target).astype(float)
    assert np.abs(resample(image, target, method) - expected).max() <= 1


@pytest.mark.parametrize(("source", "target", "share"), AREA_CASES)
def test_areas_are_opencvs_on_the_host_and_near_them_in_the_graph(source, target, share):
    image, size = noise(*source), Size(*target)
    assert_the_librarys(resize(image, size, "opencv-area"), image, size, "opencv-area")
    assert_near_opencvs_areas(resample(image, size, "opencv-area"), image, share)


@pytest.mark.parametrize("size", [(1920, 1080), (1080, 1920), (4000, 3000), (7, 3000), (3000, 7)])
def test_large_images_keep_pillows_order_of_passes(size):
    image, threads = noise(*size), Threads(2)
    for target in (Size(224, 224), Size(448, 448)):
        expected = in_pillow(image, target)
        np.testing.assert_array_equal(resize(image, target, "pillow", False, threads), expected)
        errors = np.abs(resize(image, target, "pillow", True, threads) - expected.astype(int))
        assert errors.max() <= 1
        assert errors.mean() < 0.01  # the other order moves a tenth of the values


@pytest.mark.parametrize("method", LIBRARIES)
@given(source=SIZES, target=SIZES, fits=st.booleans())
def test_every_layout_gives_the_pixels_of_a_packed_image(threads, method, source, target, fits):
    image, target = noise(*source), source if fits else target
    expected = resize(image, target, method, threads=threads)
    assert_the_librarys(expected, image, target, method)
    for store, view, color in LAYOUTS.values():
        for given_image in (view(store(image)), snapshot(view(store(image)))):
            rgb = read_rgb(given_image, color, None)
            np.testing.assert_array_equal(resize(rgb, target, method, threads=threads), expected)
    picture = Image.fromarray(image)
    np.testing.assert_array_equal(resize(picture, target, method, threads=threads), expected)
    grey = resize(read_image(image[..., 1].copy()), target, method, threads=threads)
    np.testing.assert_array_equal(grey, expected[..., [1, 1, 1]])


@given(source=SIZES, target=SIZES)
def test_the_fast_resize_is_within_one_level_and_alike_in_every_layout(threads, source, target):
    image = noise(*source)
    fast = resize(image, target, "pillow", True, threads)
    assert np.abs(fast - in_pillow(image, target).astype(int)).max() <= 1
    others = [read_rgb(view(store(image)), color, None) for store, view, color in LAYOUTS.values()]
    for other in (*others, Image.fromarray(image)):
        np.testing.assert_array_equal(resize(other, target, "pillow", True), fast)


def test_the_fast_resize_is_exact_only_without_its_library(monkeypatch):
    image, size = noise(500, 375), Size(224, 224)
    assert (resize(image, size, "pillow", fast=True) != in_pillow(image, size)).any()
    monkeypatch.setattr(preprocess, "_has_simd", lambda: False)
    np.testing.assert_array_equal(resize(image, size, "pillow", fast=True), in_pillow(image, size))


@pytest.mark.parametrize("method", LIBRARIES)
@given(source=SIZES, target=SIZES, orientation=st.integers(1, 8))
def test_a_turned_photo_gives_the_pixels_of_the_upright_one(method, source, target, orientation):
    exif, file = Image.Exif(), io.BytesIO()
    exif[0x0112] = orientation
    Image.fromarray(noise(*source)).save(file, "PNG", exif=exif)
    upright = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    resized = resize(read_image(file.getvalue()), target, method)
    assert_the_librarys(resized, upright, target, method)


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("size", [(1, 50_000), (20, 20_000), (50_000, 1)])
def test_no_pass_over_a_sliver_makes_more_pixels_than_it_has(monkeypatch, size, fast):
    """As on the Pillow releases that always resize the width first."""
    monkeypatch.setattr(preprocess, "PILLOW_VERSION", (11, 0))
    image, target, plain = noise(*size), Size(64, 64), Image.Image.resize
    expected = in_pillow(image, target).astype(int)

    def across_first(picture, new, *how):
        assert new[0] * picture.height <= image.size
        return plain(picture, new, *how)

    monkeypatch.setattr(Image.Image, "resize", across_first)
    assert np.abs(resize(image, target, "pillow", fast) - expected).max() <= 1


def test_an_image_that_fits_is_not_copied():
    image = noise(9, 6)
    assert np.shares_memory(resize(read_image(image), Size(9, 6), "pillow"), image)


def test_no_fourth_channel_is_read_past_the_end_of_an_array():
    argb = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
    assert with_fourth_channel(argb[..., 1:]) is None
    np.testing.assert_array_equal(with_fourth_channel(argb[..., :3]), argb)


def test_threads_share_the_work_pass_on_errors_and_end():
    before = set(threading.enumerate())
    threads, all_three = Threads(3), threading.Barrier(3, timeout=30)
    assert threads.map(lambda n: (all_three.wait(), 2 * n)[1], range(6)) == [0, 2, 4, 6, 8, 10]
    with pytest.raises(IndexError):
        threads.map(["only one"].__getitem__, range(4))
    threads.close()
    assert set(threading.enumerate()) <= before
    assert threads.map(str, [1, 2]) == ["1", "2"]
