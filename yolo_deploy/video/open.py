"""Telling images, videos, cameras and URLs apart, and opening them.

This module needs no PyAV. It imports the modules that do only when a video is opened.
"""

import os
import re
from pathlib import Path

from yolo_deploy.extras import require
from yolo_deploy.files import StrPath
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.images.urls import refuse_url, scheme_of
from yolo_deploy.video.animation import Animation
from yolo_deploy.video.frame import Video

VIDEO_SUFFIXES = {
    ".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx",
    ".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".m2v", ".vob", ".wmv", ".asf", ".flv",
    ".ogv", ".mxf", ".dv", ".dav", ".y4m", ".mjpg", ".mjpeg", ".h264", ".264", ".h265", ".265",
    ".hevc",
}  # fmt: skip


def open_video(
    source: StrPath | int, max_pixels: int | None = None, timeout: float | None = None
) -> Video:
    """Open a video file, an animation, a camera or a URL. A `Path` is never taken for a URL."""
    if not isinstance(source, int) and not scheme_of(source) and _is_image(Path(source)):
        return Animation(Path(source), max_pixels)
    require("av")
    from yolo_deploy.video import live, read

    if isinstance(source, str) and scheme_of(source):
        return live.open_url(source, max_pixels, timeout)
    if (number := _camera_number(source)) is not None:
        return live.open_camera(number, max_pixels, timeout)
    refuse_url(source)
    assert not isinstance(source, int)
    return read.open_file(Path(source), max_pixels)


def is_camera_or_url(source: str) -> bool:
    """Whether `source` is something other than a file, a folder or a glob."""
    return scheme_of(source) is not None or _camera_number(source) is not None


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
