"""The options that say which network a checkpoint belongs to, and how to read its output."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict

from yolo_deploy.errors import InputError, option
from yolo_deploy.files import StrPath
from yolo_deploy.spec.names import Names
from yolo_deploy.spec.spec import Size

BUNDLED = Path(__file__).parents[1] / "bundled" / "voc-mobilenetv4.safetensors"

ImageSize = int | str | tuple[int, int]  # 448, "640x480", or (width, height)


class CheckpointOptions(TypedDict, total=False):
    """docs/checkpoints.md describes each option, under the name of its flag."""

    model: str | None  # FILE.py:NAME or package.module:NAME
    model_args: Mapping[str, object] | None
    output_layer: str | Sequence[str] | None
    weights_key: str | None
    dialect: StrPath | None
    names: Names | None
    imgsz: ImageSize | None
    cfg: StrPath | None


def given_size(options: CheckpointOptions) -> Size | None:
    """The input size that the options state, if any. Raises `InputError` for a malformed one."""
    imgsz = options.get("imgsz")
    if imgsz is None:
        return None
    try:
        return Size.parse("x".join(map(str, imgsz)) if isinstance(imgsz, tuple | list) else imgsz)
    except InputError as error:
        raise InputError(f"{option('imgsz')}: {error}") from error


def model_args_option() -> str:
    """`model_args` for a message. Its flag is `--model-arg`, since each use sets one argument."""
    return option("model_args").replace("--model-args", "--model-arg")
