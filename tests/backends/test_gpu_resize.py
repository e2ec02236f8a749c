"""The resize kernel: its logic on the CPU, and its compilation for GPUs."""

import inspect
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.frames import (
    AREA_CASES,
    LIBRARIES,
    assert_near_opencvs_areas,
    assert_the_librarys,
    noise,
)
from tests.helpers import ROOT
from tests.standin.kernel import resize_on_cpu
from yolo_deploy.backends import gpu_resize
from yolo_deploy.backends.gpu_resize import compile_kernel, kernel_parameters, resize_kernel
from yolo_deploy.images.preprocess import resize_as_on_gpu, to_network_input
from yolo_deploy.spec.spec import Dialect, Size

pytestmark = pytest.mark.slow

SIZES = st.builds(Size, st.integers(1, 120), st.integers(1, 120))
EXACT = [method for method in LIBRARIES if method != "opencv-area"]
PAGE = (ROOT / "docs/reference/hardware.md").read_text("utf-8")
NAMED = re.findall(r"\d+\.\d", re.search(r"The real compilers, for SM(.*?)\.\s", PAGE, re.S)[1])


def in_kernel(image, frame, dialect):
    taps, arguments = kernel_parameters(Size(*image.shape[1::-1]), frame, dialect)
    result = np.full((frame.height, frame.width, 3), 77, np.uint8)
    resize_on_cpu()(
        result.reshape(-1), taps.view(np.int32), image.reshape(-1), 0, *image.strides, *arguments
    )
    return result


@pytest.mark.parametrize("method", EXACT)
@given(source=SIZES, target=SIZES)
def test_it_gives_each_librarys_pixels(method, source, target):
    image = noise(*source)
    resized = in_kernel(image, target, Dialect(name="plain", resize=method))
    assert_the_librarys(resized, image, target, method)


@pytest.mark.parametrize("method", EXACT)
@pytest.mark.parametrize("size", [(1920, 1080), (1080, 1920), (896, 896), (500, 375), (4031, 9)])
def test_it_gives_the_hosts_pixels_on_camera_frames(method, size):
    image, frame, dialect = noise(*size), Size(448, 448), Dialect(name="plain", resize=method)
    resized = in_kernel(image, frame, dialect)
    assert_the_librarys(resized, image, frame, method)
    np.testing.assert_array_equal(resized, to_network_input(image, frame, dialect))


@pytest.mark.parametrize(("source", "target", "share"), AREA_CASES)
def test_its_areas_are_within_one_grey_level_of_opencvs(source, target, share):
    image, dialect = noise(*source), Dialect(name="plain", resize="opencv-area")
    assert_near_opencvs_areas(in_kernel(image, Size(*target), dialect), image, share)


@pytest.mark.parametrize("source", [(20, 21), (101, 20), (20, 101), (32, 31), (1, 1), (20_000, 2)])
def test_its_area_filter_is_opencvs_linear_one_if_a_side_grows(source):
    image, frame = noise(*source), Size(32, 32)
    resized = in_kernel(image, frame, Dialect(name="plain", resize="opencv-area"))
    assert_the_librarys(resized, image, frame, "opencv")


@pytest.mark.parametrize("method", LIBRARIES)
@given(
    source=SIZES,
    target=SIZES,
    align=st.sampled_from(["centre", "top-left"]),
    rounding=st.sampled_from(["nearest", "down"]),
    pad_first=st.booleans(),
    floats=st.booleans(),
)
def test_its_letterbox_is_the_hosts(method, source, target, align, rounding, pad_first, floats):
    if pad_first:  # a sliver of an input would pad the image to a million pixels
        target = Size(max(target.width, 20), max(target.height, 20))
    placing = {"letterbox_align": align, "letterbox_rounding": rounding, "pad_value": (9, 99, 255)}
    placing |= {"pad_first": pad_first, "float_resize": floats}
    image, dialect = noise(*source), Dialect(name="box", resize=method, letterbox=True, **placing)
    expected = to_network_input(image, target, dialect, resize_as_on_gpu)
    np.testing.assert_array_equal(in_kernel(image, target, dialect), expected)


@pytest.mark.parametrize("method", LIBRARIES)
@pytest.mark.parametrize(
    ("size", "pad_first"), [((1280, 720), False), ((501, 1000), True), ((2, 20_000), False)]
)
def test_its_float_resize_is_the_hosts(method, size, pad_first):
    keys = {"letterbox": pad_first, "pad_first": pad_first, "float_resize": True}
    image, frame, dialect = noise(*size), Size(448, 224), Dialect(name="f", resize=method, **keys)
    expected = to_network_input(image, frame, dialect)
    np.testing.assert_array_equal(in_kernel(image, frame, dialect), expected)


def test_every_architecture_that_an_engine_is_built_for_is_named():
    page = (ROOT / "docs/how-to/engine.md").read_text("utf-8")
    engines = re.findall(r"\d+\.\d", re.search(r"`--architecture` makes.*: SM(.*)", page)[1])
    assert {*engines, "9.0"} <= set(NAMED)


@pytest.mark.parametrize("architecture", NAMED)
def test_it_compiles_for_each_architecture(architecture):
    cubin, name = compile_kernel(architecture)
    assert cubin.startswith(b"\x7fELF")
    assert b".text." + name in cubin
    assert f"sm_{architecture.replace('.', '')}".encode() in cubin


def test_it_compiles_to_a_kernel_with_one_64_bit_parameter_for_each_argument(monkeypatch):
    real, programs = gpu_resize.Program, []
    monkeypatch.setattr(gpu_resize, "Program", lambda *x: programs.append(x[0]) or real(*x))
    compile_kernel.__wrapped__("7.5")
    count = len(inspect.signature(resize_kernel).parameters)
    assert re.findall(r"\.param \.(\w+) \w+_param_\d+", programs[0]) == ["u64"] * count
    assert "fma" not in programs[0]  # which would round the sums in floats otherwise than the host
