"""Which of a dialect's settings the user's photos and detections put to the test.

A setting is untested if another value for it gives the user's detections just as well.
"""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from yolo_deploy.errors import InputError, counted
from yolo_deploy.images.preprocess import to_frame
from yolo_deploy.images.read import read_picture
from yolo_deploy.images.resize import resample, resize
from yolo_deploy.images.views import Pixels
from yolo_deploy.spec.dialects import choices
from yolo_deploy.spec.reference import Floats
from yolo_deploy.spec.spec import Dialect, Size, Spec
from yolo_deploy.verify.baseline import Baseline
from yolo_deploy.verify.expected.comparison import FEWEST_BOXES, Comparison
from yolo_deploy.verify.expected.decoded import Decoded
from yolo_deploy.verify.expected.file import ExpectedFile
from yolo_deploy.verify.selection import ROUNDING

CLEARLY_LARGER = 1.1  # times the network's input, in a side or in the ratio of the sides
CLEARLY_CLOSER = 3  # times, in the mean error
MOST_PHOTOS = 12  # that each other way of feeding the network runs on
THRESHOLD_STEP = 0.05  # a threshold is untested if one this far from it fits too
PAD_VALUES = [(0,) * 3, (114,) * 3, (128,) * 3, (255,) * 3]


class Rival(NamedTuple):
    """Another value for a setting, which fits the user's detections at least as well."""

    key: str
    value: object
    fits_better: bool


def require_boxes(expected: ExpectedFile) -> None:
    """Raise `InputError` if the file holds too few detections to test a dialect."""
    if (count := sum(len(photo.found.scores) for photo in expected.photos)) < FEWEST_BOXES:
        raise InputError(
            f"{expected.path} holds {counted(count, 'detection')}, which many dialects could give. "
            f"Write it again with at least {FEWEST_BOXES}: use more photos, or a lower conf "
            "threshold such as 0.05."
        )


def require_resizing(expected: ExpectedFile, size: Size) -> None:
    """Raise `InputError` if every way to resize these photos would give the same pixels."""
    scales = np.array([each.size for each in expected.photos if len(each.found.scores)]) / size
    wanted = []
    if scales.max() < CLEARLY_LARGER:
        wanted.append(f"larger than the network's input of {size}, to test the resize filter")
    if (scales.max(axis=1) / scales.min(axis=1)).max() < CLEARLY_LARGER:
        wanted.append(f"wider or taller in shape than {size}, to test the letterbox")
    if wanted:
        raise InputError(
            f"the photos in {expected.path} cannot test how your code resizes a photo. Write it "
            f"again with some photos that have detections and are {', and '.join(wanted)}. "
            "Photos straight from a camera will do."
        )


def list_rules(spec: Spec) -> dict[str, Sequence[Any]]:
    """The values of each rule for making the list that can matter for this spec."""
    dialect = spec.dialect
    by_conf = dialect.score == "conf"
    candidates = ["every-box"]
    if dialect.boxes > 1:
        candidates.append("best-box")
    if len(spec.names) > 1 and not by_conf:
        candidates.append("every-class")
    values: dict[str, Sequence[Any]] = {
        "candidates": candidates,
        "threshold_on": [] if by_conf else choices("threshold_on"),
        "rank_by": [] if by_conf else choices("rank_by"),
        "nms_scope": choices("nms_scope") if len(spec.names) > 1 else [],
        "overlap": choices("overlap"),
        "clip_before_nms": [False, True],
        "one_per_cell": [False, True] if len(candidates) > 1 else [],
    }
    return {key: each for key, each in values.items() if len(each) > 1}


