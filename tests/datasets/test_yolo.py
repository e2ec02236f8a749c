import pytest

from tests.datasets.forms import write
from yolo_deploy.datasets import read_labels
from yolo_deploy.errors import InputError

BOX = "1 0.5 0.5 0.5 0.5"
PAIR = {"images/a.png": None, "labels/a.txt": BOX}


def test_lines_as_tools_write_them_and_an_image_without_a_label_file(tmp_path):
    text = "\ufeff1.0\t.5 0.5  5e-1 0.5 \r\n\r\n0 0.25 0.5 0.5 0.25 0.75 0.75\r\n"
    first, second = read_labels(
        write(tmp_path, PAIR | {"labels/a.txt": text, "images/b.png": None})
    )
    assert (first.labels, first.boxes.tolist()) == ((1, 0), [[10, 5, 30, 15]] * 2)
    assert (second.labels, second.boxes.shape) == ((), (0, 4))


def test_classes_go_by_name_where_there_are_names_and_else_by_index(tmp_path):
    write(tmp_path / "valid", PAIR)
    assert read_labels(tmp_path)[0].class_ids(["yes", "no"]).tolist() == [1]
    with pytest.raises(InputError, match=r"a\.txt: there is no class 1"):
        read_labels(tmp_path)[0].class_ids(["yes"])
    write(tmp_path, {"data.yaml": "val: valid/images\nnames: [no, yes]"})
    for path in (tmp_path, tmp_path / "valid", tmp_path / "valid/images"):
        assert read_labels(path)[0].class_ids(["yes", "no"]).tolist() == [0]


@pytest.mark.parametrize("name", ["Classes.TXT", "pets.names", "data.yml", "pets.yaml"])
def test_names_are_found_in_a_file_of_any_usual_kind(tmp_path, name):
    text = "names: [no, yes]" if name.endswith("ml") else "no\nyes"
    write(tmp_path, PAIR | {name: text, "ci.yml": "test: pytest", "chart.yaml": "{{ a }}: ["})
    assert read_labels(tmp_path)[0].labels == ("yes",)


def test_files_that_disagree_on_the_names_are_named(tmp_path):
    write(tmp_path, PAIR | {"coco.names": "a\nb", "voc.names": "b\na"})
    with pytest.raises(InputError, match=r"coco\.names.*voc\.names.* different class names"):
        read_labels(tmp_path)
    assert read_labels(write(tmp_path, {"classes.txt": "c\nd"}))[0].labels == ("d",)


def test_the_labels_subfolder_may_be_in_another_letter_case(tmp_path):
    write(tmp_path, {"Images/Val/a.png": None, "labels/val/a.txt": BOX})
    assert read_labels(tmp_path)[0].labels == (1,)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (["day/b"], ["b"], r"b\.txt has no image, and .*b\.png has no label file"),
        (["b", "c"], ["x-b", "x-c"], r"no image for 2 label files, such as .*x-b\.txt"),
    ],
)
def test_labels_that_lost_their_images_do_not_leave_them_empty(tmp_path, images, labels, message):
    write(tmp_path, PAIR | {f"images/{name}.png": None for name in images})
    write(tmp_path, {f"labels/{name}.txt": BOX for name in labels})
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path)


def test_the_label_of_a_deleted_image_is_only_mentioned(tmp_path, caplog):
    write(tmp_path, PAIR | {"images/empty.png": None, "labels/gone.txt": BOX})
    assert [sample.labels for sample in read_labels(tmp_path)] == [(1,), ()]
    assert "gone.txt" in caplog.text


@pytest.mark.parametrize(
    ("box", "form"), [("0.2 0.1 0.9 0.6", "two corners"), ("0.1 0.6 0.5 0.3", "top left")]
)
def test_boxes_in_another_form_are_named(tmp_path, box, form):
    write(tmp_path, PAIR | {"labels/a.txt": f"0 {box}\n" * 5})
    with pytest.raises(InputError, match=rf"a\.txt: 5 of the 5 boxes .*{form}"):
        read_labels(tmp_path)
    write(tmp_path, {"labels/a.txt": f"0 {box}\n" * 5 + "0 0.9 0.9 0.2 0.2"})
    assert len(read_labels(tmp_path)[0].boxes) == 6


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 0.5 0.5 0.5", "expected the numbers"),
        ("1 0,5 0,5 0,5 0,5", "expected the numbers"),
        ("cat 0.5 0.5 0.5 0.5", "expected the numbers"),
        ("1 0.5 0.5 0.5 0.5 0.9", "expected the numbers"),
        ("-1 0.5 0.5 0.5 0.5", "expected the numbers"),
        ("1 20 10 8 8", "fractions of the image"),
        ("1 nan 0.5 0.5 0.5", "fractions of the image"),
        ("1 0.5 0.5 -0.1 0.5", "negative size"),
        ("2 0.5 0.5 0.5 0.5", "not among the data's 2 names"),
    ],
)
def test_a_broken_line_is_named(tmp_path, line, message):
    write(tmp_path, PAIR | {"labels/a.txt": f"{BOX}\n{line}", "labels/classes.txt": "a\nb"})
    with pytest.raises(InputError, match=rf"a\.txt, line 2: .*{message}"):
        read_labels(tmp_path)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("d.yaml", "names: [a, b]", "must give the images under"),
        ("d.yaml", "val: [", "not valid YAML"),
        ("d.yaml", "val: val/images\ntrain: images", "names 'val/images', which is not in"),
        ("d.yaml", "val: bare", "no image in .*bare has a label file"),
        ("d.yaml", "val: ../images", "could be"),
        ("d.yaml", "val: images\nkpt_shape: [2, 2]", "keypoint"),
        ("i.csv", "a.png,a.txt\nlost.png,a.txt", "line 2: 'lost.png' is not in"),
        ("i.csv", "a.png,lost.txt", "line 1: 'lost.txt' is not in"),
        ("i.csv", "a.pgn,a.txt", "line 1: expected an image and its label file"),
        ("i.csv", "file,class,x\na.png,cat,3", "line 2: expected an image and its label file"),
        ("i.csv", "a.png,a.txt\na.png,", "line 2: 'a.png' already has other labels"),
        ("i.csv", "", "must have rows"),
    ],
)
def test_a_broken_or_ambiguous_index_is_named(tmp_path, name, text, message):
    write(tmp_path, PAIR)
    root = write(tmp_path / "set", PAIR | {"bare/b.png": None, name: text})
    with pytest.raises(InputError, match=message):
        read_labels(root / name)
