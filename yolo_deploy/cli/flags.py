"""The flags that several commands share."""

import ast
import functools
import inspect
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from yolo_deploy.backends.table import RUNTIMES
from yolo_deploy.errors import InputError
from yolo_deploy.spec.kinds import LIMITS
from yolo_deploy.spec.options import CheckpointOptions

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
Threads = Annotated[int | None, Option(min=1, help="CPU threads for inference.")]
Images = Annotated[
    Path | None, Option(help="An image, a folder or a glob. [default: generated images]")
]
Tolerance = Annotated[float, Option(help="Scales the parity check's limits.")]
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
Plot = Annotated[Path | None, Option(metavar="FILE.png", help="Also draw a chart.")]


def _checkpoint_options(
    model: Annotated[
        str | None,
        Option(
            "--model",
            metavar="FILE.py:NAME",
            help="The class or function that builds the network; or package.module:NAME.",
        ),
    ] = None,
    model_arg: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="An argument for --model; repeatable.")
    ] = None,
    output_layer: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Take this submodule's output in place of what `forward` returns. "
            "Several are joined in order.",
        ),
    ] = None,
    weights_key: Annotated[
        str | None, Option(metavar="KEY", help="Which weights to use, if the file has several.")
    ] = None,
    dialect: Annotated[
        str | None, Option(metavar="NAME|FILE.toml", help="How to feed and decode the network.")
    ] = None,
    names: Annotated[
        str | None, Option(metavar="voc|FILE", help="Class names: one a line, JSON or YAML.")
    ] = None,
    imgsz: Annotated[
        str | None, Option(metavar="N|WxH", help="The input size that the network was trained at.")
    ] = None,
    cfg: Annotated[Path | None, Option(help="The .cfg of Darknet weights.")] = None,
) -> CheckpointOptions:
    return CheckpointOptions(
        model=model,
        model_args=_model_arguments(model_arg or []) or None,
        output_layer=output_layer or None,
        weights_key=weights_key,
        dialect=dialect,
        names=names,
        imgsz=imgsz,
        cfg=cfg,
    )


def takes_checkpoint(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags that describe a checkpoint, gathered in its `options` parameter."""
    shared = inspect.signature(_checkpoint_options).parameters
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "options"]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        options = _checkpoint_options(**{name: given.pop(name) for name in shared})
        command(options=options, **given)

    parameters = [*own, *shared.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def split_commas(values: Sequence[str] | None) -> list[str]:
    """A flag may be repeated, or hold a list."""
    return list(dict.fromkeys(part.strip() for value in values or [] for part in value.split(",")))


def parse_counts(flag: str, values: Sequence[str] | None) -> list[int]:
    """The whole numbers that a flag lists, or `[1]` if it was not given."""
    parts = split_commas(values) or ["1"]
    if not all(part.isdecimal() and int(part) for part in parts):
        raise InputError(f"{flag} takes whole numbers from 1, as in {flag} 1,4,8")
    return [int(part) for part in parts]


def parse_size(text: str) -> tuple[int, int]:
    """The width and height that --source-size gives."""
    if not (match := re.fullmatch(r"\s*(\d+)\s*[xX\u00d7]\s*(\d+)\s*", text)):
        raise InputError(f"--source-size takes WIDTHxHEIGHT, such as 1920x1080, not {text!r}")
    return int(match[1]), int(match[2])


def _model_arguments(pairs: Sequence[str]) -> dict[str, object]:
    arguments: dict[str, object] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals or not key.isidentifier():
            raise InputError(f"--model-arg takes KEY=VALUE, not {pair!r}")
        if key in arguments:
            raise InputError(f"--model-arg sets {key} twice")
        arguments[key] = _literal(key, text)
    return arguments


def _literal(key: str, text: str) -> object:
    """A Python or JSON value, or else the text itself."""
    for parse in (ast.literal_eval, json.loads):  # left as text, `false` would be true
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return parse(text)
    if text.startswith(("{", "[", "(")):
        raise InputError(
            f"--model-arg {key}: {text:.200} is not a Python literal. Are quotes missing?"
        )
    return text
