"""Collecting the errors that FFmpeg logs, which for some damage are its only report.

PyAV's log is off by default, and its settings belong to the whole process. So they are changed
only while some thread is inside `logged_errors`, and the application still gets what it asked for.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import av.logging

from yolo_deploy import fork

_lock = fork.lock_per_process()
_listeners = 0
_settings = ExitStack()


@contextmanager
def logged_errors() -> Iterator[list[tuple[str, str]]]:
    """Yield a list that, after the block, holds the errors that FFmpeg logged on this thread.

    An error is the name of the demuxer or decoder, and its message. Never show the message to a
    user, because it may quote a URL with its password. The block must not `yield`.
    """
    errors: list[tuple[str, str]] = []
    with _listening():
        try:
            with av.logging.Capture() as records:
                yield errors
        finally:
            _pass_on(records)
    errors += [(name, message) for level, name, message in records if level <= av.logging.ERROR]


@contextmanager
def _listening() -> Iterator[None]:
    """The first thread to enter changes the settings, and the last to leave restores them."""
    global _listeners
    with _lock():
        if not _listeners:
            # PANIC is as quiet as None. Going back to None would make PyAV print a traceback
            # whenever a decoder's thread is just about to log.
            level = av.logging.get_level() or av.logging.PANIC
            av.logging.set_level(level)
            _settings.enter_context(_with_repeats())
            if level < av.logging.ERROR:
                _settings.enter_context(_with_hidden_errors(level))
        _listeners += 1
    try:
        yield
    finally:
        with _lock():
            _listeners -= 1
            if not _listeners:
                _settings.close()


@contextmanager
def _with_repeats() -> Iterator[None]:
    """Stop PyAV from holding back a repeated message, whose first may be about another video."""
    skipping = av.logging.get_skip_repeated()
    av.logging.set_skip_repeated(False)
    # What was held back comes out with the next message, and must not be blamed on our video.
    with av.logging.Capture() as held_back:
        av.logging.log(av.logging.PANIC, "", "")
    _pass_on(held_back[:-1])
    yield
    av.logging.set_skip_repeated(skipping)


@contextmanager
def _with_hidden_errors(level: int) -> Iterator[None]:
    """Have errors logged, but hide them from an application whose own `level` leaves them out."""
    with av.logging.Capture(local=False) as hidden:
        av.logging.set_level(av.logging.ERROR)
        yield
        if av.logging.get_level() == av.logging.ERROR:  # unless the application has changed it
            av.logging.set_level(level)
    _pass_on(hidden)


def _pass_on(records: list[tuple[int, str, str]]) -> None:
    """Log captured messages again, so that the application gets those that it asked for."""
    for record in records:
        av.logging.log(*record)
