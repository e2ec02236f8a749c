import threading

import numpy as np
import pytest
from PIL import Image

from yolo_deploy import Detections, InputError, RuntimeFailure
from yolo_deploy.cli.saving import AHEAD, annotate


@pytest.fixture
def files(tmp_path):
    """Each image's width is its number, from 1."""
    for width in range(1, 10):
        Image.new("RGB", (width, 1)).save(tmp_path / f"{width}.png")
    return sorted(tmp_path.iterdir())


def nothing_in(picture):
    return Detections(np.zeros((0, 4)), *[np.zeros(0)] * 3, picture.size)


def test_results_keep_their_order_and_no_file_is_read_again(files):
    second_is_done = threading.Event()

    def predict(picture):
        files[picture.width - 1].unlink()
        if picture.width == 1:
            assert second_is_done.wait(30)
        second_is_done.set()
        if picture.width == 3:
            raise InputError("the wrong size")
        return nothing_in(picture)

    results = list(annotate(files, predict))
    assert str(results.pop(2)) == "the wrong size"
    assert [each.picture.width for each in results] == [1, 2, 4, 5, 6, 7, 8, 9]


def test_few_files_are_read_ahead_and_closing_ends_the_threads(files):
    before, left = set(threading.enumerate()), iter(files)
    results = annotate(left, nothing_in)
    next(results)
    results.close()
    assert list(left) == files[1 + AHEAD :]
    assert set(threading.enumerate()) <= before


def test_a_failure_of_the_runtime_is_raised(files):
    def predict(picture):
        raise RuntimeFailure("the device is lost")

    with pytest.raises(RuntimeFailure, match="lost"):
        next(annotate(files, predict))
