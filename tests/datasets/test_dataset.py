import unicodedata

import numpy as np
import pytest

from tests.datasets.forms import NAMES, OBJECTS, per_image, per_split, per_split_coco, write, xml
from yolo_deploy.datasets import read_labels, read_training_labels
from yolo_deploy.errors import InputError

VOC = per_image("JPEGImages/{split}_{name}.png", "Annotations/{split}_{name}.xml")
YOLO = per_image("images/{split}/{name}.png", "labels/{split}/{name}.txt")
FLAT_YOLO = per_image("images/{split}_{name}.png", "labels/{split}_{name}.txt")
ROBOFLOW = per_image("{split}/images/{name}.png", "{split}/labels/{name}.txt")
LISTS = "ImageSets/Main/{split}.txt"
NAMED = "names: [red, green, blue]\n"

# What --data is given, and the files.
FORMS = {
    "voc devkit": ("", VOC | per_split(LISTS, "{split}_{name}\n")),
    "voc devkit's parent": (
        "",
        {f"VOC2007/{k}": v for k, v in (VOC | per_split(LISTS, "{split}_{name}\n")).items()},
    ),
    "voc lists beside Main": ("", VOC | per_split("ImageSets/{split}.txt", "{split}_{name}\r\n")),
    "voc lists of one class": (
        "",
        VOC
        | per_split("ImageSets/Main/red_{split}.txt", "{split}_{name}.png -1\n")
        | per_split("ImageSets/Main/blue_{split}.txt", "{split}_{name}.png  1\n"),
    ),
    "voc lists of two paths": (
        "",
        VOC | per_split("{split}.txt", "./JPEGImages/{split}_{name}.png ./Annotations/x.xml\n"),
    ),
    "voc lists from Windows": (
        "",
        VOC | per_split(LISTS, "C:\\me\\JPEGImages\\{split}_{name}.png\r\n", "\ufeff"),
    ),
    "voc with an empty list and masks": (
        "",
        VOC
        | per_image("SegmentationClass/{split}_{name}.png")
        | per_split(LISTS, "{split}_{name}\n")
        | {
            "ImageSets/Main/test.txt": "",
            "ImageSets/Segmentation/test.txt": "val_1",
            "test_log.txt": "ok",
        },
    ),
    "voc subfolders": (
        "",
        per_image("IMAGES/{split}cam/{name}.PNG", "annotations/{split}cam/{name}.XML")
        | per_split(LISTS, "{split}cam/{name}\n"),
    ),
    "voc split folders": ("", per_image("{split}/{name}.png", "{split}/{name}.xml")),
    "voc split folders inside": (
        "",
        per_image("images/{split}/{name}.png", "annotations/{split}/{name}.png.xml"),
    ),
    "yolo folder": ("", YOLO | {"labels/val/._1.txt": "\0", "runs/val/plot.png": None}),
    "yolo folder with names": ("", ROBOFLOW | {"classes.txt": "red\ngreen\nblue\n"}),
    "yolo beside images": (
        "",
        per_image("obj/{split}_{name}.png", "obj/{split}_{name}.txt")
        | per_split("{split}.txt", "data/obj/{split}_{name}.png\n")
        | {"obj.names": "red\ngreen\nblue"},
    ),
    "roboflow yaml": (
        "data.yaml",
        ROBOFLOW
        | {
            "data.yaml": NAMED
            + "train: ../train/images\nval: ../val/images\ntest: ../test/images\nnc: 3"
        },
    ),
    "ultralytics yaml": (
        "",
        YOLO
        | {
            "pets.yml": "path: /content/pets\ntrain: [images/train]\nval: images/val\ntest:\n"
            "names:\n  2: blue\n  0: red\n  1: green"
        },
    ),
    "yaml of lists": (
        "cfg/data.yaml",
        YOLO
        | per_split("{split}.txt", "./images/{split}/{name}.png\n")
        | {"cfg/data.yaml": NAMED + "path: ..\ntrain: train.txt\nval: val.txt"},
    ),
    "csv": (
        "val.csv",
        FLAT_YOLO | per_split("{split}.csv", "{split}_{name}.png,{split}_{name}.txt\n"),
    ),
    "csv from a spreadsheet": (
        "",
        FLAT_YOLO
        | per_split(
            "{split}.csv", '7;"{split}_{name}.txt"; {split}_{name}.png\r\n;;\r\n', "My data\n;l;i\n"
        ),
    ),
    "coco": (
        "annotations/instances_val2017.json",
        per_image("{split}2017/{name}.png")
        | per_split_coco("annotations/instances_{split}2017.json")
        | {"annotations/captions_val2017.json": {"images": []}},
    ),
    "coco with images/": (
        "val.json",
        per_image("images/{split}/{name}.png")
        | per_split_coco("{split}.json", "D:\\x\\{name}.png"),
    ),
    "roboflow coco": (
        "val/_annotations.coco.json",
        per_image("{split}/{name}.png") | per_split_coco("{split}/_annotations.coco.json"),
    ),
    "roboflow coco's folder": (
        "",
        per_image("{split}/{name}.png") | per_split_coco("{split}/_annotations.coco.json"),
    ),
}


