"""What watching a detect function has found, in words."""

from collections.abc import Sequence

from yolo_deploy.spec.metadata import Metadata
from yolo_deploy.spec.spec import Dialect


def describe_findings(metadata: Metadata) -> str:
    """A line for each stage: the network, its input and the list of boxes."""
    assert metadata.expected
    proof, spec = metadata.expected, metadata.spec
    lines = [
        f"Found in {proof.file}:",
        f"network: {proof.network}, {str(spec).partition(', ')[2]}",
        f"input: {_describe_input(spec.dialect)}",
        f"boxes: {_describe_list(spec.dialect, proof.conf)}",
        f"the file keeps at most {metadata.rows} boxes for an image",
    ]
    return "\n  ".join(lines)


def _describe_input(dialect: Dialect) -> str:
    def numbers(values: Sequence[float]) -> str:
        return f"{values[0]:g}" if len(set(values)) == 1 else str([float(x) for x in values])

    placed = "stretched"
    if dialect.letterbox:
        padded = f"padded with {numbers(dialect.pad_value)}"
        placed = f"{padded} and then resized" if dialect.pad_first else f"resized and {padded}"
    values = "pixel" if dialect.divisor == 1 else f"pixel / {dialect.divisor:g}"
    if any(dialect.mean):
        values = f"({values} - {numbers(dialect.mean)})"
    if set(dialect.std) != {1}:
        values += f" / {numbers(dialect.std)}"
    floats = " in floats" if dialect.float_resize else ""
    return f"{placed}, {dialect.resize} filter{floats}, {dialect.channels}, {values}"


def _describe_list(dialect: Dialect, conf: float) -> str:
    boxes = {
        "every-box": "every box",
        "best-box": "each cell's best box",
        "every-class": "every box in every class",
    }[dialect.candidates]
    tested = "conf" if dialect.threshold_on == "conf" else dialect.score.replace("*", " x ")
    tested = "a score" if dialect.decoded else tested
    floor = f" and a conf of at least {dialect.min_box_conf:g}" if dialect.min_box_conf else ""
    scope = "by class" if dialect.nms_scope == "class" else "across classes"
    measure = "IoU" if dialect.overlap == "iou" else "an overlap of the smaller box of"
    nms = f"NMS {scope} at {measure} {dialect.iou:g}" if dialect.iou < 1 else "no NMS"
    single = ", and then one box a cell" if dialect.one_per_cell else ""
    return f"{boxes} with {tested} over {conf:g}{floor}, {nms}{single}"
