"""An artifact's records, in words."""

from collections.abc import Sequence

from yolo_deploy.errors import counted, listed
from yolo_deploy.spec.metadata import Expected, Metadata, Parity
from yolo_deploy.spec.spec import Dialect


def describe_checks(metadata: Metadata) -> str:
    """What was compared, and what was not."""
    lines = []
    if metadata.parity:
        lines.append(f"Parity {describe_parity(metadata.parity)}")
        if metadata.uses_fast_resize and metadata.parity.resize_error is None:
            lines.append(
                "On a CPU this file uses the fast resize, which was not compared with the exact "
                "one. To compare them, give your photos with --images."
            )
    if metadata.expected:
        lines.append(f"Dialect {describe_expected(metadata.expected)}")
        lines += _other_defaults(metadata, metadata.expected)
    else:
        lines.append(
            f"The dialect {metadata.spec.dialect.name} was taken on trust: to check it, give your "
            "detect function with --detect, or its detections with --expect FILE.jsonl."
        )
    return "\n".join(lines)


def describe_parity(parity: Parity) -> str:
    """A summary line, and an indented line for each step of the check."""
    where = " and ".join(parity.runtimes) or f"{parity.runtime} on {parity.device}"
    facts = [f"{where} in {parity.precision}", counted(parity.images, "image")]
    if 0 < len(parity.batch_sizes) < (parity.largest_batch or 0):
        facts.append(f"{len(parity.batch_sizes)} batch sizes from 1 to {parity.largest_batch}")
    elif parity.largest_batch and parity.largest_batch > 1:
        facts.append(f"batches of 1 to {parity.largest_batch}")
    if parity.tolerance != 1:
        facts.append(f"tolerance x{parity.tolerance:g}")
    lines = [
        f"passed against {parity.against}: {', '.join(facts)}",
        f"network: largest error {parity.score_error:.1e} in scores and {parity.box_error:.1e} "
        f"in boxes, over {parity.boxes_compared} boxes",
        f"decode and NMS: {parity.nms_detections} detections match a plain greedy loop's",
        f"final detections: {_describe_agreement(parity)}",
    ]
    if parity.faint_misses:
        lines.append(
            f"not counted: {parity.faint_misses:.1%} of all boxes differ, and score under 0.001"
        )
    if parity.passed_earlier:
        lines.append(f"passed an earlier check in {' and '.join(parity.passed_earlier)}")
    if parity.failed_in:
        lines.append(f"failed in {' and '.join(parity.failed_in)}, where `load` refuses to run it")
    if parity.unverified_in:
        lines.append(f"unverified in {' and '.join(parity.unverified_in)}, which could not load it")
    if parity.resize_error is not None:
        lines.insert(1, f"resize: at most {parity.resize_error} grey level from the exact resize")
    return "\n  ".join(lines)


def describe_expected(expected: Expected) -> str:
    """A summary line, and indented lines for what differs and what was not tested."""
    if expected.planted_outputs:
        return _describe_proof(expected)
    network = f" with the network of {expected.network}" if expected.network else ""
    lines = [
        f"checked against {expected.file}{network}: {counted(expected.images, 'image')}",
        f"{counted(expected.boxes, 'detection')} over conf {expected.conf:.3g} match, within "
        f"{expected.score_error:.1e} in scores and {expected.box_error:.1e} in boxes",
    ]
    if expected.near_ties:
        lines.append(
            f"the lists differ in {expected.near_ties} more: near ties that this much noise can tip"
        )
    if expected.untested is None:
        lines.append("an older release made this check, and it may have left settings untested")
    elif expected.untested:
        lines.append(
            f"not tested, since other values may fit too: {', '.join(expected.untested)}. Compare "
            "these with your code, or give more photos and a lower conf threshold."
        )
    return "\n  ".join(lines)


def _describe_proof(proof: Expected) -> str:
    found = (
        f"{counted(proof.boxes, 'detection')} match, within {proof.score_error:.1e} in scores and "
        f"{proof.box_error:.1e} in boxes"
    )
    if proof.near_ties:
        found += f"; {proof.near_ties} more are in only one list, since rounding tips near ties"
    if not proof.boxes + (proof.near_ties or 0):
        found = "it finds nothing in them, so only its network's input and output were compared"
    lines = [
        f"checked against {proof.file}, with the network in FP32",
        f"{counted(proof.images, 'photo')}: {found}",
        f"{proof.planted_outputs} planted outputs: {proof.planted_boxes} detections match",
    ]
    if proof.pixel_error:
        lines.append(
            f"the file takes whole grey levels, which are up to {proof.pixel_error:g} from your "
            "function's pixels; the figures for the photos include that"
        )
    return "\n  ".join(lines)


def _other_defaults(metadata: Metadata, proof: Expected) -> list[str]:
    """A line for each default of the file that is not that of the user's detect function."""
    if not proof.planted_outputs:
        return []
    conf = metadata.fixed_thresholds[0] if metadata.fixed_thresholds else metadata.conf
    pairs = {
        "conf threshold": (conf, proof.conf),
        "limit on the number of boxes": (metadata.max_det, proof.max_det or metadata.max_det),
    }
    lines = [
        f"The file's {name} is {own:g} and your function's is {theirs:g}, so lists may differ."
        for name, (own, theirs) in pairs.items()
        if own != theirs
    ]
    if (proof.longest_list or 0) > metadata.max_det:
        lines.append(
            f"Your function gives {proof.longest_list} boxes for one of the photos, and the file "
            f"keeps only the best {metadata.max_det}."
        )
    return lines


def describe_findings(metadata: Metadata) -> str:
    """What watching a detect function has found, as a line for each stage."""
    assert metadata.expected
    proof, spec = metadata.expected, metadata.spec
    lines = [
        f"Found in {proof.file}:",
        f"network: {proof.network}, {str(spec).partition(', ')[2]}",
        f"input: {_describe_input(spec.dialect)}",
        f"list: {_describe_list(spec.dialect, proof.conf)}; the file keeps {metadata.rows} at most",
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


def describe_float_layers(metadata: Metadata) -> str:
    """The layers that a lower precision left alone."""
    return listed(metadata.float_layers, most=12)


def _describe_agreement(parity: Parity) -> str:
    theirs, ours = parity.reference_detections, parity.own_detections
    if not theirs:
        return "the source finds none in these images; give your own with --images"
    over = f"over conf {parity.conf:g}"
    if ours and parity.agreement == 1:
        return f"all {ours} {over} match the source's"
    text = f"{over}, the file finds {_share(parity.matched_detections, theirs)} of the source's"
    if ours:
        confirmed = _share(parity.matched_own_detections or 0, ours)
        text += f", and the source finds {confirmed} of the file's"
    return text


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.1%})"
