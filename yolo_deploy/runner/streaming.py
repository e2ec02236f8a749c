"""Feeding a source's images to a Batcher, and handing the results back in order."""

import queue
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Literal

from yolo_deploy.errors import InputError
from yolo_deploy.images.detections import Detections
from yolo_deploy.images.read import ImageLike
from yolo_deploy.runner.batcher import Batcher, Job
from yolo_deploy.runner.slots import Slots

OnError = Literal["raise", "skip", "yield"]
# A future is put in its mailbox once it is done. Ctrl-C during a wait on the future itself could
# leave its lock held, and a worker stuck on that.
Mailbox = queue.SimpleQueue[Future[Detections]]
# It takes what an image holds at that moment, and returns the function that makes its job.
Take = Callable[[ImageLike], Callable[[], Job]]

STOP_WAIT_SECONDS = 1.0  # a source that is stuck in a read cannot be interrupted


def in_order(
    images: Iterator[ImageLike], take: Take, slots: Slots, errors: OnError
) -> Generator[Detections | InputError, None, None]:
    """Yield each image's result, while the images that follow are read and run."""
    slots.check_process()
    feeder = _Feeder(images, take, slots)
    try:
        feeder.start()
        while future := feeder.next_done():
            error = future.exception()
            if not isinstance(error, InputError) or errors == "raise":
                yield future.result()
            elif errors == "yield":
                yield error
            slots.check_process()
    finally:
        if not slots.inherited:
            feeder.stop()


class _Feeder(threading.Thread):
    """Reads the source on its own thread, so that a slow source never holds back a result."""

    def __init__(self, images: Iterator[ImageLike], take: Take, slots: Slots) -> None:
        super().__init__(name="yolo-deploy-source", daemon=True)
        self._images, self._take = images, take
        self._batcher = Batcher(slots)
        self._most_ahead = 2 * slots.max_batch
        self._stopping = False
        self._requests: queue.SimpleQueue[None] = queue.SimpleQueue()  # one for each result
        self._arrivals: queue.SimpleQueue[Mailbox | BaseException] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self._feed()
        except BaseException as ending:  # StopIteration, or the source's own failure
            self._arrivals.put(ending)

    def next_done(self) -> Future[Detections] | None:
        """Wait for the next image's future, or None at the end. Raises what the source raised."""
        self._requests.put(None)
        arrival = self._arrivals.get()
        if isinstance(arrival, StopIteration):
            return None
        if isinstance(arrival, BaseException):
            raise arrival
        return arrival.get()

    def stop(self) -> None:
        """Drop the images in hand, and end every thread."""
        self._stopping = True
        self._requests.put(None)
        self._batcher.cancel_all()
        self._batcher.close()
        if self.is_alive() and self is not threading.current_thread():
            self.join(STOP_WAIT_SECONDS)

    def _feed(self) -> None:
        ahead, limit = 0, self._most_ahead  # images taken, less results asked for
        while not self._stopping:
            if ahead >= limit:
                self._requests.get()
                ahead -= 1
                continue
            image, mailbox = next(self._images), Mailbox()
            future = self._batcher.submit(self._take(image))
            future.add_done_callback(mailbox.put)
            self._arrivals.put(mailbox)
            ahead += 1
            # A live source's frame grows old while it waits, so none is taken early.
            limit = 0 if getattr(image, "live", False) else self._most_ahead
