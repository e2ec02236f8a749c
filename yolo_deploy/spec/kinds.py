"""The kinds of model file, and the precisions that they are stored in."""

from enum import Enum
from pathlib import Path
from typing import Literal

Precision = Literal["fp32", "fp16", "int8"]  # those that a file can be stored in


class FileKind(Enum):
    """What a model's path names. The value is its name in messages."""

    CHECKPOINT = "a checkpoint"
    ONNX = "an .onnx file"
    ENGINE = "an .engine file"

    @staticmethod
    def of(path: Path) -> "FileKind":
        """By suffix. Checkpoints have many suffixes, or none."""
        artifacts = {".onnx": FileKind.ONNX, ".engine": FileKind.ENGINE}
        return artifacts.get(path.suffix.lower(), FileKind.CHECKPOINT)
from yolo_deploy.spec.tolerances import Limits as Limits  # SHIM
from yolo_deploy.spec.tolerances import LIMITS as LIMITS  # SHIM
from yolo_deploy.spec.tolerances import LOOSEST_LIMITS as LOOSEST_LIMITS  # SHIM
from yolo_deploy.spec.tolerances import LOW_CONF as LOW_CONF  # SHIM
