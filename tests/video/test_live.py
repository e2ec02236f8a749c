"""Cameras and URLs. Every URL here leads to this test's own server, on loopback."""

import base64
import io
import itertools
import socket
import subprocess
import sys
import threading
import traceback
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.clips import Camera, film, number_in, numbered
from yolo_deploy import InputError, find_files, frames, read_picture
from yolo_deploy.images.urls import without_secrets
from yolo_deploy.video import live

pytestmark = pytest.mark.slow

PROTOCOLS = pytest.mark.parametrize("scheme", ["http", "rtsp"])


@pytest.fixture
def camera():
    with closing(Camera()) as server:
        yield server


def live_url(camera, scheme):
    return f"{scheme}://admin:s3cret@{camera.address}/live"


@PROTOCOLS
def test_a_slow_reader_gets_the_newest_frame(camera, scheme):
    with closing(frames(live_url(camera, scheme))) as source:
        first = next(source)
        start = camera.sent
        camera.wait_until(lambda: camera.sent >= start + 40)
        later = next(source)
    assert first.live
    assert number_in(later) >= start + 20
    assert later.number - first.number == number_in(later) - number_in(first)
    assert later.time > first.time


@PROTOCOLS
def test_a_lost_source_is_connected_again(camera, scheme, caplog):
    with closing(frames(live_url(camera, scheme))) as source:
        before = next(source)
        camera.hang_up()
        camera.wait_until(lambda: not camera.streaming)
        sent = camera.sent
        after = next(frame for frame in source if number_in(frame) >= sent)
    assert after.number > before.number
    assert after.time > before.time
    assert f"lost {scheme}://{camera.address}/live" in caplog.text
    assert "s3cret" not in caplog.text


@PROTOCOLS
def test_leaving_the_loop_hangs_up(camera, scheme):
    for _ in frames(live_url(camera, scheme)):
        break
    camera.wait_until(lambda: not camera.streaming)
    assert "yolo-deploy-live" not in {thread.name for thread in threading.enumerate()}


def test_the_password_reaches_the_camera(camera):
    next(frames(f"rtsp://admin:p%40ss%2F@{camera.address}/live"))
    assert "Basic " + base64.b64encode(b"admin:p@ss/").decode() in camera.logins


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_recording_behind_a_url_gives_every_frame_and_ends(camera, tmp_path, name):
    """The server cannot seek, and the clip is larger than FFmpeg's buffer."""
    noise = np.random.default_rng(0).integers(0, 256, (50, 96, 128, 3), np.uint8)
    camera.files["/clip"] = film(tmp_path / name, draw=noise.__getitem__).read_bytes()
    read = list(itertools.islice(frames(f"http://{camera.address}/clip"), 60))
    assert [frame.number for frame in read] == list(range(50))


@pytest.mark.parametrize("name", ["a.mkv", "a.flv"])
def test_a_recording_that_states_its_duration_needs_no_size(camera, tmp_path, name):
    camera.files["/clip"], camera.sizes = film(tmp_path / name).read_bytes(), False
    read = list(itertools.islice(frames(f"http://{camera.address}/clip"), 60))
    assert [frame.number for frame in read] == list(range(50))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.gif"])
def test_a_still_picture_without_a_size_comes_once(camera, tmp_path, name):
    Image.fromarray(numbered(77)).save(tmp_path / name)
    camera.files["/still"], camera.sizes = (tmp_path / name).read_bytes(), False
    read = itertools.islice(frames(f"http://{camera.address}/still"), 3)
    assert [number_in(frame) for frame in read] == [77]


def test_a_broadcast_that_is_over_is_not_played_again(camera, tmp_path):
    camera.files["/a.ts"] = film(tmp_path / "a.ts").read_bytes()
    camera.files["/a.m3u8"] = b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n" + b"#EXTINF:1,\na.ts\n" * 2
    source = frames(f"http://{camera.address}/a.m3u8")
    assert next(source).live
    camera.files["/a.m3u8"] += b"#EXT-X-ENDLIST\n"
    assert all(frame.number < 100 for frame in source)


def test_a_camera_is_opened_by_its_number(monkeypatch):
    """FFmpeg's test pattern stands in for the device."""
    pattern = ("lavfi", "testsrc=size={}2x16:rate=50,realtime", {})
    monkeypatch.setitem(live.CAMERAS, sys.platform, pattern)
    for source in (3, "3", "/dev/video3"):
        frame = next(frames(source))
        assert (frame.shape, frame.live) == ((16, 32, 3), True)


