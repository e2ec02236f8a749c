"""What CVAT, Label Studio and Roboflow write, and what they mean by it. Images are 40x20."""

import numpy as np
import pytest
from PIL import Image

from tests.datasets.forms import SIZE, coco, write
from tests.helpers import annotation
from yolo_deploy.datasets import read_labels
from yolo_deploy.datasets.sample import class_names
from yolo_deploy.errors import InputError

BOX = 10, 8, 30, 12
LINE = "0 0.5 0.5 0.5 0.2"
CVAT = (
    "<source><database>Unknown</database><annotation>Unknown</annotation>"
    "<image>Unknown</image></source>"
)
LABEL_STUDIO = "<owner><flickrid>NULL</flickrid><name>Label Studio</name></owner>"


def voc(head, objects):
    return annotation(objects, SIZE).replace("<size>", f"{head}<size>")


def in_voc(fields, attributes):
    more = "".join(f"<{name}>{value}</{name}>" for name, value in fields.items())
    listed = "".join(
        f"<attribute><name>{name}</name><value>{value}</value></attribute>"
        for name, value in attributes.items()
    )
    return {"a.xml": voc(CVAT, [("red", *BOX, more, f"<attributes>{listed}</attributes>")])}


def in_coco(fields, attributes):
    document = coco({"a": [("red", *BOX)]})
    document["annotations"][0] |= {"segmentation": [], "attributes": attributes} | fields
    return {"a.json": document}


def read(root, files):
    return read_labels(write(root, {"a.png": None} | files))[0]


def save_turned(path, size):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("L", size).save(path, exif=exif)


both_formats = pytest.mark.parametrize("form", [in_voc, in_coco])


@both_formats
@pytest.mark.parametrize("degrees", [0.0, 30.0, 90.0, 135.0, 180.0, 300.5, -20])
def test_a_rotated_box_becomes_the_box_around_its_corners(tmp_path, form, degrees):
    turn = np.exp(1j * np.radians(degrees))
    corners = 20 + 10j + turn * np.array([-10 - 2j, 10 - 2j, 10 + 2j, -10 + 2j])
    around = [corners.real.min(), corners.imag.min(), corners.real.max(), corners.imag.max()]
    sample = read(tmp_path / "marked", form({}, {"rotation": degrees}))
    np.testing.assert_allclose(sample.boxes, [around], atol=1e-9)
    oriented = "0 " + " ".join(f"{each.real / 40} {each.imag / 20}" for each in corners)
    np.testing.assert_allclose(read(tmp_path, {"a.txt": oriented}).boxes, [around], atol=1e-9)


def test_a_box_is_rotated_in_pixels_and_follows_its_image(tmp_path):
    fractions = in_coco({"bbox": [0.25, 0.4, 0.5, 0.2]}, {"rotation": 90})
    np.testing.assert_allclose(read(tmp_path, fractions).boxes, [[18, 0, 22, 20]], atol=1e-9)
    write(tmp_path, in_coco({}, {"rotation": 90}))
    save_turned(tmp_path / "a.png", (80, 40))
    np.testing.assert_allclose(read_labels(tmp_path)[0].boxes, [[0, 36, 40, 44]], atol=1e-9)


@both_formats
@pytest.mark.parametrize(
    ("fields", "attributes", "difficult", "crowd_rows"),
    [
        ({}, {"occluded": True, "track_id": 3, "keyframe": True, "outside": False}, [False], ()),
        ({"ignore": 0, "rotation": 0}, {"difficult": "__undefined__"}, [False], ()),
        ({"difficult": 0}, {"difficult": True}, [True], ()),
        ({}, {"difficult": "true"}, [True], ()),
        ({"difficult": 1}, {}, [True], ()),
        ({"ignore": 1}, {}, [True], ()),
        ({}, {"is_crowd": True}, [True], (0,)),
        ({}, {"outside": True}, [], ()),
    ],
)
def test_marks_mean_the_same_in_voc_and_coco(
    tmp_path, form, fields, attributes, difficult, crowd_rows
):
    sample = read(tmp_path, form(fields, attributes))
    assert (sample.difficult.tolist(), sample.crowd_rows) == (difficult, crowd_rows)
    assert sample.boxes.tolist() == [list(BOX)] * len(difficult)


@both_formats
@pytest.mark.parametrize(
    ("fields", "attributes", "message"),
    [
        ({"rotation": 30}, {}, "`rotation` is 30, and tools differ"),
        ({"angle": 0.5}, {}, "`angle` is 0.5"),
        ({}, {"rotation": "left"}, "`rotation` must be a number, not 'left'"),
        ({}, {"rotation": "inf"}, "`rotation` must be a number"),
        ({}, {"difficult": "a bit"}, "`difficult` must be 0 or 1, not 'a bit'"),
    ],
)
def test_a_mark_in_doubt_is_named(tmp_path, form, fields, attributes, message):
    with pytest.raises(InputError, match=rf"a\.(xml|json).*{message}"):
        read(tmp_path, form(fields, attributes))


def test_an_ellipse_is_not_rotated_twice_and_its_crowd_mark_is_mentioned(tmp_path, caplog):
    mask = {"segmentation": {"counts": [800], "size": [20, 40]}, "iscrowd": 1}
    assert read(tmp_path, in_coco(mask, {})).crowd_rows == (0,)
    assert not caplog.text
    sample = read(tmp_path, in_coco(mask, {"occluded": False, "rotation": 30}))
    assert sample.boxes.tolist() == [list(BOX)]
    assert "`iscrowd` on 1 object" in caplog.text


