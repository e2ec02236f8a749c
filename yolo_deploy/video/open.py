"""Telling images, videos, cameras and URLs apart, and opening them.

This module needs no PyAV. It imports the modules that do only when a video is opened.
"""

import os
import re
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from yolo_deploy import fork
from yolo_deploy.errors import InputError
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath
from yolo_deploy.images.read import SUFFIXES, check_max_pixels
from yolo_deploy.images.urls import refuse_url, scheme_of
from yolo_deploy.video.animation import Animation
from yolo_deploy.video.frame import Frame, Video

VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx",
    ".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".m2v", ".vob", ".wmv", ".asf", ".flv",
    ".ogv", ".mxf", ".dv", ".dav", ".y4m", ".mjpg", ".mjpeg", ".h264", ".264", ".h265", ".265",
    ".hevc",
}  # fmt: skip
FORKED = "a source cannot be read across a fork; open it in the child"


def frames(source: StrPath | int, *, max_pixels: int | None = None) -> Generator[Frame, None, None]:
    """Yield the frames of a video, an animated image, a camera or a stream.

    Args:
        source: A file's path, a camera's number, or an RTSP or HTTP URL.
        max_pixels: Lowers the limit on the size of a frame, as it does in `load`.

    Yields:
        Upright RGB arrays, uint8 `[H, W, 3]`, with `number` and `time` in seconds. A file gives
        every frame. A live source gives the newest one each time, reconnects when it is lost, and
        ends only when the generator is closed or dropped. A still image gives one frame.

    Raises:
        InputError: The source cannot be opened, has too large a frame or, after its last readable
            frame, is damaged.
        RuntimeFailure: The `video` extra is not installed, or reading began before a fork.
    """
    check_max_pixels(max_pixels)
    if not isinstance(source, str | os.PathLike | int):
        raise InputError(f"a source is a path, a URL or a number, not {type(source).__name__}")
    yield from fork.in_this_process(_read_and_close(open_video(source, max_pixels)), FORKED)


def open_video(source: StrPath | int, max_pixels: int | None = None) -> Video:
    """Open a video file, an animation, a camera or a URL. A `Path` is never taken for a URL."""
    if not isinstance(source, int) and not scheme_of(source) and _is_image(Path(source)):
        return Animation(Path(source), max_pixels)
    require("av")
    from yolo_deploy.video import live, read

    if isinstance(source, str) and scheme_of(source):
        return live.open_url(source, max_pixels)
    if (number := _camera_number(source)) is not None:
        return live.open_camera(number, max_pixels)
    refuse_url(source)
    assert not isinstance(source, int)
    return read.open_file(Path(source), max_pixels)


def is_camera_or_url(source: str) -> bool:
    """Whether `source` is something other than a file, a folder or a glob."""
    return scheme_of(source) is not None or _camera_number(source) is not None


def _read_and_close(video: Video) -> Generator[Frame, None, None]:
    with closing(video):
        yield from video.frames()


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _camera_number(source: StrPath | int) -> int | None:
    if isinstance(source, int):
        return source
    if not isinstance(source, str):
        return None
    if source.isdecimal() and not os.path.lexists(source):  # a folder may be called 0
        return int(source)
    device = re.fullmatch(r"/dev/video(\d+)", source)
    return int(device[1]) if device else None
