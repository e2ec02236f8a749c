"""Preparing items on other threads while the caller's thread runs the ones that are ready."""

import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from yolo_deploy.errors import YoloDeployError

Item = TypeVar("Item")
Ready = TypeVar("Ready")
Result = TypeVar("Result")

MAX_WORKERS = 8
STOP_WAIT_SECONDS = 1.0  # a source that is stuck in a read cannot be interrupted


def pipelined(
    items: Iterator[Item],
    prepare: Callable[[Item], Ready],
    run: Callable[[list[Ready]], Sequence[Result | YoloDeployError]],
    *,
    batch: int,
    raising: bool,
) -> Generator[Result | YoloDeployError, None, None]:
    """Yield results in order, with at most `2 * batch` items in hand.

    It never waits to fill a batch, so a live source gets each result as soon as there is one.
    """
    room, stop = threading.Semaphore(2 * batch), threading.Event()
    arrivals: queue.SimpleQueue[Future[Ready] | BaseException] = queue.SimpleQueue()
    workers = ThreadPoolExecutor(min(MAX_WORKERS, os.cpu_count() or 1), "yolo-deploy-prepare")

    def feed() -> None:
        try:
            while room.acquire() and not stop.is_set():
                arrivals.put(workers.submit(prepare, next(items)))
        except BaseException as ending:  # StopIteration, or the source's own failure
            arrivals.put(ending)

    feeder = threading.Thread(target=feed, name="yolo-deploy-feed", daemon=True)
    feeder.start()
    waiting: deque[Future[Ready] | BaseException] = deque()
    try:
        while not isinstance(
            head := waiting.popleft() if waiting else arrivals.get(), StopIteration
        ):
            if isinstance(head, BaseException):
                raise head
            results: Sequence[Result | YoloDeployError]
            if isinstance(error := head.exception(), YoloDeployError):
                results = [error]
            else:
                waiting.extend(arrivals.get() for _ in range(arrivals.qsize()))
                results = run([head.result(), *_take_ready(waiting, batch - 1)])
            for result in results:
                if raising and isinstance(result, YoloDeployError):
                    raise result
                room.release()
                yield result
    finally:
        stop.set()
        room.release()
        workers.shutdown(cancel_futures=True)
        feeder.join(STOP_WAIT_SECONDS)


def _take_ready(waiting: deque[Future[Ready] | BaseException], most: int) -> Iterator[Ready]:
    for _ in range(min(most, len(waiting))):
        if (
            isinstance(future := waiting[0], BaseException)
            or not future.done()
            or future.exception()
        ):
            return
        waiting.popleft()
        yield future.result()
