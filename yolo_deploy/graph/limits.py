"""The largest grid and the most detections that a graph can rank.

This module imports no ONNX package, so the check can run before any slow work.
"""

import math

from yolo_deploy.errors import InputError, option
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata

EXACT_INTEGERS = 2**24  # boxes are ranked by FP32 keys, which are exact up to this number
MOST_BOXES = math.isqrt(EXACT_INTEGERS)
TENSORRT_TOP_K = 3840


def check_limits(metadata: Metadata, kind: FileKind = FileKind.ONNX) -> None:
    """Raise `InputError` if there are more boxes or rows than this kind of file can rank."""
    spec, for_engine = metadata.spec, kind is FileKind.ENGINE
    ranker = "an engine" if for_engine else "NMS"

    boxes = spec.cells * (1 if spec.dialect.candidates == "best-box" else spec.dialect.boxes)
    most_boxes = TENSORRT_TOP_K if for_engine else MOST_BOXES
    if boxes > most_boxes and spec.dialect.decoded:
        raise InputError(
            f"the decode function gives {boxes} boxes for an image, and {ranker} can rank at most "
            f"{most_boxes}. Return fewer, such as each box with only its top class."
        )
    if boxes > most_boxes:
        raise InputError(
            f"the {spec.columns}x{spec.rows} grid has {boxes} boxes, and {ranker} can rank at most "
            f"{most_boxes}. Use a smaller grid, as a smaller {option('imgsz')} gives in a network "
            "without fully connected layers."
        )

    most_rows = EXACT_INTEGERS // spec.candidate_count - 1
    if for_engine:
        most_rows = min(most_rows, TENSORRT_TOP_K)
    if metadata.rows > most_rows:
        raise InputError(
            f"of {spec.candidate_count} candidates, {ranker} can rank at most {most_rows} "
            f"detections, not {metadata.rows}. Export with {option('max_det', most_rows)} or less."
        )
