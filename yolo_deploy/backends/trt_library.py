"""`tensorrt` or `tensorrt_rtx`, with its log turned into exceptions."""

import functools
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from yolo_deploy.errors import RuntimeFailure, YoloDeployError
from yolo_deploy.extras import require
from yolo_deploy.spec.metadata import Builder

OLDEST = (10, 3)

Value = TypeVar("Value")


class Library:
    """One of the two libraries: its module, version and logger."""

    def __init__(self, name: Builder) -> None:
        self.name, self.rtx = name, name == "tensorrt-rtx"
        self.api: Any = require(name)
        self.version: str = self.api.__version__
        if not self.rtx and tuple(map(int, self.version.split(".")[:2])) < OLDEST:
            raise RuntimeFailure(f"TensorRT {self.version} is too old; 10.3 or later is needed")
        self.errors: deque[str] = deque(maxlen=10)
        errors, base = self.errors, self.api.ILogger

        class Logger(base):  # type: ignore[misc, valid-type]
            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(base.Severity.ERROR):
                    errors.append(message)

        self.logger = Logger()

    def check(
        self,
        result: Value | None,
        step: str,
        advice: str = "",
        kind: type[YoloDeployError] = RuntimeFailure,
    ) -> Value:
        """TensorRT fails by returning None or False, and gives the reason only to its logger."""
        if result is None or result is False:
            reasons = " ".join(self.errors) or "no reason was logged"
            self.errors.clear()
            raise kind(f"{self.name} {self.version} cannot {step}: {reasons}{advice}")
        return result


@contextmanager
def signals_put_off() -> Iterator[None]:
    """Run signal handlers after the block. Inside the logger, TensorRT would swallow Ctrl-C."""
    handlers: dict[int, Callable[..., object]] = {}
    received: list[int] = []
    if threading.current_thread() is threading.main_thread():  # they run on no other
        present = {number: signal.getsignal(number) for number in signal.valid_signals()}
        handlers = {number: handler for number, handler in present.items() if callable(handler)}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: received.append(number))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            handlers[number](number, None)


@functools.cache  # TensorRT keeps the first logger that it is given, for the life of the process
def library(name: Builder) -> Library:
    """Import a library. Raises `RuntimeFailure` if it is missing or too old."""
    return Library(name)
