"""Cameras and streams, which do not wait for their reader."""

import logging
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing
from typing import TYPE_CHECKING

from yolo_deploy.errors import InputError
from yolo_deploy.extras import require
from yolo_deploy.video.decoding import SHORTEST_FRAME, Decoded, Decoder, format_of
from yolo_deploy.video.frame import Footage, Frame

if TYPE_CHECKING:
    from av.container import InputContainer

log = logging.getLogger(__name__)

FIRST_RETRY_SECONDS = 0.25
LONGEST_RETRY_SECONDS = 4.0
STOP_WAIT_SECONDS = 1.0  # a read from a silent camera cannot be interrupted; it times out later


class Live(Footage):
    """A thread decodes all that arrives and keeps only the newest frame.

    `container` is the first connection. `connect` makes the later ones, or raises `InputError`.
    """

    live = True

    def __init__(
        self,
        container: "InputContainer",
        connect: Callable[[], "InputContainer"],
        name: str,
        stem: str,
    ) -> None:
        self.name, self.stem = name, stem
        self._av, self._container, self._connect = require("av"), container, connect
        self._decoder = Decoder(container, self)
        self._began = time.monotonic()
        self._changed = threading.Condition()
        self._newest: Decoded | None = None
        self._received = 0
        self._lost = self._ended = False
        self._failure: BaseException | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._receive, name="yolo-deploy-live", daemon=True)

    def frames(self) -> Generator[Frame, None, None]:
        """Yield the newest frame, waiting only if it has been yielded already, until the end."""
        self._thread.start()
        seen = 0
        while True:
            with self._changed:
                while self._received == seen and not self._ended and not self._stop.is_set():
                    self._changed.wait()
                newest = self._newest if self._received > seen else None
                seen = self._received
            if self._failure:
                raise self._failure
            if newest is None or self._stop.is_set():
                return
            yield newest.upright(seen - 1, live=True)

    def close(self) -> None:
        """Stop the thread, which hangs up. Any thread may call this."""
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        if self._thread.ident is None:
            self._container.close()
        elif self._thread is not threading.current_thread():
            self._thread.join(STOP_WAIT_SECONDS)

    def _receive(self) -> None:
        try:
            while True:
                with closing(self._container):
                    reason = self._receive_until_lost()
                    of_pictures = format_of(self._container).endswith("_pipe")
                was_a_still = of_pictures and self._received == 1
                if self._stop.is_set() or was_a_still or not self._reconnect(reason):
                    break
        except BaseException as failure:
            self._failure = failure
        with self._changed:
            self._ended = True
            self._changed.notify_all()

    def _receive_until_lost(self) -> str:
        try:
            for decoded in self._decoder:
                if self._stop.is_set():
                    break
                if self._lost:
                    log.info("%s is back", self.name)
                    self._lost = False
                with self._changed:
                    self._newest, self._received = decoded, self._received + 1
                    self._changed.notify_all()
                self._decoder.faults.clear()  # a live picture heals by itself
        except self._av.ExitError:
            return "it went silent"
        except self._av.FFmpegError as error:
            return str(error.strerror)
        return "it ended"

    def _reconnect(self, reason: str) -> bool:
        """Try until the source is back. False if it is closed meanwhile, or is over."""
        if not self._received:
            raise InputError(f"cannot read {self.name}: no frame came before {reason}")
        if not self._lost:
            log.warning("lost %s (%s); reconnecting", self.name, reason)
            self._lost = True
        pause = FIRST_RETRY_SECONDS
        while not self._stop.wait(pause):
            try:
                self._container = self._connect()
                if format_of(self._container) == "hls" and self._container.duration:
                    log.info("%s is over", self.name)  # its playlist is now a recording's
                    break
                self._decoder = Decoder(self._container, self, self._now())
                if not self._stop.is_set():
                    return True
            except InputError:
                pause = min(2 * pause, LONGEST_RETRY_SECONDS)
        self._container.close()
        return False

    def _now(self) -> float:
        """The time for a new connection's first frame: a camera's clock may run ahead of ours."""
        latest = self._newest.time if self._newest else 0.0
        return max(time.monotonic() - self._began, latest + SHORTEST_FRAME)
