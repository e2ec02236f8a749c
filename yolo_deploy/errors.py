"""The two kinds of expected failure. Anything else that escapes is a bug."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

_on_command_line = False


class YoloDeployError(Exception):
    """The base of `InputError` and `RuntimeFailure`. Its message names the cause and a fix."""

    def __reduce__(self) -> tuple[object, ...]:
        # A copy skips `__init__`, whose arguments in a subclass need not be the message.
        return Exception.__new__, (type(self), *self.args), vars(self)

    @classmethod
    @contextmanager
    def explaining(cls, step: str, *kinds: type[Exception]) -> Iterator[None]:
        """Re-raise exceptions of these kinds as this class, naming the step that failed.

        A `MemoryError` is not the input's fault, so it never becomes an `InputError`.
        """
        try:
            yield
        except YoloDeployError:
            raise
        except kinds as error:
            if isinstance(error, MemoryError) and issubclass(cls, InputError):
                raise
            cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
            raise cls(f"{step}: {cause}") from error


class InputError(YoloDeployError):
    """Something that the caller gave is wrong: an image, a file, a model or an option."""


class UsageError(InputError):
    """An option is wrong, whatever the files hold. A command then ends with status 2."""


class CheckError(InputError):
    """A model ran, and failed a check or a gate.

    Attributes:
        worst_images: For a precision that is too low, the photos with the largest errors.
        keep_fp32: For such a precision, the layers that add the most error, as patterns.
    """

    worst_images: Sequence[str] = ()
    keep_fp32: Sequence[str] = ()


class RuntimeFailure(YoloDeployError):
    """The input was fine, but a runtime, a device or a package failed or is missing."""


def option(name: str, value: object = None) -> str:
    """An option as the caller writes it: `max_det=3` in Python, and `--max-det 3` in a command."""
    if not _on_command_line:
        return f"`{name}`" if value is None else f"`{name}={value!r}`"
    return flag_name(name) if value is None else f"{flag_name(name)} {value}"


def flag_name(name: str) -> str:
    """An option's flag. `model_args` is `--model-arg`, since each use sets one argument."""
    return "--model-arg" if name == "model_args" else "--" + name.replace("_", "-")


@contextmanager
def on_command_line() -> Iterator[None]:
    """While the block runs, messages on every thread name options as flags."""
    global _on_command_line
    _on_command_line = True
    try:
        yield
    finally:
        _on_command_line = False


def printable(text: object) -> str:
    """Escape what a terminal would obey or fail on, as a file's name may hold."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe, lambda found: ascii(found[0])[1:-1], str(text))


def listed(items: Sequence[str], most: int = 6) -> str:
    """Join items for a message, cutting a long list short."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def told_apart(names: Iterable[str]) -> list[str]:
    """The names, with `#2`, `#3` and so on after any that comes again."""
    seen, unique = Counter[str](), []
    for name in names:
        seen[name] += 1
        unique.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return unique


def counted(number: int, noun: str) -> str:
    """`1 image`, `2 images`."""
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
