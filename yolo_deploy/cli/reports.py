"""What an artifact's checks compared, and what they left out, in plain sentences."""

import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from yolo_deploy.errors import counted, listed
from yolo_deploy.spec.metadata import Expected, Metadata, Parity
from yolo_deploy.spec.spec import TRAINED_DIALECT


def describe_checks(metadata: Metadata, *, expected_now: bool = True) -> str:
    """Two lists, `Checked` and `Not checked`, and a third with anything else to know.

    Without `expected_now`, the comparison with the user's own code is from an earlier command.
    """
    parity, expected = metadata.parity, metadata.expected
    checked = [*_parity_facts(parity)] if parity else []
    if expected and expected_now:
        checked += _expected_facts(expected)
    elif expected:
        checked.append(f"An earlier command checked the dialect against {expected.file}.")
    sections = {
        "Checked": checked,
        "Not checked": [*_gaps(metadata)],
        "Be aware": [*_cautions(metadata)],
    }
    return "\n".join(f"{title}:\n{_bullets(lines)}" for title, lines in sections.items() if lines)


def describe_next(artifact: Path, metadata: Metadata) -> str:
    """The command that a user would most likely run on a new file."""
    if not metadata.parity:
        return f"Next, copy {artifact} and {artifact}.json to the GPU's machine, and verify it."
    command = ["yolo-deploy", "predict", str(artifact), "PHOTO.jpg", "--save", "annotated"]
    return f"Next, look at its boxes: {shlex.join(command)}"


def describe_float_layers(metadata: Metadata) -> str:
    """The layers that a lower precision left alone."""
    return listed(metadata.float_layers, most=12)


def _bullets(lines: Iterable[str]) -> str:
    """An indented list."""
    return "\n".join(f"  - {line}" for line in lines)


# What was checked


def _parity_facts(parity: Parity) -> Iterator[str]:
    """A sentence for each step of the parity check."""
    where = " and ".join(parity.runtimes) or f"{parity.runtime} on {parity.device}"
    yield f"The file ran in {parity.precision} in {where}{_batches(parity)}."
    if parity.passed_earlier:
        yield f"It passed an earlier check in {' and '.join(parity.passed_earlier)}."
    if parity.resize_error is not None:
        yield f"Its own resize changes a pixel's value by at most {parity.resize_error} in 255."
    yield (
        f"On {counted(parity.images, 'image')}, its network differs from {parity.against} by at "
        f"most {_errors(parity)}."
    )
    yield (
        f"Its decode and NMS match a plain Python version on {parity.nms_detections} detections, "
        "very weak ones included."
    )
    if parity.reference_detections:
        yield _agreement(parity)


def _batches(parity: Parity) -> str:
    largest = parity.largest_batch or 0
    if 0 < len(parity.batch_sizes) < largest:
        return f", with {len(parity.batch_sizes)} batch sizes from 1 to {largest}"
    return f", with batches of 1 to {largest}" if largest > 1 else ""


def _errors(record: Parity | Expected) -> str:
    return f"{record.score_error:.1e} in scores, and {record.box_error:.1e} of the image in boxes"


def _agreement(parity: Parity) -> str:
    theirs, ours = parity.reference_detections, parity.own_detections
    if ours and parity.agreement == 1:
        return f"Both networks find the same {counted(ours, 'object')} over conf {parity.conf:g}."
    found = _share(parity.matched_detections, theirs)
    text = f"Over conf {parity.conf:g}, the file finds {found} of the source's detections"
    if ours:
        confirmed = _share(parity.matched_own_detections or 0, ours)
        text += f", and the source finds {confirmed} of the file's"
    return f"{text}."


def _share(part: int, whole: int) -> str:
    return f"{part} of {whole} ({part / whole:.1%})"


def _expected_facts(expected: Expected) -> Iterator[str]:
    """How the dialect was compared with the user's detect function, or with its detections."""
    network = "your own FP32 network, and not the file's"
    if expected.network and not expected.planted_outputs:
        network = f"the network of {expected.network}"
    start = f"The dialect was checked against {expected.file}, using {network}."
    photos = counted(expected.images, "photo")
    if expected.boxes or expected.near_ties:
        yield (
            f"{start} In {photos}, {counted(expected.boxes, 'detection')} over conf "
            f"{expected.conf:.3g} match, within {_errors(expected)}."
        )
    else:
        yield (
            f"{start} The function finds nothing in the {photos}, so there only the network's "
            "input and output were compared."
        )
    if expected.planted_outputs:
        yield (
            f"On {expected.planted_outputs} planted (made-up) outputs, which test each rule, "
            f"{expected.planted_boxes} detections match your function's."
        )


