import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.datasets.forms import coco, write
from tests.helpers import annotation
from yolo_deploy.datasets import read_labels
from yolo_deploy.errors import InputError


def save(root, name, size, corners, stated, orientation=1):
    """A 1-based box on an image whose stored pixels are white at (60, 10, 100, 40) of 120x60."""
    picture = Image.new("L", (120, 60))
    picture.paste(255, (60, 10, 100, 40))
    exif = Image.Exif()
    exif[274] = orientation
    picture.resize(size, Image.Resampling.NEAREST).save(root / f"{name}.png", exif=exif)
    (root / f"{name}.xml").write_text(annotation([("a", *corners)], stated))


def assert_on_the_white(samples):
    assert samples
    for sample in samples:
        white = ImageOps.exif_transpose(Image.open(sample.image)).getbbox()
        np.testing.assert_allclose(sample.boxes, [white], atol=0.6)


BOX = 61, 11, 100, 40


@pytest.mark.parametrize("size", [(60, 30), (240, 120), (77, 39)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_a_photo_that_was_resized_after_labelling(tmp_path, size, orientation):
    save(tmp_path, "a", size, BOX, (120, 60), orientation)
    assert_on_the_white(read_labels(tmp_path))


def test_a_tool_that_ignores_exif(tmp_path):
    for orientation in range(1, 9):
        save(tmp_path, orientation, (120, 60), BOX, (120, 60), orientation)
    assert_on_the_white(read_labels(tmp_path))


def test_a_tool_that_follows_exif(tmp_path):
    save(tmp_path, "a", (120, 60), (21, 61, 50, 100), (60, 120), 6)
    save(tmp_path, "b", (120, 60), (21, 21, 60, 50), (120, 60), 3)
    assert_on_the_white(read_labels(tmp_path))
    save(tmp_path, "c", (120, 60), BOX, (120, 60), 8)
    with pytest.raises(InputError, match=r"b\.xml: .* some of these labels follow and some ignore"):
        read_labels(tmp_path)


@pytest.mark.parametrize("stated", [None, (0, 0), (1, 1), (120, 60), (240, 120)])
def test_coordinates_from_0_to_1(tmp_path, stated):
    save(tmp_path, "a", (120, 60), (60 / 120, 10 / 60, 100 / 120, 40 / 60), stated)
    assert_on_the_white(read_labels(tmp_path))


def test_coco_boxes_are_placed_alike(tmp_path):
    document = coco({"a": [("red", 0.25, 0.5, 0.5, 1)], "b": [("red", 20, 20, 40, 40)]})
    document["images"][1] |= {"width": 80, "height": 40}
    write(tmp_path, {"a.png": None, "b.png": None, "x.json": document})
    assert [each.boxes.tolist() for each in read_labels(tmp_path)] == [[[10, 10, 20, 20]]] * 2


@pytest.mark.parametrize(
    ("size", "corners", "stated", "orientation", "message"),
    [
        ((120, 120), BOX, (120, 60), 1, "cropped, stretched or turned"),
        ((60, 120), BOX, (120, 60), 1, "cropped, stretched or turned"),
        ((60, 30), BOX, None, 1, "outside the 60x30 image"),
        ((60, 30), BOX, (60, 30), 1, "outside the 60x30 image"),
        ((120, 60), BOX, (60, 30), 1, "outside the 60x30 image"),
        ((60, 30), (31, 6, 50, 20), (120, 60), 1, "fit both sizes"),
        ((120, 60), (21, 61, 50, 100), (120, 60), 6, "outside the 120x60 image"),
    ],
)
def test_boxes_whose_place_is_not_certain(tmp_path, size, corners, stated, orientation, message):
    save(tmp_path, "a", size, corners, stated, orientation)
    with pytest.raises(InputError, match=rf"a\.xml.*{message}"):
        read_labels(tmp_path)
