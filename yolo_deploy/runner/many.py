"""`Runner.stream_many`: several sources on one Runner, with one frame of each under way.

A source's next frame is read once its last result has been used. So a camera's frame is its newest,
a fast source cannot crowd out a slow one, and frames that are ready together share a batch.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from yolo_deploy.errors import InputError
from yolo_deploy.images.detections import Detections
from yolo_deploy.runner.scheduler import marks_call
from yolo_deploy.runner.stream import STOP_WAIT_SECONDS, Submit, next_while_open
from yolo_deploy.video.source import Source

log = logging.getLogger(__name__)

OnFailure = Callable[[Any, InputError], None]


class Streamed(NamedTuple):
    """One frame's detections, beside the frame and the source that it came from."""

    source: Any  # as it was given or, for a dict of sources, its key
    frame: Any  # a `Frame`, or whatever your own iterable gave
    detections: Detections


def log_failure(source: object, error: InputError) -> None:
    """The error names the source itself, without any password in its URL."""
    log.warning("a source has failed, and the others go on: %s", error)


def as_they_come(
    sources: Sequence[tuple[Any, Iterable[Any]]],
    submit: Submit,
    check_open: Callable[[], None],
    on_failure: OnFailure,
) -> Generator[Streamed, None, None]:
    """Yield each result as soon as it is ready, until every source has ended or failed."""
    check_open()
    events: queue.SimpleQueue[_Reader] = queue.SimpleQueue()
    readers = [_Reader(key, frames, submit, events) for key, frames in sources]
    failures = 0
    try:
        for reader in readers:
            reader.start()
        running = len(readers)
        while running:
            reader = next_while_open(events, check_open)
            try:
                result = reader.result()
            except InputError as error:
                if (failures := failures + 1) == len(readers) and on_failure is log_failure:
                    raise
                on_failure(reader.key, error)
                result = None
            if result:
                yield result
                reader.turns.put(True)
            else:
                running -= 1
                reader.stop()
    finally:
        for reader in readers:
            reader.stop()
        deadline = time.monotonic() + STOP_WAIT_SECONDS
        for reader in readers:
            if reader.is_alive() and reader is not threading.current_thread():
                reader.join(max(deadline - time.monotonic(), 0))


class _Reader(threading.Thread):
    """Reads one source. It puts itself in `events` whenever it has a result, or has ended."""

    def __init__(
        self,
        key: object,
        frames: Iterable[Any],
        submit: Submit,
        events: "queue.SimpleQueue[_Reader]",
    ) -> None:
        super().__init__(name="yolo-deploy-source", daemon=True)
        self.key, self._frames, self._submit, self._events = key, frames, submit, events
        self.turns: queue.SimpleQueue[bool] = queue.SimpleQueue()  # whether to read another frame
        self._pending: tuple[Any, Future[Detections]] | BaseException | None = None

    def result(self) -> Streamed | None:
        """The latest frame's result, or None at the end. Raises what the source or the call did."""
        if isinstance(self._pending, BaseException):
            raise self._pending
        return self._pending and Streamed(self.key, self._pending[0], self._pending[1].result())

    def stop(self) -> None:
        """End the thread, and hang up a source from `frames`."""
        self.turns.put(False)
        if isinstance(self._frames, Source):
            self._frames.close()

    @marks_call
    def run(self) -> None:
        try:
            for frame in self._frames:
                self._pending = frame, (future := self._submit(frame))
                future.add_done_callback(lambda _: self._events.put(self))
                if not self.turns.get():
                    future.cancel()
                    return
            self._pending = None
        except BaseException as failure:
            self._pending = failure
        self._events.put(self)