@pytest.mark.parametrize(
    "url",
    ["http://admin:s3cret@{}/lost", "http://{}/lost?user=admin&pwd=s3cret", "ftp://:s3cret@{}"],
)
def test_a_failure_never_shows_the_password(camera, url):
    with pytest.raises(InputError, match=camera.address) as caught:
        next(frames(url.format(camera.address)))
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("rest", "shown"),
    [
        ("admin:s3cret@127.0.0.1:9/a/1", "127.0.0.1:9/a/1"),
        ("admin:s3@c/r#e?t@127.0.0.1:9/a", "127.0.0.1:9/a"),
        ("127.0.0.1:9/a?user=admin&loginpas=s3cret", "127.0.0.1:9/a"),
        ("127.0.0.1:9/user=admin_password=s3cret_channel=1.sdp", "127.0.0.1:9/user"),
        ("127.0.0.1:9/a?pwd=s3@cret", "..."),
    ],
)
def test_a_url_is_shown_without_its_secrets(rest, shown):
    assert without_secrets(f"RTSP://{rest}") == f"rtsp://{shown}"


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\nhttp://{}/a.ts\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile a.ts\n",
        "ffconcat version 1.0\nfile http://{}/a.ts\n",
    ],
)
@pytest.mark.parametrize("name", ["list.mp4", "list.m3u8"])
def test_what_a_local_file_names_is_not_opened(camera, tmp_path, text, name):
    camera.files["/a.ts"] = film(tmp_path / "a.ts", [0, 40]).read_bytes()
    (tmp_path / name).write_text(text.format(camera.address))
    with pytest.raises(InputError, match="not a video"):
        next(frames(tmp_path / name))
    assert camera.requests == []


def test_a_playlist_behind_a_url_may_name_urls_but_not_local_files(camera, tmp_path):
    camera.files["/a.ts"] = film(tmp_path / "a.ts").read_bytes()
    playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{}\n#EXT-X-ENDLIST\n"
    camera.files["/remote.m3u8"] = playlist.format("a.ts").encode()
    camera.files["/local.m3u8"] = playlist.format((tmp_path / "a.ts").as_uri()).encode()
    assert len(list(frames(f"http://{camera.address}/remote.m3u8"))) == 50
    with pytest.raises(InputError, match="cannot open"):
        next(frames(f"http://{camera.address}/local.m3u8"))


@pytest.mark.parametrize("use", [find_files, read_picture, lambda path: next(frames(path))])
def test_a_url_that_was_made_a_path_is_neither_opened_nor_shown_whole(camera, use):
    with pytest.raises(InputError, match=f"^rtsp://{camera.address}/live is a URL"):
        use(Path(live_url(camera, "rtsp")))
    assert camera.requests == []


FORK = """
import os, signal, sys, yolo_deploy
sources = [yolo_deploy.frames(source) for source in sys.argv[1:]]
for source in sources:
    next(source)
if not (child := os.fork()):
    signal.alarm(30)  # ends a child that hangs
    try:
        next(sources[0])
    except yolo_deploy.RuntimeFailure:
        sys.exit(len(list(yolo_deploy.frames(sys.argv[1]))) != 50)
    sys.exit("it was read")
assert os.waitpid(child, 0)[1] == 0
first, second, live = sources
print(len(list(first)), len(list(second)), next(live).live)
"""


def test_a_forked_child_leaves_the_parents_sources_alone(camera, tmp_path):
    clip = film(tmp_path / "a.mp4")
    command = [sys.executable, "-c", FORK, clip, clip, live_url(camera, "rtsp")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.stdout == "49 49 True\n", result.stderr


@pytest.mark.parametrize(
    ("name", "how"),
    [("a.ts", {}), ("a.h264", {}), ("a.mp4", {"muxer": {"movflags": "frag_keyframe+empty_moov"}})],
)
def test_a_recording_without_its_length_is_never_played_again(camera, tmp_path, name, how):
    camera.files["/clip"], camera.sizes = film(tmp_path / name, **how).read_bytes(), False
    with suppress(InputError):  # or it ends, where FFmpeg finds its duration
        for frame in frames(f"http://{camera.address}/clip", timeout=30):
            assert frame.number < 50
    assert camera.requests.count("/clip") <= 3


def multipart(numbers):
    parts = []
    for number in numbers:
        Image.fromarray(numbered(number)).save(file := io.BytesIO(), "JPEG")
        head = b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n" % file.tell()
        parts.append(head + file.getvalue() + b"\r\n")
    return b"".join(parts)


@pytest.mark.parametrize("sizes", [False, True])
@pytest.mark.parametrize("end", [b"", b"--next--\r\n"])
def test_a_recording_in_multipart_mjpeg_ends_in_an_error(camera, sizes, end):
    camera.files["/clip"], camera.sizes = multipart(range(40)) + end, sizes
    with pytest.raises(InputError, match="is a recording that looks like a camera"):
        list(itertools.islice(frames(f"http://{camera.address}/clip", timeout=30), 200))
    assert camera.requests.count("/clip") == 2


@pytest.mark.parametrize("pictures", [[7] * 10, [1] + [7] * 9])
def test_a_camera_with_still_pictures_is_no_recording(camera, pictures):
    camera.files["/clip"], camera.sizes = multipart(pictures), False
    with frames(f"http://{camera.address}/clip", timeout=30) as source:
        assert number_in(next(frame for frame in source if frame.number >= 30)) in pictures


def test_a_source_closes_while_its_server_has_not_answered(monkeypatch):
    monkeypatch.setattr(live, "TIMEOUT_SECONDS", 600)
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = frames(f"http://127.0.0.1:{server.getsockname()[1]}/live")
        reader = threading.Thread(target=list, args=(source,), daemon=True)
        reader.start()
        server.settimeout(30)
        with server.accept()[0]:
            source.close()
            reader.join(30)
            assert not reader.is_alive()
