import os
from pathlib import Path

import pytest

from yolo_deploy import InputError, find_files


@pytest.fixture
def touch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def create(*names):
        for path in map(Path, names):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    return create


@pytest.mark.parametrize("source", ["in", "in/**/*.jpg", "i*/**", "in/**/**/*.jpg"])
def test_each_file_comes_once_under_its_real_name(touch, source):
    touch("in/b.jpg", "in/z/c.jpg", "in/.hidden/d.jpg", "elsewhere/e.jpg", "beside.jpg")
    links = {"here": ".", "again": ".", "up": "..", "a": "z", "a.jpg": "b.jpg", "x": "../elsewhere"}
    for name, target in links.items():
        Path("in", name).symlink_to(target)
    assert list(map(str, find_files(source))) == ["in/b.jpg", "in/x/e.jpg", "in/z/c.jpg"]


def test_a_glob_may_start_with_any_depth(touch):
    touch("a.jpg", "in/b.jpg")
    assert list(map(str, find_files("**/*.jpg"))) == ["a.jpg", "in/b.jpg"]


def test_what_is_skipped_is_counted_and_named(touch, caplog):
    touch("in/a.JPG", "in/a.txt", "in/z.mts", *(f"in/IMG_{n}.HEIC" for n in range(9)))
    assert find_files("in") == [Path("in/a.JPG")]
    (message,) = caplog.messages
    assert all(part in message for part in ("10 files", "IMG_0.HEIC", "z.mts"))


def test_a_folder_with_nothing_to_read_says_what_it_holds(touch):
    touch("in/IMG_1.HEIC")
    with pytest.raises(InputError, match=r"no images in in, only 1 file .*IMG_1\.HEIC"):
        find_files("in")


def test_a_pipe_in_a_folder_is_left_out(tmp_path):
    os.mkfifo(tmp_path / "a.jpg")
    (tmp_path / "b.jpg").touch()
    assert find_files(tmp_path) == [tmp_path / "b.jpg"]
