"""The check behind `--expect`: a network and its dialect against the user's own detections.

It also works out which of the dialect's settings those detections put to the test. A setting is
untested if another value for it gives the user's detections just as well.
"""

import bisect
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from yolo_deploy.checks.baseline import Baseline
from yolo_deploy.checks.comparison import Comparison, DecodedPhoto, ExpectedFile, Photo, differences
from yolo_deploy.checks.expected_file import photo_of
from yolo_deploy.checks.forms import FORMS, WANTED, in_network_pixels
from yolo_deploy.checks.matching import ListCounts
from yolo_deploy.errors import CheckError, InputError, counted, option
from yolo_deploy.images.preprocess import (
    from_network_input,
    project_pixels,
    resample,
    resize,
    to_network_input,
)
from yolo_deploy.images.read import read_picture
from yolo_deploy.images.taps import OPENCV_FILTERS
from yolo_deploy.spec.dialects import choices
from yolo_deploy.spec.metadata import Expected, Metadata
from yolo_deploy.spec.reference import Floats, Found
from yolo_deploy.spec.spec import DECODING_KEYS, Dialect, Size, Spec
from yolo_deploy.spec.tolerances import (
    CLEARLY_CLOSER,
    FEWEST_EXPECTED_BOXES,
    NO_NOISE,
    ROUNDING,
    THRESHOLD_STEP,
)

EXACT_ENOUGH = ("fp32", "fp16")  # the noise of a lower precision would hide a wrong dialect
CLEARLY_LARGER = 1.1  # times the network's input, in a side or in the ratio of the sides
MOST_PHOTOS = 12  # that each other preprocessing is tried on
PAD_VALUES = [(0,) * 3, (114,) * 3, (128,) * 3, (255,) * 3]


class Rival(NamedTuple):
    """Another value for a setting, which fits the user's detections at least as well."""

    key: str
    value: object
    fits_better: bool


def check_expected(network: Baseline, metadata: Metadata, expected: ExpectedFile) -> Expected:
    """Run the network on the file's photos, read it as `metadata` says, and return the record.

    If the network takes floats, a dialect with `float_resize` is judged on unrounded pixels. The
    record's figures are always for whole grey levels, which is what an artifact takes.

    Raises `InputError`, saying what differs, unless that gives all the user's detections and no
    others, or if the file cannot test the dialect.
    """
    if network.precision not in EXACT_ENOUGH:
        raise InputError(
            f"{option('expect')} cannot be judged on {network.name} in {network.precision}, whose "
            f"own noise would hide a wrong dialect. Add {option('against')} with the checkpoint or "
            "the FP32 file."
        )
    try:
        return _check(network, metadata, expected)
    except InputError as error:
        if form := _other_form(network, metadata, expected):
            raise InputError(f"in {expected.path}, {form}. It must hold {WANTED}.") from error
        raise


def _other_form(network: Baseline, metadata: Metadata, expected: ExpectedFile) -> str | None:
    """The form that the detections are in by mistake, if the network gives them when read so."""
    spec = metadata.spec
    photos = [each for each in expected.photos if len(each.as_given.scores)][:MOST_PHOTOS]

    def from_network_pixels(photo: Photo) -> Found:
        fractions = (photo.as_given.boxes / np.tile(spec.size, 2)).clip(0, 1)
        boxes = from_network_input(fractions, photo.size, spec.size, spec.dialect)
        return photo.as_given._replace(boxes=boxes).in_pixels(photo.size)

    def fits(lists: Sequence[Found]) -> bool:
        read = [photo_of(x.path, x.size, *found) for x, found in zip(photos, lists, strict=True)]
        others = ExpectedFile(expected.path, read, {})
        if others.least_classes > len(spec.names) or not any(len(x.found.scores) for x in read):
            return False
        return not Comparison([_decode(network, metadata, each) for each in read]).wrong_values()

    if fits([photo.as_given for photo in photos]):
        return None
    readings = {form: [read(photo.as_given) for photo in photos] for form, read in FORMS.items()}
    readings[in_network_pixels(spec.size)] = [from_network_pixels(photo) for photo in photos]
    return next((form for form, lists in readings.items() if fits(lists)), None)


