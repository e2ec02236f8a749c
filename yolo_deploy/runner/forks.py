"""Keeping a forked child alive. It inherits the runtimes' thread pools without their threads."""

import ctypes
import os
import queue
import sys
import threading
import weakref
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Protocol

from yolo_deploy.video.inherited import never_free

PAUSE_WAIT_SECONDS = 10.0  # the thread that forks may itself be in the middle of a batch
OMP_PAUSE_SOFT = 1


class Pausable(Protocol):
    def paused(self, timeout: float) -> AbstractContextManager[None]:
        """Wait for the batches that are running, and start none. Raises `queue.Empty` if late."""


_owners: weakref.WeakSet[Pausable] = weakref.WeakSet()
_lock = threading.Lock()
_during_fork = ExitStack()


def protect(owner: Pausable) -> None:
    """Pause the owner of a backend during every fork, and never free it in the child."""
    with _lock:
        _owners.add(owner)


def _before_fork() -> None:
    _lock.acquire()
    # A running batch holds locks inside its runtime, which the child could never take.
    for owner in _owners:
        with suppress(queue.Empty):
            _during_fork.enter_context(owner.paused(PAUSE_WAIT_SECONDS))
    # PyTorch's OpenMP would wait in the child for this thread's helpers. They restart on demand.
    if torch := sys.modules.get("torch._C"):
        with suppress(AttributeError, OSError):  # a build without OpenMP 5
            ctypes.CDLL(torch.__file__).omp_pause_resource_all(OMP_PAUSE_SOFT)


def _after_fork() -> None:
    _during_fork.close()
    _lock.release()


def _after_fork_in_child() -> None:
    for owner in _owners:
        never_free(owner)  # freeing a backend joins its threads, which are not here
    _after_fork()
    _owners.clear()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork_in_child
    )
