"""What users say about a checkpoint, and what kind of file a path names."""

from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict

from yolo_deploy.dialects import Names
from yolo_deploy.files import StrPath

BUNDLED = Path(__file__).with_name("bundled") / "voc-mobilenetv4.safetensors"


class CheckpointOptions(TypedDict, total=False):
    model: str | None  # FILE.py:NAME
    model_args: Mapping[str, object] | None
    dialect: StrPath | None
    names: Names | None
    imgsz: int | None
    cfg: StrPath | None


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def is_engine(path: Path) -> bool:
    return path.suffix.lower() == ".engine"


def is_checkpoint(path: Path) -> bool:
    return not is_onnx(path) and not is_engine(path)
