"""`--expect` and `identify` on scripts that pad first, resize floats or use a rarer filter."""

import dataclasses

import numpy as np
import pytest
from msgspec import structs
from PIL import Image

from tests.frames import LIBRARIES, in_floats
from tests.random_dialects import RandomNetwork, write_expected, write_photos
from yolo_deploy import InputError
from yolo_deploy.checks.baseline import Baseline
from yolo_deploy.checks.expected import check_expected
from yolo_deploy.checks.expected_file import read_expected
from yolo_deploy.identification import identify_from_detections
from yolo_deploy.spec import reference
from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect, Size, Spec

SIZE = Size(24, 24)
PLAIN = Spec(
    dialect=Dialect(name="plain", channels_first=False, box_activation="sigmoid"),
    names=("a", "b"),
    grid=3,
    size=SIZE,
)
NETWORK = RandomNetwork(PLAIN, np.random.default_rng(0), flat=False)
PADDED = {"letterbox": True, "pad_first": True, "letterbox_rounding": "down", "pad_value": (0,) * 3}
FLOATS = {"float_resize": True}


def run(pixels):
    return NETWORK.run(reference.normalise(pixels, PLAIN.dialect))


def script(path, resize="pillow", float_resize=False, pad_first=False, **_):
    image = np.asarray(Image.open(path))
    top, left = pad_first * (max(image.shape) - np.array(image.shape[:2])) // 2
    image = np.pad(image, [(top, top), (left, left), (0, 0)])
    pixels = in_floats(image, SIZE, resize) if float_resize else LIBRARIES[resize](image, SIZE)
    found = reference.detect(run(pixels[None])[0], PLAIN, 0.1, 0.5).in_pixels(image.shape[1::-1])
    return found._replace(boxes=found.boxes - [left, top, left, top])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"), np.random.default_rng(0), 8)


@pytest.fixture
def expected(photos, tmp_path):
    def expected(keys):
        lists = [script(photo, **keys) for photo in photos]
        return read_expected(write_expected(tmp_path / "mine.jsonl", photos, lists))

    return expected


def check(expected, keys, takes_floats=False):
    spec = structs.replace(PLAIN, dialect=structs.replace(PLAIN.dialect, **keys))
    network = Baseline("m.pt", "fp32", SIZE, run)
    network = dataclasses.replace(network, takes_floats=takes_floats)
    return check_expected(network, Metadata(spec=spec), expected)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        FLOATS,
        {"resize": "pillow-bicubic"},
        {"resize": "opencv", **PADDED},
        {"resize": "opencv-area"},
        {"resize": "opencv-area", **PADDED, **FLOATS},
        {"resize": "opencv", **FLOATS},
        {"resize": "darknet", **FLOATS},
        {"resize": "pillow-bicubic", **PADDED, **FLOATS},
    ],
)
def test_the_scripts_resize_is_identified_and_passes(expected, keys):
    found = identify_from_detections(NETWORK, file := expected(keys), PLAIN.names)
    wanted = structs.replace(PLAIN.dialect, **keys)
    assert found.failure is None
    for key in ("resize", *FLOATS, *PADDED):
        assert getattr(found.spec.dialect, key) == getattr(wanted, key)
    untested = check(file, keys, takes_floats=True).untested
    assert not {"resize", "letterbox", "pad_first", "float_resize", "mean"} & set(untested)


def test_the_record_of_a_float_resize_gives_what_rounding_changes(expected):
    file = expected(FLOATS)
    in_floats, rounded = check(file, FLOATS, takes_floats=True), check(file, FLOATS)
    assert in_floats.score_error == rounded.score_error > 1e-5
    assert in_floats.box_error == rounded.box_error > 1e-5


def test_a_dialect_without_the_scripts_float_resize_passes(expected):
    assert "float_resize" in check(expected(FLOATS), {}, takes_floats=True).untested


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({}, FLOATS, "`float_resize = false` comes much nearer"),
        ({"resize": "pillow-bicubic"}, {}, '`resize = "pillow-bicubic"` comes much nearer'),
        ({"resize": "opencv-area"}, {}, '`resize = "opencv-area"` comes much nearer'),
        (PADDED, PADDED | {"pad_first": False}, "does not find what"),
    ],
)
def test_a_dialect_with_another_resize_is_refused(expected, theirs, ours, message):
    with pytest.raises(InputError, match=message):
        check(expected(theirs), ours, takes_floats=True)
