"""Keeping the service's memory flat over reloads, where the C library is glibc."""

import ctypes
import gc
import sys
from contextlib import suppress

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def keep_heaps_small() -> None:
    """glibc would let each thread's heap keep up to 64 MB, and each Runner starts new threads."""
    _call_glibc("mallopt", M_TRIM_THRESHOLD, 4 * 2**20)
    _call_glibc("mallopt", M_MMAP_THRESHOLD, 16 * 2**20)  # the first call has fixed it at 128 KB


def return_free_memory() -> None:
    """Give what an old Runner has freed back to the system."""
    gc.collect()
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            getattr(ctypes.CDLL(None), function)(*arguments)
