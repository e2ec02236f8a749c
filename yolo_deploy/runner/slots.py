"""Sharing one backend between threads, and closing it when none is using it."""

import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from yolo_deploy.backends.base import Backend, Frame
from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.runner import forks
from yolo_deploy.spec.tensors import Outputs

Result = TypeVar("Result")

CLOSED = "this Runner is closed"


class Slots:
    """A backend has `concurrency` slots, and each runs one batch at a time."""

    def __init__(self, backend: Backend) -> None:
        self.count = backend.settings.concurrency
        self.max_batch = backend.metadata.max_batch
        self._backend: Backend | None = backend
        self._process = os.getpid()
        self._free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(self.count):
            self._free.put(slot)
        self._pausing = threading.Lock()
        self._release = weakref.finalize(self, backend.close)
        self._release.atexit = False
        forks.protect(self)

    @property
    def inherited(self) -> bool:
        """Whether this process is a forked child of the one that opened the backend."""
        return os.getpid() != self._process

    def check_process(self) -> None:
        """Raise `RuntimeFailure` in a forked child, which has none of the backend's threads."""
        if self.inherited:
            raise RuntimeFailure("a Runner cannot be used across a fork; call load() in the child")

    def run(self, images: Sequence[Frame], thresholds: Sequence[tuple[float, float]]) -> Outputs:
        """Run one batch, with thresholds for each image."""
        rows = np.array(thresholds, np.float32)
        return self.use(lambda backend, slot: backend.run(images, rows, slot))

    def use(self, work: Callable[[Backend, int], Result]) -> Result:
        """Wait for a free slot, and call `work` with the backend and that slot."""
        self.check_process()
        # Ctrl-C can strike between a call and the `try` after it, and the slot would be lost for
        # good. It cannot strike between a `for` and its body.
        for slot in iter(self._free.get, None):
            try:
                if (backend := self._backend) is None:
                    break
                return work(backend, slot)
            finally:
                self._free.put(slot)
        raise RuntimeFailure(CLOSED)

    @contextmanager
    def paused(self, timeout: float | None = None) -> Iterator[None]:
        """Wait for the batches that are running, and start none. Raises `queue.Empty` if late."""
        held = []
        with self._pausing:  # two threads that each held some slots would wait for each other
            try:
                for _ in range(self.count):
                    held.append(self._free.get(timeout=timeout))
                yield
            finally:
                for slot in held:
                    self._free.put(slot)

    def close(self) -> None:
        """Wait for the batches that are running, then free the backend."""
        self._backend = None
        with self.paused():
            self._release()
