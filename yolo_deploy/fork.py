"""Surviving `os.fork`.

A forked child inherits the objects of a runtime or a video decoder, but none of their threads.
Using such an object would wait for those threads forever, and so would freeing it. The child
therefore refuses to use what it inherited and never frees it, and can exit or open its own.
"""

import ctypes
import os
import queue
import sys
import threading
import weakref
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Protocol, TypeVar

from yolo_deploy.errors import RuntimeFailure

Item = TypeVar("Item")

PAUSE_WAIT_SECONDS = 10.0  # the thread that forks may itself be in the middle of a batch
OMP_PAUSE_SOFT = 1


class Pausable(Protocol):
    """An object that runs batches in a runtime."""

    def paused(self, timeout: float) -> AbstractContextManager[None]:
        """Wait for the batches that are running, and start none. Raises `queue.Empty` if late."""


_pausables: weakref.WeakSet[Pausable] = weakref.WeakSet()
_generators: weakref.WeakSet[object] = weakref.WeakSet()
_pausables_lock = threading.Lock()
_during_fork = ExitStack()


class Owner:
    """The process that opened something. A forked child that uses it is told `refusal`."""

    def __init__(self, refusal: str) -> None:
        self._process, self._refusal = os.getpid(), refusal

    @property
    def is_this_process(self) -> bool:
        """False in a forked child."""
        return os.getpid() == self._process

    def check(self) -> None:
        """Raise `RuntimeFailure` in a forked child."""
        if os.getpid() != self._process:
            raise RuntimeFailure(self._refusal)


def protect(pausable: Pausable) -> None:
    """Pause this object during every fork, and never free it in the child."""
    with _pausables_lock:
        _pausables.add(pausable)


def in_this_process(
    generator: Generator[Item, None, None], refusal: str
) -> Generator[Item, None, None]:
    """Yield a generator's items and then close it, but only in the process that starts reading.

    In a forked child, the next item raises `RuntimeFailure(refusal)` and the generator's cleanup
    never runs. So the child neither waits for the parent's threads nor closes its connections.
    """
    owner = Owner(refusal)
    _generators.add(generator)
    try:
        for item in generator:
            yield item
            owner.check()
    finally:
        if owner.is_this_process:
            generator.close()


def lock_per_process() -> Callable[[], AbstractContextManager[bool]]:
    """Return a function that gives this process's reentrant lock, as in `with lock():`.

    A child would inherit a plain global lock as held, if another thread held it during the fork.
    """
    locks: dict[int, threading.RLock] = {}
    return lambda: locks.setdefault(os.getpid(), threading.RLock())


def never_free(value: object) -> None:
    """Keep a value until the process ends. A global variable would be freed as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def _before_fork() -> None:
    _pausables_lock.acquire()
    # A running batch holds locks inside its runtime, which the child could never take.
    for pausable in _pausables:
        with suppress(queue.Empty):
            _during_fork.enter_context(pausable.paused(PAUSE_WAIT_SECONDS))
    # In the child, PyTorch would wait for OpenMP's threads. Once stopped, they restart on demand.
    if torch := sys.modules.get("torch._C"):
        with suppress(AttributeError, OSError):  # a build without OpenMP 5
            ctypes.CDLL(torch.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _after_fork() -> None:
    _during_fork.close()
    _pausables_lock.release()


def _after_fork_in_child() -> None:
    for inherited in (*_pausables, *_generators):
        never_free(inherited)
    _after_fork()
    _pausables.clear()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
