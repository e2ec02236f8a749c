"""What a forked child must leave alone, since it has the objects and not their threads."""

import ctypes
import os
import weakref
from collections.abc import Generator
from contextlib import closing

from yolo_deploy.errors import RuntimeFailure
from yolo_deploy.video.frame import Footage, Frame

_being_read: weakref.WeakSet[Generator[Frame, None, None]] = weakref.WeakSet()


def never_free(value: object) -> None:
    """Keep it until the process ends. A global variable would be freed as Python exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def frames_for_this_process(footage: Footage) -> Generator[Frame, None, None]:
    """Yield the frames and then close the footage. A forked child does neither.

    There it would wait for the decoder's threads, and move or hang up the parent's source.
    """
    process, frames = os.getpid(), _read_and_close(footage)
    _being_read.add(frames)
    try:
        for frame in frames:
            yield frame
            if os.getpid() != process:
                raise RuntimeFailure("a source cannot be read across a fork; open it in the child")
    finally:
        if os.getpid() == process:
            frames.close()


def _read_and_close(footage: Footage) -> Generator[Frame, None, None]:
    with closing(footage):
        yield from footage.frames()


def _after_fork_in_child() -> None:
    for frames in _being_read:
        never_free(frames)


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_after_fork_in_child)