def _check(network: Baseline, metadata: Metadata, expected: ExpectedFile) -> Expected:
    spec = metadata.own_spec
    _check_classes(expected, spec.names)
    require_boxes(expected)
    if not metadata.source_size:
        require_resizing(expected, spec.size)

    decoded = [_decode(network, metadata, photo) for photo in expected.photos]
    comparison = in_artifact = Comparison(decoded)
    if network.takes_floats and spec.dialect.float_resize:
        comparison = Comparison([_rerun(network, each, spec.dialect) for each in decoded])
    if wrong := comparison.wrong_values():
        where = f"the largest error is in {comparison.worst_photo.path.name}"
        raise _failed(expected, f"{describe_values(wrong, comparison)}; {where}")
    lists = _check_lists(comparison, spec, expected)
    if comparison is not in_artifact:
        lists = in_artifact.lists(spec.dialect)

    open_keys = _check_preprocessing(network, comparison, spec, expected)
    open_keys += untested_rules(comparison, spec)
    return Expected(
        file=expected.path.name,
        network=network.name,
        images=len(decoded),
        boxes=lists.same,
        near_ties=lists.near_ties + lists.missing + lists.extra,  # only rounding can cause those
        conf=round(comparison.threshold(spec.dialect), 4),
        score_error=in_artifact.score_error,
        box_error=in_artifact.box_error,
        untested=tuple(dict.fromkeys(open_keys)),
    )


def _check_classes(expected: ExpectedFile, names: Sequence[str]) -> None:
    if expected.least_classes > len(names):
        highest = expected.least_classes - 1
        raise _failed(
            expected,
            f"the classes differ: it has class_id {highest}, of {len(names)} classes from 0",
        )
    for class_id, name in expected.class_names.items():
        if name != names[class_id]:
            raise CheckError(
                f"the classes differ: {expected.path} calls class {class_id} {name!r}, and the "
                f"model calls it {names[class_id]!r}. Give your names, in order, with "
                f"{option('names')}."
            )


def require_boxes(expected: ExpectedFile) -> None:
    """Raise `InputError` if the file holds too few detections to test a dialect."""
    if (count := sum(len(photo.found.scores) for photo in expected.photos)) < FEWEST_EXPECTED_BOXES:
        raise InputError(
            f"{expected.path} holds {counted(count, 'detection')}, which many dialects could give. "
            f"Write it again with at least {FEWEST_EXPECTED_BOXES}: use more photos, or a lower "
            f"conf threshold such as 0.05.{expected.xywh_hint}"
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


def _decode(network: Baseline, metadata: Metadata, photo: Photo) -> DecodedPhoto:
    if metadata.source_size not in (None, photo.size):
        raise InputError(
            f"{photo.path} is {photo.size}, and the model takes only {metadata.source_size} "
            f"({option('source_size')}). Run your own code on photos of that size."
        )
    frame = to_network_input(read_picture(photo.path), network.size, metadata.spec.dialect)
    return DecodedPhoto(photo, network.finite_output(frame), metadata.spec)


def _check_lists(comparison: Comparison, spec: Spec, expected: ExpectedFile) -> ListCounts:
    conf = comparison.threshold(spec.dialect)
    by_photo = [comparison.list_of(each, spec.dialect, conf) for each in comparison.photos]
    if differences(lists := ListCounts.total(by_photo)):
        worst = expected.photos[by_photo.index(max(by_photo, key=differences))]
        where = f"most in {worst.path.name}; conf {conf:.3g}, iou {spec.dialect.iou:g}"
        cap = "" if lists.missing else f". If yours is capped, set {option('max_det')}"
        raise _failed(expected, f"{describe_lists(lists)} ({where}){cap}")
    return lists


def _check_preprocessing(
    network: Baseline, comparison: Comparison, spec: Spec, expected: ExpectedFile
) -> list[str]:
    """Fail if another way to feed the network fits better. Return the keys that stay open."""
    # A slightly wrong mean or std looks just like noise.
    open_keys = ["divisor", "mean", "std"] if comparison.score_error > NO_NOISE else []
    if network.size != spec.size:  # a graph that resizes its input cannot be fed in another way
        return [*preprocessing_values(spec.dialect), *open_keys]
    rivals = preprocessing_rivals(network, comparison.photos, spec)
    for better in (rival for rival in rivals if rival.fits_better):
        if (better.key, better.value) == ("float_resize", True):
            continue  # the artifact would round its pixels all the same
        setting = f"{better.key} = {json.dumps(better.value)}"
        raise _failed(expected, f"the dialect comes near, but `{setting}` comes much nearer")
    return [rival.key for rival in rivals] + open_keys


def preprocessing_values(dialect: Dialect) -> dict[str, Sequence[Any]]:
    """The values to try for each key that changes the pixels which the network is given."""
    values: dict[str, Sequence[Any]] = {"resize": choices("resize"), "letterbox": [False, True]}
    if dialect.resize != "darknet":  # which resizes floats either way
        values["float_resize"] = [False, True]
    if dialect.channels != "grey":
        values["channels"] = ["rgb", "bgr"]
    if dialect.letterbox:
        values |= {key: choices(key) for key in ("letterbox_align", "letterbox_rounding")}
        values |= {"pad_first": [False, True], "pad_value": PAD_VALUES}
    return values


def preprocessing_rivals(
    network: Baseline, photos: Sequence[DecodedPhoto], spec: Spec
) -> list[Rival]:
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
            try:
                decoded = _rerun(network, each, other)
            except InputError:  # the photo is too long for any code to pad it first
                theirs[:] = np.inf
                break
            own, theirs = own + _errors(each), theirs + _errors(decoded)
            if (theirs > CLEARLY_CLOSER**2 * own).any():
                break
        if not (theirs > CLEARLY_CLOSER * own).any():
            rivals.append(Rival(key, value, bool((own > CLEARLY_CLOSER * theirs).any())))
    return rivals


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
        # `x2 - x1 + 1`, on the network's pixels or on fractions
        "overlap_padding": [0.0, 1.0, float(spec.size.width)],
        "clip_before_nms": [False, True],
        "one_per_cell": [False, True] if len(candidates) > 1 else [],
    }
    fixed = DECODING_KEYS if dialect.decoded else ()
    return {key: each for key, each in values.items() if len(each) > 1 and key not in fixed}


