import shutil

import pytest

from tests.datasets.forms import write, xml
from yolo_deploy.errors import InputError
from yolo_deploy.training.holdout import split_data


def labelled(root, classes):
    files = {f"{n}.png": None for n in range(len(classes))}
    labels = {f"{n}.xml": xml([(c, 1, 1, 9, 9)] if c else []) for n, c in enumerate(classes)}
    return write(root, files | labels)


def stems(samples):
    return {sample.image.stem for sample in samples}


@pytest.mark.parametrize(("val_split", "kept_apart"), [("val", "2"), (None, "2"), ("test", "3")])
def test_validation_images_are_not_trained_on(tmp_path, val_split, kept_apart):
    lists = {"trainval": "0\n1\n2", "val": "2", "test": "3"}
    write(labelled(tmp_path, "aaaa"), {f"ImageSets/Main/{k}.txt": v for k, v in lists.items()})
    training, validation, _ = split_data(tmp_path, None, val_split, None)
    assert (stems(training), stems(validation)) == ({"0", "1", "2"} - {kept_apart}, {kept_apart})
    with pytest.raises(InputError, match="every training image is also in the val split"):
        split_data(tmp_path, "val", "val", None)


def test_a_copy_of_a_validation_image_is_not_trained_on(tmp_path):
    shutil.copytree(labelled(tmp_path / "valid", "aa"), tmp_path / "train")
    labelled(tmp_path / "train/more", "a")
    write(tmp_path, {"train/more/0.png": None})  # other pixels under a validation image's name
    assert [each.image.parent.name for each in split_data(tmp_path, None, None, None).training] == [
        "more"
    ]


def test_without_a_val_split_a_tenth_is_held_out(tmp_path):
    training, validation, _ = split_data(labelled(tmp_path, "ab" * 15), None, None, None)
    assert (len(validation), len(stems(training) | stems(validation)), len(training)) == (3, 30, 27)
    with pytest.raises(InputError, match="no split 'val'"):
        split_data(tmp_path, None, "val", None)


def test_the_held_out_images_have_objects_and_take_no_class_away(tmp_path):
    labelled(tmp_path, [*"abcdd", *[None] * 5])
    assert [each.labels for each in split_data(tmp_path, None, None, None).validation] == [("d",)]
    training = split_data(tmp_path, None, None, 0.9).training
    assert sorted(each.labels[0] for each in training) == [*"abcd"]


def test_one_image_needs_hold_out_0(tmp_path):
    with pytest.raises(InputError, match="hold_out=0"):
        split_data(labelled(tmp_path, "a"), None, None, None)
    assert split_data(tmp_path, None, None, 0).validation == []
