"""Keeping the service's memory flat over reloads, where the C library is glibc."""

import ctypes
import gc
import sys
from contextlib import suppress

M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Each Runner starts new threads, and a heap for each of them would never shrink again."""
    _call_glibc("mallopt", M_ARENA_MAX, 1)


def return_free_memory() -> None:
    """Give what an old Runner has freed back to the system."""
    gc.collect()
    _call_glibc("malloc_trim", 0)


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            getattr(ctypes.CDLL(None), function)(*arguments)