# What was not checked


def _gaps(metadata: Metadata) -> Iterator[str]:
    parity, dialect = metadata.parity, metadata.spec.dialect
    if parity:
        if parity.generated_images:
            yield "Real photos, since the images were generated. Give yours with --images."
        elif not parity.reference_detections:
            yield "The final detections, since the source finds none in these images."
        if metadata.uses_fast_resize and parity.resize_error is None:
            yield "The fast resize, which this file uses on a CPU. Give photos with --images."
        for where in parity.unverified_in:
            yield f"The file is unverified in {where}, which could not load it."
        is_for_cpu = metadata.tuning or metadata.precision == "int8"
        if not (is_for_cpu or any(where.endswith("cuda") for where in parity.passed_in)):
            yield "A GPU, since the file has passed only on the CPU."
    elif metadata.engine:
        graph = " Its graph has passed on the CPU." if metadata.format_version > 1 else ""
        yield f"The engine itself, since no GPU could run it.{graph}"
    else:
        yield "Whether the file matches its source. Give that source to `verify` with --against."
    if metadata.expected:
        yield from _expected_gaps(metadata.expected)
    elif dialect.name != TRAINED_DIALECT:  # `train` stores the dialect that it trained with
        yield (
            f"Whether your own code feeds and decodes the network as the dialect {dialect.name} "
            "does. To check that, give your detect function with --detect, or its detections "
            "with --expect FILE.jsonl."
        )


def _expected_gaps(expected: Expected) -> Iterator[str]:
    """The dialect's settings that the user's detections leave open."""
    if expected.untested is None:
        yield "An older release checked the dialect, and may have left some settings untested."
    elif expected.untested:
        yield (
            f"These settings were not tested, since other values may fit too: "
            f"{', '.join(expected.untested)}. Compare them with your code, or give more photos "
            "and a lower conf threshold."
        )


# What else to know


def _cautions(metadata: Metadata) -> Iterator[str]:
    """Where the file fails, what the checks excused, and where its defaults are not the user's."""
    if parity := metadata.parity:
        for where in parity.failed_in:
            yield f"The file failed in {where}, so `load` refuses to run it there."
        if parity.tolerance != 1:
            yield f"The check's limits were multiplied by {parity.tolerance:g}."
        if parity.faint_misses:
            share = f"{parity.faint_misses:.1%} of all boxes"
            yield f"{share} differ, and were not counted since they score under 0.001."
    if metadata.precision == "int8":
        yield "INT8 can lower the mAP. `compare --data` measures that on labelled images."
        if not metadata.engine:
            yield "An INT8 .onnx file is for a CPU. For a GPU, build an engine from the FP32 file."
    if not (expected := metadata.expected):
        return
    if expected.near_ties:
        yield (
            f"Your lists and the dialect's differ in {counted(expected.near_ties, 'detection')}. "
            "Each is a near tie that the measured noise can tip."
        )
    if expected.pixel_error:
        yield (
            f"The file takes whole grey levels, which are up to {expected.pixel_error:g} from your "
            "function's pixels. The figures for the photos include that."
        )
    conf, _ = metadata.default_thresholds
    if expected.planted_outputs:
        yield from _other_defaults(metadata, expected)
    elif conf > expected.conf:
        yield (
            f"Your detections go down to conf {expected.conf:.3g}, and the file's threshold is "
            f"{conf:g}, so by default it gives fewer boxes."
        )


def _other_defaults(metadata: Metadata, proof: Expected) -> Iterator[str]:
    """A sentence for each default of the file that is not that of the user's detect function."""
    conf, iou = metadata.default_thresholds
    pairs = {
        "conf threshold": (conf, proof.conf),
        "IoU threshold": (iou, metadata.spec.dialect.iou),
        "limit on the number of boxes": (metadata.max_det, proof.max_det or metadata.max_det),
    }
    for name, (own, theirs) in pairs.items():
        if own != theirs:
            yield (
                f"The file's {name} is {own:g} and your function's is {theirs:g}, so lists may "
                "differ."
            )
    if (proof.longest_list or 0) > metadata.max_det:
        yield (
            f"Your function gives {proof.longest_list} boxes for one of the photos, and the file "
            f"keeps only the best {metadata.max_det}."
        )
