"""The kinds of model file, and the precisions that they are stored and run in."""

from enum import Enum
from pathlib import Path
from typing import Literal, NamedTuple

Precision = Literal["fp32", "fp16", "int8"]  # those that a file can be stored in


class Limits(NamedTuple):
    """How far a network's decoded output may lie from the reference's."""

    scores: float
    boxes: float  # in fractions of the image


# Every precision that a network runs in, from the most exact. One without limits is judged by its
# detections instead.
LIMITS: dict[str, Limits | None] = {
    "fp32": Limits(1e-4, 1e-4),
    "fp16": Limits(2e-2, 1e-2),
    "bf16": Limits(1e-1, 6e-2),
    "int8": None,
}
LOOSEST_LIMITS = max(filter(None, LIMITS.values()))
LOW_CONF = 0.001  # the checks take a box with a lower score for one that nobody would ask for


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
