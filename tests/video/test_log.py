"""FFmpeg's log belongs to the whole process, but its errors belong to one video."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import av
import pytest

from tests.clips import film
from yolo_deploy import InputError, frames
from yolo_deploy.video.log import logged_errors


@pytest.fixture(autouse=True)
def _default_settings_afterwards():
    yield
    av.logging.set_level(None)


@pytest.fixture
def whole(tmp_path):
    return film(tmp_path / "whole.mkv", encoder={"bf": "0"})


@pytest.fixture
def cut(whole):
    """It lacks only a part of its last frame, which nothing but the log reports."""
    with av.open(whole) as container:
        last = max(packet.pos for packet in container.demux() if packet.size)
    path = whole.with_name("cut.mkv")
    path.write_bytes(whole.read_bytes()[: last + 6])
    return path


def is_whole(path):
    with suppress(InputError):
        return bool(list(frames(path)))
    return False


@pytest.mark.parametrize("level", [av.logging.PANIC, av.logging.FATAL, av.logging.VERBOSE])
def test_videos_that_are_read_at_once_get_only_their_own_errors(whole, cut, level):
    av.logging.set_level(level)
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(is_whole, [whole, cut, cut] * 4)) == [True, False, False] * 4
    assert (av.logging.get_level(), av.logging.get_skip_repeated()) == (level, True)


def test_nothing_is_logged_unless_the_application_asks(whole, cut, caplog, capfd):
    av.logging.set_level(None)
    data = bytearray(whole.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 300] = bytes(300)  # the decoder's threads complain too
    whole.write_bytes(data)
    assert not is_whole(whole)
    assert not is_whole(cut)
    assert caplog.text == capfd.readouterr().err == ""


def test_an_application_that_wants_only_fatal_errors_gets_those(caplog):
    av.logging.set_level(av.logging.FATAL)
    with logged_errors() as errors, ThreadPoolExecutor(1) as other_thread:
        other_thread.submit(av.logging.log, av.logging.ERROR, "application", "minor")
        other_thread.submit(av.logging.log, av.logging.FATAL, "application", "fatal")
    assert (errors, caplog.messages) == ([], ["fatal"])


def test_an_application_that_asks_gets_the_messages(cut, caplog):
    av.logging.set_level(av.logging.ERROR)
    av.logging.log(av.logging.ERROR, "application", "before")
    assert not is_whole(cut)
    av.logging.log(av.logging.ERROR, "application", "after")
    assert caplog.messages == ["before", "File ended prematurely", "after"]


def test_the_applications_own_repeated_errors_are_not_blamed_on_a_video(whole):
    av.logging.set_level(av.logging.DEBUG)
    for _ in range(3):
        av.logging.log(av.logging.ERROR, "matroska,webm", "File ended prematurely")
    assert is_whole(whole)
