"""`frames`, and the `Source` that it returns. This module needs no PyAV."""

import math
import numbers
import os
import threading
from collections.abc import Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import closing, suppress
from typing import Any, Self

from yolo_deploy import fork
from yolo_deploy.errors import InputError, option
from yolo_deploy.files import StrPath
from yolo_deploy.images.read import check_max_pixels
from yolo_deploy.video.frame import Frame, Video
from yolo_deploy.video.open import open_video

FORKED = "a source cannot be read across a fork; open it in the child"


def frames(
    source: StrPath | int, *, max_pixels: int | None = None, timeout: float | None = None
) -> "Source":
    """Read the frames of a video, an animated image, a camera or a stream.

    The source is opened when its first frame is asked for, and any error is raised from then on.

    Args:
        source: A file's path, a camera's number, or an RTSP or HTTP URL.
        max_pixels: Lowers the limit on the size of a frame, as it does in `load`.
        timeout: The most seconds to wait for a live source's next frame. By default a source that
            is lost is waited for until it is back.

    Returns:
        A generator of upright RGB arrays, uint8 `[H, W, 3]`, with `number` and `time` in seconds. A
        file gives every frame. A live source gives the newest one each time, reconnects when it is
        lost, and ends only when it is closed or dropped. A still image gives one frame.

    Raises:
        InputError: The source cannot be opened, has too large a frame, has given no frame in
            `timeout` seconds or, after its last readable frame, is damaged.
        RuntimeFailure: The `video` extra is not installed, or reading began before a fork.
    """
    return Source(source, max_pixels, timeout)


class Source(Generator[Frame, None, None]):
    """What `frames` returns: a generator that any thread may close, and a context manager."""

    def __init__(self, source: StrPath | int, max_pixels: int | None, timeout: float | None):
        # The generator does not refer to this object, so dropping this object closes it at once.
        self._reading = _Reading()
        read = self._reading.frames(source, max_pixels, timeout)
        self._frames = fork.in_this_process(read, FORKED)

    @property
    def connected(self) -> bool:
        """Whether the source is open and, if it is live, is not lost at this moment."""
        video = self._reading.video
        return bool(video and video.connected and not self._reading.closed)

    def close(self) -> None:
        """Hang up. A thread that is waiting for a frame then sees the source end."""
        reading = self._reading
        reading.closed = True
        if reading.process == os.getpid():
            reading.opening.cancel()
            if (video := reading.video) and video.live:
                video.close()
        with suppress(ValueError):  # another thread is inside the generator, and will end it
            self._frames.close()

    def send(self, value: None) -> Frame:
        """The next frame, as from `next`."""
        return next(self._frames)

    def throw(self, *exception: Any) -> Frame:
        """As in any generator."""
        return self._frames.throw(*exception)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class _Reading:
    """What the thread that reads a source shares with those that close it or ask about it."""

    def __init__(self) -> None:
        self.opening: Future[Video] = Future()
        self.video: Video | None = None
        self.closed = False
        self.process = 0

    def frames(
        self, source: StrPath | int, max_pixels: int | None, timeout: float | None
    ) -> Generator[Frame, None, None]:
        check_max_pixels(max_pixels)
        if not isinstance(source, str | os.PathLike | int):
            raise InputError(f"a source is a path, a URL or a number, not {type(source).__name__}")
        if timeout is not None and not (
            isinstance(timeout, numbers.Real) and 0 < timeout < math.inf
        ):
            raise InputError(f"{option('timeout')} must be a positive number, not {timeout!r}")
        self.process = os.getpid()
        if self.closed:
            return
        arguments = source, max_pixels, timeout
        threading.Thread(target=self._open, args=arguments, daemon=True).start()
        try:
            with closing(self.opening.result()) as video:
                self.video = video
                with closing(video.frames()) as read:
                    while not self.closed and (frame := next(read, None)) is not None:
                        yield frame
        except (CancelledError, InputError):
            if not self.closed:  # or else nobody wants the source that failed to open
                raise
        finally:
            self.opening.cancel()
            self.video = None

    def _open(self, source: StrPath | int, max_pixels: int | None, timeout: float | None) -> None:
        """Runs on a thread of its own, since nothing interrupts FFmpeg while it connects."""
        try:
            video = open_video(source, max_pixels, timeout)
        except BaseException as error:
            with suppress(InvalidStateError):
                self.opening.set_exception(error)
            return
        try:
            self.opening.set_result(video)
        except InvalidStateError:  # the source was closed meanwhile
            video.close()
