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
