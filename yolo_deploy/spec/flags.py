"""Declaring an option once, for both Python and the command line.

    @dataclass(frozen=True, kw_only=True)
    class TrainOptions(Options):
        epochs: Annotated[int, Flag("Passes over the data.", least=1)] = 18

In Python that is the keyword `epochs=`, and `cli.flags.takes_options` makes `--epochs` of it.
"""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from yolo_deploy.errors import UsageError, option


@dataclass(frozen=True)
class Flag:
    """An option's help and its limit."""

    help: str
    metavar: str | None = None
    least: int | None = None  # the smallest value of a whole number
    parsed_as: object = None  # the flag's type, where Python takes more types than a flag can


@dataclass(frozen=True, kw_only=True)
class Options:
    """The base of a command's options. A subclass adds its own rules in `__post_init__`."""

    def __post_init__(self) -> None:
        """Raise `UsageError` for a number under its `least`, or a value outside its `Literal`."""
        for field in fields(self):
            kind, flag = get_args(field.type)
            value, name = getattr(self, field.name), option(field.name)
            if value is None and field.default is None:
                continue
            if flag.least is not None and not (isinstance(value, int) and value >= flag.least):
                raise UsageError(
                    f"{name} must be a whole number of at least {flag.least}, not {value!r}"
                )
            if (choices := _choices(kind)) and value not in choices:
                raise UsageError(f"{name} must be {' or '.join(choices)}, not {value!r}")


def _choices(kind: Any) -> tuple[str, ...]:
    """The strings that `Literal[...]` or `Literal[...] | None` allows. Other types have none."""
    literals = [each for each in (kind, *get_args(kind)) if get_origin(each) is Literal]
    return get_args(literals[0]) if literals else ()
