"""Giving the event loop the CPU time that it needs to refuse a flood of requests quickly."""

import os
import sys
import threading
import time
from contextlib import suppress

import psutil

NICER_BY = 10  # which gives a thread about a ninth of the loop's share of a core
REPEAT_SECONDS = 1  # the Runner starts threads as it needs them, and a reload replaces them


class Priority:
    """Puts the event loop ahead of the threads that detect, which would leave it too little time.

    Only a privileged process could undo this, so it is left until the queue is full.
    """

    def __init__(self) -> None:
        self._due = time.monotonic()

    def put_this_thread_first(self) -> None:
        """Lower the priority of every other thread. Only Linux has a priority for each thread."""
        if sys.platform != "linux" or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + REPEAT_SECONDS
        own = threading.get_native_id()
        niceness = os.getpriority(os.PRIO_PROCESS, own) + NICER_BY
        for other in {thread.id for thread in psutil.Process().threads()} - {own}:
            with suppress(OSError):  # it has ended, or its priority is lower already
                os.setpriority(os.PRIO_PROCESS, other, niceness)
