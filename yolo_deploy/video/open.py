"""Opening whatever gives frames: a file, a camera's number or a URL."""

import errno
import functools
import os
import re
import ssl
import sys
import tempfile
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from yolo_deploy.errors import InputError
from yolo_deploy.extras import require
from yolo_deploy.files import StrPath
from yolo_deploy.images.files import check_max_pixels
from yolo_deploy.images.read import SUFFIXES
from yolo_deploy.images.urls import after_scheme, refuse_url, scheme_of, without_secrets
from yolo_deploy.video.animation import Animation
from yolo_deploy.video.decoding import format_of
from yolo_deploy.video.frame import Footage, Frame
from yolo_deploy.video.inherited import frames_for_this_process
from yolo_deploy.video.live import Live
from yolo_deploy.video.read import FORMATS_WITH_LENGTH, UNKNOWN_FRAME_COUNT, Video, open_video_file

if TYPE_CHECKING:
    from av.container import InputContainer

Source = StrPath | int

SECURE_SCHEMES = ("rtsps", "https")
SCHEMES = ("rtsp", "http", *SECURE_SCHEMES)
TIMEOUT_SECONDS = 10.0
NETWORK_OPTIONS = {
    # Without `file`, so that no playlist or redirect leads to this machine's disk.
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,udp,crypto",
    "rtsp_flags": "prefer_tcp",  # UDP loses parts of frames, and stops at firewalls
    "analyzeduration": "1000000",  # microseconds before the first frame, in place of 5 s
    "tls_verify": "1",
}
# FFmpeg's input format, its name for a camera, and its options.
CAMERAS: dict[str, tuple[str, str, dict[str, str]]] = {
    "linux": ("v4l2", "/dev/video{}", {}),
    "darwin": ("avfoundation", "{}:none", {"framerate": "30"}),
    "win32": ("vfwcap", "{}", {}),
}


def frames(source: Source, *, max_pixels: int | None = None) -> Generator[Frame, None, None]:
    """Yield the frames of a video, an animated image, a camera or a stream.

    Args:
        source: A file's path, a camera's number, or an RTSP or HTTP URL.
        max_pixels: Lowers the limit on the size of a frame, as it does in `load`.

    Yields:
        Upright RGB arrays, uint8 `[H, W, 3]`, with `number` and `time` in seconds. A file gives
        every frame. A live source gives the newest one each time, reconnects when it is lost, and
        ends only when the generator is closed or dropped.

    Raises:
        InputError: The source cannot be opened, has too large a frame or, after its last readable
            frame, is damaged.
        RuntimeFailure: The `video` extra is not installed, or reading began before a fork.
    """
    check_max_pixels(max_pixels)
    yield from frames_for_this_process(open_footage(source, max_pixels))


def is_camera_or_url(source: Source) -> bool:
    """Whether `source` is something other than a file, a folder or a glob."""
    return scheme_of(source) is not None or _camera_number(source) is not None


def open_footage(source: Source, max_pixels: int | None = None) -> Footage:
    """Open a source. Only text is ever taken for a URL, and a `Path` never."""
    footage = _open(source)
    footage.max_pixels = max_pixels
    return footage


def _open(source: Source) -> Footage:
    if (number := _camera_number(source)) is not None:
        return _open_camera(number)
    if isinstance(source, str) and scheme_of(source):
        return _open_url(source)
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a source is a path, a URL or a number, not {type(source).__name__}")
    refuse_url(source)
    path = Path(source)
    return Animation(path) if path.suffix.lower() in SUFFIXES else open_video_file(path)


def _camera_number(source: Source) -> int | None:
    if isinstance(source, int):
        return source
    if not isinstance(source, str):
        return None
    if source.isdecimal() and not os.path.lexists(source):  # a folder may be called 0
        return int(source)
    device = re.fullmatch(r"/dev/video(\d+)", source)
    return int(device[1]) if device else None


def _open_camera(number: int) -> Live:
    name = f"camera {number}"
    if sys.platform not in CAMERAS:
        raise InputError(f"cannot open {name}: cameras are not supported on {sys.platform}")
    kind, device, options = CAMERAS[sys.platform]
    connect = functools.partial(_connect, device.format(number), name, options, kind)
    return Live(connect(), connect, name, f"camera-{number}")


def _open_url(url: str) -> Footage:
    name, scheme = without_secrets(url), scheme_of(url)
    if scheme not in SCHEMES:
        raise InputError(f"cannot open {name}: a URL must be one of {', '.join(SCHEMES)}")
    url = f"{scheme}://{after_scheme(url)}"
    try:
        _ = urlsplit(url).port
    except ValueError:
        raise InputError(
            f"cannot open {name}: its port is not a number. In a password, write / as %2F, "
            "? as %3F and # as %23."
        ) from None
    certificates = ssl.get_default_verify_paths().cafile
    options = NETWORK_OPTIONS | ({"ca_file": certificates} if certificates else {})
    connect = functools.partial(_connect, url, name, options)
    stem = "-".join(re.findall(r"[\w.]+", name)[1:])[:100].strip(".").removesuffix(".mp4") or scheme
    container = connect()
    if not _has_an_end(container):
        return Live(container, connect, name, stem)
    if format_of(container) == "mov":
        # An MP4's index may follow its frames. If the server cannot go back, a scratch file can.
        container = (
            connect() if _reaches_its_frames(container) else _download(connect("data"), name)
        )
    return Video(container, name, stem)


def _has_an_end(container: "InputContainer") -> bool:
    """Whether a URL leads to a recording or a still picture, which is read like a file."""
    kind = format_of(container)
    if kind in ("rtsp", "hls", "dash"):
        return bool(container.duration)
    if kind == "mpjpeg":  # some cameras send it with a made-up length
        return False
    lists_its_frames = any(
        0 < video.frames < UNKNOWN_FRAME_COUNT for video in container.streams.video
    )
    states_its_length = kind in FORMATS_WITH_LENGTH and bool(container.duration)
    return (container.size or 0) > 0 or lists_its_frames or states_its_length or kind == "gif"


def _reaches_its_frames(container: "InputContainer") -> bool:
    """Try to read the first packet, and close the container."""
    with container, suppress(require("av").FFmpegError):
        return any(packet.size for packet in container.demux())
    return False


def _download(raw: "InputContainer", name: str) -> "InputContainer":
    """Open an MP4 from a scratch file, which is deleted with the container."""
    av = require("av")
    try:
        with raw:
            scratch = tempfile.TemporaryFile()  # noqa: SIM115
            scratch.writelines(bytes(packet) for packet in raw.demux() if packet.size)
        scratch.seek(0)
        container: InputContainer = av.open(scratch, "r", "mp4", metadata_errors="replace")
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot download {name}: {error.strerror}") from None
    return container


def _connect(
    address: str, name: str, options: dict[str, str], kind: str | None = None
) -> "InputContainer":
    av = require("av")
    try:
        container: InputContainer = av.open(
            address,
            format=kind,
            container_options=options,
            timeout=TIMEOUT_SECONDS,
            metadata_errors="replace",
        )
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "this build of PyAV cannot read it"
        if isinstance(error, av.ExitError):
            cause = f"no answer in {TIMEOUT_SECONDS:g} s"
        elif getattr(error, "errno", None) == errno.EIO and scheme_of(address) in SECURE_SCHEMES:
            cause += ". If its certificate is your own, name that in SSL_CERT_FILE."
        # PyAV's exception holds the address, with its password.
        raise InputError(f"cannot open {name}: {cause}") from None
    return container
