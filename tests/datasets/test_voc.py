import numpy as np
import pytest

from tests.helpers import annotation, write_voc
from yolo_deploy.datasets import read_labels
from yolo_deploy.datasets.sample import class_names
from yolo_deploy.errors import InputError

PIXELS = np.zeros((8, 8, 3), np.uint8)
HAND = "<part><name>hand</name><bndbox><xmin>9</xmin></bndbox></part>"


@pytest.fixture
def root(tmp_path):
    return write_voc(
        tmp_path,
        {
            "a 1.v2.JPG": (PIXELS, [(" cat\n", 1.5, 2, 7, 8, HAND)]),
            "b.png": (PIXELS, [("dog", 1, 1, 2, 2, "<difficult>1</difficult>")]),
            "empty.jpeg": (PIXELS, []),
        },
    )


def write_split(root, text):
    (root / "ImageSets/Main").mkdir(parents=True)
    (root / "ImageSets/Main/test.txt").write_bytes(text.encode())


@pytest.mark.parametrize("split", [None, "\ufeffa 1.v2\r\n\r\nb.png \r\nempty\r\nb\r\n"])
def test_annotations_as_tools_save_them(root, split):
    (root / "Annotations" / "._b.xml").write_bytes(b"\0")
    if split:
        write_split(root, split)
    first, second, empty = read_labels(root)
    assert (first.labels, first.boxes.tolist()) == (("cat",), [[0.5, 1, 7, 8]])
    assert (first.difficult.tolist(), second.difficult.tolist()) == ([False], [True])
    assert (empty.boxes.shape, empty.image.name) == ((0, 4), "empty.jpeg")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no element"),
        ("<annotation><object>", "no element"),
        ("<html/>", "<html>"),
        (annotation([("cat", "1,5", 1, 2, 2)]), "<xmin> must be a number, not '1,5'"),
        (annotation([("cat", 1, "nan", 2, 2)]), "<ymin>"),
        (annotation([("cat", 5, 1, 2, 2)]), "ends before it starts"),
        (annotation([("", 1, 1, 2, 2)]), "no <name>"),
    ],
)
def test_a_broken_annotation_is_named(root, text, message):
    (root / "Annotations" / "b.xml").write_text(text)
    with pytest.raises(InputError, match=rf"b\.xml: .*{message}"):
        read_labels(root)


def test_an_unknown_class_names_its_file(root):
    with pytest.raises(InputError, match=r"b\.xml: unknown class 'dog'"):
        read_labels(root)[1].class_ids(["cat"])


def test_what_is_missing_is_named(root):
    write_split(root, "b\nlost")
    with pytest.raises(InputError, match="no split 'val'; it has test"):
        read_labels(root, "val")
    with pytest.raises(InputError, match=r"test\.txt lists 'lost'"):
        read_labels(root)
    (root / "ImageSets/Main/test.txt").write_text("b")
    (root / "JPEGImages" / "b.png").unlink()
    with pytest.raises(InputError, match=r"b\.xml: it needs one image"):
        read_labels(root)


def test_classes_that_differ_only_in_case_are_both_named(root):
    (root / "Annotations" / "b.xml").write_text(annotation([("Cat", 1, 1, 2, 2)]))
    samples = read_labels(root)
    with pytest.raises(InputError, match=r"'Cat' \(in .*b\.xml\) and 'cat' \(in .*v2\.xml\)"):
        class_names(samples)
    with pytest.raises(InputError, match=r"b\.xml: the class 'Cat' .* the model's 'cat'"):
        samples[1].class_ids(["cat"])
    assert samples[1].class_ids(["cat", "Cat"]).tolist() == [1]


def test_an_image_of_the_same_name_in_another_folder_is_not_taken(tmp_path):
    for split in ("train", "test"):
        write_voc(tmp_path / split, {"1.png": (PIXELS, [])})
    (tmp_path / "test/JPEGImages/1.png").unlink()
    with pytest.raises(InputError, match=r"1\.xml: it needs one image"):
        read_labels(tmp_path)
