"""Keeping glibc from holding on to the copies of the weights that a runtime makes and drops."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TRIM_EVERY_SECONDS = 0.05


@contextmanager
def returning_memory() -> Iterator[None]:
    """Hand freed memory back to the system during the block. No setting of the process changes."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    trim, done = ctypes.CDLL(None).malloc_trim, threading.Event()

    def keep_trimming() -> None:
        while not done.wait(TRIM_EVERY_SECONDS):
            trim(0)

    (trimmer := threading.Thread(target=keep_trimming, name="yolo-deploy-trim")).start()
    try:
        yield
    finally:
        done.set()
        trimmer.join()
        trim(0)
