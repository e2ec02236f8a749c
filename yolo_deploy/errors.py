"""The exception behind every expected failure. Anything else that escapes is a bug."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class YoloDeployError(Exception):
    """A failure that the user can put right. Its message names the cause and the way out."""


@contextmanager
def explained(step: str, *kinds: type[Exception]) -> Iterator[None]:
    """Re-raise exceptions of these kinds as a `YoloDeployError` that names the failed step."""
    try:
        yield
    except YoloDeployError:
        raise
    except kinds as error:
        cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
        raise YoloDeployError(f"{step}: {cause}") from error


def listed(items: Sequence[str], most: int = 6) -> str:
    """Join items for a message, cutting a long list short."""
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" + "s" * (number != 1)