@pytest.mark.parametrize(
    ("head", "start"),
    [(CVAT, 10), (LABEL_STUDIO, 10), ("<source><database>Unknown</database></source>", 9)],
)
def test_voc_pixels_count_from_where_their_tool_does(tmp_path, head, start):
    assert read(tmp_path, {"a.xml": voc(head, [("red", *BOX)])}).boxes[0, 0] == start


def test_objects_inside_another_element_are_read(tmp_path):
    text = voc("", [("red", *BOX)]).replace("<object>", "<all><object>")
    assert read(tmp_path, {"a.xml": text.replace("</object>", "</object></all>")}).labels == (
        "red",
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.xml": voc(LABEL_STUDIO, [])}, "polygons or masks"),
        ({"a.xml": voc(CVAT + "<segmented>1</segmented>", [])}, "polygons or masks"),
        ({"a.xml": voc("<object><name>red</name><polygon/></object>", [])}, "<bndbox>, and has 0"),
        ({"a.xml": voc("", [("red", *BOX, "<bndbox/>")])}, "<bndbox>, and has 2"),
        ({"a.xml": voc("", [("red", 0, 0, 0, 0)])}, "all zeros"),
        (in_coco({"bbox": [0, 0, 0, 0]}, {}), "all zeros"),
        (in_coco({"bbox": []}, {}), "bbox"),
        (in_coco({"segmentation": [[1, 1, 5, 1, 5, 5]]}, {"rotation": 9}), "both a polygon and"),
        ({"a.txt": "0 0 0 0 0"}, "all zeros"),
        ({"a.txt": f"{LINE} 1"}, "a track id, a score or a rotation"),
        ({"a.txt": f"{LINE} 0.4 0.5 2 0.6 0.5 1"}, "keypoints"),
        ({"a.txt": f"{LINE} 0.0 0.0 0 0.0 0.0 0"}, "keypoints"),
    ],
)
def test_what_gives_no_certain_box_is_named(tmp_path, files, message):
    with pytest.raises(InputError, match=rf"a\.(xml|json|txt).*{message}"):
        read(tmp_path, files)


def test_keypoints_do_not_pass_for_a_polygon_in_a_part_of_the_data(tmp_path):
    files = {"valid/images/a.png": None, "valid/labels/a.txt": f"{LINE} 0.4 0.5 0.6 0.5"}
    write(tmp_path, files | {"data.yaml": "names: [red]\nkpt_shape: [2, 2]"})
    with pytest.raises(InputError, match=r"data\.yaml describes keypoint"):
        read_labels(tmp_path / "valid")


def test_a_polygon_along_the_edges_does_not_pass_for_keypoints(tmp_path):
    assert read(tmp_path, {"a.txt": "0 0 0 1 0 1 1 0 1 0 0"}).boxes.tolist() == [[0, 0, 40, 20]]


@pytest.mark.parametrize(
    "labels",
    [
        {"a.xml": voc(CVAT, [("red", *BOX)]), "b.xml": voc(CVAT + "<segmented>0</segmented>", [])},
        {"a.xml": voc("", [("red", *BOX)]), "b.xml": "<annotation/>"},
        {"Annotations/a.xml": voc(LABEL_STUDIO, [("red", *BOX)])},
        {"labels/a.txt": LINE, "labels/b.txt": ""},
        {"labels/a.txt": LINE},
        {"labels/a.txt": LINE, "test.csv": "a.png,a.txt\nb.png,"},
        {"result.json": coco({"a": [("red", *BOX)], "b": []})},
    ],
)
def test_an_image_without_objects_is_kept(tmp_path, caplog, labels):
    samples = read_labels(write(tmp_path, {"images/a.png": None, "images/b.png": None} | labels))
    assert [(each.image.stem, len(each.boxes)) for each in samples] == [("a", 1), ("b", 0)]
    assert not caplog.text


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": voc("", [("red", *BOX)]), "b.png": None},
        {"a.xml": voc(LABEL_STUDIO, [("red", *BOX)]), "test/b.png": None},
        {"a.txt": LINE, "later/b.png": None},
    ],
)
def test_an_unlabelled_image_is_left_out_with_a_warning(tmp_path, caplog, files):
    assert len(read_labels(write(tmp_path, {"a.png": None} | files))) == 1
    assert "left out 1 image" in caplog.text
    assert "b.png" in caplog.text


def test_label_studio_states_the_size_of_a_photo_before_its_exif_turn(tmp_path):
    """The same place, on the upright 20x40 photo, as a rectangle and as a polygon."""
    document = coco({"a": [("red", 5, 10, 10, 30), ("red", 10, 5, 20, 15)]})
    document["annotations"][1]["segmentation"] = [[10, 5, 20, 5, 20, 15]]
    write(tmp_path, {"result.json": document | {"info": {"contributor": "Label Studio"}}})
    save_turned(tmp_path / "a.png", SIZE)
    assert read_labels(tmp_path)[0].boxes.tolist() == [[5, 10, 10, 30]] * 2


@pytest.mark.parametrize(("listed", "label"), [("cat\ndog", "dog"), ("Cat\nDog", "Cat")])
def test_label_studios_ids_hold_until_its_class_list_is_edited(tmp_path, listed, label):
    notes = {"categories": [{"id": 1, "name": "cat"}, {"id": 0, "name": "dog"}]}
    files = {"a.txt": LINE, "classes.txt": listed, "notes.json": notes}
    assert read(tmp_path, files).labels == (label,)


@pytest.mark.parametrize("name", ["my-project", "red"])
def test_roboflows_first_category_is_no_class(tmp_path, name):
    document = coco({"a": [("red", *BOX), ("blue", *BOX)]})
    document["categories"].insert(0, {"id": 0, "name": name, "supercategory": "none"})
    assert class_names([read(tmp_path, {"a.json": document})]) == ("blue", "red")
