"""Spreading the pieces of one call over several threads."""

import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")
Tasks = queue.SimpleQueue[Callable[[], None] | None]


class Threads:
    """The calling thread and `count - 1` helpers. It never waits for a helper to become free.

    A `ThreadPoolExecutor` would not do: it refuses work once the main thread has ended, and Ctrl-C
    in its caller can leave one of its locks held.
    """

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._tasks = Tasks()
        self._helpers = [
            threading.Thread(target=_serve, args=[self._tasks], name="yolo-deploy", daemon=True)
            for _ in range(count - 1)
        ]
        self._stop = weakref.finalize(self, self._tasks.put, None)
        for helper in self._helpers:
            helper.start()

    def map(self, work: Callable[[Piece], Result], pieces: Sequence[Piece]) -> list[Result]:
        """The result of `work` for each piece, in order."""
        waiting = deque(enumerate(pieces))
        done: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()

        def take_pieces() -> None:
            with suppress(IndexError):  # none is left
                while True:
                    index, piece = waiting.popleft()
                    try:
                        done.put((index, work(piece)))
                    except BaseException as error:  # a panic in Rust is no `Exception`
                        done.put(error)

        for _ in range(min(self.count, len(pieces)) - 1):
            self._tasks.put(take_pieces)
        take_pieces()
        results = {}
        for _ in pieces:
            if isinstance(outcome := done.get(), BaseException):
                raise outcome
            results[outcome[0]] = outcome[1]
        return [results[index] for index in range(len(pieces))]

    def close(self) -> None:
        """End the helpers. After this, the calling thread does all the work."""
        self.count = 1
        self._stop()
        for helper in self._helpers:
            helper.join()


def _serve(tasks: Tasks) -> None:
    while task := tasks.get():
        task()
        del task  # it holds the caller's image
    tasks.put(None)  # for the next helper


ONE_THREAD = Threads()
