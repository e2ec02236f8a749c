"""The options that say which network a checkpoint belongs to, and how to read its output."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

from yolo_deploy.errors import InputError, UsageError, option
from yolo_deploy.files import StrPath
from yolo_deploy.spec.flags import Flag
from yolo_deploy.spec.names import Names
from yolo_deploy.spec.spec import Size

BUNDLED = Path(__file__).parents[1] / "bundled" / "voc-mobilenetv4.safetensors"

ImageSize = int | str | tuple[int, int]  # 448, "640x480", or (width, height)
Expect = StrPath | Sequence[Mapping[str, Any]]  # a .jsonl file, or its lines as dicts
DialectSource = StrPath | Mapping[str, Any]  # a built-in's name, a .toml file, or its keys
Detect = str | Callable[[str], Any]  # FILE.py:NAME, or a function from a path to detections


class CheckpointOptions(TypedDict, total=False):
    """Each key is a keyword of `load` and a flag. See docs/reference/checkpoints.md."""

    model: Annotated[
        str | Callable[..., object] | None,
        Flag(
            "The class or function that builds the network; or package.module:NAME.",
            "FILE.py:NAME",
            parsed_as=str,
        ),
    ]
    model_args: Annotated[
        Mapping[str, object] | None,
        Flag("An argument for --model; repeatable.", "KEY=VALUE", parsed_as=list[str]),
    ]
    output_layer: Annotated[
        str | Sequence[str] | None,
        Flag(
            "Take this submodule's output in place of what `forward` returns. "
            "Several are joined in order.",
            "NAME",
            parsed_as=list[str],
        ),
    ]
    weights_key: Annotated[
        str | None, Flag("Which weights to use, if the file has several.", "KEY")
    ]
    dialect: Annotated[
        DialectSource | None,
        Flag("How to feed and decode the network.", "NAME|FILE.toml", parsed_as=str),
    ]
    decode: Annotated[
        str | Callable[..., Any] | None,
        Flag(
            "Your tensor function from the network's output to boxes, scores and class ids.",
            "FILE.py:NAME",
            parsed_as=str,
        ),
    ]
    names: Annotated[
        Names | None, Flag("Class names: one a line, JSON or YAML.", "voc|FILE", parsed_as=str)
    ]
    imgsz: Annotated[
        ImageSize | None,
        Flag("The input size that the network was trained at.", "N|WxH", parsed_as=str),
    ]
    cfg: Annotated[StrPath | None, Flag("The .cfg of Darknet weights.", parsed_as=Path)]


# What a Python caller may give. The readers of the other options check their own.
_TYPES: dict[str, tuple[Any, str]] = {
    "model": (str | Callable, "FILE.py:NAME, or a class or function that builds the network"),
    "model_args": (Mapping, "a dict"),
    "output_layer": (str | list | tuple, "a submodule's name, or a list of names"),
    "weights_key": (str, "a key"),
    "cfg": (str | os.PathLike, "a path"),
}


def check_types(options: Mapping[str, Any]) -> None:
    """Raise `InputError` for an option of the wrong type."""
    for name, (kinds, wanted) in _TYPES.items():
        if (value := options.get(name)) is None:
            continue
        items = value if isinstance(value, list | tuple) else []
        if not isinstance(value, kinds) or not all(isinstance(each, str) for each in items):
            raise InputError(f"{option(name)} takes {wanted}, not {value!r:.60}")


def check_expect(expect: object) -> None:
    """Raise `InputError` unless this is a path, or a list that is not empty."""
    if not isinstance(expect, str | os.PathLike | list | tuple) or not expect:
        raise InputError(
            f"{option('expect')} takes the path of a .jsonl file, or a list with a dict for each "
            f"photo, not {expect!r:.60}"
        )


def check_keywords(function: str, options: Mapping[str, object]) -> None:
    """Raise `TypeError`, as Python does, for a keyword that is no checkpoint option."""
    if unknown := ", ".join(sorted(set(options) - set(CheckpointOptions.__annotations__))):
        raise TypeError(f"{function}() got unexpected keyword arguments: {unknown}")


def refuse_building_options(
    source: StrPath, options: Mapping[str, object], allowed: str | None = None
) -> None:
    """Raise `InputError` if a source that is a whole network is told how to build one."""
    given = [option(name) for name in _TYPES if options.get(name) is not None and name != allowed]
    if given:
        raise InputError(f"{source} is a whole network already, so it takes no {', '.join(given)}")


def as_builtin(value: Any) -> Any:
    """The value with lists in place of tuples, arrays and tensors, and text in place of paths."""
    if isinstance(value, Mapping):
        return {str(key): as_builtin(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [as_builtin(each) for each in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def parse_size(name: str, value: ImageSize | None) -> Size | None:
    """The value of a size option as a `Size`. Raises `InputError` for a malformed one."""
    if value is None:
        return None
    try:
        return Size.parse("x".join(map(str, value)) if isinstance(value, tuple | list) else value)
    except InputError as error:
        raise UsageError(f"{option(name)}: {error}") from error


def given_size(options: CheckpointOptions) -> Size | None:
    """The input size that the options state, if any."""
    return parse_size("imgsz", options.get("imgsz"))
