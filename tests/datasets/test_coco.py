import pytest

from tests.datasets.forms import coco, write
from yolo_deploy.datasets import read_labels
from yolo_deploy.errors import InputError


def read(root, section, change):
    document = coco({"a": [("red", 1, 1, 5, 5), ("blue", 2, 2, 9, 9)], "b": []})
    document[section][1] |= change
    return read_labels(write(root, {"a.png": None, "b.png": None, "x.json": document}) / "x.json")


def test_a_crowd_counts_neither_way_and_an_image_may_have_no_objects(tmp_path):
    first, second = read(tmp_path, "annotations", {"iscrowd": 1, "image_id": "0"})
    assert (first.difficult.tolist(), first.crowd_rows) == ([False, True], (1,))
    assert (first.labels, second.labels) == (("red", "blue"), ())


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", {"image_id": 5}, r"annotations\[1\]: no image has the id 5"),
        ("annotations", {"category_id": 5}, r"annotations\[1\]: no category has the id 5"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[1\]\.bbox"),
        ("annotations", {"bbox": [9, 9, -3, 3]}, "is not x, y, width and height"),
        ("images", {"id": 0}, "two images have the id 0"),
        ("images", {"file_name": "lost.png"}, "lists the image 'lost.png'"),
        ("images", {"file_name": ""}, r"images\[1\]\.file_name"),
        ("images", {"width": float("inf")}, r"images\[1\]\.width"),
        ("categories", {"id": 3}, "two categories have the id 3"),
    ],
)
def test_a_broken_file_is_named(tmp_path, section, change, message):
    with pytest.raises(InputError, match=rf"x\.json.*{message}"):
        read(tmp_path, section, change)


def test_an_image_may_not_be_listed_twice(tmp_path):
    with pytest.raises(InputError, match=r"a\.png is labelled twice"):
        read(tmp_path, "images", {"file_name": "a.png"})


@pytest.mark.parametrize("text", ["", "{", "[]", '{"images": []}'])
def test_other_json_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"x\.json is not COCO JSON"):
        read_labels(write(tmp_path, {"x.json": text}) / "x.json")
