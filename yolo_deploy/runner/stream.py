"""`Runner.stream`: a bounded queue of the scheduler's futures, which one thread keeps filled."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

from yolo_deploy.errors import InputError
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.read import ImageLike
from yolo_deploy.runner.scheduler import marks_call
from yolo_deploy.video.source import Source

Item = TypeVar("Item")
OnError = Literal["raise", "skip", "yield"]
Submit = Callable[[ImageLike], Future[Detections]]

STOP_WAIT_SECONDS = 1.0  # a source that is stuck in a read cannot be interrupted
CHECK_OPEN_SECONDS = 0.1


class _Pending(NamedTuple):
    """A submitted image. Its future is put in `done` once it is complete.

    Ctrl-C during a wait on the future itself could leave its lock held, and a worker stuck on that.
    """

    future: Future[Detections]
    done: queue.SimpleQueue[Future[Detections]]


def in_order(
    images: Iterator[ImageLike],
    submit: Submit,
    check_open: Callable[[], None],
    most_ahead: int,
    errors: OnError,
) -> Generator[Detections | InputError, None, None]:
    """Yield each image's result, while up to `most_ahead` of the next images are read and run."""
    check_open()
    reader = _Reader(images, submit, most_ahead)
    try:
        reader.start()
        while future := reader.next_done(check_open):
            check_open()
            error = future.exception()
            if not isinstance(error, InputError) or errors == "raise":
                yield future.result()
            elif errors == "yield":
                yield error
    finally:
        reader.stop()


@marks_call
def next_while_open(items: queue.SimpleQueue[Item], check_open: Callable[[], None]) -> Item:
    """Wait for an item, unless the Runner is closed meanwhile. A lost camera may never send one."""
    while True:
        check_open()
        with suppress(queue.Empty):
            return items.get(timeout=CHECK_OPEN_SECONDS)


class _Reader(threading.Thread):
    """Reads the source on its own thread, so that a slow source never holds back a result.

    Only this thread ever waits for the consumer, so a stream that is not read holds up no worker.
    """

    def __init__(self, images: Iterator[ImageLike], submit: Submit, most_ahead: int) -> None:
        super().__init__(name="yolo-deploy-source", daemon=True)
        self._images, self._submit, self._most_ahead = images, submit, most_ahead
        self._stopping = self._is_reading = False
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each result
        self._pending: queue.SimpleQueue[_Pending | BaseException] = queue.SimpleQueue()

    @marks_call
    def next_done(self, check_open: Callable[[], None]) -> Future[Detections] | None:
        """Wait for the next image's future, or None at the end. Raises what the source raised."""
        self._requests.put(None)
        pending = next_while_open(self._pending, check_open)
        if isinstance(pending, StopIteration):
            return None
        if isinstance(pending, BaseException):
            raise pending
        return pending.done.get()

    def stop(self) -> None:
        """End the thread, which cancels the images that it has read ahead."""
        self._stopping = True
        self._requests.put(None)
        if isinstance(self._images, Source) and self._is_reading and not self._images.connected:
            self._images.close()  # or the thread would wait for a lost camera for ever
        if self.is_alive() and self is not threading.current_thread():
            self.join(STOP_WAIT_SECONDS)

    @marks_call
    def run(self) -> None:
        try:
            self._read_ahead()
        except BaseException as ending:  # StopIteration, or the source's own failure
            self._pending.put(ending)
        while not self._stopping:
            self._requests.get()
        while not self._pending.empty():
            if isinstance(unwanted := self._pending.get(), _Pending):
                unwanted.future.cancel()

    def _read_ahead(self) -> None:
        ahead, limit = 0, self._most_ahead  # `ahead` is the images taken less the results asked for
        while not self._stopping:
            if ahead >= limit:
                self._requests.get()
                ahead -= 1
                continue
            self._is_reading = True
            image = next(self._images)
            self._is_reading = False
            pending = _Pending(self._submit(image), queue.SimpleQueue())
            pending.future.add_done_callback(pending.done.put)
            self._pending.put(pending)
            ahead += 1
            # A live source's frame grows old while it waits, so none is taken early.
            limit = 0 if getattr(image, "live", False) else self._most_ahead