def untested_rules(comparison: Comparison, spec: Spec) -> list[str]:
    """The rules for making the list that the user's lists leave open."""
    dialect, values = spec.dialect, list_rules(spec)
    if dialect.candidates == "best-box":  # each cell has only one box to keep
        values.pop("one_per_cell", None)
    # A floor under the user's threshold would change nothing at that threshold.
    floor = dialect.min_box_conf or comparison.threshold(dialect)
    floors = [floor - THRESHOLD_STEP] if dialect.min_box_conf else []
    thresholds = {
        "min_box_conf": [*floors, floor + THRESHOLD_STEP],
        "iou": [dialect.iou - THRESHOLD_STEP, dialect.iou + THRESHOLD_STEP],
    }
    open_keys = [key for key, _, other in _others(dialect, thresholds) if comparison.fits(other)]
    for key, _, other in _others(dialect, values):
        # Another rule may fit only together with another threshold.
        refits: list[dict[str, float]] = [{}, {"iou": comparison.least_iou(other)}]
        if other.threshold_on != dialect.threshold_on == "conf":
            refits.append({"min_box_conf": comparison.least_conf()})
        fitting = (each for each in refits if comparison.fits(structs.replace(other, **each)))
        if (refit := next(fitting, None)) is not None:
            open_keys += [key, *refit]
    return [key for key in Dialect.__struct_fields__ if key in open_keys]


def fitting_range(comparison: Comparison, dialect: Dialect, key: str) -> tuple[float, float]:
    """The least and the greatest hundredth for a threshold that give the user's lists."""
    own: float = getattr(dialect, key)
    hundredths = [step / 100 for step in range(101)]

    def fails(value: float) -> bool:
        return not comparison.fits(structs.replace(dialect, **{key: value}))

    def last(outwards: list[float]) -> float:
        beyond = bisect.bisect_left(outwards, True, key=fails)
        return outwards[beyond - 1] if beyond else own

    return last([x for x in hundredths[::-1] if x < own]), last([x for x in hundredths if x > own])


def preprocessing_values(dialect: Dialect) -> dict[str, Sequence[Any]]:
    """The values to try for each key that changes the pixels which the network is given."""
    values: dict[str, Sequence[Any]] = {"resize": choices("resize"), "letterbox": [False, True]}
    if dialect.channels != "grey":
        values["channels"] = ["rgb", "bgr"]
    if dialect.letterbox:
        values |= {key: choices(key) for key in ("letterbox_align", "letterbox_rounding")}
        values["pad_value"] = PAD_VALUES
    return values


def preprocessing_rivals(network: Baseline, photos: Sequence[Decoded], spec: Spec) -> list[Rival]:
    """The single changes to the resize, the letterbox or the channels that fit the detections.

    A wrong resize filter can move the scores as little as another JPEG decoder does. So the
    errors of each change are compared with the dialect's own, and not with a limit.
    """
    # The largest photos come first, since they show most of the resize.
    telling = [each for each in photos if len(each.theirs.cell)]
    telling.sort(key=lambda each: -max(each.photo.size))

    rivals = []
    for key, value, other in _others(spec.dialect, preprocessing_values(spec.dialect)):
        own, theirs = np.full((2, 2), ROUNDING)
        for each in telling[:MOST_PHOTOS]:
            frame = _frame(each, other, swapped=key == "channels")
            decoded = Decoded(
                each.photo, network.output(frame), structs.replace(spec, dialect=other)
            )
            own, theirs = own + _errors(each), theirs + _errors(decoded)
            if (theirs > CLEARLY_CLOSER**2 * own).any():
                break
        if not (theirs > CLEARLY_CLOSER * own).any():
            rivals.append(Rival(key, value, bool((own > CLEARLY_CLOSER * theirs).any())))
    return rivals


def _others(
    dialect: Dialect, values: Mapping[str, Sequence[Any]]
) -> Iterator[tuple[str, Any, Dialect]]:
    """Each key and value that makes another valid dialect, and that dialect."""
    for key, options in values.items():
        for value in options:
            with suppress(InputError):
                if (other := structs.replace(dialect, **{key: value})) != dialect:
                    yield key, value, other


def _frame(decoded: Decoded, dialect: Dialect, *, swapped: bool) -> Pixels:
    """The photo as this dialect resizes it, and perhaps with red and blue swapped."""
    # OpenCV need not be installed for a model that does not use it.
    foreign = dialect.resize == "opencv" != decoded.spec.dialect.resize
    pixels = np.asarray(read_picture(decoded.photo.path))
    frame = to_frame(pixels, decoded.spec.size, dialect, resample if foreign else resize)
    return np.ascontiguousarray(frame[..., ::-1]) if swapped else frame


def _errors(decoded: Decoded) -> Floats:
    """The sums of the errors in a photo's scores and in its boxes."""
    return np.array([np.abs(decoded.score_errors()).sum(), np.abs(decoded.box_errors()).sum()])
