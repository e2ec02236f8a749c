"""Running the calls that wait together as one batch."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from yolo_deploy.backends.base import Frame
from yolo_deploy.cores import usable_cores
from yolo_deploy.errors import InputError, RuntimeFailure
from yolo_deploy.images.detections import Detections
from yolo_deploy.runner.slots import CLOSED, Slots
from yolo_deploy.spec.tensors import Outputs

MAX_READERS = 8

_this_thread = threading.local()


class Job(NamedTuple):
    """One image that is ready for the graph."""

    pixels: Frame
    thresholds: tuple[float, float]
    finish: Callable[[Outputs, int], Detections | InputError]  # takes its index in the batch


def run_batch(slots: Slots, jobs: Sequence[Job]) -> list[Detections | InputError]:
    """Run 1 to `max_batch` jobs at once, and return each one's result or its own error."""
    outputs = slots.run([job.pixels for job in jobs], [job.thresholds for job in jobs])
    return [job.finish(outputs, index) for index, job in enumerate(jobs)]


class _Call(Future[Detections]):
    """A future whose callbacks cannot end the Batcher's thread, which has other calls to finish."""

    def add_done_callback(self, fn: Callable[[Future[Detections]], object]) -> None:
        def contained(future: Future[Detections]) -> None:
            try:
                fn(future)
            except BaseException as error:
                if isinstance(error, Exception) or not _on_worker_thread():
                    raise
                # A `Future` logs an `Exception` and goes on, but lets SystemExit through.
                raise RuntimeError(f"the callback raised {error!r}, which is ignored") from error

        super().add_done_callback(contained)


class Batcher:
    """Threads that each read an image and then, if a slot is free, run all that are ready.

    So a lone call runs at once, and batches form only while every slot is busy. The threads start
    when they are first needed.
    """

    def __init__(self, slots: Slots) -> None:
        self._slots = slots
        # The pool's own queue would keep a cancelled call's image until its turn.
        self._unfinished: dict[Future[Detections], Callable[[], Job]] = {}
        self._room: queue.SimpleQueue[bool] = queue.SimpleQueue()
        for _ in range((slots.count + 1) * slots.max_batch):  # a batch in each slot, and the next
            self._room.put(True)
        self._ready: queue.Queue[tuple[Future[Detections], Job]] = queue.Queue(slots.max_batch)
        self._idle_slots = threading.Semaphore(slots.count)
        self._workers = ThreadPoolExecutor(
            min(MAX_READERS, usable_cores()) + slots.count,
            thread_name_prefix="yolo-deploy",
            initializer=_mark_worker,
        )
        self._closed = False

    def submit(
        self, read: Callable[[], Job], when_done: Callable[[], None] = lambda: None
    ) -> Future[Detections]:
        """Queue a call, without waiting. `read` is called when there is room for its image."""
        future = _Call()
        future.add_done_callback(self._unfinished.pop)
        future.add_done_callback(lambda _: when_done())
        self._unfinished[future] = read
        try:
            self._workers.submit(self._work, future)
        except RuntimeError as error:
            future.cancel()
            reason = CLOSED if self._closed else f"cannot start the call: {error}"
            raise RuntimeFailure(reason) from error
        return future

    def submit_when_room(self, read: Callable[[], Job]) -> Future[Detections]:
        """Queue a call, but first wait while too many that came this way are unfinished."""
        if _on_worker_thread():  # a callback, which would wait for room that only it can make
            return self.submit(read)
        make_room_once = functools.cache(functools.partial(self._room.put, True))
        for _ in iter(self._room.get, None):  # as in `Slots.use`, so that Ctrl-C loses no place
            try:
                return self.submit(read, when_done=make_room_once)
            except BaseException:
                make_room_once()
                raise
        raise AssertionError("the queue holds no None")

    def cancel_all(self) -> None:
        """Cancel every call that is not yet running."""
        for future in self._unfinished.copy():
            future.cancel()

    def close(self) -> None:
        """Finish the calls that are queued, and end the threads."""
        self._closed = True
        self._workers.shutdown(wait=not _on_worker_thread())

    def _work(self, future: Future[Detections]) -> None:
        if (read := self._unfinished.get(future)) is None:  # it was cancelled
            future.set_running_or_notify_cancel()
            return
        try:
            self._ready.put((future, read()))
        except BaseException as error:
            if future.set_running_or_notify_cancel():
                future.set_exception(error)
        # If every slot is busy, the thread that next frees one finds this job.
        while not self._ready.empty() and self._idle_slots.acquire(blocking=False):
            self._run_ready()

    def _run_ready(self) -> None:
        batch = self._take_ready()
        results: Sequence[Detections | BaseException]
        try:
            results = run_batch(self._slots, list(batch.values())) if batch else []
        except BaseException as error:
            results = [error] * len(batch)
        self._idle_slots.release()  # before the futures' callbacks, which may be slow
        for future, result in zip(batch, results, strict=True):
            if isinstance(result, BaseException):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _take_ready(self) -> dict[Future[Detections], Job]:
        batch: dict[Future[Detections], Job] = {}
        with suppress(queue.Empty):
            while len(batch) < self._slots.max_batch:
                future, job = self._ready.get_nowait()
                if future.set_running_or_notify_cancel():
                    batch[future] = job
        return batch


def _on_worker_thread() -> bool:
    """Whether this is a Batcher's thread, as in a future's callback. It must not wait for calls."""
    return hasattr(_this_thread, "is_worker")


def _mark_worker() -> None:
    _this_thread.is_worker = True
