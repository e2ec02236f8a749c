"""The options that say which network a checkpoint belongs to, and how to read its output."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, TypedDict

from yolo_deploy.errors import InputError, option
from yolo_deploy.files import StrPath
from yolo_deploy.spec.flags import Flag
from yolo_deploy.spec.names import Names
from yolo_deploy.spec.spec import Size

BUNDLED = Path(__file__).parents[1] / "bundled" / "voc-mobilenetv4.safetensors"

ImageSize = int | str | tuple[int, int]  # 448, "640x480", or (width, height)
Expect = StrPath | Sequence[Mapping[str, Any]]  # a .jsonl file, or its lines as dicts


class CheckpointOptions(TypedDict, total=False):
    """Each key is a keyword of `load` and a flag. docs/checkpoints.md describes them."""

    model: Annotated[
        str | None,
        Flag(
            "The class or function that builds the network; or package.module:NAME.", "FILE.py:NAME"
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
        StrPath | None, Flag("How to feed and decode the network.", "NAME|FILE.toml", parsed_as=str)
    ]
    names: Annotated[
        Names | None, Flag("Class names: one a line, JSON or YAML.", "voc|FILE", parsed_as=str)
    ]
    imgsz: Annotated[
        ImageSize | None,
        Flag("The input size that the network was trained at.", "N|WxH", parsed_as=str),
    ]
    cfg: Annotated[StrPath | None, Flag("The .cfg of Darknet weights.", parsed_as=Path)]


def parse_size(name: str, value: ImageSize | None) -> Size | None:
    """The value of a size option as a `Size`. Raises `InputError` for a malformed one."""
    if value is None:
        return None
    try:
        return Size.parse("x".join(map(str, value)) if isinstance(value, tuple | list) else value)
    except InputError as error:
        raise InputError(f"{option(name)}: {error}") from error


def given_size(options: CheckpointOptions) -> Size | None:
    """The input size that the options state, if any."""
    return parse_size("imgsz", options.get("imgsz"))
