"""The flags that several commands share, and the building of flags from options structs."""

import ast
import dataclasses
import functools
import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, cast, get_args

from typer import Option

from yolo_deploy.backends.table import RUNTIMES
from yolo_deploy.errors import UsageError, flag_name
from yolo_deploy.spec.flags import Options
from yolo_deploy.spec.options import CheckpointOptions
from yolo_deploy.spec.tolerances import LIMITS

Json = Annotated[bool, Option("--json", help="Print JSON alone.")]
Runtime = Annotated[
    str | None,
    Option(help=f"One of {', '.join(RUNTIMES)}. [default: as tuned, or the first installed]"),
]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. [default: as tuned, or a GPU if there is one]")
]
RunPrecision = Annotated[
    str | None,
    Option(
        help=f"One of {', '.join(LIMITS)}, as far as the runtime can run the model in it. "
        "[default: as tuned, or the model's own]"
    ),
]
Iou = Annotated[
    float | None,
    Option(help="Drop a box that overlaps a better one by more than this. [default: the model's]"),
]
Threads = Annotated[int | None, Option(min=1, help="CPU threads for inference.")]
Images = Annotated[
    Path | None, Option(help="An image, a folder or a glob. [default: generated images]")
]
Output = Annotated[Path | None, Option("--output", "-o", help="OUT.onnx or OUT.engine.")]
Data = Annotated[
    Path,
    Option(
        metavar="PATH",
        help="Labelled images: a VOC or YOLO folder, a data.yaml, a CSV index or a COCO JSON file.",
    ),
]
Split = Annotated[
    str | None, Option(help="The part of the data to use. [default: test, or else val]")
]
FrameSize = Annotated[
    str | None, Option(metavar="WxH", help="Time generated frames of this size, as a camera's.")
]
Seconds = Annotated[float, Option(min=0, help="Time for at least this long.")]
MaxSeconds = Annotated[
    float | None,
    Option(min=0, help="Stop timing then, even if an interval is wide. [default: 6 x --seconds]"),
]
Plot = Annotated[Path | None, Option(metavar="FILE.png", help="Also draw a chart.")]


Command = Callable[..., None]


def takes_options(command: Command) -> Command:
    """Give a command a flag for each field of the `Options` struct that it takes."""
    parameters = list(inspect.signature(command).parameters.values())
    (struct,) = (each for each in parameters if dataclasses.is_dataclass(each.annotation))
    kind: type[Options] = struct.annotation
    added = [
        _parameter(field.name, field.type, field.default) for field in dataclasses.fields(kind)
    ]
    return _gathering(command, struct.name, kind, added)


def takes_checkpoint(command: Command) -> Command:
    """Give a command the flags that describe a checkpoint, as its `CheckpointOptions` parameter."""
    parameters = inspect.signature(command).parameters.values()
    (name,) = (each.name for each in parameters if each.annotation is CheckpointOptions)
    added = [_parameter(*each) for each in CheckpointOptions.__annotations__.items()]
    return _gathering(command, name, _checkpoint_options, added)


def _parameter(name: str, declared: object, default: object = None) -> inspect.Parameter:
    """The parameter from which Typer makes the flag of an option that is declared with a `Flag`."""
    kind, flag = get_args(declared)
    # A switch that is on or undecided by default keeps Typer's pair of --NAME and --no-NAME.
    is_pair = bool in (kind, *get_args(kind)) and default is not False
    names = [] if is_pair else [flag_name(name)]
    option = Option(*names, help=flag.help, metavar=flag.metavar, min=flag.least)
    return inspect.Parameter(
        name,
        inspect.Parameter.POSITIONAL_OR_KEYWORD,
        default=default,
        annotation=Annotated[flag.parsed_as or kind, option],
    )


def _gathering(
    command: Command, name: str, gather: Callable[..., object], added: list[inspect.Parameter]
) -> Command:
    """Show Typer the `added` parameters, and pass `gather`'s result for them as `name`."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        gathered = gather(**{each.name: given.pop(each.name) for each in added})
        command(**given, **{name: gathered})

    own = [each for each in inspect.signature(command).parameters.values() if each.name != name]
    parameters = [*own, *added]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _checkpoint_options(**given: Any) -> CheckpointOptions:
    given["model_args"] = _model_arguments(given["model_args"] or []) or None
    given["output_layer"] = given["output_layer"] or None
    return cast(CheckpointOptions, given)


def split_commas(values: Sequence[str] | None) -> list[str]:
    """A flag may be repeated, or hold a list."""
    return list(dict.fromkeys(part.strip() for value in values or [] for part in value.split(",")))


def parse_counts(flag: str, values: Sequence[str] | None) -> list[int]:
    """The whole numbers that a flag lists, or `[1]` if it was not given."""
    parts = split_commas(values) or ["1"]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise UsageError(f"{flag} takes whole numbers from 1, as in {flag} 1,4,8")
    return [int(part) for part in parts]


def required_output(output: Path | None) -> Path:
    """The value of `Output`, which must have been given."""
    if output is None:
        raise UsageError("say what to write with -o OUT.onnx or -o OUT.engine")
    return output


def _model_arguments(pairs: Sequence[str]) -> dict[str, object]:
    arguments: dict[str, object] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not key.isidentifier():
            raise UsageError(f"--model-arg takes KEY=VALUE, not {pair!r}")
        if key in arguments:
            raise UsageError(f"--model-arg sets {key} twice")
        arguments[key] = _literal(key, text)
    return arguments


def _literal(key: str, text: str) -> object:
    """A Python or JSON value, or else the text itself."""
    for parse in (ast.literal_eval, json.loads):  # left as text, `false` would be true
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    if text.startswith(("{", "[", "(")):
        raise UsageError(
            f"--model-arg {key}: {text:.200} is not a Python literal. Are quotes missing?"
        )
    return text
