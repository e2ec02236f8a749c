"""Padding first and resizing floats, against the code that projects write for them."""

import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.frames import LAYOUTS, LIBRARIES, assert_the_librarys, in_floats, noise
from yolo_deploy.backends.gpu_frames import read_rgb
from yolo_deploy.errors import InputError
from yolo_deploy.images.preprocess import from_network_input, project_pixels, to_network_input
from yolo_deploy.images.read import Turned
from yolo_deploy.spec.spec import Dialect, Size

SIZES = st.builds(Size, st.integers(1, 70), st.integers(1, 70))
TARGETS = st.builds(Size, st.integers(8, 40), st.integers(8, 40))
PLACINGS = st.fixed_dictionaries(
    {
        "letterbox_align": st.sampled_from(["centre", "top-left"]),
        "letterbox_rounding": st.sampled_from(["nearest", "down"]),
    }
)
COLOUR = (9, 99, 255)
NOISE = 0.03  # grey levels, from weights of 15 or 16 bits


def pad_first(**keys):
    return Dialect(name="padded", letterbox=True, pad_first=True, pad_value=COLOUR, **keys)


def really_padded(image, target, letterbox_align, letterbox_rounding):
    """The padded image, and its margins `[[top, bottom], [left, right]]`."""
    ratio = max(Fraction(image.shape[0], target.height), Fraction(image.shape[1], target.width))
    margins = []
    for side, wanted in zip(image.shape, target[::-1], strict=False):
        spare = (round if letterbox_rounding == "nearest" else int)(ratio * wanted) - side
        centred = (spare // 2, spare // 2 if letterbox_rounding == "down" else spare - spare // 2)
        margins.append(centred if letterbox_align == "centre" else (0, spare))
    planes = [np.pad(image[..., at], margins, constant_values=COLOUR[at]) for at in range(3)]
    return np.dstack(planes), margins


@pytest.mark.parametrize("method", LIBRARIES)
@given(source=SIZES, target=TARGETS, placing=PLACINGS)
def test_padding_first_gives_the_pixels_and_boxes_of_a_padded_image(
    method, source, target, placing
):
    image, dialect = noise(*source), pad_first(resize=method, **placing)
    padded, ((top, _), (left, _)) = really_padded(image, target, **placing)
    assert_the_librarys(to_network_input(image, target, dialect), padded, target, method)

    box = np.array([[0.1, 0.2, 0.7, 1.0]])
    seen = (box * np.tile(source, 2) + [left, top] * 2) / np.tile(padded.shape[1::-1], 2)
    np.testing.assert_allclose(from_network_input(seen, source, target, dialect), box)


@pytest.mark.parametrize("method", LIBRARIES)
@given(source=SIZES, target=TARGETS, placing=st.none() | PLACINGS)
def test_a_float_resize_is_pytorchs_and_is_rounded_once(method, source, target, placing):
    image = padded = noise(*source)
    dialect = Dialect(name="floats", resize=method, float_resize=True)
    if placing:
        padded, _ = really_padded(image, target, **placing)
        dialect = pad_first(resize=method, float_resize=True, **placing)
    expected = in_floats(padded, target, method)
    assert np.abs(project_pixels(image, target, dialect) - expected).max() < NOISE
    rounded = to_network_input(image, target, dialect)
    assert np.abs(rounded - expected.clip(0, 255)).max() < 0.5 + NOISE


@pytest.mark.parametrize("source", [(1, 1), (901, 603), (3, 20_000), (20_000, 2), (128, 96)])
def test_a_float_resize_is_torchvisions_and_opencvs(source):
    import cv2
    from torchvision.transforms import Resize

    image, target = noise(*source), Size(64, 48)
    planes = torch.tensor(image).permute(2, 0, 1).double()
    for method, expected in [
        ("pillow", Resize((48, 64))(planes).permute(1, 2, 0).numpy()),
        ("opencv", Resize((48, 64), antialias=False)(planes).permute(1, 2, 0).numpy()),
        ("opencv", cv2.resize(image.astype(np.float32), target)),
    ]:
        dialect = Dialect(name="floats", resize=method, float_resize=True)
        # OpenCV's centres are FP32, which is coarse at 20,000.
        limit = NOISE if max(source) < 1000 else 0.3
        assert np.abs(project_pixels(image, target, dialect) - expected).max() < limit


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("method", LIBRARIES)
@pytest.mark.parametrize("source", [(37, 20), (20, 37), (24, 18)])
def test_every_layout_and_a_turned_photo_give_the_same_pixels(method, floats, source):
    image, target = noise(*source), Size(24, 18)
    stretched = Dialect(name="stretched", resize=method, float_resize=floats)
    others = [read_rgb(view(store(image)), color, None) for store, view, color in LAYOUTS.values()]
    others += [Image.fromarray(image), Turned(Image.fromarray(np.rot90(image)), 6)]
    for dialect in (stretched, pad_first(resize=method, float_resize=floats)):
        expected = to_network_input(image, target, dialect)
        for other in others:
            np.testing.assert_array_equal(to_network_input(other, target, dialect), expected)
        grey = to_network_input(read_rgb(image[..., 1].copy(), "rgb", None), target, dialect)
        np.testing.assert_array_equal(grey[..., 1], expected[..., 1])


def test_a_sliver_is_not_padded_to_a_huge_square():
    with pytest.raises(InputError, match=r"1x100000.*`pad_first`.*100000x100000"):
        to_network_input(noise(1, 100_000), Size(64, 64), pad_first())


@pytest.mark.parametrize("method", LIBRARIES)
def test_the_projects_pixels_need_no_opencv(monkeypatch, method):
    image, target, dialect = noise(50, 31), Size(24, 18), Dialect(name="plain", resize=method)
    expected = LIBRARIES[method](image, target)
    assert np.abs(project_pixels(image, target, dialect) - expected).max() < NOISE
    monkeypatch.setitem(sys.modules, "cv2", None)
    assert np.abs(project_pixels(image, target, dialect) - expected).max() <= 1
