"""An artifact's records, in words."""

from yolo_deploy.errors import counted, listed
from yolo_deploy.spec.metadata import Expected, Metadata, Parity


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
    else:
        lines.append(
            f"The dialect {metadata.spec.dialect.name} was taken on trust: to check it, give your "
            "own code's detections with --expect FILE.jsonl."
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