def assert_holds(samples, split):
    assert len(samples) == len(OBJECTS[split])
    for sample, (name, objects) in zip(samples, OBJECTS[split].items(), strict=True):
        assert unicodedata.normalize("NFC", sample.image.stem).endswith(name)
        assert split in str(sample.image.relative_to(sample.image.parents[2]))
        assert [NAMES[index] for index in sample.class_ids(NAMES)] == [o[0] for o in objects]
        np.testing.assert_allclose(sample.boxes, [o[1:] for o in objects], atol=1e-9)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_labels_and_splits(form, tmp_path):
    given, files = FORMS[form]
    path = write(tmp_path / "a [b]", files) / given
    assert_holds(scored := read_labels(path), "val")
    assert_holds(read_labels(path, "Valid"), "val")
    assert_holds(read_labels(path, "train"), "train")
    assert_holds(read_training_labels(path, scored), "train")
    with pytest.raises(InputError, match=r"no split 'test'; it has .*val"):
        read_labels(path, "test")


@pytest.mark.parametrize("form", ["voc devkit", "yaml of lists", "csv", "coco"])
def test_file_names_from_a_mac_and_a_relative_path(form, tmp_path, monkeypatch):
    given, files = FORMS[form]
    write(tmp_path, {unicodedata.normalize("NFD", k): v for k, v in files.items()})
    path = tmp_path / given
    monkeypatch.chdir(path.parent if given else path)
    samples = read_labels(path.relative_to(path.parent if given else path))
    assert [len(sample.labels) for sample in samples] == [2, 1]


def test_a_folder_without_splits_is_used_whole_and_has_no_split(tmp_path):
    files = {
        f"{kind}/1{end}": c
        for kind in ("cat", "train")
        for end, c in [(".png", None), (".xml", xml([]))]
    }
    samples = read_labels(write(tmp_path, files))
    assert len(samples) == 2
    assert read_training_labels(tmp_path, samples) == []
    with pytest.raises(InputError, match="no split 'test'; it has no splits"):
        read_labels(tmp_path, "test")


def test_training_images_are_not_scored_unless_they_are_asked_for(tmp_path):
    write(tmp_path, VOC | {"ImageSets/Main/train.txt": "train_1"})
    with pytest.raises(InputError, match="no test or val split; it has train"):
        read_labels(tmp_path)


def test_missing_training_images_do_not_stop_scoring(tmp_path):
    given, files = FORMS["coco"]
    write(tmp_path, {name: each for name, each in files.items() if "train2017/" not in name})
    assert read_training_labels(tmp_path / given, read_labels(tmp_path / given)) == []


def test_a_link_to_a_folder_is_followed_but_not_in_a_circle(tmp_path):
    store = write(tmp_path / "store", per_image("{split}_{name}.png"))
    root = write(tmp_path / "set", {k: v for k, v in VOC.items() if v})
    (root / "images").symlink_to(store)
    (root / "Annotations" / "up").symlink_to(root)
    assert len(read_labels(root)) == 4


@pytest.mark.parametrize(("name", "message"), [("", "`data` takes"), ("lost", "no such file")])
def test_a_path_without_labels(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        read_labels(write(tmp_path, {"1.png": None}) / name)
