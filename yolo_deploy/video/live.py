"""Opening cameras and URLs, and following those that do not wait for their reader."""

import errno
import functools
import logging
import re
import ssl
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from urllib.parse import urlsplit

import av
from av.container import InputContainer

from yolo_deploy.errors import InputError
from yolo_deploy.images.urls import after_scheme, scheme_of, without_secrets
from yolo_deploy.video.frame import Frame, OnSound, Video
from yolo_deploy.video.log import logged_errors
from yolo_deploy.video.read import (
    FORMATS_WITH_DURATION,
    SHORTEST_FRAME,
    UNKNOWN_FRAME_COUNT,
    Decoded,
    DecodedVideo,
    Decoder,
    VideoFile,
    format_of,
)
from yolo_deploy.video.replay import ReplayGuard

log = logging.getLogger(__name__)

# For each system: FFmpeg's input format, its name for a camera, and its options.
CAMERAS: dict[str, tuple[str, str, dict[str, str]]] = {
    "linux": ("v4l2", "/dev/video{}", {}),
    "darwin": ("avfoundation", "{}:none", {"framerate": "30"}),
    "win32": ("vfwcap", "{}", {}),
}
SECURE_SCHEMES = ("rtsps", "https")
SCHEMES = ("rtsp", "http", *SECURE_SCHEMES)
NETWORK_OPTIONS = {
    # Without `file`, so that no playlist or redirect leads to this machine's disk.
    "protocol_whitelist": "http,https,httpproxy,tcp,tls,rtp,udp,crypto",
    "rtsp_flags": "prefer_tcp",  # UDP loses parts of frames, and stops at firewalls
    "analyzeduration": "1000000",  # microseconds before the first frame, in place of 5 s
    "tls_verify": "1",
}
TIMEOUT_SECONDS = 10.0
LEAST_OPENING_SECONDS = 3.0  # opening a stream reads a second of it
FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 4.0
STOP_WAIT_SECONDS = 1.0  # a read from a silent camera cannot be interrupted; it times out later


def open_camera(number: int, max_pixels: int | None, timeout: float | None) -> Video:
    """Open one of this machine's cameras."""
    name = f"camera {number}"
    if sys.platform not in CAMERAS:
        raise InputError(f"cannot open {name}: cameras are not supported on {sys.platform}")
    kind, device, options = CAMERAS[sys.platform]
    connect = functools.partial(_connect, device.format(number), name, options, timeout, kind)
    return LiveVideo(connect(), connect, name, f"camera-{number}", max_pixels, timeout)


def open_url(url: str, max_pixels: int | None, timeout: float | None) -> Video:
    """Open a URL: as a file if it leads to a recording or a picture, and else as a live video."""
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
    host_and_path = "-".join(re.findall(r"[\w.]+", name)[1:])
    stem = host_and_path[:100].strip(".").removesuffix(".mp4") or scheme

    certificates = ssl.get_default_verify_paths().cafile
    options = NETWORK_OPTIONS | ({"ca_file": certificates} if certificates else {})
    connect = functools.partial(_connect, url, name, options, timeout)
    with logged_errors() as errors:
        container = connect()
    if not _has_an_end(container):
        return LiveVideo(container, connect, name, stem, max_pixels, timeout)
    if format_of(container) == "mov":
        # An MP4's index may follow its frames. If the server cannot seek back to them, download it.
        can_seek = _reaches_its_frames(container)
        container = connect() if can_seek else _download(connect("data"), name)
    return VideoFile(Decoder(container, name, max_pixels), stem, errors)


def _connect(
    address: str, name: str, options: dict[str, str], timeout: float | None, kind: str | None = None
) -> InputContainer:
    timeout = min(timeout or TIMEOUT_SECONDS, TIMEOUT_SECONDS)
    try:
        return av.open(
            address,
            format=kind,
            container_options=options,
            timeout=(max(timeout, LEAST_OPENING_SECONDS), timeout),
            metadata_errors="replace",
        )
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "this build of PyAV cannot read it"
        if isinstance(error, av.ExitError):
            cause = f"no answer in {max(timeout, LEAST_OPENING_SECONDS):g} s"
        elif getattr(error, "errno", None) == errno.EIO and scheme_of(address) in SECURE_SCHEMES:
            cause += ". If its certificate is your own, name that in SSL_CERT_FILE."
        # PyAV's exception holds the address, with its password.
        raise InputError(f"cannot open {name}: {cause}") from None


def _has_an_end(container: InputContainer) -> bool:
    """Whether a URL leads to a recording or a still picture, which is read like a file."""
    kind = format_of(container)
    if kind in ("rtsp", "hls", "dash"):
        return bool(container.duration)
    if kind == "mpjpeg":  # some cameras send it with a made-up length
        return False
    lists_its_frames = any(
        0 < video.frames < UNKNOWN_FRAME_COUNT for video in container.streams.video
    )
    states_its_duration = kind in FORMATS_WITH_DURATION and bool(container.duration)
    return (container.size or 0) > 0 or lists_its_frames or states_its_duration or kind == "gif"