def untested_rules(comparison: Comparison, spec: Spec) -> list[str]:
    """The rules for making the list that the user's lists leave open."""
    dialect, values = spec.dialect, list_rules(spec)
    if dialect.candidates == "best-box":  # each cell has only one box to keep
        values.pop("one_per_cell", None)
    # A floor under the user's threshold would change nothing at that threshold.
    floor = dialect.min_box_conf or comparison.threshold(dialect)
    floors = [floor - THRESHOLD_STEP] if dialect.min_box_conf else []
    thresholds = {
        "min_box_conf": [] if dialect.decoded else [*floors, floor + THRESHOLD_STEP],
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


def describe_values(wrong: Counter[str], comparison: Comparison) -> str:
    """Say which of boxes, scores and classes differ, and by how much."""
    details = {
        "boxes": f" (by up to {comparison.box_error:.1%} of the image; "
        f"the limit is {comparison.box_limit:.1%})",
        "scores": f" (by up to {comparison.score_error:.2g}; "
        f"the limit is {comparison.score_limit:.2g})",
        "classes": "",
    }
    return "; ".join(
        f"the {kind} differ in {count} of {counted(comparison.count, 'detection')}{details[kind]}"
        for kind, count in wrong.most_common()
    )


def describe_lists(lists: ListCounts) -> str:
    """Say how the lists differ, where the network offers each of the user's boxes."""
    return (
        f"the boxes and scores agree, but not which are kept: {lists.same} are the same, "
        f"{lists.missing} of yours are missing, {lists.extra} are extra, and {lists.near_ties} "
        "are near ties that fell the other way"
    )


def _failed(expected: ExpectedFile, reason: str) -> CheckError:
    return CheckError(
        f"the model does not find what {expected.path} holds: {reason}.\n"
        f"`yolo-deploy identify CHECKPOINT --expect {expected.path} -o my.toml` searches for the "
        "dialect that does."
    )


def _others(
    dialect: Dialect, values: Mapping[str, Sequence[Any]]
) -> Iterator[tuple[str, Any, Dialect]]:
    """Each key and value that makes another valid dialect, and that dialect."""
    for key, options in values.items():
        for value in options:
            implied = {"pad_first": False} if key == "letterbox" and not value else {}
            with suppress(InputError):
                if (other := structs.replace(dialect, **{key: value}, **implied)) != dialect:
                    yield key, value, other


def _rerun(network: Baseline, decoded: DecodedPhoto, dialect: Dialect) -> DecodedPhoto:
    """The photo, decoded again after this dialect's resize and order of channels."""
    own, size = decoded.spec.dialect, decoded.spec.size
    pixels = np.asarray(read_picture(decoded.photo.path))
    frame: Any  # grey levels, as floats or as bytes
    if network.takes_floats and dialect.float_resize:
        frame = project_pixels(pixels, size, dialect)
    else:  # OpenCV need not be installed for a model that does not use it
        has_opencv = own.resize in OPENCV_FILTERS and not own.float_resize
        foreign = dialect.resize in OPENCV_FILTERS and not has_opencv
        frame = to_network_input(pixels, size, dialect, resample if foreign else resize)
    if dialect.channels != own.channels:
        frame = np.ascontiguousarray(frame[..., ::-1])
    spec = structs.replace(decoded.spec, dialect=dialect)
    return DecodedPhoto(decoded.photo, network.output(frame), spec)


def _errors(decoded: DecodedPhoto) -> Floats:
    """The sums of the errors in a photo's scores and in its boxes."""
    return np.array([np.abs(decoded.score_errors()).sum(), np.abs(decoded.box_errors()).sum()])
