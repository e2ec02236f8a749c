"""How large a detector can be. This needs no ONNX package, so it can run before any slow work."""

import math

from yolo_deploy.errors import InputError
from yolo_deploy.spec.kinds import FileKind
from yolo_deploy.spec.metadata import Metadata

EXACT_INTEGERS = 2**24  # in FP32, which the keys that rank the boxes are in
MOST_BOXES = math.isqrt(EXACT_INTEGERS)
TENSORRT_TOP_K = 3840


def check_limits(metadata: Metadata, kind: FileKind = FileKind.ONNX) -> None:
    """Raise `InputError` if there are more boxes or rows than this kind of file can rank."""
    spec, for_engine = metadata.spec, kind is FileKind.ENGINE
    ranker = "an engine" if for_engine else "NMS"

    boxes = spec.cells * (1 if spec.dialect.candidates == "best-box" else spec.dialect.boxes)
    most_boxes = TENSORRT_TOP_K if for_engine else MOST_BOXES
    if boxes > most_boxes:
        raise InputError(
            f"the {spec.columns}x{spec.rows} grid has {boxes} boxes, and {ranker} can rank at most "
            f"{most_boxes}. Use a smaller grid, as a smaller --imgsz gives in a network without "
            "fully connected layers."
        )

    most_rows = EXACT_INTEGERS // spec.candidate_count - 1
    if for_engine:
        most_rows = min(most_rows, TENSORRT_TOP_K)
    if metadata.rows > most_rows:
        raise InputError(
            f"of {spec.candidate_count} candidates, {ranker} can rank at most {most_rows} "
            f"detections, not {metadata.rows}. Export with --max-det {most_rows} or less."
        )