def _reaches_its_frames(container: InputContainer) -> bool:
    """Try to read the first packet, and close the container."""
    with container, suppress(av.FFmpegError):
        return any(packet.size for packet in container.demux())
    return False


def _download(raw: InputContainer, name: str) -> InputContainer:
    """Open an MP4 from a scratch file, which is deleted with the container."""
    try:
        with raw:
            scratch = tempfile.TemporaryFile()  # noqa: SIM115
            scratch.writelines(bytes(packet) for packet in raw.demux() if packet.size)
        scratch.seek(0)
        return av.open(scratch, "r", "mp4", metadata_errors="replace")
    except (av.FFmpegError, OSError) as error:
        raise InputError(f"cannot download {name}: {error.strerror}") from None


class LiveVideo(DecodedVideo):
    """A camera or a stream. A thread decodes all that arrives, and keeps only the newest picture.

    `container` is the first connection. `connect` makes the later ones, or raises `InputError`.
    """

    def __init__(
        self,
        container: InputContainer,
        connect: Callable[[], InputContainer],
        name: str,
        stem: str,
        max_pixels: int | None,
        timeout: float | None,
    ) -> None:
        super().__init__(Decoder(container, name, max_pixels, live=True), stem)
        self._connect, self._max_pixels, self._timeout = connect, max_pixels, timeout
        self._guard = ReplayGuard(name)
        self._began = time.monotonic()
        self._lost = False
        self._thread: threading.Thread | None = None
        self._stop = threading.Event()

        # What the thread hands to the reader
        self._changed = threading.Condition()
        self._newest: Decoded | None = None
        self._received = 0
        self._ended = False
        self._failure: BaseException | None = None

    @property
    def connected(self) -> bool:
        return not (self._lost or self._ended)

    def frames(self, on_sound: OnSound | None = None) -> Generator[Frame, None, None]:
        """Yield the newest frame each time. If that has been yielded already, wait for the next."""
        with self._changed:  # or another thread could close the container under the new thread
            if self._stop.is_set():
                return
            self._thread = threading.Thread(
                target=self._receive, args=(on_sound,), name="yolo-deploy-live", daemon=True
            )
            self._thread.start()
        seen = 0

        def has_news() -> bool:
            return self._received > seen or self._ended or self._stop.is_set()

        while True:
            with self._changed:
                if not self._changed.wait_for(has_news, self._timeout):
                    raise InputError(f"{self.name} has sent no frame for {self._timeout:g} s")
                newest = self._newest if self._received > seen else None
                seen = self._received
            if self._failure:
                raise self._failure
            if newest is None or self._stop.is_set():
                return
            yield newest.to_frame(seen - 1, live=True)

    def close(self) -> None:
        """Stop the thread, which hangs up. Any thread may call this."""
        with self._changed:
            if self._stop.is_set():
                return
            self._stop.set()
            self._changed.notify_all()
        if self._thread is None:
            self._decoder.container.close()
        elif self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join(STOP_WAIT_SECONDS)

    def _receive(self, on_sound: OnSound | None) -> None:
        try:
            while True:
                with closing(self._decoder.container):
                    reason = self._receive_until_lost(on_sound)
                was_one_picture = self._decoder.format.endswith("_pipe") and self._received == 1
                if self._stop.is_set() or was_one_picture or not self._reconnect(reason):
                    break
        except BaseException as failure:
            self._failure = failure
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _receive_until_lost(self, on_sound: OnSound | None) -> str:
        """Decode until the connection ends, and return the reason for a message."""
        try:
            for packet in self._guard.packets(self._decoder):
                if self._stop.is_set():
                    break
                with suppress(av.FFmpegError):  # the picture heals at the next key frame
                    for decoded in self._decoder.decode(packet, on_sound):
                        self._hand_over(decoded)
        except av.ExitError:
            return "it went silent"
        except av.FFmpegError as error:
            return str(error.strerror)
        return "it ended"

    def _hand_over(self, decoded: Decoded) -> None:
        if self._lost:
            log.info("%s is back", self.name)
            self._lost = False
        with self._changed:
            self._newest = decoded
            self._received += 1
            self._changed.notify_all()

    def _reconnect(self, reason: str) -> bool:
        """Try until the source is back. Return False if it is over, or is closed meanwhile."""
        if not self._received:
            raise InputError(f"cannot read {self.name}: no frame came before {reason}")
        if not self._lost:
            log.warning("lost %s (%s); reconnecting", self.name, reason)
            self._lost = True
        pause = FIRST_RETRY_SECONDS
        while not self._stop.wait(pause):
            try:
                container = self._connect()
                if format_of(container) == "hls" and container.duration:
                    log.info("%s is over", self.name)  # its playlist has become a recording's
                    container.close()
                    return False
                self._decoder = Decoder(
                    container, self.name, self._max_pixels, live=True, start=self._now()
                )
                return True
            except InputError:
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        return False

    def _now(self) -> float:
        """The time for a new connection's first frame. A camera's clock may run ahead of ours."""
        latest = self._newest.time if self._newest else 0.0
        return max(time.monotonic() - self._began, latest + SHORTEST_FRAME)
